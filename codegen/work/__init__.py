"""The work rules: cost, splits, order and scratch size, as functions of the statement IR.

A planner prints them, and adds only what needs its device: sums over requests, a sort, and stores.

1. For each request: `rows`, then `survey`. Sum the loads.
2. For each request: one of the `split` rules. Take a running sum of the parts.
3. For each of its listings: `listing`. Sort them by bucket, and take a running sum of the items.

A worker finds the listing of an item, and then asks `tile_count`, `item`, `candidates` and `share`.
If the call's offsets are not the plan's, it counts through them instead, and splits nothing.
"""

from dataclasses import dataclass

from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Value
from attnc.codegen.mask import Analysis
from attnc.codegen.mask.keysets import KeySet
from attnc.codegen.work import listing, machine, requests, room, splitting, survey
from attnc.codegen.work.listing import BUCKETS, FIELDS
from attnc.codegen.work.sharing import Sharing, sharing
from attnc.codegen.work.survey import LOADS
from attnc.codegen.work.tiles import Tiles
from attnc.dsl.ir import Variant


@dataclass(frozen=True)
class _Requests:
    row_keys: Function  # for choosing tiles; `survey` has it built in
    rows: Function
    paged_capacity: Function
    unpaged_capacity: Function
    candidates: Function
    share: Function

    most = machine.MOST


@dataclass(frozen=True)
class Work(_Requests):
    survey: Function
    split_short: Function
    split_for_teams: Function  # in place of `split_short`, where workers merge for themselves
    split_tall: Function
    listing: Function
    tile_count: Function
    item: Function
    layout: Function
    room: Function
    sharing: Sharing | None
    heads_apart: bool
    # A part has, for each head, its normalised sums, their greatest logit and their total weight.
    # Their lse would not do: beside a large logit, f32 drops the total's logarithm.
    part_words: int

    loads, fields, buckets = LOADS, FIELDS, BUCKETS


@dataclass(frozen=True)
class IndexWork(_Requests):
    """An indexer's splits write their own sums, so they have no parts and need no order."""

    peak_keys: Function
    split_evenly: Function
    slices: Function

    scratch_bytes = room.INDEX_SCRATCH_BYTES


def _of_requests(variant: Variant, row_keys: Value, has_pieces: bool) -> dict[str, Function]:
    paged, unpaged = requests.capacities(variant)
    return {
        "row_keys": function("row_keys", "At most how many keys a row sees.", keys=row_keys),
        "rows": requests.rows(variant),
        "paged_capacity": paged,
        "unpaged_capacity": unpaged,
        "candidates": requests.candidates(variant),
        "share": splitting.share(has_pieces),
    }


def work(variant: Variant, mask: Analysis, apart: bool) -> Work:
    """`apart` asks for tiles of one head, whatever the mask."""
    row_keys = survey.row_keys(variant, mask.keys)
    common = _of_requests(variant, row_keys, has_pieces=not variant.batch_invariant)
    skipping = common["row_keys"], mask.tile_test, mask.search and mask.search.extremes
    by_head = any("h" in each.names for each in skipping if each)
    tiles = Tiles(variant, (by_head or apart) and variant.group > 1 and not variant.keys)
    rules = splitting.Splitting(tiles, skips=bool(mask.tile_test or mask.search))
    own = rules.own() if variant.batch_invariant else None
    surveying = survey.survey(tiles, row_keys)
    return Work(
        **common,
        survey=surveying,
        split_short=own or rules.short(in_teams=False),
        split_for_teams=own or rules.short(in_teams=True),
        split_tall=own or rules.tall(),
        listing=listing.listing(tiles),
        tile_count=tiles.of_listing(),
        item=tiles.item(),
        layout=room.layout(),
        room=room.room(tiles),
        sharing=sharing(variant, mask.keys, surveying),
        heads_apart=tiles.heads_apart,
        part_words=variant.heads * (variant.value_dim + 2),
    )


def index_work(variant: Variant, keys: KeySet) -> IndexWork:
    row_keys = survey.row_keys(variant, keys)
    return IndexWork(
        **_of_requests(variant, row_keys, has_pieces=False),
        peak_keys=survey.peak_keys(variant, row_keys),
        split_evenly=splitting.evenly(),
        slices=room.slices(),
    )
