"""The backward pass of every target that has one, against the reference's gradients."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from support.calls import INF, NAN, SINK, assert_same_bits, guarded, misaligned
from support.gradients import (
    check_dense_gradients,
    check_gradients,
    differentiate,
    flat,
    gradients,
    noise_like,
    with_keywords,
)
from support.trained import COMMON, GROUPED, common, is_finite, keys_of, slow, tensors, unpaged

pytestmark = pytest.mark.usefixtures("has_backward")


@pytest.mark.emulated("sm_80", "sm_90a")
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_ragged_batch(kit, deterministic):
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    check_gradients(common(kit, [70, 1, 0, 9], [150, 33, 5, 4], padding=2))


@slow
@pytest.mark.parametrize("used", ["out", "lse"])
def test_either_result_alone(kit, any_order, used):
    call = common(kit, [20], [37])
    alone = {"d_lse": None} if used == "out" else {"d_out": torch.zeros_like(call.q)}
    check_gradients(call, **alone)


@pytest.mark.slow("triton", "pallas", "sycl", but={"q_len": [70]})
@pytest.mark.parametrize(
    ("batch", "q_len", "kv_len"),
    [(2, 70, 150), (3, 1, 300), (2, 37, 5), (2, 3, 0), (1, 256, 256), (0, 5, 5), (2, 0, 5)],
)
def test_the_dense_call(kit, any_order, batch, q_len, kv_len):
    op = kit.op(*COMMON, **GROUPED)
    inputs = {"sinks": kit.normal(4), "gain": kit.normal(batch * q_len, 4)}
    check_dense_gradients(op, *tensors(kit, op, batch, q_len, kv_len), **inputs)


# The faults that other backward kernels have shipped.


@slow
def test_padding_keys_beside_scores_far_below_zero(kit):
    call = unpaged(kit, kit.op("mask = true"), [65], [65])
    assert is_finite(check_gradients(call.but(q=call.q / 8 + 3.5, k=call.k / 8 - 3.5)))


@slow
def test_one_key(kit):
    call = unpaged(kit, kit.op("mask = true"), [9], [1])
    d_out = noise_like(call.q, 1)
    found = check_gradients(call, d_out=d_out, d_lse=None)
    assert found.q.abs().max() < 1e-4 and found.k.abs().max() < 1e-4
    torch.testing.assert_close(found.v[keys_of(call, 0)][0], d_out.sum(0))


@pytest.mark.emulated("sm_90a")
@pytest.mark.slow("pallas")
def test_a_request_with_keys_and_no_queries(kit):
    call = common(kit, [0, 5], [70, 5])
    found = check_gradients(call)
    assert not found.k[keys_of(call, 0)].any() and not found.v[keys_of(call, 0)].any()


@pytest.mark.emulated("sm_90a")
@pytest.mark.slow("pallas")
def test_rows_past_the_last_request(kit):
    call = common(kit, [5, 2], [5, 9], padding=3)
    d_lse = kit.normal(4, 10)
    d_lse[:, 7:] = call.keywords["gain"][7:] = NAN
    found = check_gradients(call, d_out=call.q.flip(1), d_lse=d_lse)
    assert is_finite(found) and not found.q[7:].any()


@slow
def test_rows_that_see_no_key(kit):
    found = check_gradients(unpaged(kit, kit.op(), [4, 3], [2, 0]))
    assert is_finite(found) and not found.q[:2].any() and not found.q[4:].any()


@pytest.mark.emulated("sm_90a")
@pytest.mark.slow("pallas")
@pytest.mark.slow("triton", "sycl", but={"layout": ["summed"]})
@pytest.mark.parametrize("layout", ["summed", "one_row", "by_head", "misaligned"])
def test_cotangents_with_strides_of_their_own(kit, layout):
    call = common(kit, [20], [37])
    d_out, d_lse = noise_like(call.q, 1), kit.normal(20, 4).T
    d_out = {
        "summed": d_out[0, 0, 0].expand_as(d_out),
        "one_row": d_out[0, 0].expand_as(d_out),
        "by_head": d_out.transpose(0, 1).contiguous().transpose(0, 1),
        "misaligned": misaligned(d_out),
    }[layout]
    found = check_gradients(call, d_out=d_out, d_lse=d_lse)
    assert_same_bits(
        flat(found), flat(gradients(call, d_out=d_out.contiguous(), d_lse=d_lse.contiguous()))
    )


@pytest.mark.emulated("sm_90a")
@pytest.mark.slow("pallas")
def test_a_cotangent_whose_stride_passes_32_bits(kit):
    call, step = common(kit, [2], [37]), 2**31 + 128
    d_out = noise_like(call.q, 1)
    far = kit.untouched((step + 256,)).as_strided(d_out.shape, (step, 64, 1)).copy_(d_out)
    assert_same_bits(flat(gradients(call, d_out=far)), flat(check_gradients(call, d_out=d_out)))


@slow
@pytest.mark.parametrize("mask", ["causal", "true"])
def test_one_key_past_a_tile_with_a_score_that_grows(kit, mask):
    op = kit.op(f"mask = {mask}", "score = s + q - k")
    assert is_finite(check_gradients(unpaged(kit, op, [1025], [1025])))


@pytest.mark.gpu(or_sycl=True)
@pytest.mark.slow("sycl")
@pytest.mark.kernels_only
def test_a_table_of_more_than_2_to_the_31_entries(kit, any_order):
    """It takes 11 GB. Pallas refuses inputs of over 15 MiB."""
    op = kit.op("input bias: f32[_, _]", "score = s + bias[q, k]")
    far = kit.op("input bias: f32[_, _]", "score = s + bias[q + 65536, k]")
    bias = kit.untouched((65536 + 40, 32768), torch.float32)
    bias[-40:, :40] = kit.normal(40, 40)
    call = unpaged(kit, op, [40], [40], bias=bias[-40:, :40].clone())
    near = check_gradients(call).inputs["bias"]
    found = gradients(with_keywords(call.but(op=far), bias=bias)).inputs["bias"]
    torch.testing.assert_close(found[-40:, :40], near)
    assert not found[:-40].any()


@slow
@pytest.mark.parametrize("by", ["torch", "spec"])
def test_the_same_bits_each_time(kit, by):
    torch.use_deterministic_algorithms(by == "torch", warn_only=True)
    fields = GROUPED | ({"batch_invariant": "true"} if by == "spec" else {})
    op = kit.op(SINK, "input bias: f32[heads, 8]", "score = s + bias[h, (q - k) % 8]", **fields)
    on_gpu = kit.device.type == "cuda" and kit.target != "reference"
    lengths = [2000, 700] if on_gpu else [140, 9]
    call = unpaged(kit, op, lengths, lengths, sinks=kit.normal(4), bias=kit.normal(4, 8))
    call.keywords["kv_starts"][1] = call.keywords["kv_starts"][0]
    first = flat(check_gradients(call))
    for _ in range(1000 if on_gpu else 1):
        assert_same_bits(flat(gradients(call)), first)


F32 = {"dtype": "f32", "heads": 2, "kv_heads": 1}
PICKS = "input picks: i32[tokens, _]; keys = picks"


@pytest.mark.slow("sycl")
@pytest.mark.slow("triton", "pallas", but={"keys": ["walked"]})
@pytest.mark.parametrize("keys", ["walked", "listed"])
def test_f32_takes_no_error_from_the_results_or_from_a_long_sum(kit, keys):
    """Each logit is 8 from its first channel, and many terms of under half its last bit."""
    op = kit.op(SINK, "mask = true", PICKS * (keys == "listed"), head_dim=256, scale=1.0, **F32)
    q, k, v = tensors(kit, op, 1, 3, 4)
    q[:], k[:, :, ::2], k[:, :, 1::2] = 1, 2.3e-7, -2.3e-7
    k[..., 0] = 8
    inputs = {"sinks": kit.floats([8, -INF])}
    inputs |= {"picks": kit.ints([[0, 1, 2, 3]] * 3)} if keys == "listed" else {}

    def coarse(*arguments, **keywords):
        out, lse = op.dense(*arguments, **keywords)
        out.data *= 1.01
        lse.data += 0.01
        return out, lse

    d_out, rounded = torch.ones_like(q), SimpleNamespace(dense=coarse, variant=op.variant)
    found = check_dense_gradients(rounded, q, k, v, d_out, **inputs)
    # Plain PyTorch may lose those terms too, which would excuse a kernel.
    weights = (k[0, 0].double().sum(1) - 8).exp()
    d_v = 3 * (weights / (weights.sum() + 1) + weights / weights.sum())
    torch.testing.assert_close(found.v[0, 0, :, 0].double(), d_v, rtol=1e-5, atol=0)


@slow
def test_f32_sums_many_equal_weights_without_drift(kit):
    """One after another, they would all round the same way."""
    op = kit.op("mask = true", **F32)
    q, k, v = tensors(kit, op, 1, 1, 3000)
    k[:] = 0
    found = check_dense_gradients(op, q, k, v, torch.ones_like(q))
    d_v = torch.full_like(found.v, op.variant.heads / op.variant.kv_heads / 3000)
    torch.testing.assert_close(found.v, d_v, rtol=3e-6, atol=0)


@pytest.mark.slow("sycl")
def test_a_scale_does_not_push_a_listed_keys_gradient_under_the_range_of_f16(kit):
    """A logit's gradient is 2 ** -14, and the key's 2 ** -16. Scaled before `q`, it would be 0."""
    if kit.target == "pallas":
        pytest.skip("a TPU has no f16")
    op = kit.op(PICKS, "mask = true; scale = 1 / 4096", heads=1, kv_heads=1, dtype="f16")
    q, k, v = map(torch.zeros_like, tensors(kit, op, 1, 1, 2))
    q[..., 0], v[:, :, 0, 0] = 1024, 1
    inputs, d_out = {"picks": kit.ints([0, 1]).view(1, 2)}, torch.full_like(q, 2.0**-12)
    found, _ = differentiate(op.dense, op.variant, (q, k, v), inputs, d_out, d_lse=None)
    assert found.k[0, 0, :, 0].tolist() == [2.0**-16, -(2.0**-16)]


@pytest.mark.slow("pallas", "sycl")
def test_deterministic_sums_keep_small_elements_beside_large_ones(kit):
    """Each token has two keys, and an element of each input, to itself."""
    score = "input x: f32[_]; input y: f32[tokens]; score = s + x[k]; sink = y[t]; mask = true"
    op = kit.op(PICKS, score, head_dim=16, **F32)
    q, k, v = tensors(kit, op, 1, 4, 8)
    inputs = {"x": kit.normal(8), "y": kit.normal(4), "picks": kit.ints(range(8)).view(4, 2)}
    run = partial(differentiate, op.dense, op.variant, (q, k, v), inputs, d_lse=None)
    d_out, sizes = noise_like(q, 1), 2.0 ** kit.floats([60, 0, -30, -70])
    even, uneven = run(d_out)[0], run(d_out * sizes[:, None])[0]
    by_key = sizes.repeat_interleave(2)
    factors = by_key[:, None], by_key[:, None], by_key, sizes
    for got, expected, factor in zip(flat(uneven)[1:], flat(even)[1:], factors, strict=True):
        assert expected.all()
        torch.testing.assert_close(got / factor, expected, rtol=1e-6, atol=0)

    d_out[:, :, 0, 0] = INF
    spoiled = run(d_out)[0]
    assert not spoiled.v[:, :, :2, 0].isfinite().any() and not spoiled.inputs["y"][0].isfinite()
    assert_same_bits(spoiled.v[:, :, 2:], even.v[:, :, 2:])


# The call's other arguments.


@slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_requests_that_share_keys(kit, deterministic):
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    call = common(kit, [30, 70, 5], [140, 70, 9])
    call.keywords["kv_starts"][1:] = kit.ints([1, 67])
    check_gradients(call)


@slow
def test_key_ranges(kit, any_order):
    ranges = kit.ints([[0, 50], [3, 999], [-4, 0], [20, 10]])
    check_gradients(common(kit, [70, 40, 3, 3], [90, 140, 9, 30], key_range=ranges))


@slow
def test_scales_of_keys_and_values(kit):
    check_gradients(common(kit, [20], [37], k_scale=kit.floats([0.5, 2]), v_scale=3))


@slow
def test_hints_change_no_gradient(kit):
    call = common(kit, [20, 3], [37, 80])
    check_gradients(with_keywords(call, plan=call.plan(), max_q_len=1))
    check_gradients(with_keywords(call, splits=2))


@slow
@pytest.mark.parametrize("layout", ["transposed", "fused", "expanded", "misaligned"])
def test_any_strides(kit, any_order, layout):
    op = kit.op(**GROUPED)
    given = tensors(kit, op, 2, 41, 41)
    fused = torch.cat(given, 1).transpose(1, 2).contiguous().transpose(1, 2)
    given = {
        "transposed": [x.transpose(1, 2).contiguous().transpose(1, 2) for x in given],
        "fused": fused.split([4, 2, 2], 1),
        "expanded": [x[:1, :1].expand_as(x) for x in given],
        "misaligned": map(misaligned, given),
    }[layout]
    check_dense_gradients(op, *given)


@slow
@pytest.mark.parametrize(
    ("name", "value"),
    [("kv_lens", -1), ("kv_lens", 2**31 - 1), ("kv_starts", -3), ("kv_starts", 2**31 - 5)],
)
def test_wrong_metadata_spoils_only_its_own_request(kit, name, value):
    call = common(kit, [9, 5, 20], [9, 30, 70])
    expected, others = check_gradients(call), [keys_of(call, 0), keys_of(call, 2)]
    (call.kv_lens if name == "kv_lens" else call.keywords[name])[1] = value
    found = gradients(call)
    assert found.q[9:14].isnan().any(-1).all()
    for rows, keys in zip([slice(9), slice(14, None)], others, strict=True):
        for got, right, at in zip(found[:3], expected[:3], (rows, keys, keys), strict=True):
            assert_same_bits(got[at], right[at])


@slow
@pytest.mark.parametrize(
    "offsets", [[0, 9, 5, 34], [-7, 9, 14, 34], [0, 9, 14, 2**31 - 1]], ids=str
)
def test_wrong_offsets_give_nan_and_reach_no_other_memory(kit, offsets):
    call = common(kit, [9, 5, 20], [9, 30, 70])
    (q, k, v), margins = zip(*(guarded(x, NAN) for x in call.arguments[:3]), strict=True)

    def run(q, k, v, **keywords):
        return call.op(q, k, v, kit.ints(offsets), call.kv_lens, **keywords)

    found, _ = differentiate(run, call.op.variant, (q, k, v), call.keywords)
    assert found.q[14:].isnan().any(-1).all()
    for assert_intact in margins:
        assert_intact()
