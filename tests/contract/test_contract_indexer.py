"""An indexer picks exactly the best visible keys, and sparse attention reads them."""

import struct

import pytest
import torch

from support.calls import INF, NAN, assert_same_bits, assert_verifies, guarded

RELU = "input weight: f32[tokens, heads]; score = weight[t, h] * max(s, 0)"

INDEXERS = {
    "deepseek": f"heads = 16; head_dim = 64; page = 16; top = 40; kv_dtype = fp8_ds_index; {RELU}",
    "windowed": "heads = 3; head_dim = 24; page = 1; top = 5; dtype = f32;"
    "mask = window(100) or first(3); score = tanh(s) * (h + 1) + 0.01 * (k % 3)",
    "many_heads": f"heads = 80; head_dim = 96; page = 48; top = 150; dtype = f16; {RELU}",
    "by_table": "heads = 1; head_dim = 576; top = 1; kv_dtype = fp8_e4m3; input scaled: f32;"
    "input seen: bool[tokens, _]; scale = scaled; mask = seen[t, k // 16]",
}


@pytest.mark.slow("pallas")
@pytest.mark.slow("sycl", but={"name": ["windowed"]})
@pytest.mark.slow("triton", but={"name": ["deepseek"]})
@pytest.mark.emulated("sm_80", only={"name": ["deepseek", "windowed"]})
@pytest.mark.parametrize("name", INDEXERS)
@pytest.mark.lengthy
def test_an_indexer_verifies(name, target, device):
    assert_verifies(f"indexer a {{ {INDEXERS[name]} }}", target, device)


def by_position(kit):
    """The sum of key `k` is `sums[k]`, whatever the cache holds."""
    return kit.op("input sums: f32[_]", kind="indexer", top=4, score="sums[k]")


@pytest.mark.emulated("sm_80")
@pytest.mark.parametrize(
    ("sums", "expected"),
    [
        ([1, 9, 2, 8, 3, 7, 4, 6], [1, 3, 5, 7]),
        ([5, 5, 5, 5, 5, 5, 9, 5], [0, 1, 2, 6]),
        ([-1, -0.0, 0.0, -0.0, 0.0, -0.0, 0.0, -2], [1, 2, 3, 4]),
        ([-9, -1, -8, -2, -7, -3, -3e38, -4], [1, 3, 5, 7]),
        ([1, 1 + 2**-23, 1, 1 + 2**-22, 1 - 2**-24, 1, 1 + 2**-23, INF], [1, 3, 6, 7]),
        ([-INF, NAN, 3, -INF, -NAN, -3e38, -INF, -INF], [2, 5, -1, -1]),
    ],
    ids=["distinct", "ties", "signed zeros", "negative", "last bits", "hidden"],
)
def test_picks_are_exact_and_in_rising_order(kit, sums, expected):
    picks = kit.call(by_position(kit), [1], [8]).index(sums=kit.floats(sums))
    assert picks.dtype is torch.int32 and picks.tolist() == [expected]


def test_rows_that_see_few_keys_and_padding_end_in_minus_one(kit):
    call = kit.call(by_position(kit), [3, 0, 1, 2], [3, 5, 0, 1], padding=1)
    none = [-1] * 4
    expected = [[0, -1, -1, -1], [0, 1, -1, -1], [0, 1, 2, -1], none, none, [0, -1, -1, -1], none]
    assert call.index(sums=kit.floats([0.0] * 8)).tolist() == expected


@pytest.mark.slow("pallas")
def test_a_tie_across_a_long_context_goes_to_the_lower_positions(kit):
    sums = torch.zeros(4500, device=kit.device)
    sums[[700, 2047, 2048, 4200, 4300]] = 1
    sums[4499] = 2
    assert kit.call(by_position(kit), [1], [4500]).index(sums=sums).tolist() == [
        [700, 2047, 2048, 4499]
    ]


@pytest.mark.slow("pallas")
def test_rows_are_right_when_a_wide_table_forces_slices(kit):
    call = kit.call(by_position(kit), [5, 1, 6], [40, 70, 9], sums=kit.normal(70), padding=1)
    wide = torch.nn.functional.pad(call.table, (0, 2**19), value=-1)
    if "pallas" in str(kit.target):
        wide = wide[:, :4096]  # a table must fit a TPU's scalar memory
    assert_same_bits(call.but(table=wide).index(), call.check_index())


@pytest.mark.emulated("sm_80")
@pytest.mark.parametrize("fault", ["page", "length", "negative length", "rows"])
def test_wrong_metadata_spoils_only_its_request(kit, fault):
    call = kit.call(by_position(kit), [2, 1], [40, 33], sums=kit.normal(64))
    expected = call.check_index()
    table, kv_lens, cu_q_lens = call.table.clone(), call.kv_lens.clone(), call.cu_q_lens.clone()
    if fault == "page":
        table[1, :2] = kit.ints([2**31 - 1, -(2**31)])
    elif fault == "rows":
        cu_q_lens[2] = 2**31 - 1
    else:
        kv_lens[1] = 2**31 - 1 if fault == "length" else -7
    out, assert_intact = guarded(torch.zeros_like(expected), 77)
    call.but(table=table, kv_lens=kv_lens, cu_q_lens=cu_q_lens).index(out=out)
    assert_intact()
    assert_same_bits(out[:2], expected[:2])


