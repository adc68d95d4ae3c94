"""The Hopper kernel's own paths, and the planner's rules that lead to them.

Sizes follow the device's cores, and the plan's workspace shows which rule was applied.
"""

import pytest
import torch

from support import plans_cuda
from support.calls import SINK, Kit, assert_same_bits, misaligned
from support.emulator import EmulatedModule
from support.hopper import PATH, hopper_kit, tiles_of, tuned
from support.machine import resolved

pytestmark = pytest.mark.parametrize("target", [PATH], indirect=True)

WINDOW = 100
GROUPED = {"heads": 4, "kv_heads": 1}
FP8 = GROUPED | {"kv_dtype": "fp8_e4m3"}
WINDOWED = GROUPED | {"mask": f"window({WINDOW})"}
BLOCKS = "input blocks: bool[heads, _, _]; mask = causal and blocks[h, q // 64, k // 64]"


@pytest.fixture
def kit(target, device):
    return hopper_kit(target, device)


@pytest.fixture
def cores(device):
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return EmulatedModule.cores


def summary_of(plan):
    return plans_cuda.summary_of(plan.work)


def listings_of(plan):
    """By request, then by first token and first split."""
    found, _ = plans_cuda.decoded(plan.maker.variant, plan.work, plan.requests)
    return sorted(found, key=lambda x: (x.r, x.skipped_tokens, x.first_split))


def check_and_reuse(call, plan):
    """The plan's counters must return to 0, so that it gives the same bits again."""
    first = call.check(plan=plan)
    room = plan.work.room
    assert not plan.work.memory[room.plan : len(plan.work.memory) - room.scratch].any()
    assert_same_bits(call.run(plan=plan), first)


def assert_has_pieces(plan, r):
    pieces, tail = (listing for listing in listings_of(plan) if listing.r == r)
    assert pieces.piece > 0 and pieces.listed_splits == pieces.all_splits - 1
    assert (tail.first_split, tail.listed_splits) == (pieces.all_splits - 1, 1)


def test_a_thin_last_wave_is_split_by_tokens(kit, cores):
    op = kit.op(**GROUPED)
    tokens = tiles_of(op).rows // 4 * (cores + max(cores // 4, 1)) - 5
    # Every row sees the same keys.
    key_range = kit.ints([[0, 3000]])
    call = kit.call(op, [tokens], [tokens + 3000], padding=2, key_range=key_range)
    plan = call.plan(key_range=key_range)
    whole, split = listings_of(plan)
    assert whole.all_splits == 1 < split.all_splits
    assert 0 < whole.listed_tokens == split.skipped_tokens == tokens - split.listed_tokens
    check_and_reuse(call, plan)


