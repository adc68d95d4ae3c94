"""The types of a cache format's elements."""

from enum import StrEnum
from typing import NamedTuple


class Fields(NamedTuple):
    """Of a float. Its sign, if it has one, lies above them."""

    exponent: int
    mantissa: int
    bias: int
    largest: float
    nan: int | None  # the code that `append` writes for one
    infinity: int | None = None


class Element(StrEnum):
    I8 = "i8"
    U8 = "u8"
    I4 = "i4"
    U4 = "u4"
    E4M3 = "e4m3"
    E4M3FNUZ = "e4m3fnuz"  # its NaN takes the place of -0
    E5M2 = "e5m2"
    E2M1 = "e2m1"
    E8M0 = "e8m0"  # a power of two, with no sign and no zero
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"

    @property
    def is_int(self) -> bool:
        return self not in _FLOATS

    @property
    def fields(self) -> Fields:
        return _FLOATS[self]

    @property
    def is_signed(self) -> bool:
        return self not in (Element.U8, Element.U4, Element.E8M0)

    @property
    def bits(self) -> int:
        if self.is_int:
            return int(self[1])
        return self.is_signed + self.fields.exponent + self.fields.mantissa

    @property
    def largest(self) -> float:
        return 2.0 ** (self.bits - self.is_signed) - 1 if self.is_int else self.fields.largest

    @property
    def least(self) -> float:
        if self.is_signed:
            return -self.largest - self.is_int
        return 0.0 if self.is_int else 2.0**-self.fields.bias

    @property
    def array_type(self) -> str | None:
        """As torch and JAX name it, if they have it."""
        return _ARRAY_TYPES.get(self)


_FLOATS = {
    Element.E4M3: Fields(4, 3, 7, 448.0, 0x7F),
    Element.E4M3FNUZ: Fields(4, 3, 8, 240.0, 0x80),
    Element.E5M2: Fields(5, 2, 15, 57344.0, 0x7F, 0x7C),
    Element.E2M1: Fields(2, 1, 1, 6.0, None),
    Element.E8M0: Fields(8, 0, 127, 2.0**127, 0xFF),
    Element.F16: Fields(5, 10, 15, 65504.0, 0x7E00, 0x7C00),
    Element.BF16: Fields(8, 7, 127, (2 - 2.0**-7) * 2.0**127, 0x7FC0, 0x7F80),
    Element.F32: Fields(8, 23, 127, (2 - 2.0**-23) * 2.0**127, 0x7FC00000, 0x7F800000),
}
_ARRAY_TYPES = {
    Element.I8: "int8",
    Element.U8: "uint8",
    Element.E4M3: "float8_e4m3fn",
    Element.E4M3FNUZ: "float8_e4m3fnuz",
    Element.E5M2: "float8_e5m2",
    Element.F16: "float16",
    Element.BF16: "bfloat16",
    Element.F32: "float32",
}
