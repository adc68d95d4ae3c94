"""The GPU's schedules, with their barriers and packed loads, on the CPU device."""

from types import SimpleNamespace

import pytest
import torch

import attnc
from attnc.codegen.work.splitting import OWN_SPLITS
from attnc.dsl.errors import TargetError
from attnc.specs import bundled
from attnc.targets.sycl import self_check
from attnc.verify import verify
from attnc.verify.layouts import place_cache
from attnc.verify.operations import check_append
from support.calls import INF, NAN, SINK, Kit, assert_same_bits, guarded, misaligned

CPU = torch.device("cpu")
Q_LENS, KV_LENS = [1, 0, 70, 2, 1], [700, 5, 200, 130, 0]

# Between them: both tilings, a tile test, gaps, tails of channels, every dtype, and a list of keys.
DENSE = (
    *(SINK, "input ends: i32[tokens]"),
    "mask = window(100) and (k // 16) % 3 != 1 or ends[t] - 3 <= k < ends[t]",
)
SIZES = {"heads": 6, "kv_heads": 2, "head_dim": 100, "value_dim": 72}


def dense_call(kit, **fields):
    op = kit.op(*DENSE, **SIZES, **fields)
    ends = torch.arange(sum(Q_LENS) + 1, dtype=torch.int32) * 5 % 90
    return kit.call(op, Q_LENS, KV_LENS, padding=1, sinks=kit.normal(6), ends=ends)


def with_aligned_rows(call):
    def padded(tensor):
        wide = tensor.new_zeros(*tensor.shape[:-1], 112)
        return wide[..., : tensor.shape[-1]].copy_(tensor)

    return call.but(q=padded(call.q), k=padded(call.k), v=padded(call.v))


@pytest.mark.parametrize(
    ("body", "fields"), [("portable", {"kv_dtype": "fp8_e4m3"}), ("xmx", {})], ids=str
)
def test_dense_attention(gpu_body, body, fields):
    call = dense_call(Kit(gpu_body(body), CPU), **fields)
    for splits in None, 3:
        narrow = call.check(splits=splits)
        assert_same_bits(with_aligned_rows(call).run(splits=splits), narrow)


@pytest.mark.parametrize("body", ["portable", pytest.param("xmx", marks=pytest.mark.exhaustive)])
def test_listed_keys_of_a_wide_latent_cache(gpu_body, body):
    kit = Kit(gpu_body(body), CPU)
    sizes = {"heads": 40, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "latent": "true"}
    op = kit.op("input picks: i32[tokens, 70]; keys = picks", dtype="f16", **sizes)
    picks = torch.randint(-9, 99, (3, 70), generator=torch.Generator().manual_seed(0))
    kit.call(op, [1, 2], [90, 60], picks=picks.int()).check()
    # More requests than the planner's work-group has members.
    q_lens = [int(r in (0, 255, 256)) for r in range(300)]
    kit.call(op, q_lens, [50 * n for n in q_lens], picks=picks.int()).check(splits=2)


def records_op(kit, **fields):
    sizes = {"heads": 10, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "latent": "true"}
    return kit.op("input picks: i32[tokens, _]", kv_dtype="fp8_ds_mla", **sizes, **fields)


@pytest.mark.parametrize(
    ("body", "keys"),
    [
        ("portable", "picks"),
        pytest.param("portable", "none", marks=pytest.mark.exhaustive),
        pytest.param("xmx", "picks", marks=pytest.mark.exhaustive),
        pytest.param("xmx", "none", marks=pytest.mark.exhaustive),
    ],
)
def test_records_at_either_alignment(gpu_body, body, keys):
    kit = Kit(gpu_body(body), CPU)
    op = records_op(kit, keys=keys, key_block=6)
    picks = kit.ints([[14, 3, -1, 0, 7, 7, 9], [1, 9, 2, 30, 4, 5, 6], [9, 8, -1, 3, 2, 1, 0]])
    call = kit.call(op, [1, 2], [87, 58], picks=picks)
    by_words = place_cache(op.variant, call.k, "unaligned")
    assert by_words.data_ptr() % 16 == 4
    assert_same_bits(call.but(k=by_words).run(), call.check())
    assert not (fault := check_append(op, 0, CPU).fault), fault


@pytest.mark.exhaustive
@pytest.mark.parametrize("keys", ["picks", "none"])
def test_the_self_check_takes_xmx_over_records(gpu_body, keys, recwarn):
    variant = records_op(Kit("reference", CPU), keys=keys, key_block=6).variant
    portable, xmx = (gpu_body(body).kernels(variant, CPU) for body in ("portable", "xmx"))
    assert self_check.trusted(variant, portable, lambda: xmx, CPU) is xmx
    assert not recwarn


