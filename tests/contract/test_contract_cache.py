"""Writing the cache, fp8 scales, and turning positions into slots."""

from math import e

import pytest
import torch

import attnc
from support.calls import INF, NAN, assert_same_bits, guarded, misaligned

FP8 = torch.float8_e4m3fn
SLOT_DTYPES = pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64], ids=str)


def rows_and_caches(kit, rows, pages, page, heads=1, dim=64):
    k, v = kit.normal(2, rows, heads, dim, dtype=torch.bfloat16, seed=1)
    k_cache, v_cache = kit.normal(2, pages, page, heads, dim, dtype=torch.bfloat16, seed=2)
    return k, v, k_cache, v_cache


def with_rows(cache, slots, rows):
    expected = cache.clone(memory_format=torch.contiguous_format)
    expected.flatten(0, 1)[slots] = rows
    return expected


@SLOT_DTYPES
def test_padding_slots_and_extra_rows_are_skipped(kit, slot_dtype):
    k, v, k_cache, v_cache = rows_and_caches(kit, rows=4, pages=2, page=4)
    k[1:], v[1:] = NAN, NAN
    expected = with_rows(k_cache, [3], k[:1]), with_rows(v_cache, [3], v[:1])
    # The two slots lie in a longer buffer, whose other entries are real slots.
    slots = kit.ints([3, -1, 0, 7], slot_dtype)[:2]
    returned = kit.op(page=4).append(k, v, k_cache, v_cache, slots)
    assert returned[0] is k_cache and returned[1] is v_cache
    assert_same_bits(returned, expected)


@SLOT_DTYPES
def test_slots_outside_the_cache_are_skipped(kit, slot_dtype):
    limits = torch.iinfo(slot_dtype)
    slots = [8, 9, -2, -4, limits.max, limits.min, 7]
    if slot_dtype is torch.int64:
        slots.insert(0, 2**32 + 1)  # slot 1, if it were cut to 32 bits
    k, v, *caches = rows_and_caches(kit, rows=len(slots), pages=2, page=4)
    expected = with_rows(caches[0], [7], k[-1:]), with_rows(caches[1], [7], v[-1:])
    (k_cache, k_intact), (v_cache, v_intact) = (guarded(cache, 7) for cache in caches)
    kit.op(page=4).append(k, v, k_cache, v_cache, kit.ints(slots, slot_dtype))
    assert_same_bits((k_cache, v_cache), expected)
    k_intact()
    v_intact()


@pytest.mark.parametrize(
    ("slots", "fault"), [([3, -2], "-2"), ([48, 0], "48"), ([5, 5], r"slots\[0\] = slots\[1\]")]
)
def test_a_checked_append_refuses_wrong_slots(kit, slots, fault):
    call, new = kit.call(kit.op(), [1], [1]), kit.normal(2, 1, 64, dtype=torch.bfloat16)
    before = call.k.clone()
    with pytest.raises(attnc.InputError, match=f"`slots`.*{fault}"):
        call.op.append(new, new, call.k, call.v, kit.ints(slots), check=True)
    call.op.append(new, new, call.k, call.v, kit.ints([-1, -1]), check=True)
    assert_same_bits(call.k, before)


def test_append_reads_every_stride(kit):
    op = kit.op(heads=3, head_dim=72, value_dim=24, page=5)
    k, v, k_cache, v_cache = rows_and_caches(kit, rows=6, pages=3, page=5, heads=3, dim=72)
    k, v = misaligned(k), v[..., :24]
    k_cache, v_cache = k_cache.transpose(1, 2).contiguous().transpose(1, 2), v_cache[..., 1:25]
    slots = [14, 0, 4, 5, 9, 7]
    expected = with_rows(k_cache, slots, k), with_rows(v_cache, slots, v)
    strided_slots = kit.ints([[slot, 1] for slot in slots])[:, 0]
    assert_same_bits(op.append(k, v, k_cache, v_cache, strided_slots), expected)


@pytest.mark.slow("sycl")
def test_a_latent_cache_has_no_values_to_append(kit):
    k, _, cache, _ = rows_and_caches(kit, rows=2, pages=2, page=16, dim=72)
    expected = with_rows(cache, [31, 2], k)
    op = kit.op(head_dim=72, value_dim=64, latent="true")
    assert op.append(k, None, cache, None, kit.ints([31, 2]))[1] is None
    assert_same_bits(cache, expected)


