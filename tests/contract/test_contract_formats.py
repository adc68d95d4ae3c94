"""Caches that have formats, and inputs that live in pages."""

import re

import pytest
import torch

import attnc
from attnc.dsl import reference
from attnc.verify.attention import check_batch
from attnc.verify.batch import Batch
from attnc.verify.case import parse_case
from attnc.verify.gradients import check_gradients
from attnc.verify.operations import check_append
from attnc.verify.picks import check_picks
from support.calls import check_dense, compiled
from support.fuzzer.formats import ODD_FORMATS

LATENT = "kv_heads = 1; latent = true; page = 32"
BLOCKS = {
    "int8_and_nvfp4": "kv_dtype = int8_per_token_head; v_dtype = nvfp4",
    "odd_ones": "kv_dtype = halves; v_dtype = two_levels; head_dim = 40; value_dim = 96; page = 5",
    "int4": "kv_dtype = int4_groups; head_dim = 64; score = softcap(s, 5); mask = window(50)",
    "mxfp4_and_fp8": "kv_dtype = mxfp4; v_dtype = fp8_per_token_head; head_dim = 256",
    "e5m2_and_fnuz": "kv_dtype = fp8_e5m2; v_dtype = fp8_e4m3fnuz; kv_heads = 1; page = 32",
    "offsets": "kv_dtype = straddling; v_dtype = offset_bytes; kv_heads = 4",
    "f16_nibbles": "dtype = f16; kv_dtype = nvfp4; v_dtype = fp8_e5m2",
    "gaps": "kv_dtype = nvfp4; v_dtype = int4_groups; mask = window(9) or (causal and k % 50 < 3)",
    "plain_keys": "v_dtype = fp8_e4m3",
    "f32": "dtype = f32; kv_dtype = unaligned; v_dtype = bf16; head_dim = 20",
    "f16": "dtype = f16; kv_dtype = inverse; v_dtype = int4_groups",
    "deepseek_v4": f"kv_dtype = fp8_ds_v4; head_dim = 512; {LATENT}",
    "latent_factor": f"kv_dtype = fp8_per_token_head; value_dim = 72; {LATENT}",
    "listed": "kv_dtype = nvfp4; v_dtype = inverse; input picks: i32[tokens, 40]; keys = picks",
}
CASES = "1:150,37:70,2:9/scales=heads/splits=2", "3:40,20:33/layout=unaligned/unpaged"
GATED = """heads = 2; kv_heads = 1; head_dim = 16; page = 4
  input gate: f32[slots, heads]; input doc: i32[slots]
  mask = causal and doc[k_slot] <= doc[q_slot]; score = s + gate[q_slot, h] - gate[k_slot, h]"""


def op_of(kit, statements):
    if kit.target == "pallas" and "dtype = f16" in statements:
        pytest.skip("a TPU cannot load f16")
    usual = {"heads": 4, "kv_heads": 2, "head_dim": 128}
    fields = "".join(
        f"{x} = {n}; " for x, n in usual.items() if not re.search(rf"\b{x} =", statements)
    )
    return compiled(f"{ODD_FORMATS}attention case {{ {fields}{statements} }}", kit.target)


def assert_passes(check, op, case, device):
    outcome = check(op, Batch(op.variant, parse_case(case), 0, device))
    assert not outcome.fault, outcome.fault


@pytest.mark.kernels_only
@pytest.mark.emulated(only={"name": ["int8_and_nvfp4", "odd_ones", "offsets"]})
@pytest.mark.slow("triton", but={"name": ["int8_and_nvfp4", "odd_ones"]})
@pytest.mark.slow("pallas", "sycl", but={"name": ["int8_and_nvfp4"]})
@pytest.mark.parametrize("name", BLOCKS)
def test_a_format_is_written_and_read_as_the_reference_has_it(kit, name):
    op = op_of(kit, BLOCKS[name])
    assert not check_append(op, 0, kit.device).fault
    for case in CASES:
        assert_passes(check_batch, op, case, kit.device)


@pytest.mark.slow("triton", "pallas", "sycl", but={"name": ["int8_and_nvfp4"]})
@pytest.mark.emulated("sm_90a", only={"name": ["int8_and_nvfp4", "f16"]})
@pytest.mark.parametrize("name", ["int8_and_nvfp4", "f16", "mxfp4_and_fp8", "deepseek_v4"])
def test_zeros_and_the_largest_number_come_back_finite(kit, name):
    op = op_of(kit, BLOCKS[name])
    call, variant = kit.call(op, [1, 1], [1, 1]), op.variant
    rows = call.q.new_zeros(2, variant.kv_heads, variant.head_dim)
    rows[1, :, 0] = torch.finfo(rows.dtype).max
    op.append(
        rows, None if variant.latent else rows, call.k, call.v, call.table[:, 0] * variant.page
    )
    out, lse = call.but(q=torch.zeros_like(call.q)).run()
    assert out[0].eq(0).all() and lse.eq(0).all()
    assert not out.isnan().any() and out[1, :, 0].gt(2000).all()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda k, v: (k[..., :128], v), r"`k_cache`.*bytes=132"),
        (lambda k, v: (k, v[1:]), r"`v_cache`.*pages=3"),
        (lambda k, v: (k, None), "`v_cache`"),
        (lambda k, v: (k.view(torch.float8_e4m3fn), v), r"`k_cache`.*int8"),
        (lambda k, v: (k.new_zeros(3, 16, 2, 134)[..., :132], v), "multiples of 4"),
        (lambda k, v: (k, v.new_zeros(3, 16, 4, 72)[:, :, :2]), "each page as one run of bytes"),
    ],
)
def test_a_wrong_cache_is_refused(change, fault):
    text = f"attention a {{ heads = 2; head_dim = 128; {BLOCKS['int8_and_nvfp4']} }}"
    op, rows = compiled(text, "reference"), torch.zeros(1, 2, 128, dtype=torch.bfloat16)
    k, v = (torch.zeros(3, 16, 2, size, dtype=torch.uint8) for size in (132, 72))
    ints = torch.tensor([0, 1], dtype=torch.int32)
    with pytest.raises(attnc.InputError, match=fault):
        op(rows, *change(k, v), ints, ints[1:], ints[None])
    with pytest.raises(attnc.InputError, match=fault):
        op.append(rows, rows, *change(k, v), ints[1:])
    with pytest.raises(attnc.InputError, match="whole pages of 16 rows"):
        op(rows, k.flatten(0, 1)[1:], v.flatten(0, 1)[1:], ints, ints[1:], kv_starts=ints[:1])


