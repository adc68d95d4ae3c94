"""Gradients of calls on JAX arrays, under JAX's transformations."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import attnc
from attnc import InputError

pytestmark = pytest.mark.pallas

jax = pytest.importorskip("jax")
jnp = jax.numpy

SPEC = """
attention probe {
  heads = 2; kv_heads = 1; head_dim = 16; page = 4; dtype = f32
  input sinks: f32[heads]
  input gain: f32
  input bias: f32[heads, _]
  score = s * gain + bias[h, q - k]
  sink = sinks[h]
}
"""
OP = attnc.compile(SPEC)
# Compiling takes far longer than running these.
quick = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def normal(*shape):
    return jnp.array(np.random.default_rng(shape).normal(size=shape), jnp.float32)


def ints(*values):
    return jnp.array(values, jnp.int32)


def arguments(batch=2):
    k = normal(batch, 1, 9, 16)
    inputs = {"sinks": normal(2), "gain": jnp.float32(0.7), "bias": normal(2, 9)}
    return normal(batch, 2, 5, 16), k, k[..., ::-1], inputs


def dense(q, k, v, inputs):
    return OP.dense(q, k, v, **inputs, return_lse=True)


def plain(q, k, v, inputs):
    distance = jnp.arange(4, 9)[:, None] - jnp.arange(9)
    logits = q @ k.mT / 4 * inputs["gain"] + inputs["bias"][:, distance]
    logits = jnp.where(distance >= 0, logits, -jnp.inf)
    lse = jnp.logaddexp(jax.nn.logsumexp(logits, -1), inputs["sinks"][:, None])
    return jnp.exp(logits - lse[..., None]) @ v, lse


def packed(q, k, v, inputs, **keywords):
    q, k, v = (x.swapaxes(1, 2).reshape(-1, x.shape[1], 16) for x in (q, k, v))
    keywords = {"kv_starts": ints(0, 9), **keywords, **inputs}
    out, lse = OP(q, k, v, ints(0, 5, 10), ints(9, 9), **keywords, return_lse=True)
    return out.reshape(2, 5, 2, 16).swapaxes(1, 2), lse.reshape(2, 2, 5).swapaxes(0, 1)


def planned(*given):
    return packed(*given, plan=OP.plan(ints(0, 5, 10), ints(9, 9), tokens=10), max_q_len=5)


def merged(*given):
    """The second range is empty for the first rows, and the third for all."""

    def part(*ends):
        out, lse = packed(*given, key_range=ints(ends, ends))
        return out.swapaxes(1, 2).reshape(10, 2, 16), lse.swapaxes(0, 1).reshape(2, 10)

    out, lse = attnc.merge_states(*part(0, 6), *attnc.merge_states(*part(6, 9), *part(9, 9)))
    return out.reshape(2, 5, 2, 16).swapaxes(1, 2), lse.reshape(2, 2, 5).swapaxes(0, 1)


def loss_of(attend, used=(0, 1)):
    return lambda *given: sum(jnp.sin(attend(*given)[n]).sum() for n in used)


def grad_of(attend, used=(0, 1), by=(0, 1, 2, 3)):
    return jax.grad(loss_of(attend, used), by)


def assert_close(got, expected):
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5), got, expected)


def refusal(function, *given):
    with pytest.raises(InputError) as caught:
        jax.eval_shape(function, *given)
    return str(caught.value)


WAYS = {
    "dense": dense,
    "packed": packed,
    "planned": planned,
    "merged": merged,
    "jit_inside": jax.jit(dense),
    "checkpoint": jax.checkpoint(dense),
}


@pytest.mark.lengthy
@pytest.mark.slow(but={"way": ["checkpoint"]})
@pytest.mark.parametrize("way", WAYS)
def test_gradients_reach_every_float_argument(way):
    assert_close(quick(grad_of(WAYS[way]))(*arguments()), quick(grad_of(plain))(*arguments()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("used", [0, 1], ids=["out", "lse"])
def test_one_result_and_one_argument(used):
    q, k, v, inputs = arguments()

    def by_keys(attend):
        return grad_of(lambda k: attend(q, k, v, inputs | {"gain": 0.7}), [used], 0)

    assert_close(quick(by_keys(dense))(k), by_keys(plain)(k))


@pytest.mark.exhaustive
def test_an_eager_gradient_with_64_bit_defaults_and_inputs_of_other_forms():
    q, k, v, inputs = arguments()
    inputs |= {"sinks": inputs["sinks"].astype("bfloat16"), "gain": jnp.full(1, 0.7)}
    expected = grad_of(plain, [0])(q, k, v, inputs)
    with jax.enable_x64():
        got = jax.grad(lambda x: jnp.sin(OP.dense(q, k, v, **x)).sum())(inputs)
    assert got["sinks"].dtype == "bfloat16"
    assert_close(*jax.tree.map(jnp.float32, (got, expected[3])))


@pytest.mark.exhaustive
@pytest.mark.parametrize("order", ["vmap_of_grad", "grad_of_vmap"])
def test_vmap(order):
    q, k, v, inputs = arguments()
    given, axes = (
        (jnp.stack([q, -q, 2 * q]), k, jnp.stack([v, k, v], 2), inputs),
        (0, None, 2, None),
    )

    def transformed(attend):
        if order == "vmap_of_grad":
            return quick(jax.vmap(grad_of(attend), axes))
        return quick(grad_of(jax.vmap(attend, axes)))

    assert_close(transformed(dense)(*given), transformed(plain)(*given))


def sharded(devices, check_vma=False):
    mesh, rows = jax.sharding.Mesh(devices, "batch"), jax.P("batch")
    specs = {"in_specs": (rows, rows, rows, jax.P()), "out_specs": rows}
    return jax.shard_map(dense, mesh=mesh, **specs, check_vma=check_vma)


@pytest.mark.exhaustive
def test_shard_map():
    """JAX takes its number of devices once, so this runs in a process of its own."""
    subprocess.run([sys.executable, __file__], check=True, timeout=600)


def test_a_shard_map_that_checks_axes_is_refused():
    assert "check_vma=False" in refusal(sharded(jax.devices()[:1], True), *arguments())


@pytest.mark.lengthy
def test_what_has_no_gradient_is_refused():
    q, k, v, inputs = arguments()
    rows, batch = q.reshape(10, 2, 16), (ints(0, 10), ints(12))
    cache, fp8 = normal(3, 4, 1, 16), attnc.compile(SPEC, kv_dtype="fp8_e4m3", dtype="bf16")
    stored = cache.reshape(12, 1, 16).astype("float8_e4m3fn")

    def paged(q):
        return OP(q, cache, cache, *batch, ints([0, 1, 2]), **inputs).sum()

    def quantised(q):
        return fp8(q, stored, stored, *batch, kv_starts=ints(0), **inputs).sum()

    def scaled(scale):
        return packed(q, k, v, inputs, k_scale=scale)[0].sum()

    assert "paged cache has no gradient" in refusal(jax.grad(paged), rows)
    assert jax.eval_shape(jax.grad(lambda q: paged(jax.lax.stop_gradient(q))), rows).ndim == 3
    assert "quantised cache" in refusal(jax.grad(quantised), rows.astype("bfloat16"))
    assert "`k_scale` has no gradient" in refusal(jax.grad(scaled), jnp.float32(2))


@pytest.mark.lengthy
def test_a_second_derivative_is_refused():
    q, *rest = arguments()
    first = grad_of(dense, by=0)
    assert "no second derivative" in refusal(jax.grad(lambda q: first(q, *rest).sum()), q)


@pytest.mark.exhaustive
def test_a_model_trains_through_an_indexer_s_picks():
    index = attnc.compile("indexer probe { heads = 2; head_dim = 16; page = 4; top = 2 }")
    batch = normal(2, 4, 16).astype("bfloat16"), ints(0, 3), ints(8), ints([0, 1])

    def loss(q):
        return (q[:, 0, :2] * index(q, *batch)).sum()

    q = normal(3, 2, 16).astype("bfloat16")
    np.testing.assert_array_equal(quick(jax.grad(loss))(q)[:, 0, :2], index(q, *batch))


def test_an_empty_part_of_a_merge_gets_no_gradient_though_it_holds_nan():
    out, lse = normal(3, 1, 4), normal(1, 3).at[0, 2].set(-jnp.inf)
    empty = jnp.full_like(out, jnp.nan), jnp.array([[-jnp.inf, jnp.inf, -jnp.inf]])
    found = jax.vjp(attnc.merge_states, out, lse, *empty)[1]((out, jnp.ones_like(lse)))
    assert_close(found, (out.at[2].set(0), jnp.array([[1.0, 1, 0]]), 0 * out, jnp.zeros((1, 3))))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    gradients = quick(grad_of(sharded(jax.devices("cpu"))))(*arguments(4))
    assert_close(gradients, quick(grad_of(plain))(*arguments(4)))
