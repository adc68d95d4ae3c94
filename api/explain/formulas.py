"""One row's may and must intervals, written in the spec language."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from attnc.codegen import build as b
from attnc.codegen import intervals
from attnc.codegen.expressions import Scope, builtins
from attnc.codegen.keysets import END, Interval
from attnc.codegen.printer import Dialect, Form, infix, print_function
from attnc.codegen.python_forms import OPERATORS, PRODUCT, UNARY, literal
from attnc.codegen.statements import function
from attnc.codegen.values import Prim, Value
from attnc.dsl.ir import Type, Variant

# For positions from 0 to under this, most guards against overflow fall away.
LONGEST = 2**24

_WORD = re.compile(r"\w+")
_ATOM = re.compile(r"\w+\[[^][]*\]|\w*\(([^()]|\([^()]*\))*\)")
_SHORT = 48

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
    keys, _ = intervals.solve(variant.mask, Scope(names))
    return {"may": list(_lines(keys.may)), "must": list(_lines(keys.must))}


def _lines(parts: Sequence[Interval]) -> Iterator[str]:
    for part in parts:
        printed = print_function(function("", "", lo=part.lo, hi=part.hi), _SPEC)
        named = dict(line.split(" = ", 1) for line in printed.lines)
        ends = [named.get(end, end) for end in printed.results]
        kept = {n: text for n, text in named.items() if n not in printed.results}
        yield from (re.sub(r"\bin_(?=\w)", "", line) for line in _inlined(ends, kept))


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