def append_fp8(kit, values, **scales):
    """What a cache holds, for K and for V, after these values are appended."""
    rows = torch.nn.functional.pad(values, (0, -len(values) % 1024)).view(-1, 1, 64)
    k_cache, v_cache = torch.zeros(2, len(rows) // 16, 16, 1, 64, device=kit.device).to(FP8)
    slots = torch.arange(len(rows), device=kit.device)
    fields = {"dtype": "f32"} if values.dtype is torch.float32 else {}
    kit.op(kv_dtype="fp8_e4m3", **fields).append(rows, rows, k_cache, v_cache, slots, **scales)
    return k_cache.flatten()[: len(values)], v_cache.flatten()[: len(values)]


@pytest.mark.slow("sycl")
def test_fp8_rounds_ties_to_even_and_saturates(kit):
    values = kit.floats([256, 272, 320, 448, 465, -1000, INF, -INF], torch.bfloat16)
    for stored in append_fp8(kit, values):
        assert stored.float().tolist() == [256, 256, 320, 448, 448, -448, 448, -448]


def test_fp8_rounds_as_torch_does_around_every_value(kit):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[:-1] + exact[1:]) / 2
    values = torch.cat([exact, ties, ties.nextafter(exact[:-1]), ties.nextafter(exact[1:])])
    values = torch.cat([values, -values])
    for stored in append_fp8(kit, values.to(kit.device)):
        assert_same_bits(stored.cpu(), values.to(FP8))


def test_append_divides_by_each_scale(kit):
    values = kit.floats([1, -6, 1000], torch.bfloat16)
    k, v = append_fp8(kit, values, k_scale=0.25, v_scale=kit.floats(4))
    assert (k.float().tolist(), v.float().tolist()) == ([4, -24, 448], [0.25, -1.5, 256])


# Each way through a kernel: the statements of its spec, its rows, and the call's keywords.
PATHS = {
    "decode": ((), 1, {}),
    "lean decode": ((), 1, {"max_q_len": 1}),
    "split": ((), 1, {"splits": 2}),
    "prefill": (("mask = true",), 70, {}),
    "unpaged": ((), 1, {"paged": False}),
    "with a score": (("score = s + 1",), 1, {}),
    "listed keys": (("input picks: i32[tokens, 2]; keys = picks",), 1, {"picks": [[1, 0]]}),
}


@pytest.mark.slow("pallas", "sycl", but={"path": ["prefill", "listed keys"]})
@pytest.mark.parametrize("path", PATHS)
def test_every_path_applies_the_fp8_scales(kit, path):
    statements, q_len, keywords = PATHS[path]
    keywords = {n: kit.ints(v) if isinstance(v, list) else v for n, v in keywords.items()}
    op = kit.op(*statements, kv_dtype="fp8_e4m3", scale=1)
    call = kit.call(op, [q_len], [2], values=lambda r, k, g: 2 * k, **keywords)
    call.q[..., 0] = 1
    call = call.but(k=(2 * call.v.float()).to(FP8))
    out, _ = call.check(k_scale=0.25, v_scale=0.5)
    assert out.flatten().tolist() == pytest.approx([e / (1 + e)] * out.numel(), rel=2**-7)


@pytest.mark.slow("pallas", "sycl", but={"kv_dtype": ["fp8_e4m3"]})
@pytest.mark.parametrize("kv_dtype", ["fp8_e4m3", "bf16"])
def test_scales_may_be_numbers_tensors_or_one_for_each_head(kit, kv_dtype):
    call = kit.call(kit.op(heads=4, kv_heads=2, kv_dtype=kv_dtype), [1, 5], [70, 20])
    expected = call.check(k_scale=0.5, v_scale=3.0)
    assert_same_bits(call.run(k_scale=kit.floats(0.5), v_scale=kit.floats([3, 3])), expected)
    call.check(k_scale=kit.floats([0.3, 2]), v_scale=kit.floats([5, 0.1]))
    call.check(v_scale=0.7)


