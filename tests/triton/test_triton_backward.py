"""Each way through Triton's backward kernels gives the reference's gradients, and builds."""

import math

import pytest
import torch

from attnc import dsl
from attnc.dsl import reference
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Type
from attnc.dsl.reference import Gradients
from attnc.targets.triton import TARGET, schedule
from attnc.verify.tolerance import compare_gradients
from support.machine import has_gpu

DEVICE = torch.device("cuda" if has_gpu() else "cpu")
RELATIVE = "input b: f32[heads, 41]; score = s + b[h, min(max(k - q, -20), 20) + 20]"
LISTED = "input picks: i32[tokens, 40]; keys = picks"
SPECS = {
    "causal": "mask = causal",
    "two intervals": "mask = window(150) or (k < 70 and causal); head_dim = 24; value_dim = 40",
    "no mask": "mask = true; dtype = f16; score = softcap(s, 5.0)",
    "a mask by head": "mask = window(40 * h + 1); input z: f32[heads]; sink = z[h]",
    "latent": "latent = true; kv_heads = 1; head_dim = 48; value_dim = 32",
    "keys and values apart": "head_dim = 256; heads = 2; kv_heads = 1",
    "f32": "dtype = f32; heads = 2; kv_heads = 1; mask = window(30); score = s + q - k",
    "documents": "input d: i32[requests, _]; mask = causal and d[r, q] == d[r, k]",
    "blocks": "input m: bool[heads, _, _]; mask = m[h, q // 64, k // 64]",
    "boxes": "mask = abs(q // 16 - k // 16) <= 1 and abs(q % 16 - k % 16) <= 1",
    "a stride": "mask = window(200) and (q - k) % 4 == 0",
    "by distance": f"{RELATIVE}; mask = true",
    "by pair": "input b: f32[tokens, _]; input c: f32[9, 9]\n"
    "score = s + b[t, k] + c[q >> 5, k >> 5]",
    "by row and by key": "input a: f32[_, heads]; score = s + a[q, h] * s - a[k, h]",
    "scales": "input a: f32; input w: f32; scale = a * w / 4; score = s * a",
    "f32, always in order": f"{RELATIVE}; input z: f32; sink = z; dtype = f32; heads = 2\n"
    "batch_invariant = true; input d: i32[requests, _]; mask = causal and d[r, q] == d[r, k]",
    "listed, in order": f"{LISTED}; dtype = f32; head_dim = 80; batch_invariant = true",
    "listed": f"{LISTED}; input a: f32[_]; score = s + a[k]; mask = causal",
    "listed blocks, latent": f"{LISTED}; key_block = 2; latent = true; kv_heads = 1; value_dim = 8",
}
QUICK = {"documents", "by distance", "listed"}


