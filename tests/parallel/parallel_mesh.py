"""Runs one case on four JAX CPU devices, which a process must ask for before it uses JAX."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import attnc
from attnc.parallel import MeshOp
from support import recipes

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

PAGES, TOKENS = 8, 6
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(RANDOM.normal(size=shape), jnp.float32)


def load(**overrides):
    fields = {"heads": 8, "kv_heads": 4, "span": 20, "dtype": "f32"} | overrides
    return attnc.load("gpt_oss_local", target="pallas", **fields)


def batch():
    table = jnp.asarray(RANDOM.permutation(PAGES).reshape(2, 4), jnp.int32)
    return {"cu_q_lens": jnp.array([0, 4, 5]), "kv_lens": jnp.array([40, 7]), "block_table": table}


def assert_same(result, expected):
    """Shards sum as the whole does, but for the shapes of XLA's products."""
    for got, wanted in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5)


def recipe():
    op, given = load(layout="concat"), batch()
    q, sinks, (k, v) = normal(TOKENS, 8, 64), normal(8) + 2, normal(2, TOKENS, 4, 64)
    cache = normal(PAGES, *op.variant.cache_shape)
    slots = given["block_table"][0, 2] * 16 + jnp.arange(4, 8)
    whole, _ = op.append(k, v, cache.copy(), None, slots)
    expected = op(q, whole, None, **given, return_lse=True, sinks=sinks)

    names = {"op": op, "q": q, "k": k, "v": v, "cache": cache, "slots": slots, "sinks": sinks}
    made = recipes.run("parallel.md", "On a JAX mesh", **names, **given)
    assert_same((made["out"], made["lse"]), expected)
    np.testing.assert_array_equal(made["cache"], whole)
    for name, shape in ("out", (TOKENS, 2, 64)), ("cache", (PAGES, 16, 1, 1, 128)):
        assert [shard.data.shape for shard in made[name].addressable_shards] == [shape] * 4

    mesh = jax.make_mesh((4,), ("model",))
    for changes in {"kv_heads": 2}, {"layout": "concat", "dtype": "bf16"}:
        with pytest.raises(attnc.InputError, match=r"^`axis`: expected devices that share out"):
            MeshOp(load(**changes), mesh, "model")
    with pytest.raises(attnc.InputError, match=r"^`sinks`: expected all 8 heads along axis 0"):
        made["sharded"](q, whole, None, **given, sinks=sinks[:2])


def under_jit():
    """Automatic axes, a second axis, split caches and a scale for each KV head."""
    op, given = load(), batch()
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    arrays = normal(TOKENS, 8, 64), *normal(2, PAGES, 16, 4, 64)
    given |= {"sinks": normal(8), "k_scale": jnp.array([0.5, 1, 1.5, 2]), "v_scale": 0.5}
    layer = jax.jit(lambda *arrays, **given: MeshOp(op, mesh, "model")(*arrays, **given))
    assert_same(layer(*arrays, **given), op(*arrays, **given))
    text = layer.lower(*arrays, **given).compile().as_text()
    assert "all-gather" not in text and "all-reduce" not in text


def one_kv_head():
    """Unpaged too."""
    op, given = load(kv_heads=1), batch() | {"block_table": None, "kv_starts": jnp.array([8, 0])}
    arrays = normal(TOKENS, 8, 64), *normal(2, 48, 1, 64)
    given |= {"sinks": normal(8), "max_q_len": 4}
    sharded = MeshOp(op, jax.make_mesh((4,), ("model",)), "model")
    assert_same(sharded(*arrays, **given), op(*arrays, **given))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print(f"agreed on {jax.device_count()} devices")
