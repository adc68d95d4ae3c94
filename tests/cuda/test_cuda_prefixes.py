"""What the planner finds in a block table, and the tiles that requests then share."""

import random

import pytest
import torch

from attnc.call import dispatch
from attnc.verify.attention import poisoned_allocations
from support.calls import SINK, Kit, assert_same_bits, misaligned
from support.prefixes import segments_of, shared_call, shared_plan

pytestmark = pytest.mark.cuda_only


@pytest.fixture
def kit(target, device):
    if dispatch.named(target).architecture(device) != "sm_90a":
        pytest.skip("only the Hopper kernel shares prefixes")
    return Kit(target, device)


@pytest.fixture(autouse=True)
def poisoned_memory():
    with poisoned_allocations():
        yield


@pytest.fixture
def n(kit):
    """Keys that are worth sharing: a GPU has more cores to fill than the emulator."""
    return 32768 if kit.device.type == "cuda" else 512


@pytest.fixture
def op(kit):
    return kit.op(heads=8, kv_heads=2)


def shuffled(requests):
    return random.Random(0).sample(requests, len(requests))


def test_nested_groups_in_any_order_beside_prompts(kit, op, n):
    system, other = ("system", n), ("other", n + 48)
    requests = [(1, 5 + 9 * r, system, (r % 2, n // 2)) for r in range(12)]
    requests += [(1, 200, system), (3, 70, system), (0, 0), (1, 300), (40, 90), (33, 33, system)]
    requests += [(9, 30, system)]
    requests += [(1 + r % 4, 4 + r, other) for r in range(7)]
    call = shared_call(kit, op, shuffled(requests), padding=3)
    plan = shared_plan(call)
    nested = (n, n + n // 2, 6)
    assert segments_of(plan) == [(0, n, 25), (0, n + 32, 16), nested, nested]
    assert_same_bits(call.run(plan=plan), call.check(plan=plan))


def test_a_group_of_more_rows_than_a_tile_has_in_one_launch(kit, op, n):
    call = shared_call(kit, op, [(4, 4 + r, ("a", n)) for r in range(14)], padding=2)
    plan = shared_plan(call, max_q_len=4)
    assert plan.work.room.lean and segments_of(plan) == [(0, n, 56)]
    assert_same_bits(call.run(plan=plan), call.check(plan=plan))


def test_nothing_is_shared_where_it_would_not_pay(kit, op, n):
    for requests in [(1, n)] * 3, [(1, n, ("a", 128))] * 2:
        call = shared_call(kit, op, requests)
        plan = shared_plan(call)
        assert segments_of(plan) == []
        assert_same_bits(call.check(plan=plan), call.run(plan=call.plan()))


@pytest.mark.exhaustive
def test_a_refresh_follows_the_table(kit, op, n):
    call = shared_call(kit, op, [(1, 20, ("a", n))] * 12)
    apart = shared_call(kit, op, [(1, 20 + n)] * 12)
    plan = shared_plan(apart)
    for each, table, count in (call, call.table, 1), (call, None, 0), (apart, apart.table, 0):
        each.plan(block_table=table, out=plan)
        assert int(plan.work.memory[12]) == count
        each.check(plan=plan)


def _parted(call, n):
    """Members, and the leader of a segment, get pages of their own in it."""
    table, spare = call.table.clone(), int(call.table[-1, n // 16])
    table[0, n // 16 + 1], table[5, 0], table[7, n // 16 - 1] = spare, spare, spare
    return call.but(table=table)


def _shorter(call, n):
    lengths = call.kv_lens.clone()
    lengths[:4] = lengths.new_tensor([n // 2, 1, n, 0])
    return call.but(kv_lens=lengths)


def _narrower(call, n):
    return call.but(table=call.table[:, :8].contiguous(), kv_lens=call.kv_lens.clamp(max=128))


def _ranged(call, n):
    ranges = [[(0, 2 * n), (7, 2 * n), (0, n - 1)][r % 3] for r in range(len(call.kv_lens))]
    return call.but(keywords={"key_range": call.table.new_tensor(ranges)})


def _leader_freed(call, n):
    table, lengths = call.table.clone(), call.kv_lens.clone()
    table[0], lengths[0] = -1, 0
    return call.but(table=table, kv_lens=lengths)


def _unpaged(call, n):
    k, v = (x.flatten(0, 1).nan_to_num() for x in (call.k, call.v))
    return call.but(k=k, v=v, table=None, keywords={"kv_starts": torch.zeros_like(call.kv_lens)})


def _other_offsets(call, n):
    offsets = call.cu_q_lens.clone()
    offsets[1] = 0
    return call.but(cu_q_lens=offsets)


def _misaligned(call, n):
    return call.but(q=misaligned(call.q))


RARER = _narrower, _ranged, _leader_freed, _unpaged, _other_offsets, _misaligned
CHANGES = _parted, _shorter, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in RARER)


@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_of_another_call_changes_no_result(kit, op, n, change):
    requests = [(5 if r in (2, 7) else 1, 40, ("a", n), (r % 2, n // 2)) for r in range(12)]
    call = shared_call(kit, op, [*requests, (1, 16 + n)])
    plan = shared_plan(call)
    assert len(segments_of(plan)) == 3
    change(call, n).check(plan=plan)
    call.check(plan=plan)


@pytest.mark.exhaustive
def test_tables_that_part_and_meet_again(kit, op, n):
    call = shared_call(kit, op, [(1, 40, ("a", n))] * 12 + [(1, 16 + n)])
    for r in range(1, 12):
        call.table[r, 9 + r] = call.table[-1, r]
    call.check(plan=shared_plan(call))


def test_a_wrong_shared_page_spoils_only_those_who_see_it(kit, op, n):
    call = shared_call(kit, op, [(1, 9, (r % 2, n)) for r in range(24)])
    plan = shared_plan(call)
    good, _ = call.check(plan=plan)
    call.table[::2, 3] = len(call.k)
    out, lse = call.run(plan=plan)
    assert out[::2].isnan().all() and lse[:, ::2].isnan().all()
    assert_same_bits(out[1::2], good[1::2])


def test_a_window_shares_what_all_still_see(kit, n):
    op = kit.op(SINK, heads=8, kv_heads=2, mask=f"window({2 * n}) or first(4)")
    requests = [(1 + r % 2, 30 + 5 * r, ("a", 3 * n)) for r in range(12)]
    call = shared_call(kit, op, requests, sinks=kit.normal(8))
    call.poison(0, range(4, n))
    call.table[:, 1 : n // 16] = -1
    plan = shared_plan(call)
    assert segments_of(plan) == [(n + 96, 3 * n, 18)]
    call.check(plan=plan)
    call.but(kv_lens=call.kv_lens - 20).check(plan=plan)


BY_REQUEST = "input slope: f32[requests]", "score = s + slope[r] * (q - k) / kv_len + 0.1 * q_len"
TREE = (
    "input tree: bool[tokens, 4]",
    "mask = causal and (k < kv_len - q_len or tree[t, k - kv_len + q_len])",
)
DRAFTS = "input is_tree: bool[requests]", "mask = causal and (not is_tree[r] or k < kv_len - q_len)"
VARIANTS = {
    "score": (BY_REQUEST, {"heads": 6, "kv_heads": 2}),
    "tree": (TREE, {"heads": 4}),
    "fp8": ((), {"heads": 4, "kv_dtype": "fp8_e4m3", "page": 1}),
    "format": ((), {"heads": 4, "head_dim": 128, "kv_dtype": "int4_groups"}),
    "wide": (("score = softcap(s, 5.0)",), {"heads": 2, "head_dim": 256, "page": 24}),
    "narrow": (("scale = -0.2",), {"heads": 2, "kv_heads": 2, "head_dim": 40, "page": 5}),
    "heads": (("mask = causal and k >= 8 * h",), {"heads": 4, "kv_heads": 2, "dtype": "f16"}),
    "latent": (
        (),
        {"heads": 4, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "latent": "true"},
    ),
    "slim": ((), {"heads": 4, "kv_heads": 1, "head_dim": 96, "value_dim": 64, "latent": "true"}),
    "runs": (("mask = causal and (k < 100000 or k % 64 < 8)",), {"heads": 4}),
    "drafts": (DRAFTS, {"heads": 16, "kv_heads": 2}),
    "llama": ((), {"heads": 8, "kv_heads": 2, "head_dim": 128, "page": 64}),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", VARIANTS)
def test_other_variants(kit, n, name):
    statements, fields = VARIANTS[name]
    op = kit.op(*statements, **fields)
    requests = [(1 + r % 3, 3 + 7 * r, ("a", n + 40), (r % 2, n // 2)) for r in range(14)]
    inputs = {"slope": kit.normal(14), "tree": kit.normal(27, 4) > 0}
    inputs["is_tree"] = inputs["slope"] > 0
    given = {each.name: inputs[each.name] for each in op.variant.declared_inputs}
    call = shared_call(kit, op, requests, v_scale=0.5, **given)
    plan = shared_plan(call)
    assert len(segments_of(plan)) == 3
    call.check(plan=plan)


@pytest.mark.exhaustive
@pytest.mark.parametrize("q_len", [1, 3], ids=["short", "tall"])
def test_a_member_s_own_keys_come_in_slices_on_both_sides(kit, n, q_len):
    op = kit.op(SINK, heads=8, mask=f"window({4 * n})")
    requests = [(q_len, own, ("a", 6 * n)) for own in [3] + [n] * 4 + [2 * n - 40] * 3]
    call = shared_call(kit, op, requests * 2, sinks=kit.normal(8))
    plan = shared_plan(call)
    assert segments_of(plan)
    call.check(plan=plan)
    call.but(table=call.table.roll(1, 1)[:, 2:], kv_lens=call.kv_lens - 16).check(plan=plan)


@pytest.mark.exhaustive
def test_a_mask_of_tables_is_applied_row_by_row_and_shared_only_if_it_shows_enough(kit, n):
    n *= 2  # a mask halves the gain
    mask = "mask = causal and shown[r, h, k // 16] and (k + q) % 7 != 0"
    op = kit.op("input shown: bool[requests, heads, _]", mask, heads=4, kv_heads=2)
    requests = [(1 + r % 2, 9 + r, ("a", n)) for r in range(30)]
    shown = kit.normal(30, 4, n // 16 + 3) > -1
    shown[3], shown[:, :, 5] = False, False
    call = shared_call(kit, op, requests, shown=shown)
    plan = shared_plan(call)
    assert segments_of(plan) == [(0, n, 45)]
    call.check(plan=plan)
    call.table[:, 5] = -1
    call.check(plan=plan)
    shown[:, :, : n // 16 - 1] = False
    assert segments_of(shared_plan(call)) == []
    call.check(plan=call.plan(block_table=call.table))


@pytest.mark.exhaustive
def test_more_members_than_the_planner_has_threads(kit, op, n):
    n = min(n, 4096)
    call = shared_call(kit, op, [(1, 1 + r % 5, (r % 3, n // 2)) for r in range(300)])
    plan = shared_plan(call)
    assert segments_of(plan) == [(0, n // 2, 100)] * 3
    call.check(plan=plan)


@pytest.mark.exhaustive
def test_requests_that_leave_a_document_one_by_one_take_a_few_levels(kit, op, n):
    n = min(n, 4096)
    steps = [(step, n // 4) for step in range(40)]
    call = shared_call(kit, op, [(1, 1, *steps[: r + 1]) for r in range(40)])
    found = segments_of(shared_plan(call))
    saved = sum((stop - start) * (tokens - 1) for start, stop, tokens in found)
    assert len(found) <= 6 and saved > 0.75 * sum(range(40)) * n / 4


def test_a_slight_gain_is_not_taken_beside_long_prompts(kit, op, n):
    decodes = [(1, 20, ("a", n))] * 12
    alone, beside = (shared_call(kit, op, decodes + [(2048, 2048 + n)] * count) for count in (0, 2))
    assert segments_of(shared_plan(alone)) and not segments_of(shared_plan(beside))
