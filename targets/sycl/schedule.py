"""SYCL's tile sizes, from the variant's shape and the local memory of a class of devices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from attnc.codegen.program import lower
from attnc.codegen.schedule import next_power_of_two
from attnc.codegen.score import Term
from attnc.dsl.ir import DType, Variant

LANES = 16  # of a sub-group


class Body(StrEnum):
    """A build holds one schedule, with one body for the two matrix products."""

    CPU = "cpu"
    PORTABLE = "portable"
    XMX = "xmx"

    @property
    def flags(self) -> tuple[str, ...]:
        return () if self is Body.PORTABLE else (f"-DATTNC_{self.name}",)


# What a work-group may use. Every Intel GPU has 64 KiB, and those with this XMX shape twice that.
LOCAL_BYTES = {Body.CPU: 256 << 10, Body.PORTABLE: 64 << 10, Body.XMX: 128 << 10}
# Of a thread's 128 registers, those that XMX sums may take.
_SUM_REGISTERS = 64


@dataclass(frozen=True)
class Tiling:
    rows: int  # a row is one query head of one token; a tile's rows share a KV head
    keys: int
    sub_groups: int  # of a work-group
    band: int  # rows that one sub-group multiplies together
    least_keys: int  # of a split
    resident: int = 1  # work-groups to aim at for each core


def bodies(variant: Variant) -> tuple[Body, ...]:
    """XMX multiplies 16-bit operands."""
    return tuple(b for b in Body if b is not Body.XMX or variant.dtype is not DType.F32)


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def steady_terms(variant: Variant) -> list[Term]:
    """What the score takes that no key changes. Local memory holds them for each row."""
    if (staged := lower(variant).staged) is None:
        return []
    return [term for term in staged.steady if term.function in staged.with_steady(staged.direct)]


def local_bytes(variant: Variant, body: Body, tiling: Tiling) -> int:
    """At least the size of a kernel's local memory; the source asserts that it fits."""
    rows, keys = tiling.rows, tiling.keys
    if variant.is_indexer:
        operands = (rows + keys) * _padded(variant.head_dim, LANES)
        return (2 if body is Body.XMX else 4) * operands + 4 * (rows + 1) * keys
    sharers = tiling.sub_groups * tiling.band // rows if body is Body.XMX else 1
    head, value = _padded(variant.head_dim, LANES), _padded(variant.value_dim, LANES * sharers)
    operands, sums = rows * head + keys * max(head, value), rows * value
    notes = 20 * keys + 4 * (3 + len(steady_terms(variant))) * rows + 128
    if body is Body.XMX:
        return max(2 * operands + 6 * rows * keys, 4 * sums) + notes
    return 4 * (operands + rows * keys + sums) + notes


def _smaller(tiling: Tiling) -> Iterator[Tiling]:
    """`tiling`, then ever smaller ones, giving up first what costs least speed."""
    yield tiling
    for field, least in ("keys", 32), ("rows", 16), ("keys", 16), ("rows", 4):
        while (now := getattr(tiling, field)) > least:
            tiling = replace(tiling, **{field: now // 2})
            yield tiling


def divided(variant: Variant, body: Body, tiling: Tiling) -> Tiling:
    """Among sub-groups."""
    if body is Body.CPU:
        # One sub-group is one core's vector loop, and needs no barrier. Four rows fill its FMAs.
        return replace(tiling, sub_groups=1, band=4)
    if body is Body.PORTABLE:
        return replace(tiling, sub_groups=4 if tiling.rows <= 8 else 8, band=min(tiling.rows, 8))
    # Sub-groups that share a band divide its channels, finely enough for the sums to fit.
    band = min(tiling.rows, 16)
    sharers = 4
    channels = 0 if variant.is_indexer else variant.value_dim
    while band * -(-channels // (LANES * sharers)) > _SUM_REGISTERS:
        sharers *= 2
    return replace(tiling, band=band, sub_groups=tiling.rows // band * sharers)


def _fitted(variant: Variant, body: Body, rows: int, least_keys: int) -> Tiling:
    for wanted in _smaller(Tiling(rows, 64, sub_groups=1, band=1, least_keys=least_keys)):
        tiling = divided(variant, body, wanted)
        if (needed := local_bytes(variant, body, tiling)) <= LOCAL_BYTES[body]:
            break
    if body is Body.CPU:
        return replace(tiling, resident=4)
    # An Xe core has 128 KiB of local memory, and 64 threads.
    return replace(tiling, resident=min((128 << 10) // needed, 64 // tiling.sub_groups))


def tilings(variant: Variant, body: Body) -> tuple[Tiling, ...]:
    """Short tiles for requests with few rows, then tall ones unless they would be no taller.

    The CPU needs only one kind, since its loops stop at a tile's last real row.
    An indexer has one too: it keeps no sums of values, so rows that a tile lacks cost nothing.
    """
    if variant.is_indexer:
        # Tall, since a tile's rows share the copying of each key. Each split copies them again.
        tall = _fitted(variant, body, 128, least_keys=256)
        return (replace(tall, least_keys=max(tall.least_keys, 4 * tall.rows)),)
    group = min(max(next_power_of_two(variant.group), 8), 64)
    if variant.keys is not None:
        return (_fitted(variant, body, group, least_keys=256),)
    tall = _fitted(variant, body, 64, least_keys=512)
    short = _fitted(variant, body, group, least_keys=256)
    return (tall,) if body is Body.CPU or short.rows >= tall.rows else (short, tall)
