"""The Hopper kernel with `product_dtype = fp8_e4m3`."""

import math

import pytest
import torch

from attnc import dsl
from attnc.dsl import reference
from attnc.verify import verify
from support.calls import INF, NAN, SINK, assert_same_bits
from support.hopper import PATH, hopper_kit

pytestmark = pytest.mark.parametrize("target", [PATH], indirect=True)

CACHE = {"heads": 4, "kv_heads": 1, "head_dim": 128, "kv_dtype": "fp8_e4m3"}
E4M3 = CACHE | {"product_dtype": "fp8_e4m3"}
VARIANTS = {
    "causal": "",
    "narrow": f"head_dim = 64; page = 8; mask = window(200) or first(3); {SINK}",
    "wide": "head_dim = 256; dtype = f16; score = softcap(s, 20); page = 32",
    "uneven": "head_dim = 208; value_dim = 80; heads = 3; scale = -0.1",
    "biased": "head_dim = 48; value_dim = 160; score = s + 0.01 * (h + 1) * (k - q)",
    "tables": "input doc: i32[requests, _]; mask = causal and doc[r, q] == doc[r, k]",
    "pairs": "head_dim = 64; input bias: f32[_, _]; score = s + bias[q, k]",
    "dilated": "head_dim = 96; mask = causal and (q - k) % 3 == 0",
    "image": "head_dim = 64; mask = abs(q // 64 - k // 64) < 3 and abs(q % 64 - k % 64) < 3",
    "interleaved": "layout = interleaved; kv_heads = 2",
}


@pytest.fixture
def kit(target, device):
    return hopper_kit(target, device)


def spec_of(name):
    fields = "\n".join(f"{field} = {value}" for field, value in E4M3.items())
    return f"attention base {{ {fields} }}\nattention e4m3 extends base {{ {VARIANTS[name]} }}"


def errors(call, got):
    """Against exact attention on the rounded queries: `out`'s, over the weighted mean of |v|."""
    q, k, v, *others = reference.rounded_queries(call.q), *call.arguments[1:]
    sizes = v.float().abs().to(v.dtype)
    out, lse = reference.attention(call.op.variant, q, k, v, *others, **call.keywords)
    mean, _ = reference.attention(call.op.variant, q, k, sizes, *others, **call.keywords)
    return ((got[0] - out).abs() / mean).max(), (got[1] - lse).abs().max()


@pytest.mark.slow(but={"paged": [True]})
@pytest.mark.parametrize("paged", [True, False])
def test_a_mixed_batch_is_within_the_bound(kit, paged):
    lengths = [70, 1, 0, 9, 33], [300, 200, 5, 9, 700]
    call = kit.call(kit.op(**E4M3), *lengths, padding=2, paged=paged, k_scale=0.7, v_scale=3.0)
    call.check()
    call.check(splits=3)


def test_queries_are_rounded_as_the_reference_says(kit):
    call = kit.call(kit.op(**E4M3), [60], [200])
    sizes = 2.0 ** torch.linspace(-20, 1, 60, device=kit.device)
    call = call.but(q=(call.q * sizes[:, None, None]).bfloat16())
    got = call.run()
    assert_same_bits(call.but(q=reference.rounded_queries(call.q).bfloat16()).run(), got)
    out, lse = errors(call, got)
    assert out < 0.08 and lse < 0.01


def test_a_query_that_is_not_finite_spoils_only_its_row(kit):
    call = kit.call(kit.op(**E4M3), [40], [150])
    call.q[3, 1, 7], call.q[20, 2, 100], call.q[30] = NAN, INF, 0
    out, lse = call.run()
    spoiled = torch.zeros_like(lse, dtype=torch.bool)
    spoiled[1, 3] = spoiled[2, 20] = True
    assert torch.equal(out.isnan().any(-1).T, spoiled) and torch.equal(lse.isnan(), spoiled)


@pytest.mark.parametrize("keys", [1 << 14, pytest.param(1 << 17, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("first", [0.0, 1.0], ids=["even", "half_on_one_key"])
def test_no_error_grows_with_the_context(kit, keys, first):
    """Values of one sign fill the short sums, and one heavy key pushes the rest out of range."""
    call = kit.call(kit.op(**E4M3), [8], [keys], paged=False)
    start = int(call.keywords["kv_starts"][0])
    call.q[..., 0] = 16
    k, v = call.k.float(), call.v.float().abs()
    k[:, :, 0] = 0
    k[start, :, 0], v[start] = first * (math.log(keys) + 0.5) * 128**0.5 / 16, 0
    call = call.but(k=k.to(call.k.dtype), v=v.to(call.v.dtype))
    out, lse = errors(call, call.check(splits=1))
    assert out < 0.015 and lse < 0.01


def test_a_plan_with_a_table_changes_no_bit(kit):
    call = kit.call(kit.op(**E4M3), [1, 6, 1], [600, 600, 600])
    call.table[1:, :32] = call.table[0, :32]
    assert_same_bits(call.run(plan=call.plan(block_table=call.table)), call.check(plan=call.plan()))


def test_decodes_keep_their_16_bit_products(kit):
    call = kit.call(kit.op(**E4M3), [1, 4, 2], [900, 70, 2])
    call.but(op=kit.op(**CACHE)).check(call.run())


@pytest.mark.slow(but={"name": ["biased"]})
@pytest.mark.parametrize("name", VARIANTS)
def test_variants_verify(kit, name):
    spec = dsl.parse(spec_of(name))
    report = verify(spec, "e4m3", target=kit.target, device=kit.device, dense=False)
    assert report.passed, report
