"""Where a head's keys and values lie in a cache, as a TPU holds it.

A kernel sees one slot of a cache as *lines* of 128 channels. The device packs consecutive lines
into 32-bit words: two of bf16, four of fp8. A cache with one KV head has no lines to pair, so there
a word holds consecutive slots instead: such a cache is a *matrix* of slots by channels.
"""

from dataclasses import dataclass, replace

from attnc.dsl.ir import Layout, Variant

LANES = 128
_TILE_ROWS = 8
# An indexer's pages that divide LANES, so that their scales fit in one word.
_WHOLE_PAGES = (16, 32, 64, 128)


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
    # Whether a copy takes a page of keys of one line each, and the word of scales after them.
    whole_pages: bool = False

    @property
    def slot_bytes(self) -> int:
        if self.matrix:
            return sum(store.folds * LANES * 4 // store.packing for store in self.stores)
        return sum(store.words for store in self.stores) * LANES * 4

    @property
    def aligned_slots(self) -> int:
        """A copy from a matrix starts and ends at a multiple of this."""
        return _TILE_ROWS * self.stores[0].packing


def by_head(variant: Variant) -> bool:
    """Whether KV heads walk lists of their own, so that a copy takes only the word of one."""
    return variant.keys_by_head and variant.kv_heads > 1


def _may_be_a_matrix(variant: Variant, per_word: int) -> bool:
    if variant.keys is None:
        return True
    if variant.key_block > 1:
        # Copies are aligned in the cache, so an unpaged request's place would order its sums.
        return not variant.batch_invariant
    # XLA does not see that the words of an fp8 matrix lie where a view by words needs them.
    return per_word == 2 or bool(variant.formats)


def _split(variant: Variant, per_word: int) -> Packing:
    rows = variant.kv_heads
    tiled = rows % _TILE_ROWS == 0 or (rows < _TILE_ROWS and rows.bit_count() == 1)
    block = min(rows, _TILE_ROWS) if tiled else 1
    widths = [variant.head_dim, variant.value_dim]
    if variant.formats:
        widths = [folds(variant.row_bytes(x)) * LANES for x in variant.formats]
    elif variant.latent:
        widths = [folds(variant.head_dim) * LANES]
    whole = all(width % LANES == 0 for width in widths)
    matrix = whole and rows == 1 < per_word and variant.page % (_TILE_ROWS * per_word) == 0
    matrix = matrix and _may_be_a_matrix(variant, per_word)
    in_place = matrix or (whole and tiled and block >= per_word)
    # Rows of bytes would have to be put together first.
    in_place &= not any(each.is_planar or each.plain for each in variant.formats.values())
    if by_head(variant):
        block = max(block, per_word)
    return Packing(
        stores=tuple(Store(rows, width, block, per_word) for width in widths),
        key_row="g",
        value_row="g",
        key_folds=folds(variant.head_dim),
        value_folds=range(folds(variant.value_dim)),
        value_start=0,
        padded_keys=bool(variant.latent or variant.formats) and variant.head_dim % LANES > 0,
        in_place=in_place,
        matrix=matrix,
    )


def _index_pages(variant: Variant, per_word: int) -> Packing:
    """Unless pages are read whole, XLA first moves each key's scale to the end of the key."""
    records = _split(variant, per_word)
    if variant.head_dim == LANES and variant.page in _WHOLE_PAGES:
        return replace(records, in_place=True, matrix=False, whole_pages=True)
    return replace(records, in_place=False)


def packing(variant: Variant) -> Packing:
    per_word = 4 if variant.formats else 4 // variant.kv_dtype.bytes
    if variant.scales_sums:
        return _index_pages(variant, per_word)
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


def device_shape(variant: Variant, cache: str = "k") -> tuple[int, ...]:
    """Of a cache after the pages axis, with the padding that lets a TPU read it in place."""
    packed = packing(variant)
    if packed.whole_pages:
        per_word = packed.stores[0].packing
        return variant.page // per_word + 1, per_word, LANES
    format = variant.formats.get(cache)
    if not (format.is_planar or format.plain) if format else variant.latent:
        return variant.page, variant.kv_heads, packed.stores["kv".index(cache)].channels
    return variant.cache_shape if cache == "k" else variant.shape_of(cache)


def refuses_copies(variant: Variant) -> bool:
    """A format is chosen to move fewer bytes, which a copy at each call would undo.

    A latent cache of whole rows is only warned of, as it is when it has no format.
    """
    is_rows = variant.latent and not variant.is_planar
    return bool(variant.formats) and not (is_rows or variant.scales_sums)


def fused_layout(variant: Variant) -> Layout:
    """The one that takes less memory."""
    layouts = Layout.INTERLEAVED, Layout.CONCAT
    return min(layouts, key=lambda layout: packing(replace(variant, layout=layout)).slot_bytes)


def remedy_for_copying(variant: Variant) -> str:
    """How to have a cache read in place, where `packing(variant).in_place` is false."""
    if variant.scales_sums:
        return f"use a head_dim of {LANES}, and pages of 16, 32, 64 or 128 tokens"
    if any(each.is_planar or each.plain for each in variant.formats.values()):
        return "use formats of bytes that are not planar, for both keys and values"
    if variant.formats and variant.kv_heads > 1:
        return "use 4 KV heads, a multiple of 8, or one with pages of a multiple of 32 tokens"
    if (variant.latent or variant.formats) and variant.key_block > 1 and variant.batch_invariant:
        return "list single keys, or do without `batch_invariant`"
    if variant.latent and not _may_be_a_matrix(variant, 4 // variant.kv_dtype.bytes):
        return "use a cache of bf16, with one KV head and pages of a multiple of 16 tokens"
    if variant.is_indexer or variant.formats:
        return "use pages of a multiple of 32 tokens"
    if variant.latent:
        return "use one KV head, and pages of a multiple of 32 tokens"
    return f"set `layout = {fused_layout(variant)}` in the spec"
