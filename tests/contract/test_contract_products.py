"""`product_dtype` is a permission: where it is not used, nothing changes."""

import pytest

from support.calls import Kit, assert_same_bits, check_dense
from support.machine import resolved

CACHE = {"heads": 2, "kv_heads": 1, "kv_dtype": "fp8_e4m3"}


@pytest.mark.slow("pallas", "sycl")
def test_only_hopper_s_results_change(target, device, request):
    kit = Kit(target, device)
    call = kit.call(kit.op(product_dtype="fp8_e4m3", **CACHE), [20], [50])
    got, usual = call.check(), call.but(op=kit.op(**CACHE)).run()
    chosen = resolved(request.node.callspec.params["target"])
    if chosen.name == "cuda" and chosen.architecture(device) == "sm_90a":
        assert not got[0].equal(usual[0])
    else:
        assert_same_bits(got, usual)


@pytest.mark.slow("triton", "pallas", "sycl")
def test_the_dense_call_keeps_its_bound(target, device):
    kit = Kit(target, device)
    op = kit.op(product_dtype="fp8_e4m3", **CACHE)
    shapes = (1, 2, 40, 64), (1, 1, 40, 64), (1, 1, 40, 64)
    check_dense(op, *(kit.normal(*x, seed=n).bfloat16() for n, x in enumerate(shapes)))
