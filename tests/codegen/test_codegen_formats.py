"""The lowering of formats, run on the host, beside the reference."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from attnc.codegen.cache import Cache, elements
from attnc.codegen.cache.fetches import share
from attnc.codegen.ir import build as b
from attnc.codegen.ir import evaluate
from attnc.codegen.ir.statements import function
from attnc.codegen.program import lower
from attnc.dsl import parse
from attnc.dsl.elements import Element
from attnc.dsl.ir import Type
from attnc.dsl.library import prelude_formats
from attnc.dsl.reference import formats
from attnc.explain import caches
from support.fuzzer.formats import ODD_FORMATS, draw_formats

ROOT = Path(__file__).parents[2]


def lowered(fields, head_dim=128):
    block = f"attention a {{ heads = 1; head_dim = {head_dim}; {fields} }}"
    return lower(parse(ODD_FORMATS + block).variant())


def as_bytes(element, codes):
    if element.bits == 4:
        return torch.from_numpy((codes[0::2] | codes[1::2] << 4).astype(np.uint8))
    return torch.from_numpy(codes.astype(f"<u{element.bits // 8}").view(np.uint8))


@pytest.mark.parametrize("element", Element)
def test_every_code_and_every_tie(element):
    codes = np.arange(2 ** min(element.bits, 16), dtype=np.int32) << max(element.bits - 16, 0)
    values = formats.widened(element, as_bytes(element, codes)).numpy()
    np.testing.assert_array_equal(
        evaluate.run(elements.widening(element), {"code": codes})["x"], values
    )

    finite = np.unique(values[np.isfinite(values)]).astype(np.float64)
    ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)
    near = [np.nextafter(ties, np.float32(side)) for side in (np.inf, -np.inf)]
    odd = np.float32([np.inf, -np.inf, np.nan, -np.nan, 3e38, -1e-45, 1e-45, -0.0])
    x = np.concatenate([values, ties, *near, odd]).repeat(2)
    for saturates in (True, False) if element.bits > 8 else (True,):
        code = elements.narrowed(element, b.param("x", type=Type.F32), saturates)
        got = evaluate.run(function("narrowed", "", code=code), {"x": x})["code"]
        expected = formats.narrowed(element, torch.from_numpy(x), saturates)
        assert torch.equal(as_bytes(element, got), expected)


@pytest.mark.parametrize("seed", range(25))
def test_a_drawn_format_makes_the_references_round_trip(seed):
    rng = random.Random(seed)
    body = [
        f"head_dim = {rng.choice([24, 64, 96, 99, 128, 576])}",
        "value_dim = 8",
        "latent = true",
    ]
    text, body = draw_formats(rng, body, None)
    variant = parse(f"{text}attention a {{ heads = 1; page = 4; {'; '.join(body)} }}").variant()
    if not variant.formats:
        return
    format, rows = variant.kv_dtype, torch.randn(4, 1, variant.head_dim)
    cache = torch.empty(1, *variant.cache_shape, dtype=torch.uint8)
    formats.write(format, cache, torch.zeros(4, dtype=torch.long), torch.arange(4), rows)
    got = caches.round_trip(Cache(format, "k", variant.dtype), rows[:, 0].numpy())
    np.testing.assert_allclose(got, formats.read_all(format, cache)[0, :, 0], 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("fields", "apart"),
    [
        ("kv_dtype = int8_per_token_head", "kv"),
        ("kv_dtype = inverse", "kv"),
        ("kv_dtype = fp8_per_token_head; dtype = f16", "k"),
        ("kv_dtype = fp8_per_token_head; dtype = f16; latent = true", ""),
        ("kv_dtype = nvfp4; v_dtype = fp8_ds_index", "v"),
        ("kv_dtype = unaligned; v_dtype = int4_groups", ""),
    ],
)
def test_a_factor_that_is_the_same_along_a_row_is_found(fields, apart):
    found = lowered(fields).formats
    assert "".join(x for x in "kv" if found.factor(x)) == apart


def test_neighbouring_elements_are_fetched_as_one():
    reader = lowered("kv_dtype = fp8_ds_mla", 576).formats.k.reader
    sizes = [fetch.size for fetch in share(reader, range(0, 576, 64), 8, 8).fetches]
    assert sorted(sizes) == [8] * 8 + [16, 16]
    assert share(lowered("kv_dtype = halves").formats.k.reader, [0, 64], 8, 8) is None


def test_explain_gives_bytes_and_errors():
    facts = caches.facts_of(lowered("kv_dtype = int8_per_token_head; v_dtype = nvfp4").variant)
    assert facts["bytes_a_token"] == 132 + 72
    # A step is a 127th of a peak near 2.8, and rounding's error is a step over the root of 12.
    assert facts["k"]["round_trip_error"] == pytest.approx(2.8 / 127 / 12**0.5, rel=0.1)
    assert "nvfp4, 72 bytes, 4.5 bits a channel" in caches.as_text(facts)
    text = (
        "format f { store s: f32[1] = peak(0, dim); store a: f16[dim] = x[i] / s[0]; value = a[c] }"
    )
    variant = parse(text + "attention a { heads = 1; head_dim = 8; kv_dtype = f }").variant()
    assert "A row of zeros comes back as NaN" in caches.as_text(caches.facts_of(variant))


def test_no_generator_names_a_format():
    names = re.compile(r"\b(" + "|".join(prelude_formats()) + r")\b", re.IGNORECASE)
    files = (
        x for folder in ("codegen", "templates", "targets") for x in (ROOT / folder).rglob("*")
    )
    assert not [x for x in files if x.suffix in (".py", ".j2") and names.search(x.read_text())]
