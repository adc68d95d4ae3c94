"""Block sizes, from the variant's shape and a TPU's vector memory."""

from dataclasses import dataclass

from attnc.dsl.ir import Variant
from attnc.targets.pallas.packing import LANES, packing

# What a kernel may use. The smallest of the supported devices, tpu7x, has 64 MiB a core.
VMEM_BYTES = 60 << 20
_KEY_BUFFER_BYTES = 16 << 20
_ROW_BYTES = 22 << 20


@dataclass(frozen=True)
class Tiling:
    tokens: int
    keys: int


def _fitted(most: int, least: int, bytes_each: int, budget: int) -> int:
    """`most`, halved until it fits."""
    while most > least and most * bytes_each > budget:
        most //= 2
    return most


def _tokens(variant: Variant, rows: int) -> int:
    """The largest power of two, from 2, whose heads fit in `rows`."""
    return 1 << max((rows // variant.group).bit_length() - 1, 1)


def for_device(variant: Variant) -> tuple[Tiling, ...]:
    """For requests of one token, then for the others. Listed keys differ by token."""
    packed = packing(variant)
    keys = _fitted(1024, LANES, 2 * packed.slot_bytes, _KEY_BUFFER_BYTES)
    if variant.keys is not None:
        return (Tiling(1, min(keys, 256)),)
    # Queries, outputs and lses are double-buffered; the sums, maxima and totals are not.
    values = len(packed.value_folds)
    row_bytes = LANES * (2 * variant.dtype.bytes * (packed.key_folds + values) + 4 * (values + 4))
    tokens = _fitted(_tokens(variant, 512), 2, variant.heads * row_bytes, _ROW_BYTES)
    return Tiling(1, keys), Tiling(tokens, min(keys, 512))


def for_interpreter(variant: Variant) -> tuple[Tiling, ...]:
    """Small blocks, so that short tests cross their edges."""
    decode = Tiling(1, LANES)
    return (decode,) if variant.keys is not None else (decode, Tiling(_tokens(variant, 64), LANES))
