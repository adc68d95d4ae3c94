"""The backward pass of every target that has one, against the reference's gradients."""

import mmap
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from attnc.call import dispatch
from attnc.call.torch.tensors import TORCH_DTYPES
from support.calls import INF, NAN, SINK, Kit, assert_same_bits, guarded, misaligned
from support.gradients import (
    check_dense_gradients,
    check_gradients,
    differentiate,
    flat,
    gradients,
    noise_like,
    with_keywords,
)

GROUPED = {"heads": 4, "kv_heads": 2}
# On a CPU each variant takes a generated target seconds, so most tests share this one.
COMMON = SINK, "input gain: f32[tokens, heads]", "score = s * gain[t, h]"
slow = pytest.mark.slow("triton", "pallas", "sycl")


@pytest.fixture
def kit(target, device):
    if not dispatch.has_backward(dispatch.named(target)):
        pytest.skip("this target has no backward pass on torch tensors")
    return Kit(target, device)


@pytest.fixture
def any_order():
    """The folder's tests are otherwise in torch's deterministic mode."""
    torch.use_deterministic_algorithms(False)


def unpaged(kit, op, q_lens, kv_lens, **keywords):
    return kit.call(op, q_lens, kv_lens, paged=False, **keywords)


def common(kit, q_lens, kv_lens, padding=0, **keywords):
    keywords |= {"sinks": kit.normal(4), "gain": 1 + kit.normal(sum(q_lens) + padding, 4) / 4}
    return unpaged(kit, kit.op(*COMMON, **GROUPED), q_lens, kv_lens, padding=padding, **keywords)


def tensors(kit, op, batch, q_len, kv_len):
    variant, dtype = op.variant, TORCH_DTYPES[op.variant.dtype]
    q = kit.normal(batch, variant.heads, q_len, variant.head_dim, dtype=dtype)
    k = kit.normal(batch, variant.kv_heads, kv_len, variant.head_dim, dtype=dtype, seed=1)
    v = kit.normal(batch, variant.kv_heads, kv_len, variant.value_dim, dtype=dtype, seed=2)
    return q, k, None if variant.latent else v


def keys_of(call, r):
    start = int(call.keywords["kv_starts"][r])
    return slice(start, start + int(call.kv_lens[r]))


def is_finite(found):
    return all(x.isfinite().all() for x in flat(found))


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


@pytest.mark.slow("pallas")
def test_a_request_with_keys_and_no_queries(kit):
    call = common(kit, [0, 5], [70, 5])
    found = check_gradients(call)
    assert not found.k[keys_of(call, 0)].any() and not found.v[keys_of(call, 0)].any()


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


@slow
def test_a_cotangent_whose_stride_passes_32_bits(kit):
    call, step = common(kit, [3], [37]), 2**30 + 64
    d_out = noise_like(call.q, 1)
    if kit.device.type == "cuda":
        memory = d_out.new_empty(2 * step + 256)
    else:  # only the pages that are written take memory
        pages = mmap.mmap(-1, 2 * (2 * step + 256), flags=mmap.MAP_PRIVATE)
        memory = torch.frombuffer(pages, dtype=torch.bfloat16)
    far = memory.as_strided(d_out.shape, (step, 64, 1)).copy_(d_out)
    assert_same_bits(flat(gradients(call, d_out=far)), flat(check_gradients(call, d_out=d_out)))


@slow
@pytest.mark.parametrize("mask", ["causal", "true"])
def test_one_key_past_a_tile_with_a_score_that_grows(kit, mask):
    op = kit.op(f"mask = {mask}", "score = s + q - k")
    assert is_finite(check_gradients(unpaged(kit, op, [1025], [1025])))


@pytest.mark.gpu
@pytest.mark.kernels_only
def test_a_table_of_more_than_2_to_the_31_entries(kit):
    op = kit.op("input bias: f32[_, _]", "score = s + bias[q, k]")
    far = kit.op("input bias: f32[_, _]", "score = s + bias[q + 65536, k]")
    bias = torch.zeros(65536 + 40, 32768, device=kit.device)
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


@pytest.mark.slow("pallas")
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


# Variants.

