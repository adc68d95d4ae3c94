"""The backward pass's module: what it skips, its copies, and its lowering for TPUs."""

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental.pallas import tpu as pltpu

import attnc
from attnc.specs import bundled_blocks
from attnc.verify.layouts import pack
from support.calls import SINK
from support.gradients import check_gradients, flat, gradients, noise_like
from support.lowering import CHIPS, lower_backward
from support.pallas import (
    KIT,
    SEARCHED,
    bundled_op,
    fused_call,
    module_of,
    searched_op,
    to_jax,
    to_torch,
)

LEARNED = (
    SINK,
    "input cap: f32; input bias: f32[heads, _]; input gain: f32[kv_heads]",
    "scale = cap / 400; score = gain[g] * cap * tanh(s / cap) + bias[h, q - k]",
)


def run(module, call):
    """From arrays of exactly the call's shapes, with the cotangents of `gradients`."""
    results = call.run()
    pairs = results, (noise_like(results[0], 7), noise_like(results[1], 8))
    arrays = jax.tree.map(to_jax, (*call.arguments[:5], *pairs))
    *found, inputs = module.backward(*arrays, **jax.tree.map(to_jax, call.keywords))
    jax.effects_barrier()
    return [to_torch(x) for x in (*found, *inputs.values()) if x is not None]


@pytest.mark.lengthy
@pytest.mark.slow(but={"architecture": ["v6e"], "dtype": ["bf16"]})
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("architecture", CHIPS)
def test_a_variant_with_learned_inputs_lowers(architecture, dtype):
    op = KIT.op(*LEARNED, heads=4, kv_heads=2, dtype=dtype)
    launches = 3 if dtype == "f32" else 2  # f32 walks the keys twice
    assert lower_backward(op.variant, architecture).count("@tpu_custom_call") == launches


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", bundled_blocks())
def test_a_bundled_variant_lowers(name):
    variant = bundled_op(name).variant
    if variant.is_indexer:
        with pytest.raises(attnc.TargetError, match="picks have no gradient"):
            module_of(variant, backward=True)
    else:
        assert lower_backward(variant.for_dense()).count("@tpu_custom_call") == (
            0 if variant.keys else 2
        )


@pytest.mark.lengthy
@pytest.mark.slow(but={"name": ["documents"]})
@pytest.mark.parametrize("name", SEARCHED)
def test_a_search_lowers(name):
    assert (
        lower_backward(searched_op(name, heads=8, kv_heads=2).variant).count("@tpu_custom_call")
        == 2
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"dtype": "f16"}, "a TPU cannot load"), ({"kv_dtype": "fp8_e4m3"}, "no backward pass")],
)
def test_types_without_a_backward_pass_are_refused(fields, message):
    with pytest.raises(attnc.TargetError, match=message):
        module_of(KIT.op(**fields).variant, backward=True)


def test_more_requests_than_scalar_memory_holds_are_refused():
    with pytest.raises(ValueError, match="pass fewer requests"):
        lower_backward(KIT.op().variant, requests=40_000)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("mask", "tiles"),
    [
        ("causal", 36),
        ("window(128)", 15),
        ("window(128) or (causal and k < 4)", 21),
        ("causal and doc[q] == doc[k]", 12),
        ("table[q // 128, k // 128]", 8),
    ],
)
def test_each_kernel_visits_only_the_tiles_that_hold_a_visible_pair(mask, tiles):
    op = KIT.op("input doc: i32[_]; input table: bool[_, _]", f"mask = {mask}")
    module, visits = module_of(op.variant, backward=True), []
    terms = module._terms

    def counted(item, own, q, *rest):
        jax.debug.callback(lambda: visits.append("keys" if q.shape[1] == 1 else "tokens"))
        return terms(item, own, q, *rest)

    module._terms = counted
    x, lse, ints = jnp.zeros((1024, 1, 64), "bfloat16"), jnp.zeros((1, 1024)), jnp.array
    inputs = {"doc": jnp.arange(1024) // 256, "table": jnp.eye(8, dtype=bool)[::-1]}
    batch = ints([0, 1024]), ints([1024])
    module.backward(x, x, x, *batch, (x, lse), (x, None), kv_starts=ints([0]), **inputs)
    jax.effects_barrier()
    assert (visits.count("keys"), visits.count("tokens")) == (tiles, tiles)


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", ["checked", "device"])
def test_the_checking_interpreter_and_a_device_s_tiles(settings):
    call = KIT.call(KIT.op(heads=2, kv_heads=1, dtype="f32"), [600, 3], [1100, 130], paged=False)
    module = module_of(call.op.variant, backward=True)
    module.SETTINGS = {
        "checked": module.Settings(512, pltpu.InterpretParams(uninitialized_memory="nan")),
        "device": module.ON_DEVICE._replace(interpret=True),
    }[settings]
    for got, expected in zip(run(module, call), flat(gradients(call)), strict=True):
        torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.exhaustive
def test_a_table_s_gradient_under_a_mask_that_needs_a_search():
    declared = "input doc: i32[_]; input kept: bool[_]; input bias: f32[_]"
    op = KIT.op(declared, "mask = doc[q] == doc[k] and kept[k]; score = s + bias[abs(q - k)]")
    at = torch.arange(300)
    inputs = {"doc": (at // 140).int(), "kept": at % 200 > 2, "bias": KIT.normal(99)}
    check_gradients(KIT.call(op, [290], [300], paged=False, **inputs))


@pytest.mark.exhaustive
def test_more_tiles_than_one_look_judges():
    op = KIT.op("mask = k < 4 or k > 16500", head_dim=8)
    check_gradients(KIT.call(op, [3], [16600], paged=False))


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["interleaved", "concat"])
def test_a_fused_cache_gets_its_gradient_in_its_own_layout(layout):
    fields = {"heads": 6, "kv_heads": 3, "value_dim": 32}
    lengths = [20, 3], [37, 140]
    split = check_gradients(KIT.call(KIT.op(**fields), *lengths, paged=False))
    call = fused_call(KIT.op(layout=layout, **fields), *lengths, paged=False)
    found = gradients(call)
    expected = pack(call.op.variant, split.k, split.v)[0].nan_to_num(0)
    assert torch.equal(found.q, split.q) and torch.equal(found.k, expected)


@pytest.mark.exhaustive
def test_weights_sum_to_one_beside_a_bias_that_rounds_the_lse():
    """An additive mask that hides a whole row leaves it the mean of its values."""
    op = KIT.op("input bias: f32", "mask = true; score = s + bias", dtype="f32")
    call = KIT.call(op, [1], [8], paged=False, bias=-1e30)
    found = gradients(call, d_out=torch.ones_like(call.q), d_lse=None)
    assert torch.equal(found.v[1:9], torch.full((8, 1, 64), 1 / 8))


@pytest.mark.exhaustive
def test_a_cotangent_that_overflowed_spoils_what_its_row_sees_and_nothing_else():
    call = KIT.call(KIT.op(), [9, 9], [9, 9], paged=False)
    d_out = noise_like(call.q, 1)
    d_out[3, 0, 0] = torch.inf
    found = gradients(call, d_out=d_out)
    for by_key in found.k, found.v:
        assert by_key.isnan().any(2).flatten().nonzero().flatten().tolist() == [1, 2, 3, 4]
