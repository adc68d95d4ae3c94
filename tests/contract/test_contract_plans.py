"""Plans, split counts, determinism and scratch memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnc
from support.calls import SINK, assert_rows, assert_same_bits, misaligned
from support.prefixes import shared_call, shared_plan

Q_LENS, KV_LENS = [1, 20, 0, 3], [700, 20, 5, 130]
BOUNDED = SINK, "input span: i32; input kept: i32[requests]; mask = window(span) or first(kept[r])"


@pytest.fixture
def op(kit):
    return kit.op(heads=4, kv_heads=2)


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.parametrize("splits", [None, 5])
def test_the_same_arguments_give_the_same_bits(kit, op, splits):
    call = kit.call(op, Q_LENS, KV_LENS, splits=splits)
    first = call.check()
    kit.call(op, [2], [300], seed=1).run(splits=splits)
    assert_same_bits(call.run(), first)


@pytest.mark.gpu
@pytest.mark.kernels_only
def test_splits_merge_in_order_when_the_device_is_full(kit, op):
    call = kit.call(op, [1] * 40 + [200], [20000, *range(50, 2000, 50), 3000])
    first, plan = call.check(), call.plan()
    for _ in range(25):
        assert_same_bits(call.run(), first)
        assert_same_bits(call.run(plan=plan), first)


@pytest.mark.parametrize("splits", [1, 2, 3, 40])
def test_any_split_count_is_right(kit, op, splits):
    kit.call(op, [1, 3], [400, 70]).check(splits=splits)


@pytest.mark.slow("pallas", "sycl")
def test_a_prompt_whose_first_rows_see_the_most_keys(kit):
    kit.call(kit.op(mask="chunk(256)", heads=2, kv_heads=1), [100, 1], [300, 200]).check()


@pytest.mark.slow("triton", but={"options": [{}, {"max_q_len": 20}]})
@pytest.mark.parametrize("options", [{}, {"splits": 3}, {"max_q_len": 20}], ids=str)
def test_one_plan_serves_every_layer(kit, op, options):
    layers = [kit.call(op, Q_LENS, KV_LENS, padding=1, seed=layer) for layer in range(2)]
    plan = layers[0].plan(**options)
    for layer in layers:
        assert_same_bits(layer.run(plan=plan), layer.check(**options))


def test_a_plan_takes_a_table_and_checks_it(kit, op):
    call = shared_call(kit, op, [(1, 9, ("a", 48)), (2, 30), (1, 20, ("a", 48))])
    call.check(plan=shared_plan(call))
    call.check(plan=call.plan(block_table=call.table.flip(0), out=call.plan()))
    for table in call.table[1:], call.table[0], call.table.float(), call.table.tolist():
        with pytest.raises(attnc.InputError, match="`block_table`: expected"):
            call.plan(block_table=table)


@pytest.mark.gpu
def test_a_table_changes_no_bit_of_a_batch_invariant_call(kit):
    op = kit.op(heads=4, kv_heads=2, batch_invariant="true")
    call = shared_call(kit, op, [(1, 9 + r, ("a", 16384)) for r in range(24)])
    assert_same_bits(call.run(plan=shared_plan(call)), call.run())


def test_a_plan_needs_no_input_that_the_mask_ignores(kit):
    call = kit.call(kit.op(SINK), [1, 3], [300, 20])
    plan = call.plan()
    for sink in (0, 6):
        call.check(plan=plan, sinks=kit.floats([sink]))


@pytest.mark.parametrize("splits", [None, 3])
def test_a_plan_is_refreshed_in_place(kit, op, splits):
    plan = None
    for q_lens, kv_lens in [
        ([1, 1, 4], [400, 300, 9]),
        ([0, 1, 0], [0, 3, 0]),
        ([6, 0, 0], [70] * 3),
    ]:
        call = kit.call(op, q_lens, kv_lens, padding=6 - sum(q_lens))
        refreshed = call.plan(splits=splits, out=plan)
        assert plan is None or refreshed is plan
        plan = refreshed
        assert_same_bits(call.run(plan=plan), call.check(splits=splits))


def test_a_plan_follows_the_inputs_and_the_range_that_bound_the_mask(kit):
    call, plan = kit.call(kit.op(*BOUNDED), [1, 5], [300, 200], sinks=kit.floats([2])), None
    for span, kept, key_range in [(4, [0, 2], [[0, 300]] * 2), (150, [70, 1], [[9, 280], [0, 7]])]:
        bounds = {"span": kit.ints(span), "kept": kit.ints(kept), "key_range": kit.ints(key_range)}
        plan = call.plan(out=plan, **bounds)
        call.check(plan=plan, **bounds)


# Of 160 tokens and three requests.
BATCHES = {
    "decodes": ([1, 1, 1], [900, 40, 300]),
    "grown": ([1, 1, 1], [60, 1100, 0]),
    "prompt": ([150, 1, 9], [150, 700, 200]),
    "moved": ([0, 3, 150], [0, 17, 260]),
}


@pytest.mark.lengthy
@pytest.mark.slow("triton", but={"options": [{}]})
@pytest.mark.parametrize("options", [{}, {"splits": 3}, {"max_q_len": 1}], ids=str)
@pytest.mark.parametrize("planned", ["decodes", "prompt"])
@pytest.mark.emulated
def test_a_plan_from_other_lengths_is_only_a_hint(kit, op, planned, options):
    calls = {name: kit.call(op, q, kv, padding=160 - sum(q)) for name, (q, kv) in BATCHES.items()}
    plan = calls[planned].plan(**options)
    for call in calls.values():
        call.check(plan=plan)


@pytest.mark.emulated
def test_a_plan_follows_lengths_that_change_in_place(kit, op):
    call = kit.call(op, [1, 20], [700, 90])
    plan = call.plan()
    call.kv_lens.copy_(kit.ints([333, 64]))
    call.check(plan=plan)
    call.cu_q_lens.copy_(kit.ints([0, 18, 19]))
    call.check(plan=plan)


def test_a_plan_from_other_inputs_and_ranges_is_only_a_hint(kit):
    kept = kit.ints([0, 0])
    call = kit.call(kit.op(*BOUNDED), [1, 5], [900, 200], sinks=kit.floats([2]), kept=kept)
    for span, then in (800, 3), (3, 800):
        for key_range in None, kit.ints([[0, 800], [150, 190]]):
            plan = call.plan(span=span, kept=kept, key_range=key_range)
            call.check(plan=plan, span=then, key_range=kit.ints([[20, 900], [0, 199]]))


def test_a_plan_of_another_shape_is_only_a_hint(kit, op):
    kit.call(op, [1, 3], [400, 70]).check(plan=kit.call(op, [9], [300]).plan())


@pytest.mark.slow("pallas", "sycl")
def test_a_plan_changes_no_bit_of_a_batch_invariant_variant(kit):
    op = kit.op(batch_invariant="true")
    call = kit.call(op, [1, 2], [2200, 9])
    assert_same_bits(call.run(plan=kit.call(op, [2, 1], [9, 9]).plan()), call.check())


def test_two_plans_do_not_share_scratch(kit, op):
    calls = [kit.call(op, [1, 2], kv_lens) for kv_lens in ([400, 9], [20, 300])]
    plans = [call.plan(splits=3) for call in calls]
    for call, plan in zip(calls, plans, strict=True):
        call.check(plan=plan)


class Allocations(TorchDispatchMode):
    """Adds up the bytes of the tensors that torch makes."""

    bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        is_new = not (function.is_view or function._schema.is_mutable)
        if is_new and isinstance(result, torch.Tensor):
            self.bytes += result.nbytes
        return result


def test_new_memory_is_counted_and_poisoned(device):
    """The other tests would pass too easily if either of these stopped working."""
    with Allocations() as allocations:
        scratch = torch.empty(5, device=device).view(1, 5).new_empty(3)
    assert allocations.bytes == 4 * (5 + 3)
    assert scratch.isnan().all()


def scratch_of(call, **keywords):
    out = call.new_out()
    call.op(*call.arguments, out=out, **keywords)
    with Allocations() as allocations:
        call.op(*call.arguments, out=out, **keywords)
    return allocations.bytes


def on_one_page(kit, op, q_len, kv_len):
    """A context of any length, at the cost of one page whose values are all 1."""
    call = kit.call(op, [q_len], [16], values=lambda r, k, g: 1)
    return call.but(kv_lens=kit.ints([kv_len]), table=call.table[:, :1].repeat(1, kv_len // 16))


@pytest.mark.slow("pallas")
@pytest.mark.kernels_only
def test_scratch_does_not_grow_with_the_context(kit):
    op = kit.op(mask="window(20)")
    short, long = (on_one_page(kit, op, 70, kv_len) for kv_len in (1 << 10, 1 << 22))
    assert scratch_of(long) == scratch_of(short)
    assert_rows(long.run(), [1] * 70)


@pytest.mark.kernels_only
def test_a_plan_for_a_long_prompt_is_smaller_than_its_output(kit, op):
    def plan_bytes(tokens):
        lengths = kit.ints([0, tokens]), kit.ints([1 << 22])
        with Allocations() as allocations:
            op.plan(*lengths, tokens=tokens)
        return allocations.bytes

    extra_tokens, output_row = 1 << 13, 4 * 64 * 2
    assert plan_bytes(2 * extra_tokens) - plan_bytes(extra_tokens) < extra_tokens * output_row


@pytest.mark.gpu
@pytest.mark.kernels_only
def test_a_long_prefill_needs_little_more_scratch_than_a_short_one(kit, op):
    """A bit for each pair of a token and a key would come to 512 MiB."""
    short, long = on_one_page(kit, op, 1 << 10, 1 << 10), on_one_page(kit, op, 1 << 15, 1 << 17)
    assert scratch_of(long) <= scratch_of(short) + (64 << 20)


@pytest.mark.slow("pallas")
@pytest.mark.kernels_only
def test_an_awkward_cache_is_not_copied(kit, op):
    call = kit.call(op, [1], [20])
    small, large = (
        call.but(k=misaligned(call.k.repeat(n, 1, 1, 1)), v=misaligned(call.v.repeat(n, 1, 1, 1)))
        for n in (1, 100)
    )
    assert scratch_of(large) == scratch_of(small)
