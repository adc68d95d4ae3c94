"""Offsets past 32 bits, and batches past a grid axis's 65535."""

import pytest
import torch

import attnc
from support.calls import NAN, assert_rows, assert_same_bits


def untouched(kit, shape):
    if kit.target == "pallas":
        pytest.skip("JAX would copy gigabytes; a TPU kernel indexes slots, and forms no address")
    return kit.untouched(shape)


@pytest.fixture(autouse=True)
def release_device_memory():
    """Other workers share the device."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64], ids=str)
def test_a_page_whose_offset_needs_64_bits(kit, slot_dtype):
    op = kit.op(heads=8, head_dim=128)
    near = kit.call(op, [1], [1])
    k, v = (cache[near.table[0, 0], :1] for cache in (near.k, near.v))
    # V starts one page after K, in one buffer of 4 GiB.
    pages = untouched(kit, (131075, 16, 8, 128))
    far = near.but(k=pages[:-1:2], v=pages[1::2], table=kit.ints([[65536]]))
    assert far.k.stride(0) * 65536 == 2**31

    op.append(k, v, far.k, far.v, kit.ints([65536 * 16], slot_dtype))
    assert_same_bits((pages[131072, :1], pages[131073, :1]), (k, v))
    result = far.run()
    assert_same_bits(result[0], v)
    assert_same_bits(result, near.run())


@pytest.mark.slow("sycl")
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "listed keys"])
def test_a_far_page_of_wide_latent_rows(kit, sparse):
    fields = {"heads": 2, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "page": 480}
    statements = ["input picks: i32[tokens, 2]; keys = picks"] if sparse else []
    op = kit.op(*statements, latent="true", **fields)
    near = kit.call(op, [1], [3], **({"picks": kit.ints([[2, 0]])} if sparse else {}))
    cache = untouched(kit, (7770, 480, 1, 576))
    op.append(near.k[near.table[0, 0], :3], None, cache, None, 7769 * 480 + kit.ints([0, 1, 2]))
    assert_same_bits(near.but(k=cache, table=kit.ints([[7769]])).run(), near.check())


def test_an_unpaged_row_whose_offset_needs_64_bits(kit):
    near = kit.call(kit.op(heads=8, head_dim=128), [1], [2], paged=False)
    start, rows = 2**20, untouched(kit, (2**20 + 2, 2, 8, 128))
    rows[start:, 0], rows[start:, 1] = near.k[1:3], near.v[1:3]
    result = near.but(k=rows[:, 0], v=rows[:, 1]).run(kv_starts=kit.ints([start]))
    assert_same_bits(result, near.check())


def test_a_row_of_q_and_out_whose_offset_needs_64_bits(kit):
    call = kit.call(kit.op(), [1, 2], [20, 40])
    rows = untouched(kit, (2**31 + 128,))
    q, out = (rows.as_strided((3, 1, 64), (2**30, 64, 1), offset) for offset in (0, 64))
    out.fill_(NAN)
    assert_same_bits(call.but(q=q.copy_(call.q)).run(out=out), call.check())


@pytest.mark.gpu
@pytest.mark.kernels_only
def test_the_last_of_131073_tokens(kit):
    op = kit.op(heads=128, kv_heads=8, head_dim=128)
    alone = kit.call(op, [1], [128])
    q = untouched(kit, (131073, 128, 128))
    q[-1:] = alone.q
    batch = alone.but(
        q=q,
        cu_q_lens=kit.ints([*range(0, 131073, 128), 131073]),
        kv_lens=alone.kv_lens.repeat(1025),
        table=alone.table.repeat(1025, 1),
    )
    out, lse = batch.run()
    alone.check((out[-1:], lse[:, -1:]))
    assert out.amax().isfinite() and lse.isfinite().all()


@pytest.mark.gpu(or_sycl=True)
@pytest.mark.kernels_only
@pytest.mark.parametrize(("requests", "heads"), [(65536, 1), (70000, 1), (8192, 8)])
@pytest.mark.parametrize("max_q_len", [None, 1])
def test_more_requests_than_a_grid_axis_holds(kit, requests, heads, max_q_len):
    op = kit.op() if heads == 1 else kit.op(heads=8, head_dim=128)
    one = kit.call(op, [1], [1], values=lambda r, k, g: 3)
    batch = one.but(
        q=one.q.repeat(requests, 1, 1),
        cu_q_lens=kit.ints(range(requests + 1)),
        kv_lens=one.kv_lens.repeat(requests),
        table=one.table.repeat(requests, 1),
    )
    assert_rows(batch.run(max_q_len=max_q_len), [3] * requests, [0] * requests)


def test_a_few_rows_among_thousands_of_empty_requests(kit):
    q_lens, kv_lens = [0] * 2500, [0] * 2500
    for r in (0, 1023, 1024, 2499):
        q_lens[r], kv_lens[r] = 1, 1
    call = kit.call(kit.op(), q_lens, kv_lens, values=lambda r, k, g: r % 100)
    assert_rows(call.run(), [0, 23, 24, 99], [0] * 4)


@pytest.mark.gpu(or_sycl=True)
@pytest.mark.kernels_only
def test_the_shared_operations_on_more_rows_than_a_grid_axis_holds(kit):
    rows = 70000
    slots = torch.arange(rows, dtype=torch.int32, device=kit.device)
    table = kit.ints([range(rows // 16)])
    found = attnc.to_slots(slots[:, None], torch.zeros_like(slots), table, 16, target=kit.target)
    assert torch.equal(found[:, 0], slots)

    k = kit.normal(rows, 1, 64, dtype=torch.bfloat16)
    k_cache, v_cache = k.new_full((2, rows // 16, 16, 1, 64), NAN)
    kit.op().append(k, k, k_cache, v_cache, slots)
    assert_same_bits((k_cache.flatten(0, 1), v_cache.flatten(0, 1)), (k, k))

    lse = torch.zeros(1, rows, device=kit.device)
    out, _ = attnc.merge_states(k, lse, k, lse, target=kit.target)
    assert_same_bits(out, k)
