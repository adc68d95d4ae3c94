"""One row's may and must intervals, written in the spec language."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from attnc.codegen import build as b
from attnc.codegen import intervals
from attnc.codegen.expressions import Scope, builtins
from attnc.codegen.keysets import END, Interval
from attnc.codegen.printer import Dialect, Form, infix, print_function
from attnc.codegen.python_forms import OPERATORS, PRODUCT, UNARY, literal
from attnc.codegen.statements import function
from attnc.codegen.values import Prim, Value
from attnc.dsl.ir import Apply, Builtin, Const, Expr, Read, Type, Variant, walk

# For positions from 0 to under this, most guards against overflow fall away.
LONGEST = 2**24

_WORD = re.compile(r"\w+")
_ATOM = re.compile(r"\w+\[[^][]*\]|\w*\(([^()]|\([^()]*\))*\)")
_SHORT = 48
_MOST_SWITCHES = 2

_CHOICE, _OR, _AND, _NOT = range(-3, 1)
_CALLS = (Prim.ABS, Prim.SQRT, Prim.EXP, Prim.EXP2, Prim.LOG, Prim.LOG2, Prim.TANH, Prim.FLOOR)


class _Spec(Dialect):
    """The IR shifts and masks where a spec would divide."""

    def form(self, value: Value) -> Form:
        last = value.args[-1]
        if value.prim is Prim.SHR and last.is_const:
            return Form(f"{{0}} // {2**last.lo}", PRODUCT, (PRODUCT, 0))
        if value.prim is Prim.BITAND and last.is_const and (last.lo + 1).bit_count() == 1:
            return Form(f"{{0}} % {last.lo + 1}", PRODUCT, (PRODUCT, 0))
        return super().form(value)


_SPEC = _Spec(
    forms={
        **OPERATORS,
        **{prim: Form(f"{prim.name.lower()}({{0}})") for prim in _CALLS},
        **dict.fromkeys((Prim.QUOT, Prim.FLOORDIV), infix("//", PRODUCT)),
        **dict.fromkeys((Prim.REM, Prim.MOD), infix("%", PRODUCT)),
        **dict.fromkeys((Prim.TO_INT, Prim.TO_FLOAT), Form("{0}", UNARY, (UNARY,))),
        Prim.DIV: infix("/", PRODUCT),
        Prim.POW: Form("({0}) ** ({1})", UNARY),
        Prim.MIN: Form("min({0}, {1})"),
        Prim.MAX: Form("max({0}, {1})"),
        Prim.AND: infix("and", _AND),
        Prim.OR: infix("or", _OR),
        Prim.NOT: Form("not {0}", _NOT, (_NOT,)),
        Prim.SELECT: Form("({1} if {0} else {2})", needs=(_OR, _OR, _OR)),
    },
    exact_forms={},
    literal=lambda value: "kv_len" if value is END else literal(value.data).lower(),
    load=lambda input, indices, _: f"{input.name}[{', '.join(indices)}]",
    types=dict.fromkeys(Type, ""),
    constant="{name} = {value}",
    variable="",
    assign="",
    loop="",
)


def formulas(variant: Variant) -> dict[str, list[str]]:
    """The lines for "may" and for "must". A line that starts with "where" names a part."""
    names = builtins(variant)
    for name in "q", "k", "t", "q_len", "kv_len":
        names[name] = b.param(name, (max(names[name].lo, 0), LONGEST), names[name].axes)
    scope = Scope(names)
    switches = _switches(variant.mask, scope)
    may, must = {}, {}
    for setting in product((True, False), repeat=len(switches)):
        chosen = dict(zip(switches, setting, strict=True))
        keys, _ = intervals.solve(_given(variant.mask, chosen, scope), scope)
        case = "".join(f"{'' if on else 'not '}{switches[x]} and " for x, on in chosen.items())
        may[case], must[case] = keys.may, keys.must
    return {"may": _by_case(may), "must": _by_case(must)}


def _by_case(cases: Mapping[str, Sequence[Interval]]) -> list[str]:
    if len({tuple(_lines(parts, "")) for parts in cases.values()}) == 1:
        cases = {"": next(iter(cases.values()))}
    return [line for case, parts in cases.items() for line in _lines(parts, case)]


def _switches(mask: Expr, scope: Scope) -> dict[Value, str]:
    """The flags, such as `is_tree[r]`, that are better read as cases than within each end."""
    flags = {}
    for read in (node for node in walk(mask) if isinstance(node, Read) and node.type is Type.BOOL):
        at = [index.name if isinstance(index, Builtin) else "k" for index in read.indices]
        if "k" not in at:
            flags[scope.lower(read)] = read.input.name + (f"[{', '.join(at)}]" if at else "")
    return dict(sorted(flags.items(), key=lambda flag: flag[1])[:_MOST_SWITCHES])


def _given(mask: Expr, chosen: Mapping[Value, bool], scope: Scope) -> Expr:
    @cache
    def settled(expr: Expr) -> Expr:
        if isinstance(expr, Read) and (on := chosen.get(scope.lower(expr))) is not None:
            return Const(Type.BOOL, expr.span, on, on)
        return (
            replace(expr, args=tuple(map(settled, expr.args))) if isinstance(expr, Apply) else expr
        )

    return settled(mask) if chosen else mask


def _lines(parts: Sequence[Interval], case: str) -> Iterator[str]:
    for part in parts:
        printed = print_function(function("", "", lo=part.lo, hi=part.hi), _SPEC)
        named = dict(line.split(" = ", 1) for line in printed.lines)
        ends = [named.get(end, end) for end in printed.results]
        kept = {n: text for n, text in named.items() if n not in printed.results}
        first, *rest = (re.sub(r"\bin_(?=\w)", "", line) for line in _inlined(ends, kept))
        yield from (case + first, *rest)


def _inlined(ends: Sequence[str], parts: Mapping[str, str]) -> list[str]:
    """A short part is written in place if it is used once, or is only a look-up."""
    uses = Counter(_WORD.findall(" ".join([*ends, *parts.values()])))
    in_place: dict[str, str] = {}

    def written(text: str) -> str:
        return _WORD.sub(lambda word: in_place.get(word[0], word[0]), text)

    kept = []
    for name, own in parts.items():
        text = written(own)
        if _ATOM.fullmatch(own) and (uses[name] == 1 or "(" not in text) and len(text) <= _SHORT:
            in_place[name] = text
        else:
            kept.append(f"where {name} = {text}")
    return [f"{written(ends[0])} <= k < {written(ends[1])}", *kept]
