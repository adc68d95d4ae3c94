"""A call never waits for the device, and a captured graph follows changes made in place."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnc
from support.calls import NAN, SINK, assert_rows, assert_same_bits
from support.prefixes import shared_call, shared_plan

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


@pytest.mark.parametrize("planning", ["by the call", "captured", "outside the graph", "never"])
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
        if planning == "never":
            static.check(replay())
        else:
            assert_same_bits(replay(), static.check())


@pytest.mark.parametrize("planning", ["captured", "outside the graph", "never"])
def test_a_replay_follows_the_prefixes_that_requests_share(kit, planning):
    op, n = kit.op(heads=8, kv_heads=2), 8192
    batches = [
        shared_call(kit, op, [(1, 40 + r, *path(r)) for r in range(32)], seed=seed)
        for seed, path in enumerate(
            [
                lambda r: [("a", n)],
                lambda r: [(r, n)],
                lambda r: [(r % 2, n // 2), (r % 4, n // 2)],
                lambda r: [("a", 100)],
            ]
        )
    ]
    static = with_room(batches[0], pages=18000, columns=600)
    plan = shared_plan(static)

    def step():
        return static.run(plan=shared_plan(static, out=plan) if planning == "captured" else plan)

    replay = captured(step)
    for call in batches:
        overwrite(static, call)
        if planning == "outside the graph":
            shared_plan(static, out=plan)
        call.check(replay())


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_compiled_layer_takes_a_plan_of_shared_prefixes(kit, mode):
    op = kit.op(heads=8, kv_heads=2)
    call = shared_call(kit, op, [(1, 40 + r, ("a", 8192)) for r in range(32)])
    plan = shared_plan(call)
    layer = torch.compile(lambda *x: op(*x, plan=plan) * 2, fullgraph=True, mode=mode)
    for _ in range(3):
        assert_same_bits(layer(*call.arguments).clone(), call.check(plan=plan)[0] * 2)


def test_a_plan_that_is_made_in_a_capture(kit):
    call = kit.call(kit.op(heads=4, kv_heads=2), [1, 1, 150], [3000, 70, 400])
    replay = captured(lambda: call.run(plan=call.plan()))
    for _ in range(3):
        assert_same_bits(replay(), call.check())


def layers_of(kit, count, q_lens):
    """Calls that split, and that claim items from both queues."""
    op, kv_lens = kit.op(heads=8, kv_heads=2), [20000, *range(300, 300 + 7 * (len(q_lens) - 1), 7)]
    return [kit.call(op, q_lens, kv_lens, seed=seed) for seed in range(count)]


MIXES = pytest.mark.parametrize("q_lens", [[1, 1], [1] * 300 + [40] * 100], ids=len)


@MIXES
@pytest.mark.parametrize("graphs", [False, True])
def test_streams_share_a_plan(kit, q_lens, graphs):
    layers = layers_of(kit, 10, q_lens)
    plan = layers[0].plan()
    expected = [layer.run() for layer in layers]
    steps = [partial(layer.run, plan=plan) for layer in layers]
    steps = list(map(captured, steps)) if graphs else steps
    streams = [torch.cuda.Stream() for _ in layers]
    for _ in range(8):
        torch.cuda.synchronize()
        results = []
        for stream, step in zip(streams, steps, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1_000_000)
                results.append(step())
        torch.cuda.synchronize()
        for result, right in zip(results, expected, strict=True):
            assert_same_bits(result, right)


def test_a_stream_waits_for_a_plan_that_another_is_making(kit):
    (call,) = layers_of(kit, 1, [1, 1])
    expected = call.run()
    torch.cuda._sleep(100_000_000)
    plan = call.plan()
    with torch.cuda.stream(torch.cuda.Stream()):
        result = call.run(plan=plan)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@MIXES
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_share_and_refresh_a_plan(kit, q_lens, own_streams):
    calls = [layers_of(kit, 1, each)[0] for each in (q_lens, q_lens[::-1])]
    calls.append(calls[0].but(kv_lens=calls[0].kv_lens // 2 + 40))
    plan = calls[0].plan()
    torch.cuda.synchronize()

    def work(call):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return [call.run(plan=call.plan(out=plan) if n % 3 else plan)[0] for n in range(30)]

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(work, calls))
    torch.cuda.synchronize()
    for call, outs in zip(calls, results, strict=True):
        right = call.run()[0]
        for out in outs:
            torch.testing.assert_close(out, right, rtol=2**-6, atol=2**-7)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("planned", [False, True])
def test_inductor(kit, mode, planned):
    op = kit.op(SINK, "let span = 100", mask="window(span)")
    call = kit.call(op, [1, 20], [300, 20], sinks=kit.floats([1]))
    plan = call.plan() if planned else None
    torch.compiler.reset()

    @torch.compile(fullgraph=True, mode=mode)
    def layer(q, kv_lens):
        arguments = call.but(q=q + 0, kv_lens=kv_lens).arguments
        return op(*arguments, plan=plan, **call.keywords) * 2

    for kv_len in 300, 200, 31, 290:
        step = call.but(kv_lens=kit.ints([kv_len, 20]))
        assert_same_bits(layer(step.q, step.kv_lens).clone(), step.check(plan=plan)[0] * 2)


TRAINERS = {
    "captured": lambda layer: layer,
    "checkpointed": lambda layer: partial(checkpoint, layer, use_reentrant=False),
    "autocast": lambda layer: torch.autocast("cuda", torch.float16)(layer),
    "inductor": partial(torch.compile, fullgraph=True),
    "reduce-overhead": partial(torch.compile, fullgraph=True, mode="reduce-overhead"),
}


@pytest.mark.usefixtures("has_backward")
@pytest.mark.parametrize("how", TRAINERS)
def test_a_training_step_follows_its_documents(kit, how):
    op = kit.op(SINK, "input doc: i32[requests, _]", mask="causal and doc[r, q] == doc[r, k]")
    variant, positions = op.variant, torch.arange(700, device=kit.device)
    heads = [variant.heads, variant.kv_heads, variant.kv_heads]
    x = kit.normal(2, len(positions), sum(heads), variant.head_dim, dtype=torch.bfloat16)
    leaves = x.requires_grad_(), kit.normal(variant.heads).float().requires_grad_()
    doc = torch.zeros(2, len(positions), dtype=torch.int32, device=kit.device)
    torch.compiler.reset()

    def layer(x, sinks):
        return op.dense(*(x * 2).transpose(1, 2).split(heads, 1), sinks=sinks, doc=doc) * 2

    def step(run):
        out = run(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    wrapped = partial(step, TRAINERS[how](layer))
    wrapped = captured(wrapped) if how == "captured" else wrapped
    for length in 700, 90, 333, 17:
        doc.copy_(positions // length)
        got = tuple(each.clone() for each in wrapped())
        assert all(each.isfinite().all() and each.any() for each in got)
        assert_same_bits(got, step(layer))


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
