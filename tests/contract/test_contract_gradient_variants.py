"""Gradients of every shape, input and mask, on every target that has a backward pass."""

import pytest
import torch

from support.calls import INF, NAN, SINK, assert_same_bits
from support.gradients import (
    check_gradients,
    flat,
    gradients,
    with_keywords,
)
from support.trained import GROUPED, common, is_finite, keys_of, slow, unpaged

pytestmark = pytest.mark.usefixtures("has_backward")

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


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.parametrize(("skips", "shift"), [(True, 0), (False, 30)])
def test_scalars_that_are_tensors_decide_whether_an_input_is_long_enough(kit, skips, shift):
    inputs = "input x: f32[_]; input skips: bool; input shift: i32"
    op = kit.op(inputs, "score = s if skips or k + shift >= kv_len else s * x[k]")
    scalars = {"skips": torch.tensor(skips, device=kit.device), "shift": kit.ints(shift)}
    assert is_finite(check_gradients(unpaged(kit, op, [5], [37], x=kit.normal(7), **scalars)))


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
