"""An element's bits to its value and back, in integer steps that give the same on any hardware."""

import numpy as np

from attnc.codegen.ir import build as b
from attnc.codegen.ir import integers
from attnc.codegen.ir.build import Operand
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Prim, Value
from attnc.dsl.elements import Element
from attnc.dsl.ir import INT_MAX

_INFINITY, _NAN = 0x7F800000, 0x7FC00000
# Beside this, an f32 counts in whole steps, and its low bits are those of a small int.
_WHOLE = 1.5 * 2**23


def masked(x: Value, mask: int) -> Value:
    return integers.bitwise(Prim.BITAND, x, b.const(mask))


def joined(x: Value, y: Operand) -> Value:
    return integers.bitwise(Prim.BITOR, x, b.const(y))


def shifted(x: Value, up: int) -> Value:
    """Down, keeping the sign, if `up` is negative."""
    return integers.shift(Prim.SHL if up > 0 else Prim.SHR, x, b.const(abs(up)))


def magnitude(x: Value) -> Value:
    """As an int, which orders as the floats' magnitudes do, with NaN above them all."""
    return masked(b.as_bits(x), INT_MAX)


def is_nan(size: Value) -> Value:
    return b.lt(_INFINITY, size)


def widened(element: Element, code: Value) -> Value:
    """`code` has the element's bits, and no others."""
    if element.is_int:
        half = 2 ** (element.bits - 1) * element.is_signed
        flipped = integers.bitwise(Prim.BITXOR, code, b.const(half)) if half else code
        return b.to_float(b.sub(flipped, half))
    fields = element.fields
    if element is Element.E8M0:
        bits = b.select(b.eq(code, 255), _NAN, shifted(code, 23))
        return b.as_float(b.maximum(bits, 1 << 22))
    if fields.exponent == 8:
        return b.as_float(shifted(code, 32 - element.bits))
    size = masked(code, 2 ** (element.bits - 1) - 1)
    normal = b.add(shifted(size, 23 - fields.mantissa), 127 - fields.bias << 23)
    subnormal = b.mul(b.to_float(size), 2.0 ** (1 - fields.bias - fields.mantissa))
    bits = b.select(b.lt(size, 1 << fields.mantissa), b.as_bits(subnormal), normal)
    if fields.infinity:
        beyond = b.select(b.eq(size, fields.infinity), _INFINITY, _NAN)
        bits = b.select(b.lt(size, fields.infinity), bits, beyond)
    elif fields.nan:
        bits = b.select(b.eq(code if element is Element.E4M3FNUZ else size, fields.nan), _NAN, bits)
    return b.as_float(joined(bits, shifted(shifted(code, 1 - element.bits), 31)))


def narrowed(element: Element, x: Value, saturates: bool) -> Value:
    """To nearest even. A type that has no NaN stores 0 for one."""
    size = magnitude(x)
    if element.is_int:
        inside = b.minimum(b.maximum(x, element.least), element.largest)
        code = masked(b.as_bits(b.add(inside, _WHOLE)), 2**element.bits - 1)
        return b.select(is_nan(size), 0, code)
    fields = element.fields
    largest = int(np.float32(element.largest).view(np.int32))
    if element is Element.E8M0:
        # Between two powers of two, the greater is the even one. The least is a subnormal f32.
        inside = b.minimum(b.as_bits(x), largest)
        code = b.select(b.lt(inside, 3 << 21), 0, shifted(b.add(inside, 1 << 22), -23))
        return b.select(is_nan(size), 255, code)

    # One step past the largest number has the code of infinity.
    dropped = 23 - fields.mantissa
    inside = code = b.minimum(size, largest + (0 if saturates else 1 << dropped))
    if dropped:
        odd = masked(shifted(inside, -dropped), 1)
        code = shifted(b.add(b.add(inside, 2 ** (dropped - 1) - 1), odd), -dropped)
    if fields.exponent < 8:
        # Beside this, an f32 counts in the steps of the element's subnormals.
        large = 2.0 ** (24 - fields.bias - fields.mantissa)
        steps = masked(b.as_bits(b.add(b.as_float(inside), large)), (2 << fields.mantissa) - 1)
        normal = b.sub(code, 127 - fields.bias << fields.mantissa)
        code = b.select(b.lt(inside, 128 - fields.bias << 23), steps, normal)
    signed = joined(code, masked(shifted(b.as_bits(x), element.bits - 32), 1 << element.bits - 1))
    if element is Element.E4M3FNUZ:
        signed = b.select(b.eq(code, 0), 0, signed)
    return b.select(is_nan(size), fields.nan or 0, signed)


def widening(element: Element) -> Function:
    code = b.param("code", (0, 2**element.bits - 1)) if element.bits < 32 else b.param("code")
    summary = f"The value of the bits of one {element}."
    return function(f"widen_{element}_code", summary, x=widened(element, code))
