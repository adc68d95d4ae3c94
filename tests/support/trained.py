"""The variants and tensors that the tests of gradients share."""

import pytest

from attnc.call.torch.tensors import TORCH_DTYPES
from support.calls import SINK
from support.gradients import (
    flat,
)

GROUPED = {"heads": 4, "kv_heads": 2}
# On a CPU each variant takes a generated target seconds, so most tests share this one.
COMMON = SINK, "input gain: f32[tokens, heads]", "score = s * gain[t, h]"
slow = pytest.mark.slow("triton", "pallas", "sycl")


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
