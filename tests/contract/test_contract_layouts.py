"""One fused cache in tpu-inference's packings, which these tests lay out for themselves."""

import pytest
import torch

import attnc
from attnc.verify import verify
from support.calls import NAN, SINK, assert_rows, assert_same_bits, bits, misaligned

LAYOUTS = pytest.mark.parametrize("layout", ["interleaved", "concat"])
# head_dim, kv_heads, dtype, kv_dtype
SIZES = pytest.mark.parametrize(
    "sizes",
    [(64, 3, "bf16", "bf16"), (96, 1, "f32", "f32"), (128, 3, "bf16", "fp8_e4m3")],
    ids=lambda sizes: "-".join(map(str, sizes)),
)


def ops(kit, layout, sizes, *statements, **fields):
    """With two caches, and with one."""
    fields |= dict(zip(("head_dim", "kv_heads", "dtype", "kv_dtype"), sizes, strict=True))
    fields["heads"] = 2 * fields["kv_heads"]
    return kit.op(*statements, **fields), kit.op(*statements, layout=layout, **fields)


def packed(layout, k, v, padding=NAN):
    *outer, heads, _ = k.shape
    packing = 4 // k.itemsize
    if layout == "interleaved":
        rows = [x[..., g, :].float() for g in range(heads) for x in (k, v)]
    else:
        rows = torch.cat([k.float(), v.float()], dim=-1).unbind(-2)
    words, lanes = -(-len(rows) // packing), -(-max(r.shape[-1] for r in rows) // 128) * 128
    cache = torch.full((*outer, words, packing, lanes), padding, device=k.device)
    for index, row in enumerate(rows):
        cache[..., index // packing, index % packing, : row.shape[-1]] = row
    return cache.to(k.dtype)


def fused(call, op):
    return call.but(op=op, k=packed(op.variant.layout, call.k, call.v), v=None)


@pytest.mark.parametrize(
    ("fields", "shape"),
    [
        ("layout = interleaved; kv_heads = 8; head_dim = 128", (16, 8, 2, 128)),
        ("layout = interleaved; kv_heads = 3; head_dim = 96; dtype = f32", (16, 6, 1, 128)),
        (
            "layout = interleaved; kv_heads = 3; head_dim = 192; kv_dtype = fp8_e4m3",
            (16, 2, 4, 256),
        ),
        ("layout = concat; kv_heads = 8; head_dim = 64", (16, 4, 2, 128)),
        ("layout = concat; kv_heads = 1; head_dim = 64; kv_dtype = fp8_e4m3", (16, 1, 4, 128)),
        ("layout = concat; kv_heads = 3; head_dim = 96", (16, 2, 2, 256)),
        ("kv_heads = 3; head_dim = 96", (16, 3, 96)),
    ],
)
def test_the_shape_of_the_cache(fields, shape):
    assert attnc.compile(f"attention a {{ heads = 24; {fields} }}").variant.cache_shape == shape


@pytest.mark.slow("sycl")
@pytest.mark.slow("pallas", but={"layout": ["interleaved"]})
@pytest.mark.slow("pallas", but={"sizes": [(128, 3, "bf16", "fp8_e4m3")]})
@LAYOUTS
@SIZES
def test_attention_means_what_it_does_with_two_caches(kit, layout, sizes):
    split, op = ops(kit, layout, sizes, SINK, mask="window(24)")
    keywords = {"sinks": kit.normal(op.variant.heads), "k_scale": 0.5, "v_scale": 1.25}
    call = kit.call(split, [1, 0, 5], [40, 3, 18], padding=1, **keywords)
    call.check(fused(call, op).run(check=True))


@pytest.mark.slow("sycl", but={"sizes": [(128, 3, "bf16", "fp8_e4m3")]})
@LAYOUTS
@SIZES
def test_append_writes_its_rows_and_no_padding(kit, layout, sizes):
    _, op = ops(kit, layout, sizes, SINK, mask="window(24)")
    width, heads = sizes[:2]
    dtype = torch.float32 if sizes[2] == "f32" else torch.bfloat16
    stored = torch.float8_e4m3fn if sizes[3] == "fp8_e4m3" else dtype
    k, v = kit.normal(2, 4, heads, width, dtype=dtype, seed=1)
    old = kit.normal(2, 3, 16, heads, width, dtype=stored, seed=2)
    cache = packed(layout, *old, padding=7.0)
    returned = op.append(k, v, cache, None, kit.ints([47, -1, 0, 17]), v_scale=0.5)
    assert returned[0] is cache and returned[1] is None
    new = torch.stack([k, 2 * v]).to(stored)
    bits(old).flatten(1, 2)[:, [47, 0, 17]] = bits(new)[:, [0, 2, 3]]
    assert_same_bits(cache, packed(layout, *old, padding=7.0))


@pytest.mark.slow("pallas", "sycl")
@LAYOUTS
def test_narrower_values_unpaged(kit, layout):
    split, op = ops(kit, layout, (72, 2, "bf16", "bf16"), value_dim=24)
    call = kit.call(split, [1, 1], [20, 3], values=lambda r, k, g: k + 10 * g, paged=False)
    assert_rows(fused(call, op).run(check=True), [[9.5, 9.5, 19.5, 19.5], [1, 1, 11, 11]])


@pytest.mark.slow("pallas", "sycl")
@LAYOUTS
def test_a_fused_cache_may_be_a_view(kit, layout):
    split, op = ops(kit, layout, (64, 3, "bf16", "bf16"))
    call = kit.call(split, [2], [20])
    one = fused(call, op)
    layer = torch.stack([torch.full_like(one.k, NAN), one.k], dim=1)[:, 1]
    for cache in layer, misaligned(one.k):
        call.check(one.but(k=cache).run())


@LAYOUTS
def test_a_cache_of_another_form_is_refused(kit, layout):
    split, op = ops(kit, layout, (64, 3, "bf16", "bf16"))
    call = kit.call(split, [2], [20])
    one = fused(call, op)
    for wrong, text in [
        (call.but(op=op), r"`k_cache`: expected shape \[pages, page=16, [23], 2, 128\]"),
        (one.but(v=one.k), f"`v_cache`: expected None, as `layout = {layout}`"),
        (one.but(k=one.k.transpose(2, 3).contiguous().transpose(2, 3)), "viewed as one"),
    ]:
        with pytest.raises(attnc.InputError, match=text):
            wrong.run()


@pytest.mark.slow("pallas", "sycl")
@LAYOUTS
@pytest.mark.parametrize("case", ["append", "2:19,1:5/layout=strided", "2:19/unpaged/data=edges"])
def test_verify_makes_fused_caches(kit, layout, case):
    sizes = {"layout": layout, "heads": 3, "kv_heads": 3}
    report = verify("smollm2", target=kit.target, device=kit.device, overrides=sizes, case=case)
    assert report.passed, report
