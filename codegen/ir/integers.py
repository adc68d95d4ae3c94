"""The language's integer rules, and saturating arithmetic, spelled out in primitives."""

import operator
from collections.abc import Callable

from attnc.codegen.ir import build as b
from attnc.codegen.ir.build import Operand
from attnc.codegen.ir.values import ANY_INT, Prim, Range, Value, make
from attnc.dsl.ir import INT_MAX, INT_MIN, Type

# The greatest f32 below 2**31.
_LAST_FLOAT = float(2**31 - 128)

_BITWISE: dict[Prim, Callable[[int, int], int]] = {
    Prim.BITAND: operator.and_,
    Prim.BITOR: operator.or_,
    Prim.BITXOR: operator.xor,
}


def exponent_of(a: Value) -> int | None:
    """n, if `a` is the constant 2**n."""
    return a.lo.bit_length() - 1 if a.is_const and a.lo > 0 and a.lo.bit_count() == 1 else None


def bitwise(prim: Prim, x: Value, y: Value) -> Value:
    if x.is_const and y.is_const:
        return b.const(_BITWISE[prim](x.lo, y.lo))
    tops = [side.hi for side in (x, y) if side.lo >= 0]
    span = ANY_INT
    if prim is Prim.BITAND and tops:
        span = 0, min(tops)
    elif len(tops) == 2:
        span = 0, 2 ** max(tops).bit_length() - 1
    return b.integer(prim, (x, y), span)


def shift(prim: Prim, x: Value, count: Value) -> Value:
    if count.lo < 0 or count.hi > 31:
        count = bitwise(Prim.BITAND, count, b.const(31))
    if count is b.ZERO:
        return x
    ends = [v << n if prim is Prim.SHL else v >> n for v in x.range for n in count.range]
    return b.integer(prim, (x, count), (min(ends), max(ends)))


def _usable_divisor(y: Value) -> tuple[Value, Value]:
    """Whether `y` is 0 or -1, which hardware may trap on, and `y` with 1 in their place."""
    special = b.both(b.le(-1, y), b.le(y, 0))
    return special, b.select(special, 1, y)


def _rounded_up(x: Value, y: Value) -> Value:
    """Whether truncating x / y went up: the remainder is not 0 and its sign is not y's."""
    remainder = make(Prim.REM, Type.I32, (x, y))
    return b.select(b.lt(0, y), b.lt(remainder, 0), b.lt(0, remainder))


def floor_div(left: Operand, right: Operand) -> Value:
    x, y = b.const(left), b.const(right)
    if (exponent := exponent_of(y)) is not None:
        return shift(Prim.SHR, x, b.const(exponent))
    if x.is_const and y.is_const:
        return b.const(x.lo // y.lo if y.lo else 0)
    span = ANY_INT
    if y.lo > 0:
        ends = [v // n for v in x.range for n in y.range]
        span = min(ends), max(ends)
        if x.lo >= 0:
            return b.integer(Prim.QUOT, (x, y), span)
    special, divisor = _usable_divisor(y)
    if special is b.TRUE:
        return b.mul(x, y)
    quotient = make(Prim.QUOT, Type.I32, (x, divisor))
    floored = b.sub(quotient, b.select(_rounded_up(x, divisor), 1, 0), span)
    return b.select(special, b.mul(x, y), floored)


def floor_mod(left: Operand, right: Operand) -> Value:
    x, y = b.const(left), b.const(right)
    if x.lo >= 0 and x.hi < y.lo:
        return x
    if exponent_of(y) is not None:
        return bitwise(Prim.BITAND, x, b.const(y.lo - 1))
    if x.is_const and y.is_const:
        return b.const(x.lo % y.lo if y.lo else 0)
    span = min(y.lo + 1, 0), max(y.hi - 1, 0)
    if x.lo >= 0 and y.lo > 0:
        return b.integer(Prim.REM, (x, y), span)
    _, divisor = _usable_divisor(y)
    remainder = make(Prim.REM, Type.I32, (x, divisor))
    return b.add(remainder, b.select(_rounded_up(x, divisor), divisor, 0), span)


def ceil_div(x: Value, y: Operand) -> Value:
    """For a positive `y`. It never overflows."""
    return b.add(floor_div(x, y), b.minimum(floor_mod(x, y), 1), (min(x.lo, 0), max(x.hi, 0)))


def power(x: Value, exponent: int) -> Value:
    result = b.ONE
    for bit in f"{exponent:b}":
        result = b.mul(result, result)
        if bit == "1":
            result = b.mul(result, x)
    return result


def floor_to_int(x: Value) -> Value:
    """Saturates, and gives 0 for a NaN."""
    whole = b.real(Prim.FLOOR, x)
    clamped = b.minimum(b.maximum(whole, float(INT_MIN)), _LAST_FLOAT)
    if isinstance(clamped.data, float):
        converted = b.const(int(clamped.data))
    else:
        converted = make(Prim.TO_INT, Type.I32, (clamped,))
    return b.select(b.le(x, _LAST_FLOAT), converted, b.select(b.eq(x, x), INT_MAX, 0))


def _clipped(lo: int, hi: int) -> Range:
    return min(max(lo, INT_MIN), INT_MAX), max(min(hi, INT_MAX), INT_MIN)


def saturating_add(left: Operand, right: Operand) -> Value:
    x, y = b.const(left), b.const(right)
    if x.is_const:
        x, y = y, x
    lo, hi = x.lo + y.lo, x.hi + y.hi
    if hi > INT_MAX:
        x = b.minimum(x, b.sub(INT_MAX, b.maximum(y, 0)))
    if lo < INT_MIN:
        x = b.maximum(x, b.sub(INT_MIN, b.minimum(y, 0)))
    return b.add(x, y, _clipped(lo, hi))


def saturating_sub(left: Operand, right: Operand) -> Value:
    x, y = b.const(left), b.const(right)
    lo, hi = x.lo - y.hi, x.hi - y.lo
    if hi > INT_MAX:
        x = b.minimum(x, b.add(INT_MAX, b.minimum(y, 0)))
    if lo < INT_MIN:
        x = b.maximum(x, b.add(INT_MIN, b.maximum(y, 0)))
    return b.sub(x, y, _clipped(lo, hi))


def saturating_mul(x: Value, factor: Value) -> Value:
    """For a positive `factor`."""
    lo, hi = b.product_range(x.range, factor.range)
    product = b.mul(x, factor)
    if hi > INT_MAX:
        product = b.select(b.lt(floor_div(INT_MAX, factor), x), INT_MAX, product)
    if lo < INT_MIN:
        product = b.select(b.lt(x, ceil_div(b.const(INT_MIN), factor)), INT_MIN, product)
    return product
