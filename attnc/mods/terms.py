"""torch's numbers as the language's.

torch counts in int64, so each term has the range of the value that torch would compute. One whose
range leaves i32 is "wide": the spec has only its low 32 bits, which is enough for `+ - * << & | ^`
and for nothing else. Floats are all f32.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch

from attnc.dsl.folding import wrap
from attnc.dsl.ir import INT_MAX, INT_MIN
from attnc.dsl.limits import EXPONENT
from attnc.mods import printing as p
from attnc.mods.printing import Node, infix, node

Number = bool | int | float
Range = tuple[Any, Any]
ANY_FLOAT: Range = (-math.inf, math.inf)
_AS_FLOAT = "{} * 1.0"


class Untraceable(Exception):
    """Its message follows the name of the operation."""


class Overflow(Untraceable):
    """Smaller values in these captured tensors might cure it."""

    def __init__(self, sources: frozenset[int]) -> None:
        super().__init__(
            "an int there may not fit the 32 bits that kernels count in; clamp it, keep its low "
            "bits with `&`, or capture a tensor of the results"
        )
        self.sources = sources


@dataclass(frozen=True, eq=False)
class Term:
    node: Node
    dtype: torch.dtype
    # A logarithm's range leaves out -inf, for which torch defines no int.
    lo: Any
    hi: Any
    # The captured tensors whose values the range depends on.
    sources: frozenset[int] = frozenset()
    value: Number | None = None
    # A Python number yields to a tensor's dtype.
    is_weak: bool = False

    @property
    def is_bool(self) -> bool:
        return self.dtype is torch.bool

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_wide(self) -> bool:
        return not self.is_float and not INT_MIN <= self.lo <= self.hi <= INT_MAX


Operand = Term | Number


def term(value: Operand) -> Term:
    if isinstance(value, Term):
        return value
    if isinstance(value, bool):
        dtype, text = torch.bool, str(value).lower()
    elif isinstance(value, int):
        dtype, text = torch.int64, str(wrap(value))
    elif isinstance(value, float):
        dtype, text = torch.float32, repr(value).replace("nan", "(inf - inf)")
    else:
        raise Untraceable(f"it takes numbers, and got {value!r}")
    lo, hi = ANY_FLOAT if value != value else (value, value)
    literal = node(text, p.UNARY if text[0] == "-" else p.ATOM)
    return Term(literal, dtype, lo, hi, value=value, is_weak=True)


def _made(made: Node, dtype: torch.dtype, span: Range, *args: Term) -> Term:
    """An int wraps around as its dtype does."""
    sources = frozenset[int]().union(*(arg.sources for arg in args))
    if dtype is torch.bool:
        return Term(made, dtype, 0, 1)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        if span[0] < info.min or span[1] > info.max:
            span = info.min, info.max
            if info.bits < 32:
                low, ones = term(info.min).node, term(info.max - info.min).node
                made = infix("&", p.BITS, infix("-", p.SUM, made, low), ones)
                made = infix("+", p.SUM, made, low)
    return Term(made, dtype, *span, sources)


def _whole(*args: Term) -> None:
    """What reads more than the low bits calls this."""
    for arg in args:
        if arg.is_wide:
            raise Overflow(arg.sources)


def _corners(function: Callable[[Any, Any], Any], a: Term, b: Term) -> Range:
    values = [function(x, y) for x, y in product((a.lo, a.hi), (b.lo, b.hi))]
    return ANY_FLOAT if any(x != x for x in values) else (min(values), max(values))


def cast(x: Operand, dtype: torch.dtype) -> Term:
    x = term(x)
    if dtype.is_complex:
        raise Untraceable("the language has no complex numbers")
    if x.value is not None and math.isfinite(x.value):
        kind = bool if dtype is torch.bool else float if dtype.is_floating_point else int
        x = term(kind(x.value))
    if dtype is torch.bool:
        return replace(x, is_weak=False) if x.is_bool else compare("!=", x, 0)
    if x.is_bool:
        return where(x, cast(1, dtype), cast(0, dtype))
    if dtype.is_floating_point and not x.is_float:
        _whole(x)
        as_float = node(_AS_FLOAT, p.PRODUCT, x.node, needs=(p.PRODUCT,))
        return _made(as_float, dtype, (float(x.lo), float(x.hi)), x)
    if x.is_float and not dtype.is_floating_point:
        if not INT_MIN < x.lo <= x.hi < INT_MAX:
            raise Overflow(x.sources)
        down = partial(_call, "floor", torch.int64)
        size = down((0, int(max(-x.lo, x.hi))), absolute(x) if x.lo < 0 else x)
        x = replace(_signed(x, size), lo=int(x.lo), hi=int(x.hi))
    made = _made(x.node, dtype, (x.lo, x.hi), x)
    return replace(made, value=x.value) if made.node is x.node else made


def promoted(*operands: Operand, least: torch.dtype = torch.bool) -> list[Term]:
    args = [term(x) for x in operands]
    dtype = torch.bool
    for x in sorted(args, key=lambda x: x.is_weak):
        if not x.is_weak or not torch.can_cast(x.dtype, dtype):
            dtype = torch.promote_types(dtype, x.dtype)
    dtype = dtype if torch.can_cast(least, dtype) else least
    # A number that a small int is compared with is not wrapped, though eager torch wraps it.
    return [x if x.dtype is dtype and not x.is_weak else _widened(x, dtype) for x in args]


def _widened(x: Term, dtype: torch.dtype) -> Term:
    is_plain = x.is_weak and x.dtype is torch.int64 and not dtype.is_floating_point
    return replace(x, dtype=dtype, is_weak=False) if is_plain else cast(x, dtype)


def _nodes(*args: Term, widens: bool = False) -> list[Node]:
    """Beside a float, or where the operator `widens`, an int needs no conversion."""
    nodes = [x.node for x in args]
    if widens or any(x.form != _AS_FLOAT for x in nodes):
        return [x.args[0] if x.form == _AS_FLOAT else x for x in nodes]
    return nodes


def _infix(symbol: str, binds: int, span: Range, a: Term, b: Term) -> Term:
    return _made(infix(symbol, binds, *_nodes(a, b, widens=symbol == "/")), a.dtype, span, a, b)


def _call(name: str, dtype: torch.dtype, span: Range, *args: Term) -> Term:
    nodes = _nodes(*args, widens=name not in ("abs", "min", "max"))
    form = f"{name}({', '.join(['{}'] * len(args))})"
    return _made(node(form, p.ATOM, *nodes), dtype, span, *args)


def add(x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y)
    if a.is_bool:
        return logic("or", a, b)
    if 0 in (a.value, b.value):
        return b if a.value == 0 else a
    return _infix("+", p.SUM, _corners(operator.add, a, b), a, b)


def sub(x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y, least=torch.int64)
    return a if b.value == 0 else _infix("-", p.SUM, _corners(operator.sub, a, b), a, b)


def mul(x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y)
    if a.is_bool:
        return logic("and", a, b)
    if 1 in (a.value, b.value):
        return b if a.value == 1 else a
    return _infix("*", p.PRODUCT, _corners(operator.mul, a, b), a, b)


def neg(x: Operand) -> Term:
    (a,) = promoted(x, least=torch.int64)
    return _made(node("-{}", p.UNARY, a.node, needs=(p.ATOM,)), a.dtype, (-a.hi, -a.lo), a)


def absolute(x: Operand) -> Term:
    (a,) = promoted(x, least=torch.int64)
    _whole(a)
    return _call("abs", a.dtype, (max(a.lo, -a.hi, 0), max(-a.lo, a.hi)), a)


def _signed(like: Term, size: Term) -> Term:
    return size if like.lo >= 0 else where(compare("<", like, 0), neg(size), size)


def div(x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y, least=torch.float32)
    span = ANY_FLOAT if b.lo <= 0 <= b.hi else _corners(operator.truediv, a, b)
    return _infix("/", p.PRODUCT, span, a, b)


def floor_div(x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y, least=torch.int64)
    _whole(a, b)
    if a.is_float:
        quotient = div(a, b)
        span = quotient.lo if quotient.lo == 0 else quotient.lo - 1, quotient.hi
    elif b.lo >= 0:  # torch refuses a divisor of zero
        span = _corners(operator.floordiv, a, replace(b, lo=max(b.lo, 1), hi=max(b.hi, 1)))
    else:
        span = -max(-a.lo, a.hi), max(-a.lo, a.hi)
    return _infix("//", p.PRODUCT, span, a, b)


def remainder(x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y, least=torch.int64)
    if not (type(b.value) is int and b.value > 0 and 2**30 % b.value == 0):
        _whole(a, b)
    step = 0 if a.is_float else 1
    return _infix("%", p.PRODUCT, (min(b.lo + step, 0), max(b.hi - step, 0)), a, b)


def trunc_div(x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y, least=torch.int64)
    return _signed(a, _signed(b, floor_div(*(x if x.lo >= 0 else absolute(x) for x in (a, b)))))


def fmod(x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y, least=torch.int64)
    return _signed(a, remainder(*(x if x.lo >= 0 else absolute(x) for x in (a, b))))


def power(x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y, least=torch.int64)
    if a.is_float:
        return _infix(
            "**", p.POWER, (0 if a.lo >= 0 or b.value == 2 else -math.inf, math.inf), a, b
        )
    if a.value == 2 and b.lo >= 0:
        return shift_left(1, b)
    if b.value is None or not 0 <= b.value <= EXPONENT:
        raise Untraceable(f"an int's exponent must be a constant from 0 to {EXPONENT}")
    ends = a.lo**b.value, a.hi**b.value, min(max(a.lo, 0), a.hi) ** b.value
    return _infix("**", p.POWER, (min(ends), max(ends)), a, b)


def extreme(name: str, x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y)
    if a.is_bool:
        return logic("and" if name == "min" else "or", a, b)
    if (a.is_wide or b.is_wide) and (a.hi <= b.lo or b.hi <= a.lo):
        return a if (a.hi <= b.lo) == (name == "min") else b
    _whole(a, b)
    pick = min if name == "min" else max
    return _call(name, a.dtype, (pick(a.lo, b.lo), pick(a.hi, b.hi)), a, b)


_TESTS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


def compare(symbol: str, x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y, least=torch.bool if symbol in ("==", "!=") else torch.int64)
    # Only where it must: a spec that followed the lengths would be built again for others.
    is_settled = (a.is_wide or b.is_wide) and (a.hi < b.lo or b.hi < a.lo)
    is_a_sign = not a.is_float and a.lo >= 0 and b.value == 0 and symbol in ("<", ">=")
    if is_settled or is_a_sign:
        return cast(getattr(operator, _TESTS[symbol])(a.lo, b.lo), torch.bool)
    _whole(a, b)
    return _made(infix(symbol, p.COMPARE, *_nodes(a, b)), torch.bool, (0, 1))


def logic(word: str, x: Operand, y: Operand) -> Term:
    a, b = cast(x, torch.bool), cast(y, torch.bool)
    for fixed, other in (a, b), (b, a):
        if fixed.value is not None:
            return fixed if fixed.value == (word == "or") else other
    return _made(infix(word, p.OR if word == "or" else p.AND, a.node, b.node), torch.bool, (0, 1))


def negate(x: Operand) -> Term:
    a = cast(x, torch.bool)
    if a.value is not None:
        return cast(not a.value, torch.bool)
    return _made(node("not {}", p.NOT, a.node, needs=(p.ATOM,)), torch.bool, (0, 1))


def invert(x: Operand) -> Term:
    a = term(x)
    return negate(a) if a.is_bool else sub(-1, a)


def bitwise(symbol: str, x: Operand, y: Operand) -> Term:
    a, b = promoted(x, y)
    if a.is_bool:
        return (
            compare("!=", a, b) if symbol == "^" else logic({"&": "and", "|": "or"}[symbol], a, b)
        )
    if a.is_float:
        raise Untraceable("it takes ints or bools, and got a float")
    ones = 2 ** max(a.hi, b.hi, ~a.lo, ~b.lo).bit_length() - 1
    span = 0 if min(a.lo, b.lo) >= 0 else ~ones, ones
    if symbol == "&" and max(a.lo, b.lo) >= 0:
        span = 0, min(each.hi for each in (a, b) if each.lo >= 0)
    return _infix(symbol, p.BITS, span, a, b)


def _shifting(x: Operand, y: Operand) -> tuple[Term, Term]:
    """The language takes a count modulo 32. torch defines no negative one."""
    a, b = promoted(x, y, least=torch.int64)
    if a.is_float:
        raise Untraceable("it takes ints, and got a float")
    return a, replace(b, lo=max(b.lo, 0), hi=max(b.hi, 0))


def shift_left(x: Operand, y: Operand) -> Term:
    a, b = _shifting(x, y)
    if b.hi > 31:
        raise Overflow(b.sources)
    return _infix("<<", p.BITS, _corners(operator.lshift, a, b), a, b)


def shift_right(x: Operand, y: Operand) -> Term:
    a, b = _shifting(x, y)
    _whole(a, b)
    b = b if b.hi <= 31 else extreme("min", b, 31)
    return _infix(">>", p.BITS, _corners(operator.rshift, a, b), a, b)


def where(condition: Operand, x: Operand, y: Operand) -> Term:
    test, (a, b) = cast(condition, torch.bool), promoted(x, y)
    if test.value is not None:
        return a if test.value else b
    if a.is_bool:
        if a.value is True or b.value is True:
            return logic("or", test, b) if a.value else logic("or", negate(test), a)
        return logic("or", logic("and", test, a), logic("and", negate(test), b))
    then, otherwise = _nodes(a, b)
    chosen = node("{} if {} else {}", p.IF, then, test.node, otherwise, needs=(p.OR, p.OR, p.IF))
    return _made(chosen, a.dtype, (min(a.lo, b.lo), max(a.hi, b.hi)), a, b)


def smooth(name: str, x: Operand) -> Term:
    (a,) = promoted(x, least=torch.float32)
    spans = {
        **dict.fromkeys(("tanh", "sin", "cos", "erf"), (-1.0, 1.0)),
        **dict.fromkeys(("log", "log2"), (0.0 if a.lo >= 1 else -150.0, 128.0)),
        **dict.fromkeys(("exp", "exp2"), (0.0, math.exp(a.hi) if 0 < a.hi < 88 else math.inf)),
        "sigmoid": (0.0, 1.0),
        "sqrt": (0.0, math.sqrt(max(a.hi, 0))),
    }
    return _call(name, a.dtype, spans[name], a)


def element(name: str, like: Term, *indices: Term) -> Term:
    """Of an input whose elements are all `like` this."""
    _whole(*indices)
    form = f"{name}[{', '.join(['{}'] * len(indices))}]" if indices else name
    return replace(like, node=node(form, p.ATOM, *(index.node for index in indices)))
