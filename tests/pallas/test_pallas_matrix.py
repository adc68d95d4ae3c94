"""Caches of one KV head, whose words hold consecutive slots, and latent ones with padding."""

import jax.numpy as jnp
import pytest
import torch

import attnc
from attnc.targets.pallas.packing import packing
from support.calls import assert_same_bits, bits
from support.pallas import KIT, device_module, padded, run, to_jax

LATENT = {
    "heads": 2,
    "kv_heads": 1,
    "head_dim": 192,
    "value_dim": 128,
    "latent": "true",
    "page": 32,
}


@pytest.mark.parametrize(
    ("paged", "kv_dtype"), [(True, "fp8_e4m3"), (False, "bf16")], ids=["paged", "unpaged"]
)
def test_the_padding_of_a_latent_cache_has_no_effect(paged, kv_dtype):
    """Unpaged, the requests start at rows 1, 1027 and 1070, so that no tile is aligned."""
    op = KIT.op(mask="window(1100) or first(3)", kv_dtype=kv_dtype, **LATENT)
    assert packing(op.variant).matrix
    call = KIT.call(op, [1, 4, 1], [1023, 40, 2300], paged=paged)
    call.poison(2, range(3, 1200))
    call.check(run(device_module(op), padded(call), max_q_len=4))


@pytest.mark.parametrize("paged", [True, False], ids=["paged", "unpaged"])
def test_a_listed_key_is_not_confused_with_the_other_in_its_word(paged):
    op = KIT.op("input picks: i32[tokens, 4]; keys = picks", **LATENT)
    assert packing(op.variant).matrix
    picks = KIT.ints([[0, 7, 34, -1], [3, 8, 8, 41]])
    call = KIT.call(op, [1, 1], [42, 42], paged=paged, picks=picks)
    for r, listed in enumerate(picks.tolist()):
        call.poison(r, sorted(set(range(42)) - set(listed)))
    call.check(run(device_module(op), padded(call)))


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_e4m3"])
def test_append_to_a_padded_cache_is_append_to_a_plain_one(kv_dtype):
    op = KIT.op(kv_dtype=kv_dtype, **LATENT)
    call = KIT.call(op, [1], [40])
    k, slots = KIT.normal(6, 1, 192, dtype=torch.bfloat16), KIT.ints([33, -1, 34, 127, 128, 0])
    cache, _ = op.append(to_jax(k), None, to_jax(padded(call).k), None, to_jax(slots), k_scale=0.5)
    reference = attnc.Op(op.variant, attnc.targets.get("reference"))
    reference.append(k, None, call.k, None, slots, k_scale=0.5)
    stored = torch.tensor(cache.view(f"int{8 * cache.itemsize}").tolist(), dtype=bits(call.k).dtype)
    assert_same_bits(stored[..., :192], bits(call.k))


def test_only_a_latent_cache_may_be_padded_and_only_to_whole_lanes():
    k, slots = jnp.zeros((1, 1, 192), jnp.bfloat16), jnp.zeros(1, jnp.int32)
    with pytest.raises(attnc.InputError, match="`k_cache`: expected shape"):
        KIT.op(**LATENT).append(k, None, jnp.zeros((2, 32, 1, 384), jnp.bfloat16), None, slots)
    caches = jnp.zeros((2, 2, 16, 1, 256), jnp.bfloat16)
    with pytest.raises(attnc.InputError, match="`k_cache`: expected shape"):
        KIT.op(head_dim=192).append(k, k, *caches, slots)