def variant(fields):
    base = "attention base { heads = 4; kv_heads = 2; head_dim = 16; dtype = bf16 }"
    return dsl.parse(f"{base}\nattention a extends base {{ {fields} }}").variant("a")


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def inputs_of(of, tokens, requests, keys):
    def drawn(input):
        sizes = {"tokens": tokens, "requests": requests, "_": keys}
        shape = [sizes.get(dim, dim) for dim in input.dims]
        if input.type is not Type.I32:
            return normal(*shape) if input.type is Type.F32 else normal(*shape) > 0
        if input is of.keys:
            return torch.randint(-1, keys // of.key_block, shape).int().to(DEVICE)
        return (torch.arange(keys) // 140).int().expand(shape).to(DEVICE)

    return {input.name: drawn(input) for input in of.read_inputs}


def checked(of, q, k, v, inputs, deterministic=False, **batch):
    dtype, wanted = q.dtype, tuple(n for n, x in inputs.items() if x.is_floating_point())
    kernels, own = TARGET.kernels(of, DEVICE), dict(batch)
    if of.dense:
        results = kernels.dense(q, k, v, return_lse=True, **inputs)
        lengths, gradients = (), reference.dense_gradients
    else:
        lengths, gradients = (own.pop("cu_q_lens"), own.pop("kv_lens"), None), reference.gradients
        results = kernels.attention(q, k, v, *lengths, return_lse=True, **own, **inputs)
    d_out, d_lse = normal(*results[0].shape, dtype=dtype), normal(*results[1].shape)
    backward = TARGET.backward_kernels(of, DEVICE).backward
    got = Gradients(
        *backward(q, k, v, results, (d_out, d_lse), wanted, deterministic, **batch, **inputs)
    )
    expected = (
        gradients(of, q, k, v, *lengths, d_out=d_out, d_lse=d_lse, inputs=inputs, **own, **how)
        for how in ({}, {"precision": dtype}, {"sizes": True})
    )
    verdict = compare_gradients(dtype, got, *expected)
    assert verdict.passed, verdict
    return got


def tensors(of, q_shape, k_shape):
    dtype = getattr(torch, of.dtype.element)
    q, k = (normal(*shape, of.head_dim, dtype=dtype) for shape in (q_shape, k_shape))
    return q, k, None if of.latent else normal(*k_shape, of.value_dim, dtype=dtype)


def cases(quick):
    slow = pytest.mark.exhaustive
    return [pytest.param(n, marks=pytest.mark.lengthy if n in quick else slow) for n in SPECS]


@pytest.mark.parametrize("name", cases(()))
def test_a_dense_call(name):
    of = variant(SPECS[name]).for_dense()
    q_len, kv_len = (9, 100) if of.keys else (200, 270)
    operands = tensors(of, (2, of.heads, q_len), (2, of.kv_heads, kv_len))
    checked(of, *operands, inputs_of(of, 2 * q_len, 2, kv_len))


@pytest.mark.parametrize("name", cases(QUICK))
def test_requests_that_share_tiles_and_keys(name):
    """The last has keys past the cache. Rows outside all requests, and unread keys, hold NaN."""
    of = variant(SPECS[name])
    first = 4 if of.keys else 140
    q, k, v = tensors(of, (first + 12, of.heads), (260, of.kv_heads))
    q[-3:] = k[:3] = k[215:240] = math.nan
    batch = {
        "cu_q_lens": ints(0, first, first, first + 4, first + 7, first + 9),
        "kv_lens": ints(200, 9, 45, 2, 30),
        "kv_starts": ints(3, 220, 170, 240, 250),
        "key_range": ints([0, 999], [0, 9], [5, 45], [0, 2], [0, 30]),
        "k_scale": normal(of.kv_heads),
        "v_scale": 0.5,
    }
    got = checked(of, q, k, v, inputs_of(of, len(q), 5, 200), deterministic=True, **batch)
    assert got.q[-5:-3].isnan().all() and not got.q[-3:].any() and not got.k[242:].any()


@pytest.mark.lengthy
@pytest.mark.parametrize("score", ["s + b", "s"])
def test_rows_whose_logits_are_all_huge_keep_their_weights(score):
    """Their lse has little or no trace of how many keys share it."""
    of = variant(f"input b: f32; score = {score}; mask = true; heads = 1; kv_heads = 1").for_dense()
    q = k = v = torch.full((1, 1, 64, 16), 768.0, dtype=torch.bfloat16, device=DEVICE)
    given = {"b": -1e30}
    out, lse = TARGET.kernels(of, DEVICE).dense(q, k, v, return_lse=True, **given)
    backward = TARGET.backward_kernels(of, DEVICE).backward
    _, _, d_v, _ = backward(q, k, v, (out, lse), (torch.ones_like(out), None), **given)
    assert (d_v == 1).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("q_len", "kv_len"), [(2, 8500), (8500, 2)])
def test_a_search_that_fills_its_ring_goes_on(q_len, kv_len):
    of = variant("input d: i32[_]; mask = d[t] == d[k]; heads = 1; kv_heads = 1").for_dense()
    same = {"d": torch.zeros(8500, dtype=torch.int32, device=DEVICE)}
    checked(of, *tensors(of, (1, 1, q_len), (1, 1, kv_len)), same)


def test_a_quantised_cache_has_no_backward_pass():
    with pytest.raises(TargetError, match=r"no backward pass, which needs .* `kv_dtype = bf16`"):
        TARGET.backward_sources(variant("kv_dtype = fp8_e4m3"))


@pytest.mark.compiles
@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ["sm_90", "sm_80", "gfx942"])
@pytest.mark.parametrize("name", SPECS)
def test_it_builds_and_fits(name, architecture):
    built = TARGET.build_backward(variant(SPECS[name]), architecture)
    assert {"_of_queries", "_of_keys"} < {each.kernel for each in built}
    assert max(each.shared_bytes for each in built) <= schedule.DEVICES[architecture]
