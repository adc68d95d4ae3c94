"""Our sparse attention beside FlashMLA's kernels, on the same cache and picks."""

import pytest
import torch

import attnc
from attnc.bench.problem import make_problem
from attnc.bench.rivals import find_rivals
from attnc.bench.run import RIVAL_ERROR
from attnc.bench.suite import Batch


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_ds_mla"])
@pytest.mark.parametrize("ours", ["triton", "cuda"])
def test_flashmla_s_sparse_kernels_agree(ours, kv_dtype, device):
    try:
        (rival,) = find_rivals(["flashmla"])
        theirs = rival.load()
    except ImportError as missing:
        pytest.skip(f"needs vLLM: {missing}")
    op = attnc.load("deepseek_v32_sparse", target=ours, kv_dtype=kv_dtype)
    problem = make_problem(op.variant, Batch((2, 2, 2), (100, 2049, 9000)), device)
    if kv_dtype == "fp8_ds_mla":
        # FlashMLA rounds a record's scales to bf16, so give it ones that lose nothing by that.
        scales = problem.k_cache.view(torch.uint8)[..., 512:528]
        scales.unflatten(-1, (-1, 4))[..., :2] = 0
    out, lse = op(*problem.arguments, return_lse=True, **problem.inputs)

    q, cache, slots, scale = problem.q, problem.k_cache, problem.picked_slots(), problem.scale()
    if kv_dtype == "bf16":
        expected, _, their_lse = theirs.flash_mla_sparse_fwd(
            q, cache.flatten(0, 1), slots[:, None], scale
        )
    else:
        options = {"softmax_scale": scale, "is_fp8_kvcache": True, "indices": slots[:, None]}
        schedule, _ = theirs.get_mla_metadata()
        expected, their_lse = theirs.flash_mla_with_kvcache(
            q[:, None], cache, None, None, 512, schedule, **options
        )
    expected = expected.view_as(out).float()
    assert ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max() <= RIVAL_ERROR
    torch.testing.assert_close(lse.T, their_lse.view(len(q), -1), rtol=0, atol=RIVAL_ERROR)
