"""Agreement with tpu-inference's reference functions, on its own packed caches."""

from itertools import accumulate

import jax.numpy as jnp
import numpy as np
import pytest

from support.pallas import KIT
from support.tpu_inference import kernel_file

Q_LENS, KV_LENS = [1, 1, 20, 3], [150, 33, 140, 3]
HEADS, KV_HEADS, PAGE, WIDTH = 8, 2, 16, 10


@pytest.mark.slow(but={"dtype": ["f32"], "head_dim": [64]})
@pytest.mark.parametrize(
    ("head_dim", "dtype", "tolerance"),
    # In bf16 their reference rounds logits, weights and outputs: four units of an output near 1.
    [(128, "f32", 2e-5), (64, "f32", 2e-5), (128, "bf16", 2**-5), (64, "bf16", 2**-5)],
)
def test_append_then_attention_is_their_fused_call(monkeypatch, head_dim, dtype, tolerance):
    small = head_dim == 64
    op = KIT.op(
        *["input sinks: f32[heads]; sink = sinks[h]"] * small,
        heads=HEADS,
        kv_heads=KV_HEADS,
        head_dim=head_dim,
        dtype=dtype,
        layout="concat" if small else "interleaved",
        mask="window(40)",
        score="softcap(s, 3.0)",
    )
    random = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(random.normal(size=shape), jnp.float32 if dtype == "f32" else "bfloat16")

    tokens, requests = sum(Q_LENS), len(Q_LENS)
    q, k, v = (normal(tokens, heads, head_dim) for heads in (HEADS, KV_HEADS, KV_HEADS))
    cache = normal(requests * WIDTH, *op.variant.cache_shape)
    table = random.permutation(requests * WIDTH).reshape(requests, WIDTH).astype(np.int32)
    offsets, kv_lens = jnp.array([0, *accumulate(Q_LENS)]), jnp.array(KV_LENS)
    sinks = {"sinks": normal(HEADS).astype(jnp.float32) + 2} if small else {}

    if small:
        reference = kernel_file("kernel_hd64", monkeypatch).ref_ragged_paged_attention_hd64
    else:
        reference = kernel_file("kernel", monkeypatch).ref_ragged_paged_attention
    layout = kv_lens, jnp.asarray(table.ravel()), offsets, jnp.array([2, 2, requests])
    options = {"sm_scale": head_dim**-0.5, "sliding_window": 40, "soft_cap": 3.0}
    expected, their_cache = reference(q, k, v, cache, *layout, *sinks.values(), **options)

    slots = [
        table[r, key // PAGE] * PAGE + key % PAGE
        for r, (q_len, kv_len) in enumerate(zip(Q_LENS, KV_LENS, strict=True))
        for key in range(kv_len - q_len, kv_len)
    ]
    cache, _ = op.append(k, v, cache, None, jnp.array(slots, jnp.int32))
    out = op(q, cache, None, offsets, kv_lens, jnp.asarray(table), **sinks)
    np.testing.assert_array_equal(np.float32(cache), np.float32(their_cache))
    np.testing.assert_allclose(np.float32(out), np.float32(expected), rtol=0, atol=tolerance)
