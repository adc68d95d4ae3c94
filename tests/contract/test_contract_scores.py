"""Scores from papers, and logits so large that f32 drops the logarithm of a count beside them."""

import pytest
import torch

from support.calls import SINK, assert_rows
from support.scores import SCORES

F32 = torch.finfo(torch.float32)
each_path = pytest.mark.parametrize(
    ("dtype", "q_len", "splits"),
    [("f32", 1, None), ("f32", 1, 2), ("bf16", 1, 1), ("bf16", 1, 3), ("bf16", 70, 3)],
)


def assert_mean(out, mean):
    assert (out.float() - mean).abs().max() <= mean * max(torch.finfo(out.dtype).eps, 1e-4)


def thirds(r, k, g):
    """Exact in bf16, with a mean of 1 over 600 keys that a wrong weight of a split would move."""
    return k // 200


@pytest.mark.slow("pallas", "sycl", but={"dtype": ["f32"]})
@each_path
@pytest.mark.parametrize("bias", [-1e9, F32.min, F32.max])
def test_a_finite_bias_on_every_key(kit, dtype, q_len, splits, bias):
    op = kit.op("input bias: f32[_]", score="s + bias[k]", mask="true", dtype=dtype)
    call = kit.call(op, [q_len], [600], values=thirds, bias=kit.floats([bias] * 600))
    out, lse = call.run(splits=splits)
    assert_mean(out, 1)
    torch.testing.assert_close(lse, torch.full_like(lse, bias))


@pytest.mark.slow("pallas", "sycl", but={"dtype": ["bf16"]})
@each_path
@pytest.mark.parametrize("dot", [1e7, -1e7])
@pytest.mark.emulated(only={"dtype": ["bf16"]})
def test_large_equal_products(kit, dtype, q_len, splits, dot):
    call = kit.call(kit.op(scale=0.9, mask="true", dtype=dtype), [q_len], [600], values=thirds)
    call.q[..., 0], call.k[..., 0] = 1, dot
    assert_mean(call.run(splits=splits)[0], 1)


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.parametrize("splits", [1, 3])
def test_large_products_that_differ_a_little(kit, splits):
    call = kit.call(kit.op(scale=1.0, dtype="f32"), [1], [600], values=thirds)
    call.q[..., 0], call.k[..., 0] = 1, 2**23 + call.v[..., 0]
    assert_mean(call.run(splits=splits)[0], torch.arange(3.0).softmax(0) @ torch.arange(3.0))


@pytest.mark.slow("sycl")
@pytest.mark.parametrize("splits", [1, 3])
def test_a_sink_as_large_as_the_logits(kit, splits):
    op = kit.op(SINK, "input bias: f32", score="s + bias", dtype="f32")
    call = kit.call(op, [1], [599], values=lambda r, k, g: 600, sinks=kit.floats([-1e9]), bias=-1e9)
    assert_rows(call.run(splits=splits), [599])


@pytest.mark.emulated
def test_a_scale_that_is_nan_gives_nan(kit):
    assert kit.call(kit.op(), [1, 70], [9, 70]).run(k_scale=torch.nan)[0].isnan().all()


@pytest.mark.kernels_only
@pytest.mark.slow("sycl", "triton")
@pytest.mark.slow(but={"name": ["clamped"], "kv_heads": [1]})
@pytest.mark.emulated("sm_90a", only={"name": ["clamped"], "kv_heads": [1]})
@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("name", SCORES)
def test_a_score_from_a_paper(kit, name, kv_heads):
    """Heads of a long request get their own tiles, and share those of the others."""
    op = kit.op(SCORES[name], heads=2, kv_heads=kv_heads, mask="k < q + 150")
    inputs = {
        each.name: kit.normal(*(dim if isinstance(dim, int) else 470 for dim in each.dims))
        for each in op.variant.inputs
    }
    assert kit.call(op, [390, 21, 2], [401, 470, 333], **inputs).check()[0].isfinite().all()


@pytest.mark.slow("sycl", "pallas", "triton")
@pytest.mark.emulated("sm_90a")
def test_the_last_rows_of_one_heads_tile_keep_their_keys(kit):
    """The score sets the heads apart, though to the mask they are alike."""
    op = kit.op(SCORES["forgetting"], heads=4, kv_heads=1, head_dim=192, mask="window(3)")
    kit.call(op, [260], [270], gate=kit.normal(2, 4, 270)).check()


@pytest.mark.slow("sycl", "pallas", "triton")
@pytest.mark.parametrize("slope", [3.9, 4.1, 1e4, 1e9, 1e30, 0.0])
def test_a_steep_bias_leaves_the_logit_of_a_rows_own_key(kit, slope):
    op = kit.op("input slope: f32", score="s - slope * (q - k)")
    kit.call(op, [70, 1], [300, 290], slope=slope).check()


@pytest.mark.slow("sycl", "pallas", "triton")
@pytest.mark.parametrize("hidden", [torch.nan, torch.inf])
def test_what_a_hidden_pair_would_add_is_dropped(kit, hidden):
    op = kit.op("input bias: f32[_]", score="s + bias[k - q + 299]")
    bias = kit.normal(600)
    bias[300:], bias[100:200] = hidden, -torch.inf
    assert kit.call(op, [70, 1], [300, 290], bias=bias).check()[0].isfinite().all()