@pytest.mark.exhaustive
@pytest.mark.parametrize("body", ["portable", "xmx"])
def test_split_requests_of_both_heights_keep_their_bits(gpu_body, body):
    """In a batch that takes every part and every item of work that the plan has room for."""
    kit = Kit(gpu_body(body), CPU)
    op = kit.op(heads=7, kv_heads=1, head_dim=16, batch_invariant="true")
    for q_len in 1, 4:
        call = kit.call(op, [q_len] * 3, [8300] * 3)
        out, lse = call.check()
        ends = {"cu_q_lens": kit.ints([0, q_len]), "kv_lens": call.kv_lens[-1:]}
        last = call.but(q=call.q[-q_len:], table=call.table[-1:], **ends)
        expected = out[-q_len:], lse[:, -q_len:].contiguous()
        for options in {}, {"max_q_len": q_len}, {"splits": OWN_SPLITS}:
            assert_same_bits(last.run(**options), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("body", ["portable", "xmx"])
@pytest.mark.parametrize("name", bundled())
def test_a_bundled_variant_on_a_gpu_schedule(gpu_body, name, body):
    report = verify(name, target=gpu_body(body), device="cpu", dense=False)
    assert report.passed, report


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [3, 8, 77, 128])
def test_merging_by_packs_with_a_tail(gpu_body, dtype, channels):
    kit = Kit(gpu_body("portable"), CPU)
    # Rows start on 16 bytes whatever their length.
    a, b = kit.normal(2, 37, 3, 128, dtype=dtype)[..., :channels]
    lse_a, lse_b = 3 * kit.normal(2, 3, 37, seed=1)
    lse_a[0, :9], a[:9, 0], lse_b[0, 5:20], b[5:20, 0] = -INF, NAN, INF, NAN
    expected = attnc.merge_states(a, lse_a, b, lse_b, target="reference")

    wide, assert_intact = guarded(torch.full((37, 3, 128), 7, dtype=dtype), 7)
    packed = attnc.merge_states(a, lse_a, b, lse_b, target=kit.target, out=wide[..., :channels])
    torch.testing.assert_close(packed, expected, rtol=torch.finfo(dtype).eps, atol=1e-5)
    assert (wide[..., channels:] == 7).all()
    assert_intact()
    assert_same_bits(attnc.merge_states(misaligned(a), lse_a, b, lse_b, target=kit.target), packed)


@pytest.fixture
def variant():
    """That of `test_dense_attention`, whose XMX build is then shared."""
    return Kit("reference", CPU).op(*DENSE, **SIZES).variant


def test_the_self_check_takes_xmx_when_it_matches(gpu_body, icpx, variant, recwarn):
    portable, xmx = attnc.targets.get("sycl"), gpu_body("xmx").kernels(variant, CPU)
    assert self_check.trusted(variant, portable.kernels(variant, CPU), lambda: xmx, CPU) is xmx
    assert not recwarn


@pytest.mark.parametrize("part", ["out", "lse"])
def test_the_self_check_refuses_one_wrong_number(variant, part):
    right = attnc.targets.get("reference").kernels(variant, CPU)

    def attention(*arguments, **keywords):
        out, lse = right.attention(*arguments, **keywords)
        (out[40, 5] if part == "out" else lse[5])[40] += 0.25
        return out, lse

    wrong = SimpleNamespace(attention=attention)
    with pytest.warns(RuntimeWarning, match=f"runs without XMX.*`{part}` differed"):
        assert self_check.trusted(variant, right, lambda: wrong, CPU) is right


@pytest.mark.exhaustive
def test_the_self_check_refuses_xmx_that_misreads_an_operand(gpu_body, variant):
    portable = attnc.targets.get("sycl").kernels(variant, CPU)
    faulty = gpu_body("xmx", "-DMODEL_UNPACKED").kernels(variant, CPU)
    with pytest.warns(RuntimeWarning, match="runs without XMX.*`out` differed"):
        assert self_check.trusted(variant, portable, lambda: faulty, CPU) is portable


def test_the_self_check_refuses_xmx_that_the_device_lacks(icpx, variant):
    def absent():
        raise TargetError("no matrix units")

    portable = attnc.targets.get("sycl").kernels(variant, CPU)
    with pytest.warns(RuntimeWarning, match="no matrix units"):
        assert self_check.trusted(variant, portable, absent, CPU) is portable


def test_the_self_check_proves_nothing_when_no_key_is_seen():
    hidden = Kit("reference", CPU).op("input n: i32", mask="n == 12345").variant
    same = attnc.targets.get("reference").kernels(hidden, CPU)
    with pytest.warns(RuntimeWarning, match="no inputs under which the mask shows a key"):
        self_check.trusted(hidden, same, lambda: same, CPU)


@pytest.mark.exhaustive
def test_the_self_check_judges_the_dense_calls_build(gpu_body, variant):
    dense = variant.for_dense()
    portable, xmx = (gpu_body(body).kernels(dense, CPU) for body in ("portable", "xmx"))
    assert self_check.trusted(dense, portable, lambda: xmx, CPU) is xmx
    faulty = gpu_body("xmx", "-DMODEL_UNPACKED").kernels(dense, CPU)
    with pytest.warns(RuntimeWarning, match="runs without XMX.*`out` differed"):
        assert self_check.trusted(dense, portable, lambda: faulty, CPU) is portable
