"""A call never waits for the device, and a captured graph follows changes made in place."""

import pytest
import torch

import attnc
from support.calls import NAN, SINK, assert_rows, assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.kernels_only]


def captured(step):
    """A function that replays `step` over NaN, and returns its results."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        for result in results:
            result.fill_(NAN)
        graph.replay()
        return results

    return replay


def with_room(call, pages, columns):
    """The call, with a cache and a table of fixed sizes."""
    k, v = (cache.new_full((pages, *cache.shape[1:]), NAN) for cache in (call.k, call.v))
    table = call.table.new_full((len(call.table), columns), -1)
    k[: len(call.k)], v[: len(call.v)], table[:, : call.table.shape[1]] = call.k, call.v, call.table
    return call.but(k=k, v=v, table=table)


def overwrite(static, call):
    call = with_room(call, len(static.k), static.table.shape[1])
    for kept, new in zip(static.arguments, call.arguments, strict=True):
        kept.copy_(new)


def test_a_replay_finds_the_new_chunk(kit):
    op = kit.op(mask="chunk(16)")
    static = with_room(kit.ramp(op, [1], [1]), pages=8, columns=4)
    replay = captured(static.run)
    overwrite(static, kit.ramp(op, [1], [19], seed=1))
    assert_rows(replay(), [17])


@pytest.mark.parametrize("max_q_len", [None, 1])
def test_a_replay_splits_a_context_that_has_grown(kit, max_q_len):
    op = kit.op()
    static = with_room(kit.call(op, [1], [1], max_q_len=max_q_len), pages=300, columns=300)
    replay = captured(static.run)
    for kv_len in (4097, 2, 0, 1000):
        overwrite(static, kit.call(op, [1], [kv_len], seed=kv_len))
        assert_same_bits(replay(), static.check())


STEPS = [
    ([1, 1, 1], [1, 1, 1]),
    ([150, 1, 9], [150, 3000, 400]),
    ([0, 1, 0], [0, 17, 50]),
    ([1, 1, 100], [2000, 2000, 600]),
]


@pytest.mark.parametrize("planning", ["by the call", "captured", "outside the graph"])
def test_a_replay_follows_the_shape_of_the_batch(kit, planning):
    op = kit.op(heads=4, kv_heads=2)
    steps = [kit.call(op, q, kv, padding=160 - sum(q), seed=sum(q)) for q, kv in STEPS]
    static = with_room(steps[0], pages=400, columns=200)
    static = static.but(q=static.q.clone())
    plan = None if planning == "by the call" else static.plan()

    def two_layers():
        if planning == "captured":
            static.plan(out=plan)
        static.run(plan=plan)
        return static.run(plan=plan)

    replay = captured(two_layers)
    for step in steps[1:]:
        overwrite(static, step)
        if planning == "outside the graph":
            static.plan(out=plan)
        assert_same_bits(replay(), static.check())


def test_a_replay_reads_scalars_that_are_tensors(kit):
    op = kit.op("input span: i32; input kept: i32[requests]", mask="window(span) or first(kept[r])")
    values = {"span": kit.ints(1), "kept": kit.ints([0]), "key_range": kit.ints([[0, 1]])}
    values["v_scale"] = kit.floats(1)
    call = kit.call(op, [3], [900], **values)
    replay = captured(call.run)
    for name, value in {"span": 500, "kept": 7, "v_scale": 0.5}.items():
        values[name].fill_(value)
    values["key_range"].copy_(kit.ints([[2, 890]]))
    assert_same_bits(replay(), call.check())


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_operation_waits_for_the_device(kit):
    op = kit.op(SINK)
    call = kit.call(op, [1, 20], [300, 20], sinks=kit.floats([1]))
    rows, slots = kit.normal(1, 1, 64, dtype=torch.bfloat16), kit.ints([0])

    def step():
        op.append(rows, rows, call.k, call.v, slots, k_scale=2.0)
        planned = call.run(plan=call.plan(), k_scale=2.0)
        attnc.to_slots(slots[None], slots, call.table, 16, target=kit.target)
        return attnc.merge_states(*planned, *call.run(), target=kit.target)

    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(eager, expected)
    assert_same_bits(captured(step)(), expected)


def test_a_call_runs_on_the_current_stream(kit):
    call = kit.call(kit.op(), [1, 20], [300, 20])
    expected, late_q = call.check(), torch.full_like(call.q, NAN)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on another stream would run during the sleep, and read NaN.
        torch.cuda._sleep(100_000_000)
        result = call.but(q=late_q.copy_(call.q)).run()
    torch.cuda.synchronize()
    assert_same_bits(result, expected)
