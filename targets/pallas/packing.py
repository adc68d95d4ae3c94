"""Where a head's keys and values lie in a cache, as a TPU holds it.

A kernel sees one slot of a cache as *lines* of 128 channels. The device packs consecutive lines
into 32-bit words: two of bf16, four of fp8. A cache with one KV head has no lines to pair, so there
a word holds consecutive slots instead: such a cache is a *matrix* of slots by channels.
"""

from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Packing:
    stores: tuple[Store, ...]  # a cache of values comes last
    key_row: str  # of the KV head `g`
    value_row: str
    key_folds: int
    value_folds: range
    value_start: int  # the value's first channel, within `value_folds`
    # Whether a key's last line has lanes that may hold NaN when the key is visible.
    padded_keys: bool
    # Whether the kernel's view is the device's own layout, so that XLA need not copy. A latent
    # cache counts as padded to whole lines, as it has no other layout to turn to.
    in_place: bool
    matrix: bool = False

    @property
    def slot_bytes(self) -> int:
        if self.matrix:
            return sum(store.folds * LANES * 4 // store.packing for store in self.stores)
        return sum(store.words for store in self.stores) * LANES * 4

    @property
    def aligned_slots(self) -> int:
        """A copy from a matrix starts and ends at a multiple of this."""
        return _TILE_ROWS * self.stores[0].packing


def _split(variant: Variant, per_word: int) -> Packing:
    rows = variant.kv_heads
    tiled = rows % _TILE_ROWS == 0 or (rows < _TILE_ROWS and rows.bit_count() == 1)
    block = min(rows, _TILE_ROWS) if tiled else 1
    widths = [variant.head_dim, variant.value_dim]
    if variant.latent:
        widths = [folds(variant.head_dim) * LANES]
    whole = all(width % LANES == 0 for width in widths)
    matrix = whole and rows == 1 < per_word and variant.page % (_TILE_ROWS * per_word) == 0
    # XLA does not see that the words of an fp8 matrix lie where a copy of one key needs them.
    matrix = matrix and (variant.keys is None or per_word == 2)
    return Packing(
        stores=tuple(Store(rows, width, block, per_word) for width in widths),
        key_row="g",
        value_row="g",
        key_folds=folds(variant.head_dim),
        value_folds=range(folds(variant.value_dim)),
        value_start=0,
        padded_keys=variant.latent and variant.head_dim % LANES > 0,
        in_place=matrix or (whole and tiled and block >= per_word),
        matrix=matrix,
    )


def packing(variant: Variant) -> Packing:
    per_word = 4 // variant.kv_dtype.bytes
    if variant.layout is Layout.SPLIT:
        return _split(variant, per_word)

    *_, words, _, channels = variant.cache_shape
    fused = (Store(words * per_word, channels, per_word, per_word),)
    keys, width = folds(variant.head_dim), variant.head_dim + variant.value_dim
    if variant.layout is Layout.INTERLEAVED:
        values, padded = range(folds(variant.value_dim)), variant.head_dim % LANES > 0
        return Packing(fused, "2 * g", "2 * g + 1", keys, values, 0, padded, in_place=True)
    first, start = divmod(variant.head_dim, LANES)
    values = range(first, folds(width))
    return Packing(fused, "g", "g", keys, values, start, width < keys * LANES, in_place=True)


def fused_layout(variant: Variant) -> Layout:
    """The one that takes less memory."""
    layouts = Layout.INTERLEAVED, Layout.CONCAT
    return min(layouts, key=lambda layout: packing(replace(variant, layout=layout)).slot_bytes)


def remedy_for_copying(variant: Variant) -> str:
    """How to have a cache read in place, where `packing(variant).in_place` is false."""
    if variant.latent and variant.keys and variant.kv_dtype.bytes == 1:
        return "use a cache of bf16, with one KV head and pages of a multiple of 16 tokens"
    if variant.latent:
        return "use one KV head, and pages of a multiple of 32 tokens"
    return f"set `layout = {fused_layout(variant)}` in the spec"
