"""The order of work. A plan is a list of listings, each a run of items of one request.

A request is listed twice if its last split is shorter than the others, or if only some of its
tokens are split. Listings are sorted by bucket: the tall and then the short, each with its longest
items first. The order within a bucket is free, and no result depends on it.
"""

from attnc.codegen.ir.expressions import LENGTH
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Prim
from attnc.codegen.work import machine as m
from attnc.codegen.work.requests import token_count
from attnc.codegen.work.splitting import keys, short_most, tall_most
from attnc.codegen.work.terms import apply, flag, integer, most, rule, where, whole
from attnc.codegen.work.tiles import Tiles
from attnc.dsl.ir import INT_MAX

BUCKETS = 256  # half of them tall

# A listing as a plan stores it, a word each.
FIELDS = (
    *("r", "first_token", "q_len", "is_cut", "heavy_first", "piece"),
    *("listed_tokens", "skipped_tokens", "listed_splits", "first_split", "all_splits"),
    "first_part",
)


def listing(tiles: Tiles) -> Function:
    variant, second, tall = tiles.variant, flag("second"), flag("tall")
    q_len, kept = token_count(variant, "q_len"), token_count(variant, "whole_tokens")
    splits, piece = integer("splits", (1, INT_MAX)), integer("piece", LENGTH)
    is_whole, is_last = (kept > 0) & ~second, (piece > 0) & second
    tokens = where(is_whole, kept, (q_len - kept).within(*q_len.value.range))
    all_splits = where(is_whole, 1, splits)
    listed = where(is_last, 1, where(piece > 0, splits - 1, all_splits))
    first_split = where(is_last, splits - 1, 0)
    item_keys = where(is_last, keys - piece * first_split, piece)
    item_keys = where(piece > 0, item_keys, keys / all_splits)

    # Sixteenths of an octave, down from twice a worker's share. One worker needs no order.
    share = where(tall, tall_most / m.tall_workers, short_most / m.short_workers)
    rank = whole(17 - 16 * apply(Prim.LOG2, most(item_keys, 0.5) / (share + 1)), 0, 127)
    count = tiles.count(tokens, where(tall, m.TALL_ROWS, m.SHORT_ROWS)) * variant.kv_heads
    return rule(
        "listing",
        "The first or the second listing of a request, after `earlier_parts` of other requests.",
        listed_tokens=tokens,
        skipped_tokens=where(second, kept, 0),
        listed_splits=listed,
        first_split=first_split,
        all_splits=all_splits,
        first_part=integer("earlier_parts", LENGTH) - kept * splits,
        items=(count * listed).within(*LENGTH),
        merged_tokens=where((all_splits > 1) & ~is_last, tokens, 0),
        item_keys=item_keys,
        bucket=where(tall, 0, BUCKETS // 2) + where(m.short_workers > 1, rank, 0),
    )
