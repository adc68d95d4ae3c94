"""Shorter ways from a format's codes to pairs of operands. Each rounds just as f32's would."""

from dataclasses import dataclass, replace
from math import frexp

from attnc.codegen.cache.fetches import Chunk, Operand, Share
from attnc.codegen.ir.values import Prim, Value
from attnc.dsl.elements import Element

_UNPAIRED = Element.U8, Element.I4, Element.U4, Element.E8M0


@dataclass(frozen=True)
class Pairing:
    """Channels that are `codes`, times any `scale`, plus any `offset`.

    Where `lack` is not 0, a code is read as a float that is 2^`lack` too small. The scale makes up
    all that it can of that, so operands come out 2^`shrink` too small.
    """

    codes: Operand
    scale: Operand | None = None
    offset: Operand | None = None
    lack: int = 0
    shrink: int = 0

    @property
    def apart(self) -> int:
        """Channels that lie this far apart pair off most cheaply: each is in a half of a word."""
        return 1 if self.offset and self.shrink else 16 // self.codes.element.bits


def pairings(share: Share, own: Element, may_shrink: bool) -> list[Pairing | None]:
    """For each chunk, as operands of type `own`. They all shrink alike."""
    found = [_offset(chunk) or _packed(chunk, own) for chunk in share.chunks]
    if may_shrink and own is Element.BF16:
        shrunk = [each and _shrunk(each) for each in found]
        if all(shrunk) and len({each.shrink for each in shrunk if each}) == 1:
            return shrunk
    return found


def _operand(chunk: Chunk, value: Value) -> Operand | None:
    access = chunk.channels.access(value)
    return next((each for each in chunk.operands if access and each.name == access.name), None)


def _product(chunk: Chunk, value: Value) -> tuple[Operand, Operand | None] | None:
    """If `value` is a run of codes, times at most one element."""
    factors = [_operand(chunk, x) for x in (value.args if value.prim is Prim.MUL else [value])]
    runs, others = ([x for x in factors if x and x.is_run is run] for run in (True, False))
    if len(runs) != 1 or None in factors:
        return None
    return runs[0], next(iter(others), None)


def _packed(chunk: Chunk, own: Element) -> Pairing | None:
    """If `own` holds both factors exactly, one product of pairs will do."""

    def is_exact(element: Element) -> bool:
        in_range = element is not Element.E8M0 or own is Element.BF16
        return element is own or (element.bits <= 8 and in_range)

    found = _product(chunk, chunk.channels.value)
    if not found or found[0].element in _UNPAIRED:
        return None
    return Pairing(*found) if all(is_exact(each.element) for each in found if each) else None


def _offset(chunk: Chunk) -> Pairing | None:
    """Unsigned codes, times a scale, plus an offset. Two such codes are a pair of subnormal f16."""
    if (value := chunk.channels.value).prim is not Prim.ADD:
        return None
    product, added = sorted(value.args, key=lambda each: each.prim is not Prim.MUL)
    (codes, scale), offset = _product(chunk, product) or (None, None), _operand(chunk, added)
    if not (codes and scale and offset) or offset.is_run or not _is_narrow(scale):
        return None
    is_unsigned = codes.element in (Element.U4, Element.U8)
    return Pairing(codes, scale, offset, _unit(Element.F16)) if is_unsigned else None


def _shrunk(found: Pairing) -> Pairing | None:
    """With a step less for each. bf16 has the range to spare, if the other parts are narrow."""
    element, scale, offset = found.codes.element, found.scale, found.offset
    if not scale or not all(_is_narrow(each) for each in (scale, offset) if each):
        return None
    if not offset and (element.is_int or element.bits > 8):
        return None
    highest = Element.BF16.fields.bias
    lack = _unit(Element.F32) if offset else highest - element.fields.bias
    room = highest - frexp(scale.element.largest)[1]
    return replace(found, lack=lack, shrink=max(lack - room, 1))


def _is_narrow(operand: Operand) -> bool:
    return operand.element.largest <= Element.F16.largest


def _unit(element: Element) -> int:
    """Its subnormals count in units of 2^-this."""
    return element.fields.bias + element.fields.mantissa - 1
