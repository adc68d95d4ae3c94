"""The most that a call of some shape can need. Sizes never depend on the lengths of contexts."""

from attnc.codegen.ir.expressions import LENGTH
from attnc.codegen.ir.statements import Function
from attnc.codegen.mask.walk import TILE_KEYS
from attnc.codegen.work import machine as m
from attnc.codegen.work.listing import FIELDS
from attnc.codegen.work.splitting import OWN_SPLITS, OWN_TOKENS, forced, most_splits
from attnc.codegen.work.terms import Term, divide_up, integer, least, most, rule, term, where
from attnc.codegen.work.tiles import Tiles

# A plan starts with so many words of a target's own totals.
SUMMARY_WORDS = 32
MOST_REQUESTS = 2**26
# An indexer takes its tokens in slices that fit this, or else one at a time. A MiB is its plan's.
INDEX_SCRATCH_BYTES = 256 << 20


def layout() -> Function:
    """The offsets that the plan was made for, and then three arrays with a place a listing."""
    offsets = (integer("requests", (0, MOST_REQUESTS)) + 8) // 8 * 8
    first_items = SUMMARY_WORDS + offsets
    listings = first_items + 2 * offsets
    first_merges = listings + 2 * len(FIELDS) * offsets
    return rule(
        "layout",
        "The words at which a plan's arrays start, and its size, which is whole lines of a cache.",
        offsets_at=SUMMARY_WORDS,
        first_items_at=first_items,
        listings_at=listings,
        first_merges_at=first_merges,
        words=divide_up(first_merges + 2 * offsets, 32) * 32,
    )


def room(tiles: Tiles) -> Function:
    variant = tiles.variant
    given, most_tokens = integer("tokens", LENGTH), m.MOST // variant.heads
    tokens, requests = least(given, most_tokens), integer("requests", LENGTH)
    short_tokens = least(m.short_tokens, tokens)
    short_tiles = least(
        tiles.most(tokens, requests, m.SHORT_ROWS),
        requests.times(most(tiles.count(short_tokens, m.SHORT_ROWS), 1)),
    )
    tall_requests = least(requests, tokens // (short_tokens + 1))
    tall_tiles = where(tall_requests > 0, tiles.most(tokens, tall_requests, m.TALL_ROWS), 0)
    short, tall = short_tiles * variant.kv_heads, tall_tiles * variant.kv_heads

    if variant.batch_invariant:
        few = least(tokens, least(requests, tokens).times(OWN_TOKENS))
        limit, parts = term(OWN_SPLITS), few.times(OWN_SPLITS)
        short_split = tall_split = parts.times(variant.heads)
    else:
        limit = most_splits(variant)
        short_split = _with_slack(m.short_workers * most(m.SHORT_WAVES, 2))
        tall_split = _with_slack(m.tall_workers * m.TALL_WAVES)
        short_rows = least(short_tokens * variant.group, m.SHORT_ROWS)
        rows = short_split * short_rows + where(tall_requests > 0, tall_split * m.TALL_ROWS, 0)
        parts = where(limit > 1, least(rows // variant.heads + 1, tokens.times(limit)), 0)

    def items(count: Term, split: Term) -> Term:
        # Splitting only some of a request's tokens may cut a tile in two.
        chosen = least(count.plus(split), count.times(limit + 1))
        return where(forced > 0, count.times(most(forced, 1)), chosen)

    parts = where(forced > 0, where(forced > 1, tokens.times(most(forced, 1)), 0), parts)
    return rule(
        "room",
        "The most parts and items of a plan, and whether they and the rows count in 32 bits.",
        fits=(most(given, parts) <= most_tokens) & (requests <= MOST_REQUESTS),
        parts=parts,
        short_items=items(short, short_split),
        tall_items=items(tall, tall_split),
    )


def _with_slack(items: Term) -> Term:
    """The rules' sums of floats may round the other way."""
    return items + items // 16 + 1


def slices() -> Function:
    tokens = integer("tokens", LENGTH)
    width = divide_up(integer("capacity", (0, m.MOST)), Term(TILE_KEYS)) * Term(TILE_KEYS)
    fitting = most(term((INDEX_SCRATCH_BYTES - 2**20) // 4) // most(width.within(*LENGTH), 1), 1)
    last = most(tokens - 1, 0)
    return rule(
        "slices",
        "The sums of one token, and the tokens of a slice: as few slices as fit, of like sizes.",
        width=width,
        slice_tokens=last // (last // fitting + 1) + 1,
    )
