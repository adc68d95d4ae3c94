"""The Hopper kernel's untuned knobs: rules about the variant's shape and its mask."""

from itertools import product

import numpy as np

from attnc.codegen.ir import evaluate
from attnc.codegen.mask.layouts import runs_visited
from attnc.codegen.program import lower
from attnc.dsl.ir import Variant
from attnc.targets.cuda.hopper.schedule import fit, searches
from attnc.targets.cuda.tiles import reads_tables_by_key, round_up

Knobs = dict[str, int]

# A mask that lets a row see no more keys than these is bounded, or even brief.
_BOUNDED, _BRIEF = 1 << 16, 512
# Once a window's tokens hold this many rows, 64 more in a tile lengthen its walk by 3% at most.
_MANY_ROWS = 2048
# In keys walked: a tile's waits, an item's wait for its queries, and each box of a tile.
_TILE_COST, _ONE_STAGE_COST, _BOX_COST = 48, 150, 1


def far_keys(variant: Variant) -> int | None:
    """How many keys the last row of a very long request sees; None if inputs decide that."""
    program = lower(variant)
    if program.plan_inputs:
        return None
    # It ends any chunk that is a power of two.
    kv_len = 1 << 24
    numbers = {"q": kv_len - 1, "q_len": 1, "kv_len": kv_len, "k_stop": kv_len}
    row_keys = program.work.row_keys
    names = {name: np.int32(numbers.get(name, 0)) for name in row_keys.names}
    return int(evaluate.run(row_keys, names)["keys"])


def _most_keys(variant: Variant, width: int, lean: bool) -> int:
    """What the registers hold beside the sums, and beside the values of any table."""
    program = lower(variant)
    # A tile is visited if any of its blocks is seen, so it should span few.
    has_small_blocks = program.block_test and 1 < program.block_test.key_grain < 128
    if has_small_blocks or reads_tables_by_key(variant):
        return 64
    if width <= 128:
        return 128
    if width > 256 or program.has_gaps or program.runs:
        return 64
    return 112 if width <= 192 and lean else 80


def _fitting(variant: Variant, knobs: Knobs) -> Knobs | None:
    for query_stages, team_keys in product((2, 1), (32, 0) if lower(variant).runs else (32, 16, 0)):
        found = knobs | {"query_stages": query_stages, "team_keys": team_keys}
        if tiles := fit(variant, found):
            # Staging formatted rows gains more than a second buffer of queries does.
            leaner = found | {"query_stages": 1}
            stages_rows = (other := fit(variant, leaner)) and other.staged_bytes
            return leaner if stages_rows and not tiles.staged_bytes else found
    return None


def _walk_cost(variant: Variant, knobs: Knobs, seen: int) -> float:
    """In keys: of an item whose rows each see `seen`, over every place that its first may have."""
    found = fit(variant, knobs)
    assert found is not None
    span = seen + -(-found.rows // variant.group) - 1
    counts = [-(-(span + skipped) // found.keys) for skipped in range(found.align)]
    walking = sum(counts) / len(counts) * (found.keys + _TILE_COST)
    boxes = found.keys / knobs["box"]
    return walking + _BOX_COST * boxes + _ONE_STAGE_COST * (found.query_stages == 1)


def _fitted_to_window(variant: Variant, knobs: Knobs, seen: int) -> Knobs:
    """A walk of one tile has no two products to overlap, and the registers take more keys."""
    wanted = (
        knobs | {"keys": keys, "box": box, "overlap": knobs["overlap"] if keys < seen else 0}
        for keys, box in product(range(64, 177, 16), (32, 16, 8))
    )
    options = filter(None, (_fitting(variant, each) for each in wanted))
    return min(options, key=lambda each: _walk_cost(variant, each, seen), default=knobs)


def _box_takes_a_third(variant: Variant) -> bool:
    """Whether a box of queries brings no more keys when it has a third consumer's rows too."""
    program = lower(variant)
    search, runs = program.search, program.runs
    if not (search and runs and runs.token and runs.stride == 1) or program.summaries:
        return False
    two, three = (
        runs_visited(search, program.walk.bounds, runs, "k", max(64 * n // variant.group, 1))
        for n in (2, 3)
    )
    return three <= two


def _for_three(variant: Variant, knobs: Knobs) -> Knobs | None:
    """Converting a tile takes as long for any number of rows, so more should share it."""
    # What the warps that convert leave of the registers holds fewer keys, and no second product.
    found = _fitting(variant, knobs | {"consumers": 3, "spare_team": 0, "overlap": 0, "keys": 96})
    tiles = found and fit(variant, found)
    return found if tiles and tiles.staged_bytes else None


def default_knobs(variant: Variant, consumers: int | None = None) -> Knobs | None:
    """None if the variant has no Hopper kernel. The others are chosen to suit `consumers`."""
    program, width, seen = lower(variant), round_up(variant.value_dim, 32), far_keys(variant)
    is_bounded, is_brief = (seen is not None and seen <= most for most in (_BOUNDED, _BRIEF))
    lean = not (variant.keys or reads_tables_by_key(variant)) and variant.kv_dtype is variant.dtype
    is_boxed = lean and not program.score and _box_takes_a_third(variant)
    lean &= bool(program.row_intervals or not program.visible)
    # A third consumer hides more of the exponentials, and shares each tile of keys among more rows.
    # Its taller tiles waste more at a short window's edges, and leave no registers for tiles fitted
    # to one. Only narrow heads repay that.
    is_short = is_brief or (seen is not None and seen * variant.group < _MANY_ROWS)
    widest = 96 if is_bounded and program.walks_one_interval else 128
    widest = 64 if is_bounded and is_short else widest
    is_plain = is_boxed or (lean and not searches(variant))
    is_free = consumers is None
    consumers = consumers or (3 if is_plain and max(width, variant.head_dim) <= widest else 2)
    # Beside three consumers' sums, a second product leaves room for too few keys.
    is_full = consumers == 3 and width > (64 if program.runs else 96)
    knobs = {
        "consumers": consumers,
        "stages": 4,
        "overlap": 2 if width > 128 else 0 if is_full else 1,
        "turns": int(width <= 256),
        "box": 32 if width <= 256 else 0,
        # Small rows leave few bytes in flight, and brief walks need teams to hide their starts.
        "spare_team": int(
            width <= 128 and (is_brief or variant.kv_dtype.bytes == variant.v_dtype.bytes == 1)
        ),
    }
    is_simple = program.row_intervals and not (program.score or program.runs or searches(variant))
    may_take_three = is_simple and not is_bounded and max(width, variant.head_dim) <= 128
    if is_free and may_take_three and (taller := _for_three(variant, knobs)):
        return taller
    most = _most_keys(variant, width, lean)
    sizes = (most, 64, 32, 16) if program.runs else (most, 96, 80, 64, 32, 16)
    widths = (keys for keys in sizes if keys <= most)
    found = next(filter(None, (_fitting(variant, knobs | {"keys": n}) for n in widths)), None)
    if found and seen and is_bounded and program.walks_one_interval and lean and width <= 128:
        return _fitted_to_window(variant, found, seen)
    return found
