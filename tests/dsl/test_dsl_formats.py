"""`format` blocks, and what the reference makes of them."""

import math
import struct

import pytest
import torch

from attnc.dsl import parse, reference
from attnc.dsl.elements import Element
from attnc.dsl.errors import InputError
from attnc.dsl.library import prelude_formats
from attnc.dsl.reference import formats
from attnc.tuned.meaning import meaning
from support import recipes

INF, NAN = math.inf, math.nan
HALVED = "format f { store a: i8[dim] = x[i] / 2; value = 2 * a[c] }\n"


def variant(text="", fields="kv_dtype = f", **overrides):
    block = f"attention a {{ heads = 2; head_dim = 8; page = 2; {fields} }}"
    return parse(text + block).variant(overrides=overrides)


def appended(made, k, slots):
    """A page of 0xEE, with `k` in it as keys."""
    k_cache, v_cache = (torch.full((1, *made.shape_of(x)), 0xEE, dtype=torch.uint8) for x in "kv")
    reference.append(made, k, k, k_cache, v_cache, torch.tensor(slots))
    return k_cache


@pytest.mark.parametrize(
    ("element", "given", "read"),
    [
        ("i8", [0.5, 1.5, -2.5, 127.6, -INF, NAN], [0, 2, -2, 127, -128, 0]),
        ("u8", [-0.6, 254.5, 255.5, NAN], [0, 254, 255, 0]),
        ("i4", [7.5, -8.5, -0.5, -1.5], [7, -8, 0, -2]),
        ("u4", [14.5, 99, -1, 2.5], [14, 15, 0, 2]),
        (
            "e2m1",
            [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -7, NAN, 0.26],
            [0, 1, 1, 2, 2, 4, 4, -6, 0, 0.5],
        ),
        ("e4m3", [464, -INF, 17, 19, 2**-10, NAN], [448, -448, 16, 20, 0, NAN]),
        ("e4m3fnuz", [250, 2**-10, 2**-11, NAN], [240, 2**-10, 0, NAN]),
        ("e5m2", [INF, 4.5, 5.5, 2**-16], [57344, 4, 6, 2**-16]),
        ("e8m0", [1.49, 1.5, 3, 0, -4, INF, NAN], [1, 2, 4, 2**-127, 2**-127, 2**127, NAN]),
        ("f16", [65520, 2049, 2051], [65504, 2048, 2052]),
        ("bf16", [-INF, 257, 259], [-Element.BF16.largest, 256, 260]),
        ("f32", [INF, 0.5], [Element.F32.largest, 0.5]),
    ],
)
def test_a_store_rounds_to_nearest_even_and_saturates(element, given, read):
    data = formats.narrowed(Element(element), torch.tensor(given, dtype=torch.float32))
    got, expected = formats.widened(Element(element), data), torch.tensor(read, dtype=torch.float32)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


PARTS = """format f {
  store codes: i4[dim] = x[i] / step[0]
  store step:  f16[1]  = peak(0, dim) / 7
  store ends:  u8[2]   = 100 + low(0, 2) if i == 0 else high(6, 2)
  value = codes[c] * step[0]
  planar = PLANAR
}
"""
ROW = torch.tensor([2.0, -4, 6, 0, -14, 8, 10, 12])
CODES, ENDS = [0xE1, 0x03, 0x49, 0x65], [96, 12]


def step(size):
    return list(struct.pack("<e", size))


@pytest.mark.parametrize(
    ("planar", "page"),
    [
        ("false", [*[0xEE] * 16, *CODES, *step(2), *ENDS, *CODES, *step(4), 92, 24]),
        (
            "true",
            [*[0xEE] * 8, *CODES * 2, *[0xEE] * 4, *step(2), *step(4), *[0xEE] * 4, *ENDS, 92, 24],
        ),
        ("step", [*[0xEE] * 8, *CODES * 2, *[0xEE] * 8, *step(2), *ENDS, *step(4), 92, 24]),
    ],
)
def test_parts_lie_in_order_with_no_gaps(planar, page):
    made, rows = variant(PARTS.replace("PLANAR", planar)), torch.stack([ROW, 2 * ROW])
    cache = appended(made, rows[None], [1])
    assert cache.flatten().tolist() == page
    assert torch.equal(formats.read_all(made.kv_dtype, cache)[0, 1], rows.double())


def test_a_part_reads_another_as_it_was_stored():
    text = "format f { store a: u8[dim] = x[i] - b[0]; store b: u4[2] = 2.6; value = a[c] }\n"
    assert appended(variant(text), torch.full((1, 2, 8), 10.6), [0])[0, 0, 0, 0] == 8


