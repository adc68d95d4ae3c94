"""One layer's real Q, K and V pass against the reference, on whatever device there is.

With no network, name a file from examples/capture_layer.py in ATTNC_LAYER_FILE.
"""

import os

import pytest
import torch

import attnc
from support.calls import Kit

LAYER_FILE = os.environ.get("ATTNC_LAYER_FILE")

pytestmark = [pytest.mark.kernels_only, *([] if LAYER_FILE else [pytest.mark.network])]


@pytest.fixture(scope="module")
def requests():
    if LAYER_FILE:
        return torch.load(LAYER_FILE, weights_only=True)
    from capture_layer import capture

    return capture()


@pytest.mark.slow("sycl", but={"dtype": ["bf16"]})
@pytest.mark.slow("pallas", "triton", but={"new_tokens": [(1, 4, 70)]})
@pytest.mark.slow("pallas", but={"dtype": ["bf16"]})
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("new_tokens", [(None, None, None), (1, 4, 70)], ids=["prefill", "mixed"])
def test_real_activations(target, device, requests, dtype, new_tokens):
    kit, op = Kit(target, device), attnc.load("smollm2", target=target, dtype=dtype)
    kv_lens = [len(request["k"]) for request in requests]
    q_lens = [new or kv_len for new, kv_len in zip(new_tokens, kv_lens, strict=True)]
    call = kit.call(op, q_lens, kv_lens)
    for r, (request, q_len) in enumerate(zip(requests, q_lens, strict=True)):
        q, k, v = (request[name].to(call.q) for name in "qkv")
        call.q[call.cu_q_lens[r] : call.cu_q_lens[r + 1]] = q[-q_len:]
        keys = torch.arange(len(k), device=device)
        call.poison(r, range(len(k)))
        op.append(k, v, call.k, call.v, call.table[r, keys // 16] * 16 + keys % 16)
    out, _ = call.check()
    assert out.isfinite().all()