def test_the_index_cache_has_deepseek_s_bytes(kit):
    op = kit.op(RELU, kind="indexer", heads=16, page=16, top=40, kv_dtype="fp8_ds_index")
    cache = torch.full((2, 16, 68), 0x55, dtype=torch.uint8, device=kit.device)
    k = torch.zeros(1, 64, dtype=torch.bfloat16, device=kit.device)
    k[0, :3] = kit.floats([896, -2, 3])
    assert op.append(k, None, cache, None, kit.ints([19]))[0] is cache

    expected = bytearray([0x55] * 16 * 68)
    expected[3 * 64 : 4 * 64] = bytes([0x7E, 0xB8, 0x3C]) + bytes(61)  # 448, -1 and 1.5
    expected[16 * 64 + 3 * 4 : 16 * 64 + 4 * 4] = struct.pack("<f", 2.0)
    assert bytes(cache[1].flatten().tolist()) == expected
    assert (cache[0] == 0x55).all()


def pipeline(kit, page):
    indexer = kit.op(RELU, kind="indexer", heads=16, page=page, top=40, kv_dtype="fp8_ds_index")
    attention = kit.op(
        "input picks: i32[tokens, 40]",
        **{"heads": 4, "kv_heads": 1, "head_dim": 96, "value_dim": 64, "latent": "true"},
        page=page,
        keys="picks",
    )
    return indexer, attention


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.lengthy
@pytest.mark.parametrize("page", [1, 16, 64])
def test_indexer_then_attention(kit, page):
    indexer, attention = pipeline(kit, page)
    # A prefill over a cached prefix, a decode, and two contexts shorter than `top`.
    lengths = [5, 1, 1, 3], [131, 200, 17, 3]
    picks = kit.call(indexer, *lengths).check_index(weight=kit.normal(10, 16))
    assert (picks >= 0).sum(1).tolist() == [40] * 6 + [17, 1, 2, 3]
    kit.call(attention, *lengths).check(picks=picks)


@pytest.mark.gpu
@pytest.mark.kernels_only
def test_the_pipeline_replays_from_one_graph(kit):
    indexer, attention = pipeline(kit, 16)
    weight = kit.normal(10, 16)
    batches = ([1] * 3 + [7], [900, 17, 300, 500]), ([6, 0, 1, 1], [6, 9, 800, 41])

    def calls(q_lens, kv_lens, seed):
        options = {"padding": 10 - sum(q_lens), "seed": seed}
        return [kit.call(op, q_lens, kv_lens, **options) for op in (indexer, attention)]

    def step(index, attend):
        picks = index.index(weight=weight)
        return picks, attend.run(picks=picks)

    held = calls(*batches[0], seed=0)
    step(*held)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        picks, result = step(*held)
    for seed, batch in enumerate(reversed(batches)):
        for old, new in zip(held, calls(*batch, seed=seed + 1), strict=True):
            for buffer, value in zip(old.arguments, new.arguments, strict=True):
                if buffer is not None:
                    buffer[tuple(map(slice, value.shape))] = value
        graph.replay()
        held[0].check_index(picks, weight=weight)
        held[1].check(result, picks=picks)


@pytest.mark.gpu
@pytest.mark.kernels_only
def test_scratch_does_not_grow_with_tokens_times_context(kit):
    call = kit.call(pipeline(kit, 64)[0], [8192], [131072], weight=kit.normal(8192, 16))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    picks = call.index()
    assert torch.cuda.max_memory_allocated() - before < 8192 * 131072 * 4 // 8
    last = call.but(q=call.q[-3:], cu_q_lens=kit.ints([0, 3]))
    last.check_index(picks[-3:], weight=call.keywords["weight"][-3:])


@pytest.mark.gpu(or_sycl=True)
@pytest.mark.kernels_only
def test_an_index_cache_over_4_gib(kit):
    call = kit.call(pipeline(kit, 16)[0], [1], [100], weight=kit.normal(1, 16))
    stride = 2**30
    # Unlike `torch.empty` in these tests, a bare storage is not filled, so a CPU never maps it.
    storage = torch.UntypedStorage(len(call.k) * stride, device=kit.device)
    far = call.k.new_empty(0).set_(storage)
    cache = far.as_strided(call.k.shape, (stride, *call.k.stride()[1:])).copy_(call.k)
    assert_same_bits(call.but(k=cache).index(), call.check_index())
