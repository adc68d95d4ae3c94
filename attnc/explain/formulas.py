"""One row's may and must intervals, written in the spec language."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import Scope, builtins
from attnc.codegen.ir.printer import PRODUCT, UNARY, Dialect, Form, by_name, infix, print_function
from attnc.codegen.ir.python_forms import OPERATORS, literal
from attnc.codegen.ir.statements import function
from attnc.codegen.ir.values import SMOOTH, Prim, Value, make, ordered
from attnc.codegen.mask import intervals
from attnc.codegen.mask.keysets import END, Interval
from attnc.dsl.ir import Apply, Builtin, Const, Expr, Op, Read, Type, Variant, walk

# For positions from 0 to this, and other ints within it, most guards against overflow fall away.
LONGEST = 2**24
_MODEST = -LONGEST, LONGEST

_WORD = re.compile(r"\w+")
_ATOM = re.compile(r"\w+\[[^][]*\]|\w*\(([^()]|\([^()]*\))*\)")
_SHORT = 48
_MOST_SWITCHES = 2
_DIVISIONS = (Op.FLOORDIV, Op.MOD)

_CHOICE, _OR, _AND, _NOT = range(-3, 1)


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
        **by_name("NAME({0})", Prim.ABS, Prim.SQRT, Prim.FLOOR, *SMOOTH),
        **dict.fromkeys((Prim.QUOT, Prim.FLOORDIV), infix("//", PRODUCT)),
        **dict.fromkeys((Prim.REM, Prim.MOD), infix("%", PRODUCT)),
        **dict.fromkeys((Prim.TO_INT, Prim.TO_FLOAT), Form("{0}", UNARY, (UNARY,))),
        Prim.POW: Form("({0}) ** ({1})", UNARY),
        Prim.AND: infix("and", _AND),
        Prim.OR: infix("or", _OR),
        Prim.NOT: Form("not {0}", _NOT, (_NOT,)),
        Prim.SELECT: Form("({1} if {0} else {2})", needs=(_OR, _OR, _OR)),
    },
    literal=lambda value: literal(value).lower(),
    load=lambda input, indices, _: f"{input.name}[{', '.join(indices)}]",
)


class _ModestScope(Scope):
    """Ints from inputs and from `floor` are as small as positions, and divisors are positive."""

    def __init__(self, names: Mapping[str, Value], mask: Expr) -> None:
        super().__init__(names)
        divisions = (x for x in walk(mask) if isinstance(x, Apply) and x.op in _DIVISIONS)
        self._divisors = {by.input for x in divisions if isinstance(by := x.args[1], Read)}

    def _lower(self, expr: Expr, exact: bool) -> Value:
        value = super()._lower(expr, exact)
        if value.is_const or expr.type is not Type.I32:
            return value
        if isinstance(expr, Read):
            within = (1, LONGEST) if expr.input in self._divisors else _MODEST
            return make(value.prim, Type.I32, value.args, data=value.data, within=within)
        if isinstance(expr, Apply) and expr.op is Op.FLOOR:
            floored = b.real(Prim.FLOOR, self.lower(expr.args[0], exact=True))
            return make(Prim.TO_INT, Type.I32, (floored,), within=_MODEST)
        return value


def formulas(variant: Variant) -> dict[str, list[str]]:
    """The lines for "may" and for "must". A line that starts with "where" names a part."""
    names = builtins(variant)
    for name in "q", "k", "t", "q_len", "kv_len":
        names[name] = b.param(name, (max(names[name].lo, 0), LONGEST), names[name].axes)
    scope = _ModestScope(names, variant.mask)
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


def _tidied(end: Value) -> Value:
    """A `min` or a `max` names each operand once, and an end past every key is `kv_len`.

    Only `min`, `max` and choices are entered: beneath a sum, END is a number like any other.
    """
    tidy = {END: b.param("kv_len", (0, LONGEST))}
    for value in ordered(end):
        if value.prim is Prim.SELECT:
            test, *arms = value.args
            tidy[value] = b.select(test, *(tidy.get(arm, arm) for arm in arms))
        elif value.prim in (Prim.MIN, Prim.MAX) and value.type is Type.I32:
            first, second = (tidy.get(arg, arg) for arg in value.args)
            if second.prim is value.prim and first in second.args:
                tidy[value] = second
            else:
                tidy[value] = (b.minimum if value.prim is Prim.MIN else b.maximum)(first, second)
    return tidy.get(end, end)


def _lines(parts: Sequence[Interval], case: str) -> Iterator[str]:
    for part in parts:
        printed = print_function(function("", "", lo=_tidied(part.lo), hi=_tidied(part.hi)), _SPEC)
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
