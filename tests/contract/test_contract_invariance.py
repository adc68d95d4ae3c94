"""With `batch_invariant = true`, a row's bits do not depend on the other requests."""

import pytest
import torch

from support.calls import assert_same_bits


def first_request(call, **keywords):
    out, lse = call.run(**keywords)
    rows = int(call.cu_q_lens[1])
    return out[:rows], lse[:, :rows].contiguous()


def assert_invariant(kit, op, request, companies):
    alone = kit.call(op, *zip(request, strict=True))
    expected = first_request(alone)
    alone.check()
    assert_same_bits(first_request(alone, max_q_len=request[0]), expected)
    for company in companies:
        call = kit.call(op, *zip(request, *company, strict=True), padding=len(company))
        assert_same_bits(first_request(call), expected)


@pytest.mark.slow("pallas")
@pytest.mark.kernels_only
@pytest.mark.parametrize("request_", [(1, 2200), (12, 1100)], ids=["decode", "chunk"])
def test_a_row_keeps_its_bits_in_any_company(kit, request_):
    op = kit.op(heads=7, kv_heads=1, batch_invariant="true")
    assert_invariant(kit, op, request_, [[(10, 10)], [(1, 1500), (3, 1500), (0, 4)]])


@pytest.mark.emulated("sm_90a", only={"mask": ["window(150)"]})
@pytest.mark.kernels_only
@pytest.mark.parametrize("mask", ["causal", "window(150)"])
def test_with_one_split_a_row_keeps_its_bits_wherever_its_prompt_is_cut(kit, mask):
    op = kit.op(heads=4, kv_heads=1, head_dim=64, mask=mask, batch_invariant="true")
    if op.target not in ("cuda", "triton"):
        pytest.skip("this target does not promise it")
    if op.target == "triton" and torch.device(kit.device).type == "cpu":
        pytest.skip("the interpreter's products round a row by its place in the tile")
    whole = kit.call(op, [70], [400])
    out, lse = whole.check(splits=1)
    for first, stop in (0, 1), (1, 4), (4, 45), (45, 69), (69, 70):
        lengths = {"cu_q_lens": whole.cu_q_lens // 70 * (stop - first)}
        chunk = whole.but(q=whole.q[first:stop], kv_lens=whole.kv_lens - 70 + stop, **lengths)
        assert_same_bits(chunk.run(splits=1), (out[first:stop], lse[:, first:stop].contiguous()))


def listing(kit):
    return kit.op("input picks: i32[tokens, _]", head_dim=16, keys="picks", batch_invariant="true")


@pytest.mark.slow("pallas")
@pytest.mark.emulated("sm_80")
@pytest.mark.kernels_only
def test_holes_that_pad_a_list_change_no_bit(kit):
    picks = torch.randperm(3200, generator=torch.Generator().manual_seed(0))[None, :500]
    picks = picks.int().to(kit.device)
    call = kit.call(listing(kit), [1], [3200])
    padded = torch.nn.functional.pad(picks, (0, 700), value=-1)
    assert_same_bits(call.run(picks=padded), call.check(picks=picks))


@pytest.mark.slow("pallas")
@pytest.mark.emulated("sm_80")
@pytest.mark.kernels_only
def test_scratch_holds_every_request_s_most_splits(kit):
    """Under a forced count it always has room, so equal bits show that no request ran out."""
    picks = torch.randint(8000, (9, 300), generator=torch.Generator().manual_seed(0))
    call = kit.call(listing(kit), [4, 4, 1], [8200] * 3, picks=picks.int().to(kit.device))
    assert_same_bits(call.run(), call.run(splits=8))


@pytest.mark.slow("sycl")
@pytest.mark.gpu(or_sycl=True)
@pytest.mark.kernels_only
@pytest.mark.parametrize("request_", [(1, 19802), (4, 5000), (700, 3000)], ids=str)
def test_a_row_keeps_its_bits_in_a_large_batch(kit, request_):
    op = kit.op(heads=14, kv_heads=2, batch_invariant="true")
    companies = [(9, 9)], [(10, 10)], [(1, 4000)] * 200, [(2000, 2000), (1, 60000)]
    assert_invariant(kit, op, request_, companies)