@pytest.mark.parametrize("name", ["fp8_ds_mla", "fp8_ds_index"])
def test_deepseeks_caches_keep_their_bytes(name):
    """As the manual had them before formats were specs."""
    dim, run = (576, 128) if name == "fp8_ds_mla" else (132, 132)
    made = variant(fields=f"kv_dtype = {name}; kv_heads = 1; latent = true", head_dim=dim)
    x = torch.randn(2, dim, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[9], [1e-6]]
    )
    runs = x[:, : dim // run * run].view(2, -1, run)
    scales = runs.abs().amax(-1).clamp(min=1e-4) / 448
    codes = (runs / scales[..., None]).flatten(1).clamp(-448, 448).to(torch.float8_e4m3fn)
    parts = [each.view(torch.uint8) for each in (codes, scales)]
    expected = torch.cat([each.flatten() for each in parts])
    if name == "fp8_ds_mla":
        expected = torch.cat([*parts, x[:, 512:].bfloat16().view(torch.uint8)], 1).flatten()
    cache = torch.empty(1, *made.cache_shape, dtype=torch.uint8)
    reference.append(made, x[:, None], None, cache, None, torch.arange(2))
    assert torch.equal(cache.flatten(), expected)


@pytest.mark.parametrize(
    ("name", "dim", "size"),
    [
        *[(f"fp8_{type}", 128, 128) for type in ("e4m3", "e5m2", "e4m3fnuz")],
        *[
            (name, 128, 132)
            for name in ("int8_per_token_head", "fp8_per_token_head", "fp8_ds_index")
        ],
        *[("int4_groups", 128, 80), ("nvfp4", 128, 72), ("mxfp4", 128, 68)],
        *[("fp8_ds_mla", 576, 656), ("fp8_ds_v4", 512, 584)],
    ],
)
def test_the_preludes_formats_hold_zeros_and_the_largest_numbers(name, dim, size):
    made = variant(fields=f"kv_dtype = {name}; v_dtype = mxfp4; kv_heads = 1", head_dim=dim)
    assert made.row_bytes("k") == size and name in prelude_formats()
    rows = torch.zeros(2, 1, dim)
    rows[1, 0, :2] = torch.tensor([1, -1]) * torch.finfo(torch.bfloat16).max
    read = formats.read_all(made.kv_dtype, appended(made, rows, [0, 1]))[0, :, 0].float()
    assert read[0].eq(0).all() and read.isfinite().all() and read[1, 0] > 0 > read[1, 1]


def test_a_listing_holds_the_formats_that_it_needs():
    text = "def half(y) = y / 2\n" + HALVED.replace("x[i] / 2", "half(x[i])")
    text += HALVED.replace("f {", "unused {")
    made = variant(text, "", kv_dtype="f")
    assert "unused" not in made.listing
    assert meaning(parse(made.listing).variant()) == meaning(made) == meaning(variant(HALVED))
    assert meaning(made) != meaning(variant(HALVED.replace("/ 2", "/ 3")))
    assert meaning(made) != meaning(variant(HALVED.replace("i8", "u8")))


@pytest.mark.parametrize("name", ["int4_groups", "fp8"])
def test_a_specs_own_format_wins(name):
    assert variant(HALVED.replace("f {", name + " {"), "", kv_dtype=name).row_bytes("k") == 8


def test_the_new_words_are_still_names():
    fields = "let format = 2; let store = format; let slots = 5; let v_dtype = store; "
    made = variant(fields=fields + "input k_slot: i32[slots]; mask = k < k_slot[v_dtype]")
    assert [(each.name, each.dims) for each in made.inputs] == [("k_slot", (5,))]
    assert not made.formats


def test_keys_and_values_may_differ():
    made = variant(HALVED, "v_dtype = f; value_dim = 12")
    assert (made.kv_dtype.element, made.shape_of("k")) == ("bfloat16", (2, 2, 8))
    assert (made.v_dtype.element, made.shape_of("v")) == ("uint8", (2, 2, 12))
    assert not made.for_dense().formats


def test_the_manuals_example_runs():
    made = recipes.run("formats.md")
    # The first token sees only its own value, whose groups of 32 channels have 16 levels each.
    first = made["out"][0, :: made["op"].variant.group].float().unflatten(-1, (-1, 32))
    value = made["v"][0].float().unflatten(-1, (-1, 32))
    step = (value.amax(-1, keepdim=True) - value.amin(-1, keepdim=True)) / 15
    rounding = 15 * step * 2**-11 + first.abs() * 2**-8  # of the step to f16, and of `out` to bf16
    assert ((first - value).abs() <= step / 2 + rounding).all()


def test_one_variants_format_overrides_anothers():
    first = variant(HALVED)
    assert str(variant(HALVED, "", v_dtype=first.kv_dtype).v_dtype) == "f"


@pytest.mark.parametrize(("latent", "cache"), [(False, "K"), (True, "v")])
def test_only_a_cache_that_exists_has_a_shape(latent, cache):
    with pytest.raises(InputError, match=f"got '{cache}'"):
        variant(HALVED, latent=latent).shape_of(cache)