def test_what_append_stores_is_what_attention_reads(kit):
    op = kit.op(heads=4, kv_heads=2, kv_dtype="fp8_e4m3")
    scales = {"k_scale": kit.floats([0.25, 2]), "v_scale": kit.floats([4, 0.5])}
    call = kit.call(op, [3], [40], **scales)
    keys = torch.arange(40, device=kit.device)
    slots = call.table[0, keys // 16] * 16 + keys % 16
    k, v = (
        (cache.float().flatten(0, 1)[slots] * scale[:, None]).bfloat16()
        for cache, scale in zip((call.k, call.v), scales.values(), strict=True)
    )
    expected = call.check()
    call.poison(0, range(40))
    op.append(k, v, call.k, call.v, slots, **scales)
    assert_same_bits(call.run(), expected)


def test_a_hole_does_not_become_slot_zero(kit):
    arguments = kit.ints([[0, 5, -1]]), kit.ints([0]), kit.ints([[7, 2]])
    assert attnc.to_slots(*arguments, 4, target=kit.target).tolist() == [[28, 9, -1]]


def test_slots_are_never_looked_up_outside_the_table(kit):
    table = kit.ints([[3, 3, 3], [7, 2, 3], [3, 3, 3]])[1:2, :2]
    picks = kit.ints([[8, 1], [0, 1], [0, 1], [2**31 - 1, -(2**31)]])
    slots = attnc.to_slots(picks, kit.ints([0, 1, -1, 0]), table, 4, target=kit.target)
    assert slots.tolist() == [[-1, 29], [-1, -1], [-1, -1], [-1, -1]]


def test_a_freed_page_has_no_slots(kit):
    arguments = kit.ints([[1, 4, 8]]), kit.ints([0]), kit.ints([[-1, 5, -7]])
    assert attnc.to_slots(*arguments, 3, target=kit.target).tolist() == [[-1, 16, -1]]


def test_long_strided_rows_of_picks(kit):
    generator = torch.Generator().manual_seed(0)
    table = torch.randperm(150, generator=generator).view(3, 50).int().to(kit.device)
    picks = torch.randint(50 * 48, (2500, 4), generator=generator).int().to(kit.device).T
    requests = kit.ints([2, 0, 0, 1])
    expected = table[requests[:, None], picks // 48] * 48 + picks % 48
    assert torch.equal(attnc.to_slots(picks, requests, table, 48, target=kit.target), expected)


@pytest.mark.slow("pallas")
def test_an_fp8_cache_may_be_held_as_bytes(kit):
    op = kit.op(kv_dtype="fp8_e4m3")
    call = kit.call(op, [1], [2], values=lambda r, k, g: 1)
    raw = call.but(k=call.k.view(torch.uint8), v=call.v.view(torch.uint8))
    new = kit.floats(4, torch.bfloat16).repeat(1, 1, 64)
    returned = op.append(new, new, raw.k, raw.v, call.table[0, :1] * 16)
    assert returned[0] is raw.k and returned[1] is raw.v
    assert (raw.run()[0] == 2.5).all()


@pytest.mark.slow("pallas", "sycl", but={"kv_dtype": ["fp8_e4m3"]})
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_e4m3"])
def test_a_scale_of_zero_stores_zeros(kit, kv_dtype):
    op = kit.op(heads=4, kv_heads=2, kv_dtype=kv_dtype)
    call = kit.call(op, [1], [1], k_scale=0.0, v_scale=kit.floats([0, 1]))
    new = kit.floats([0, 3], torch.bfloat16).repeat(1, 2, 32)
    op.append(new, new, call.k, call.v, call.table[0, :1] * 16, **call.keywords)
    assert call.run()[0].tolist() == [[[0] * 64] * 2 + [[0, 3] * 32] * 2]


@pytest.mark.slow("sycl")
@pytest.mark.parametrize(
    "fields",
    [
        {"head_dim": 576, "value_dim": 512, "latent": "true", "kv_dtype": "fp8_ds_mla"},
        {"kind": "indexer", "top": 1, "kv_dtype": "fp8_ds_index"},
    ],
    ids=lambda fields: fields["kv_dtype"],
)
def test_a_scale_of_zero_stores_the_record_of_a_row_of_zeros(kit, fields):
    op = kit.op(**fields)
    new = kit.normal(1, 1, op.variant.head_dim, dtype=torch.bfloat16).abs()
    caches = [kit.ints([0], torch.uint8).repeat(1, *op.variant.cache_shape) for _ in range(2)]
    op.append(new, None, caches[0], None, kit.ints([0]), 0.0)
    op.append(new * 0, None, caches[1], None, kit.ints([0]))
    assert_same_bits(*caches)