def test_a_long_tall_item_is_cut_into_pieces_and_a_tail(kit, cores):
    # A block's share is about 1000 keys.
    kv_lens = [2650, *[300] * ((1000 * cores - 2650) // 300)]
    call = kit.call(kit.op(**GROUPED), [9] * len(kv_lens), kv_lens)
    plan = call.plan()
    assert_has_pieces(plan, 0)
    check_and_reuse(call, plan)


def test_a_long_fp8_decode_is_cut_into_pieces_and_a_tail(kit, cores):
    op = kit.op(**FP8)
    # A team's share is about 500 keys.
    kv_lens = [1400, *[400] * ((500 * cores * tiles_of(op).teams - 1400) // 400)]
    call = kit.call(op, [1] * len(kv_lens), kv_lens, k_scale=0.5, v_scale=3.0)
    plan = call.plan()
    assert_has_pieces(plan, 0)
    check_and_reuse(call, plan)


@pytest.mark.parametrize("splits", [8, 9, 37])
def test_teams_and_the_last_kernel_merge_many_splits(kit, splits):
    call = kit.call(kit.op(**GROUPED), [1, 7, 4, 1], [1500, 1100, 700, 3], padding=1)
    plan = call.plan(splits=splits)
    summary = summary_of(plan)
    assert {listing.all_splits for listing in listings_of(plan)} == {splits}
    assert 0 < summary.tall_merges < summary.merges
    check_and_reuse(call, plan)


@pytest.mark.parametrize("aligned", [True, False])
def test_a_lean_plan_merges_and_clears_its_padding(kit, aligned):
    call = kit.call(kit.op(**GROUPED), [1, 0, 4, 2], [3000, 50, 1000, 2], padding=70)
    if not aligned:
        call = call.but(q=misaligned(call.q))
    plan = call.plan(max_q_len=4)
    assert plan.work.room.lean and listings_of(plan)[0].all_splits > 1
    check_and_reuse(call, plan)


def test_a_lean_plan_serves_aligned_and_unaligned_calls_in_turn(kit):
    call = kit.call(kit.op(**GROUPED), [1, 1], [2000, 70])
    plan = call.plan()
    assert plan.work.room.lean and listings_of(plan)[0].all_splits > 1
    first = call.check(plan=plan)
    call.but(k=misaligned(call.k)).check(plan=plan)
    assert_same_bits(call.run(plan=plan), first)


def test_a_lean_plan_is_right_with_more_rows_than_it_was_promised(kit):
    call = kit.call(kit.op(**GROUPED), [30, 1], [3000, 900], padding=3)
    assert listings_of(call.plan())[0].all_splits > 1
    plan = call.plan(max_q_len=1)
    assert plan.work.room.lean and listings_of(plan)[0].all_splits == 1
    check_and_reuse(call, plan)


def test_a_refreshed_plan_forgets_its_last_batch(kit):
    op = kit.op(**GROUPED)
    first = kit.call(op, [1, 60, 2], [2500, 900, 40])
    plan = first.plan()
    first.check(plan=plan)
    for q_lens, kv_lens in ([1, 1, 1], [30, 1700, 900]), ([0, 0, 0], [5, 5, 5]):
        call = kit.call(op, q_lens, kv_lens, padding=63 - sum(q_lens))
        check_and_reuse(call, call.plan(out=plan))


def test_both_queues_outlast_their_first_items(kit, cores):
    op = kit.op(**GROUPED)
    q_lens = [5] * (3 * cores) + [1] * (cores * tiles_of(op).teams + 9)
    call = kit.call(op, q_lens, [5 + r * 97 % 700 for r in range(len(q_lens))])
    plan = call.plan()
    summary = summary_of(plan)
    assert 0 < summary.tall_blocks < summary.tall_end
    assert summary.short_teams < summary.end - summary.tall_end
    check_and_reuse(call, plan)


def windowed_call(kit, paged=True):
    """Windows and lengths that end at every place of a box, with NaN on both sides."""
    op = kit.op(**WINDOWED)
    assert tiles_of(op).box
    q_lens = [(5, 70, 1, 9)[r % 4] for r in range(17)]
    kv_lens = [200 + q_len + r for r, q_len in enumerate(q_lens)]
    call = kit.call(op, q_lens, kv_lens, paged=paged)
    for r, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens, strict=True)):
        call.poison(r, range(kv_len - q_len - WINDOW + 1))
    return call


@pytest.mark.parametrize("paged", [True, False])
def test_ragged_boxes_leave_out_the_nan_beside_a_window(kit, paged):
    windowed_call(kit, paged).check()


def test_ragged_boxes_leave_out_the_nan_beside_a_key_range(kit):
    ranges = [(3, 7), (17, 250), (0, 129), (40, 40)]
    call = kit.call(kit.op(**GROUPED), [9, 60, 2, 9], [300] * 4, key_range=kit.ints(ranges))
    for r, (start, stop) in enumerate(ranges):
        call.poison(r, [*range(start), *range(stop, 300)])
    call.check()


def test_a_cache_that_the_driver_cannot_map_gives_the_same_bits(kit, monkeypatch):
    call, refused = windowed_call(kit), []
    mapped = call.check()
    # Maps are remembered by address and strides, so these must be new ones.
    k, v = (torch.stack([x] * 3, dim=1)[:, 1] for x in (call.k, call.v))
    module = "attnc.targets.cuda.driver" if kit.device.type == "cuda" else "support.emulator"
    name = "Module" if kit.device.type == "cuda" else "EmulatedModule"
    monkeypatch.setattr(f"{module}.{name}.tensor_map", lambda *args: refused.append(args) or b"")
    assert_same_bits(call.but(k=k, v=v).run(), mapped)
    assert refused


def test_long_requests_give_each_head_its_own_tiles(kit):
    op = kit.op(BLOCKS, heads=3, kv_heads=1)
    rows = tiles_of(op).rows
    q_lens = [2 * rows + 1, 2 * rows - 1, 2]
    blocks = kit.normal(3, 16, 16) > 0.5
    call = kit.call(op, q_lens, [2 * rows + 300, 2 * rows + 30, 1000], blocks=blocks)
    plan = call.plan(splits=1, blocks=blocks)
    # Three tiles for each head, where shared ones would be seven; then six shared ones.
    assert summary_of(plan).tall_end == 3 * 3 + 6
    check_and_reuse(call, plan)
    call.check(splits=3)


def mixed_call(kit, op):
    keywords = {"sinks": kit.normal(op.variant.heads)} if op.variant.inputs else {}
    q_lens, kv_lens = [1, 110, 3, 20, 0, 1], [900, 330, 70, 1300, 9, 1]
    return kit.call(op, q_lens, kv_lens, padding=2, **keywords)


def test_knobs_far_from_their_defaults(kit):
    settings = {"consumers": 2, "keys": 48, "box": 0, "team_keys": 16, "spare_team": 1}
    target = tuned(*settings.items())
    op = Kit(target, kit.device).op(SINK, **GROUPED, scale=-0.1)
    tiles = target.schedule(op.variant).on("sm_90a")
    assert (tiles.rows, tiles.keys, tiles.box, tiles.teams) == (128, 48, 0, 3)
    call = mixed_call(kit, op)
    check_and_reuse(call, call.plan())


def test_one_lane_s_late_maximum_is_not_outvoted(kit):
    """Rows of both halves of a warp each meet a key that would overflow their sums."""
    results = []
    for overlap in 0, 1:
        settings = {"consumers": 2, "keys": 64, "overlap": overlap}
        other = Kit(tuned(*settings.items()), kit.device)
        call = other.call(other.op(), [32], [400], paged=False)
        call.q[..., :2] = call.k[..., :2] = 0
        first = int(call.keywords["kv_starts"][0])
        for channel, (row, key) in enumerate([(3, 131), (28, 262)]):
            call.q[row, 0, channel] = call.k[first + key, 0, channel] = 32
        results.append(call.check(splits=1))
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("mask", "rows"),
    [
        ("causal", 192),
        ("window(2048)", 128),
        ("causal and (window(2048) or k < 4)", 192),
        ("causal and (window(128) or k < 4)", 128),
    ],
)
def test_a_third_consumer_joins_unless_a_window_is_short_or_fitted(kit, mask, rows):
    assert tiles_of(kit.op(**GROUPED, head_dim=128, mask=mask)).rows == rows


@pytest.mark.parametrize(("block", "keys"), [(32, 64), (64, 64), (128, 128), (256, 128)])
def test_a_tile_spans_few_of_a_table_s_blocks(kit, block, keys):
    mask = BLOCKS.replace("k // 64", f"k // {block}")
    assert tiles_of(kit.op(mask, **GROUPED, head_dim=128)).keys == keys


SHAPES = {
    "odd": {"heads": 6, "kv_heads": 2, "head_dim": 72, "value_dim": 40, "page": 24},
    "fp8": FP8 | {"head_dim": 80, "value_dim": 48, "page": 5},
    "window": WINDOWED,
    "narrow latent": GROUPED | {"head_dim": 96, "value_dim": 64, "latent": "true"},
    "wide": GROUPED | {"value_dim": 384},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", SHAPES)
def test_each_knob_at_the_farthest_value_that_tuning_may_try(kit, shape):
    variant = kit.op(**SHAPES[shape]).variant
    choices = resolved(PATH).choices(variant, "sm_90a")
    varied = {name: values for name, values in choices.items() if len(values) > 1}
    assert varied
    for name, values in varied.items():
        op = Kit(tuned((name, values[-1])), kit.device).op(**SHAPES[shape])
        call = mixed_call(kit, op)
        check_and_reuse(call, call.plan())
