"""Where a head's keys and values lie in a cache, as a TPU holds it.

A kernel sees one slot of a cache as *lines* of 128 channels. The device packs consecutive lines
into 32-bit words: two of bf16, four of fp8.
"""

from dataclasses import dataclass

from attnc.dsl.ir import Layout, Variant

LANES = 128
_TILE_ROWS = 8


def folds(channels: int) -> int:
    """The lines that hold this many channels."""
    return -(-channels // LANES)


@dataclass(frozen=True)
class Store:
    """One array of the cache. A slot has `rows` of `channels`."""

    rows: int
    channels: int
    # The device keeps this many rows together, 128 channels at a time.
    block: int
    packing: int

    @property
    def folds(self) -> int:
        return folds(self.channels)

    @property
    def words(self) -> int:
        return -(-self.rows * self.folds // self.packing)

    @property
    def in_place(self) -> bool:
        """Whether the kernel's view is the device's own layout, so that XLA need not copy."""
        return self.channels % LANES == 0 and self.block >= self.packing


@dataclass(frozen=True)
class Packing:
    stores: tuple[Store, ...]  # a cache of values comes last
    key_row: str  # of the KV head `g`
    value_row: str
    key_folds: int
    value_folds: range
    value_start: int  # the value's first channel, within `value_folds`

    @property
    def slot_bytes(self) -> int:
        return sum(store.words for store in self.stores) * LANES * 4


def packing(variant: Variant) -> Packing:
    per_word = 4 // variant.kv_dtype.bytes
    keys, values = folds(variant.head_dim), range(folds(variant.value_dim))
    if variant.layout is Layout.SPLIT:
        rows = variant.kv_heads
        tiled = rows % _TILE_ROWS == 0 or (rows < _TILE_ROWS and rows.bit_count() == 1)
        block = min(rows, _TILE_ROWS) if tiled else 1
        widths = [variant.head_dim] if variant.latent else [variant.head_dim, variant.value_dim]
        stores = tuple(Store(rows, width, block, per_word) for width in widths)
        return Packing(stores, "g", "g", keys, values, 0)

    *_, words, _, channels = variant.cache_shape
    fused = (Store(words * per_word, channels, per_word, per_word),)
    if variant.layout is Layout.INTERLEAVED:
        return Packing(fused, "2 * g", "2 * g + 1", keys, values, 0)
    first, start = divmod(variant.head_dim, LANES)
    values = range(first, folds(variant.head_dim + variant.value_dim))
    return Packing(fused, "g", "g", keys, values, start)
