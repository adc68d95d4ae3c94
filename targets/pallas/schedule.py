"""Block sizes, from the variant's shape and a TPU's vector memory."""

from dataclasses import dataclass

from attnc.dsl.ir import Variant
from attnc.targets.pallas.packing import LANES, by_head, packing

# What a kernel may use. The smallest of the supported devices, tpu7x, has 64 MiB a core.
VMEM_BYTES = 60 << 20
_KEY_BUFFER_BYTES = 16 << 20
_ROW_BYTES = 22 << 20
_DRAFT_TOKENS = 8
# An indexer's tile holds one token, or whole registers of them.
_REGISTER_ROWS = 8
_INDEX_TOKENS = 32
_SCORE_BYTES = 2 << 20


@dataclass(frozen=True)
class Tiling:
    tokens: int
    keys: int
    # The KV heads that are unrolled together, in a block that needs no mask and in one that does.
    heads: int = 1
    edge_heads: int = 1


def _fitted(most: int, least: int, bytes_each: int, budget: int) -> int:
    """`most`, halved until it fits."""
    while most > least and most * bytes_each > budget:
        most //= 2
    return most


def _tokens(variant: Variant, rows: int) -> int:
    """The largest power of two, from 2, whose heads fit in `rows`."""
    return 1 << max((rows // variant.group).bit_length() - 1, 1)


def _heads(variant: Variant, most: int) -> int:
    return max(n for n in range(1, most + 1) if variant.kv_heads % n == 0)


def _listed_keys(variant: Variant) -> int:
    """A step's keys: 16 blocks, but no more than a list holds."""
    assert variant.keys is not None
    entries = variant.keys.dims[-1]
    keys = variant.key_block * (min(entries, 16) if isinstance(entries, int) else 16)
    return max(1 << (keys - 1).bit_length(), 256)


def _for_indexer(variant: Variant, keys: int) -> tuple[Tiling, ...]:
    tall = min(max(_tokens(variant, 512), _REGISTER_ROWS), _INDEX_TOKENS)
    return tuple(
        Tiling(tokens, _fitted(keys, LANES, 4 * variant.heads * tokens, _SCORE_BYTES))
        for tokens in (1, tall)
    )


def for_device(variant: Variant) -> tuple[Tiling, ...]:
    """For decodes, drafts and prefills. Listed keys differ by token."""
    packed = packing(variant)
    keys = _fitted(1024, LANES, 2 * packed.slot_bytes, _KEY_BUFFER_BYTES)
    many, few = _heads(variant, 8), _heads(variant, 2)
    if variant.is_indexer:
        return _for_indexer(variant, keys)
    if variant.keys is not None:
        heads = 1 if by_head(variant) else many
        return (Tiling(1, min(keys, _listed_keys(variant)), heads, heads),)
    # Queries, outputs and lses are double-buffered; the sums, maxima and totals are not.
    values = len(packed.value_folds)
    row_bytes = LANES * (2 * variant.dtype.bytes * (packed.key_folds + values) + 4 * (values + 4))
    tokens = _fitted(_tokens(variant, 512), 2, variant.heads * row_bytes, _ROW_BYTES)
    decode, prefill = Tiling(1, keys, many, many), Tiling(tokens, min(keys, 512), few)
    if tokens < 4 * _DRAFT_TOKENS:
        return decode, prefill
    return decode, Tiling(_DRAFT_TOKENS, keys, few, few), prefill


def for_interpreter(variant: Variant) -> tuple[Tiling, ...]:
    """Small blocks, so that short tests cross their edges."""
    decode = Tiling(1, LANES)
    if variant.is_indexer:
        return decode, Tiling(_REGISTER_ROWS, LANES)
    return (decode,) if variant.keys is not None else (decode, Tiling(_tokens(variant, 64), LANES))


def backward_block(variant: Variant) -> int:
    """The tokens, and the keys, of a backward tile. Both sides and the f32 sums are held twice."""
    lanes = sum(width + -width % LANES for width in (variant.head_dim, variant.value_dim))
    return _fitted(512, LANES, 2 * lanes * (2 * variant.dtype.bytes + 4), _KEY_BUFFER_BYTES)