@pytest.mark.kernels_only
@pytest.mark.slow("pallas", "sycl")
@pytest.mark.slow("triton", but={"format": ["mxfp4"]})
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int8_per_token_head"])
def test_an_indexer_reads_any_format(kit, format):
    op = kit.op(kind="indexer", heads=3, top=8, page=32, kv_dtype=format)
    assert not check_append(op, 0, kit.device).fault
    for case in "1:150,9:40/scales=scalar", "2:70/layout=unaligned":
        assert_passes(check_picks, op, case, kit.device)


@pytest.mark.emulated("sm_90a")
@pytest.mark.slow("pallas", "sycl")
@pytest.mark.parametrize("paged", [True, False])
def test_an_input_in_pages_is_one_by_request_gathered(kit, paged):
    op = op_of(kit, GATED)
    call, k = kit.call(op, [3, 9], [14, 9], paged=paged), torch.arange(14, device=kit.device)
    if paged:
        slots = call.table[:, k // 4].clamp(min=0) * 4 + k % 4
    else:
        slots = call.keywords["kv_starts"][:, None] + k
    count = call.k[..., 0, 0].numel()
    gate, doc = kit.normal(count, 2), (kit.normal(count, seed=1) > 0).int()
    got = call.check(gate=gate, doc=doc)

    by_request = GATED.replace("[slots", "[requests, _").replace("[q_slot", "[r, q")
    plain = op_of(kit, by_request.replace("[k_slot", "[r, k")).variant
    own = slots.clamp(max=count - 1).long()
    inputs = {"gate": gate[own], "doc": doc[own]}
    _, lse = reference.attention(plain, *call.arguments, **call.keywords, inputs=inputs)
    torch.testing.assert_close(got[1].double(), lse, atol=0.02, rtol=0)
    with pytest.raises(attnc.InputError, match=f"`gate`.*{count} slots"):
        call.run(gate=gate[1:], doc=doc)


@pytest.mark.slow("pallas", "sycl", "triton")
def test_a_range_does_not_excuse_the_page_that_q_slot_reads(kit):
    call = kit.call(op_of(kit, GATED), [3, 1], [14, 9])
    count = call.k[..., 0, 0].numel()
    given = {"gate": kit.normal(count, 2), "doc": kit.ints([0] * count)}
    given["key_range"] = kit.ints([[0, 4], [0, 4]])
    whole, _ = call.run(**given)
    call.table[:, 1] = -1
    assert torch.equal(call.run(**given, check=True)[0], whole)
    call.table[0, 2] = -1
    out, lse = call.run(**given)
    assert out[:3].isnan().all() and lse[:, :3].isnan().all() and torch.equal(out[3], whole[3])
    with pytest.raises(attnc.InputError, match=r"q_slot, got block_table\[0, 2\] = -1"):
        call.run(**given, check=True)


@pytest.mark.slow("pallas", "sycl", "triton")
def test_a_mask_does_not_excuse_the_page_that_q_slot_reads(kit):
    call = kit.call(op_of(kit, GATED.replace("causal", "k < q")), [1, 1], [9, 9])
    count = call.k[..., 0, 0].numel()
    given = {"gate": kit.normal(count, 2), "doc": kit.ints([0] * count)}
    whole, _ = call.run(**given)
    call.table[0, 2] = -1
    out, _ = call.run(**given)
    assert out[0].isnan().all() and torch.equal(out[1], whole[1])


@pytest.mark.slow("pallas", "sycl", "triton")
def test_an_input_in_pages_serves_plans_the_dense_call_and_gradients(kit):
    op = op_of(kit, GATED)
    q, (k, v) = kit.normal(2, 2, 5, 16).bfloat16(), kit.normal(2, 2, 1, 7, 16, seed=1).bfloat16()
    check_dense(op, q, k, v, gate=kit.normal(14, 2), doc=kit.ints([0, 1] * 7))
    assert_passes(check_batch, op, "3:40,20:33/plan/key_range", kit.device)
    for case in "3:20,9:9/gradients", "5:7,5:7/dense/gradients":
        assert_passes(check_gradients, op, case, kit.device)