SHAPES = {
    "f16": {"dtype": "f16"},
    "f32": {"dtype": "f32"},
    "one_kv_head": {"heads": 8, "kv_heads": 1},
    "groups_of_three": {"heads": 6, "kv_heads": 2},
    "head_of_8": {"head_dim": 8},
    "head_of_80": {"head_dim": 80},
    "head_of_128": {"head_dim": 128},
    "head_of_256": {"head_dim": 256},
    "head_of_512": {"head_dim": 512},
    "narrow_values": {"head_dim": 192, "value_dim": 128},
    "wide_values": {"head_dim": 32, "value_dim": 64},
    "latent": {"heads": 4, "kv_heads": 1, "head_dim": 96, "value_dim": 64, "latent": "true"},
    "latent_576": {"heads": 2, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "latent": "true"},
}


@pytest.mark.slow("triton", "sycl")
@pytest.mark.slow("pallas", but={"name": ["latent"]})
@pytest.mark.parametrize("name", SHAPES)
def test_shapes_and_types(kit, any_order, name):
    check_gradients(unpaged(kit, kit.op(**SHAPES[name]), [70, 2], [75, 131]))


@slow
@pytest.mark.parametrize(("dims", "block"), [((6,), 1), ((2, 6), 1), ((2, 3), 16)], ids=str)
def test_lists_of_keys(kit, dims, block):
    """Entries repeat, and some lie outside the request."""
    declared = f"input picks: i32[tokens, {'kv_heads, ' * (len(dims) - 1)}_]"
    op = kit.op(declared, "keys = picks", SINK, key_block=block, **GROUPED)
    picks = (kit.normal(12, *dims) * 20 + 25).int() // block
    picks[3] = -1
    check_gradients(unpaged(kit, op, [9, 3], [40, 70], picks=picks, sinks=kit.normal(4)))


# A declaration, the input's shape in a call of 75 tokens and 2 requests, and what reads it.
READS = {
    "scalar": ("f32", (), "score = x * tanh(s / x)"),
    "scale": ("f32", (1,), "scale = x * x / 8"),
    "all_three": ("f32", (), "scale = x / 8; sink = 2 * x; score = s + x * (k % 3)"),
    "head": ("f32[heads]", (4,), "score = s - x[h] * (q - k) / 64"),
    "kv_head": ("f32[kv_heads]", (2,), "score = s * x[g]"),
    "request": ("f32[requests]", (2,), "score = s * x[r]; sink = x[r]"),
    "token": ("f32[tokens, heads]", (75, 4), "sink = x[t, h]"),
    "query": ("f32[_]", (140,), "score = s * x[q]"),
    "key": ("f32[requests, _]", (2, 140), "score = s + x[r, k]"),
    "both_ends": ("f32[_, heads]", (140, 4), "score = s + x[q, h] - x[k, h]"),
    "distance": ("f32[heads, 32]", (4, 32), "score = s + x[h, min(q - k, 31)]"),
    "outside": ("f32[16]", (16,), "score = s + x[q - k - 3]"),
    "pair": ("f32[heads, _, _]", (4, 140, 140), "score = s + x[h, q, k]"),
    "pair_of_all_heads": ("f32[tokens, _]", (75, 140), "score = s + x[t, k]"),
    "constant_index": ("f32[3]", (3,), "score = s * x[2] + x[k % 2]"),
    "mask_too": ("f32[_]", (140,), "mask = causal and x[k] > 0.8; score = s * x[k]"),
    "mask_alone": ("f32[_]", (140,), "mask = causal and x[k] > 0.8"),
}


@slow
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", READS)
def test_inputs_along_every_axis(kit, name, deterministic):
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    declared, shape, statements = READS[name]
    op = kit.op(f"input x: {declared}", statements, **GROUPED)
    found = check_gradients(unpaged(kit, op, [70, 5], [70, 140], x=1 + kit.normal(*shape) / 4))
    assert found.inputs["x"].any() == (name != "mask_alone")


@slow
@pytest.mark.parametrize("form", ["bfloat16", "float16", "expanded", "transposed"])
def test_inputs_of_any_type_and_strides(kit, form):
    call = common(kit, [20], [37])
    gain = call.keywords["gain"]
    views = {"expanded": gain[:1].expand_as(gain), "transposed": gain.T.contiguous().T}
    gain = views[form] if form in views else gain.to(getattr(torch, form))
    assert check_gradients(with_keywords(call, gain=gain)).inputs["gain"].dtype is gain.dtype


@slow
@pytest.mark.parametrize(
    "score",
    [
        "abs(s) + max(s, x[k]) - 3 * min(x[k], s)",
        "(sqrt(x[k]) * s if x[k] > 0 else s)",
        "max(log(x[k] - 0.5), s)",
        "s + sqrt(max(x[k], 0))",
    ],
)
def test_kinks_and_branches_not_taken(kit, score):
    op = kit.op("input x: f32[_]", f"score = {score}", dtype="f32")
    x = kit.floats([0 if "abs" in score else -2, 1, -1, 2] * 5)
    call = unpaged(kit, op, [9], [20], x=x)
    call.q[::2] = 0
    assert is_finite(check_gradients(call))


@slow
def test_a_hidden_pair_adds_nothing_though_its_score_is_nan(kit):
    op = kit.op("input x: f32[_, _]", "score = s * sqrt(q - k + 0.5) * x[q, k]")
    x = kit.normal(70, 70) + torch.full((70, 70), NAN, device=kit.device).triu(1)
    assert is_finite(check_gradients(unpaged(kit, op, [70], [70], x=x)))


@slow
def test_scores_and_sinks_of_minus_infinity(kit):
    op = kit.op(SINK, "input x: f32[_, _]", "score = s + x[q, k]", heads=2)
    x = kit.normal(20, 20)
    x[3] = x[:, 5] = -INF
    call = unpaged(kit, op, [20], [20], x=x, sinks=kit.floats([-INF, 1]))
    assert is_finite(check_gradients(call))


@slow
def test_rows_hidden_by_adding_the_least_float(kit):
    """Every logit of such a row rounds to one number, which its lse then equals."""
    op = kit.op("input pad: f32[_]", "score = s + pad[q]", "sink = pad[q]")
    pad = kit.floats([0] * 8 + [torch.finfo(torch.float32).min])
    call = unpaged(kit, op, [9], [9], pad=pad)
    d_out, d_lse = torch.zeros_like(call.q), kit.floats([[0] * 8 + [1]])
    d_out[8] = 1
    found = gradients(call, d_out=d_out, d_lse=d_lse)
    d_v = found.v[keys_of(call, 0)].float()
    torch.testing.assert_close(d_v, torch.full_like(d_v, 1 / 10), rtol=2**-7, atol=0)
    # It moves the sink and all logits alike, so it moves only the lse.
    found = gradients(call, d_out=0 * d_out, d_lse=d_lse)
    torch.testing.assert_close(found.inputs["pad"], d_lse[0], rtol=2**-7, atol=0)


MASKS = {
    "window": "window(40)",
    "window_and_first": "window(40) or (causal and k < 4)",
    "prefix": "causal or k < 100",
    "chunks": "q // 96 == k // 96",
    "documents": "causal and doc[r, q] == doc[r, k]",
    "unsorted_documents": "doc[r, q] % 2 == doc[r, k] % 2",
    "tree": "doc[r, k] <= doc[r, q] < doc[r, k] + 2",
    "image": "abs(q // 24 - k // 24) <= 1 and abs(q % 24 - k % 24) <= 3",
    "video": "abs(q // 96 - k // 96) < 2 and abs(q // 12 % 8 - k // 12 % 8) < 2 "
    "and abs(q % 12 - k % 12) < 3",
    "dilated": "window(200) and (q - k) % 3 == 0",
    "strided": "causal and (q - k < 9 or (q - k) % 64 == 0)",
    "bands": " or ".join(f"{50 * n + 9} <= q - k < {50 * n + 14}" for n in range(6)),
    "by_head": "causal and k // 32 % 2 == h",
    "by_token": "k <= t % 50 + q_len // 4",
    "nothing": "k > kv_len",
}


@slow
@pytest.mark.filterwarnings("ignore::attnc.SpecWarning")
@pytest.mark.parametrize("name", MASKS)
def test_masks(kit, any_order, name):
    op = kit.op("input doc: i32[requests, _]", f"mask = {MASKS[name]}", heads=2, kv_heads=1)
    ids = torch.arange(5).repeat_interleave(torch.tensor([130, 1, 60, 9, 200]))
    doc = torch.stack([ids, ids.flip(0)]).to(kit.device)  # int64, as users have them
    check_gradients(unpaged(kit, op, [300, 5], [300, 400], doc=doc))


@slow
@pytest.mark.parametrize(
    ("mask", "hidden"),
    [
        ("window(40)", range(141)),
        ("window(9) or first(4)", range(4, 172)),
        ("k < 70", range(70, 200)),
    ],
    ids=["window", "gap", "end"],
)
def test_nan_in_the_slots_of_keys_that_no_query_sees(kit, mask, hidden):
    call = unpaged(kit, kit.op(f"mask = {mask}"), [20], [200])
    expected = flat(check_gradients(call))
    call.poison(0, hidden)
    assert_same_bits(flat(gradients(call)), expected)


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
