"""Blocks, inheritance, defs, overrides and listings."""

import re
import subprocess
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from attnc.dsl import parse, parse_file
from attnc.dsl.errors import SpecError
from attnc.dsl.ir import Const, DType, Op, Read
from attnc.specs import bundled_blocks

BASE = """
attention base {
  heads = 8; head_dim = 64
  input sinks: f32[heads]
  let span = 4
  mask = window(span)
  sink = sinks[h]
}
"""


def meaning(value):
    """A variant or an expression as plain data, without positions or listing."""
    if isinstance(value, tuple):
        return tuple(map(meaning, value))
    if not is_dataclass(value):
        return value
    kept = [each.name for each in fields(value) if each.name not in ("span", "listing")]
    return {name: meaning(getattr(value, name)) for name in kept}


def block(body, top=""):
    return parse(f"{top}\nattention a {{ heads = 8; head_dim = 64\n{body}\n}}").variant()


def child(body, **overrides):
    return parse(f"{BASE}attention b extends base {{ {body} }}").variant("b", overrides)


def same_mask(variant, text):
    return meaning(variant.mask) == meaning(block(f"mask = {text}").mask)


def test_defaults():
    variant = block("")
    assert (variant.kv_heads, variant.value_dim, variant.page) == (8, 64, 16)
    assert (variant.dtype, variant.kv_dtype, variant.latent) == (DType.BF16, DType.BF16, False)
    assert (variant.sink, variant.keys, variant.inputs) == (None, None, ())
    assert (variant.scale.value, variant.score.name) == (0.125, "s")
    assert same_mask(variant, "k <= q")


def test_statements_come_in_any_order_and_brackets_span_lines():
    variant = parse("""
        attention a
        {
          mask = (near(span)  # a comment
                  or flags[r,
                           0,]);;
          let span = 2 * page; page = head_dim // 2
          input flags: bool[requests, _]
          head_dim = 16; heads = 1 }
        def near(n) = q - k < n + heads""").variant()
    near, flag = variant.mask.args
    assert near.args[1].value == 17
    assert flag.input.dims == ("requests", "_")


def test_inherited_statements_and_defaults_see_final_values():
    variant = child("let span = 9; head_dim = 16; dtype = f16", heads=2)
    assert same_mask(variant, "window(9)")
    assert (variant.kv_heads, variant.value_dim, variant.scale.value) == (2, 16, 0.25)
    assert (variant.kv_dtype, variant.inputs[0].dims) == (DType.F16, (2,))


def test_super_reads_each_ancestor_in_turn():
    text = f"""{BASE}
    attention b extends base {{ mask = super.mask or k == 1; let span = super.span * 2 }}
    attention c extends b {{ mask = super.mask or k == super.page; page = 1
      let super_mask = 0 }}"""
    assert same_mask(parse(text).variant("c"), "window(8) or k == 1 or k == 16")
    assert same_mask(parse(text).variant("c", {"span": 3}), "window(3) or k == 1 or k == 16")
    assert meaning(parse(parse(text).variant("c").listing).variant()) == meaning(
        parse(text).variant("c")
    )


def test_none_clears_sink_and_keys():
    assert isinstance(child("").sink, Read)
    assert child("sink = none").sink is None
    assert child("", sink=None).sink is None
    sparse = "input picks: i32[tokens, _]; keys = picks"
    assert child(sparse).keys.name == "picks"
    assert child(sparse, keys="none").keys is None


def test_a_def_takes_tensors_and_its_parameters_shadow():
    variant = block("input x: i32[_]; mask = f(x, 3)", top="def f(table, q) = table[k] < q")
    read, limit = variant.mask.args
    assert (read.input.name, limit.value) == ("x", 3)


def test_names_of_other_languages_and_choices_are_free():
    variant = block("let lambda = 2; let split = 3; let inf = 4; page = lambda * split * inf")
    assert variant.page == 24
    assert block("let split = 3; layout = split; input class: i32").inputs[0].name == "class"


def test_a_constant_condition_picks_a_branch():
    text = "let n = 0; mask = chunk(n) if n > 0 else causal; kv_dtype = f16 if n > 0 else fp8_e4m3"
    assert same_mask(block(text), "causal")
    assert block(text).kv_dtype is DType.FP8_E4M3


def test_scale_is_an_input_or_a_readable_constant():
    assert block("input c: f32; scale = c").scale.input.name == "c"
    score = block("scale = 2; score = s / scale").score
    assert score.op is Op.DIV
    assert score.args[1].value == 2.0


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("page", np.int64(64), 64),
        ("page", " 64 ", 64),
        ("page", "2 * super.page", 32),
        ("latent", np.bool_(True), True),
        ("latent", "True", True),
        ("latent", "false", False),
        ("dtype", "f16", DType.F16),
        ("dtype", "float32", DType.F32),
        ("dtype", DType.F32, DType.F32),
        ("dtype", torch.float16, DType.F16),
        ("kv_dtype", torch.float8_e4m3fn, DType.FP8_E4M3),
        ("kv_dtype", np.dtype("float32"), DType.F32),
        ("scale", "1 / sqrt(16)", 0.25),
        ("scale", np.float32(0.5), 0.5),
        ("scale", -1e-7, -1e-7),
        ("scale", 1, 1.0),
        ("sink", -float("inf"), -float("inf")),
    ],
)
def test_overrides(name, value, expected):
    variant = child("", **{name: value})
    result = getattr(variant, name)
    assert (result.value if isinstance(result, Const) else result) == expected
    assert meaning(parse(variant.listing).variant()) == meaning(variant)


@pytest.mark.parametrize(
    ("name", "value", "message", "remedy"),
    [
        ("spam", 1, "`b` has no field or `let` named `spam`", "did you mean `span`?"),
        ("sinks", 1, "`sinks` is an input, so it cannot be overridden", "pass it at each call"),
        (
            "mask",
            "true",
            "`mask` is not a constant, so it cannot be overridden",
            "override a `let`",
        ),
        ("span", [1], "the override of `span` is a list", "pass a bool, a number"),
        ("span", torch.ones(1), "the override of `span` is a Tensor", "pass a bool, a number"),
        ("span", float("nan"), "the override of `span` is NaN", "pass a number"),
        ("span", 2**31, "this number does not fit in an i32", "ints run from"),
        ("span", "", "expected an expression, found the end of the line", "give it a value"),
        ("span", "1; page = 2", "unexpected `page`", "an override is one expression"),
        ("page", 16.0, "`page` must be an int, not a float", "write a whole number"),
        ("page", True, "`page` must be an int, not a bool", "write a whole number"),
        ("heads", None, "`heads` must be an int, not `none`", "write a whole number"),
        ("dtype", torch.int8, "unknown name `int8`", "choose one of `bf16`"),
    ],
)
def test_wrong_overrides(name, value, message, remedy):
    with pytest.raises(SpecError) as caught:
        child("", **{name: value})
    assert caught.value.message == message
    assert caught.value.remedy.startswith(remedy)


def test_overridable_and_block_names():
    program = parse(f"{BASE}attention b extends base {{ let cap = 2 }}")
    assert program.names == ("base", "b")
    assert program.overridable("b") - program.overridable("base") == {"cap"}
    assert {"span", "heads", "scale", "sink"} <= program.overridable("base")
    assert not {"mask", "score", "sinks"} & program.overridable("base")
    with pytest.raises(SpecError, match="no block named `bass`") as caught:
        program.variant("bass")
    assert caught.value.remedy == "did you mean `base`?"


def test_use_is_relative_and_loads_a_shared_file_once(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/base.attn").write_text(f"{BASE}def unused = 1\ndef low(n) = k < n")
    (tmp_path / "lib/more.attn").write_text('use "base.attn"\ndef lowest = low(1)')
    (tmp_path / "top.attn").write_text(
        'use "lib/more.attn"; use \u201clib/../lib/base.attn\u201d\n'
        'attention top extends base { mask = super.mask or lowest }  # */ """ \\',
        "utf-8",
    )
    program = parse_file(tmp_path / "top.attn")
    assert program.names == ("top",)
    assert same_mask(program.variant(), "window(4) or k < 1")
    assert program.variant().listing == (
        "def low(n) = k < n\ndef lowest = low(1)\n\n"
        "attention top {\n  heads = 8\n  head_dim = 64\n  input sinks: f32[heads]\n"
        "  let span = 4\n  let super_mask = window(span)\n  mask = super_mask or lowest\n"
        "  sink = sinks[h]\n}\n"
    )


def test_a_cycle_of_files(tmp_path):
    (tmp_path / "a.attn").write_text('use "b.attn"')
    (tmp_path / "b.attn").write_text('\nuse "a.attn"')
    with pytest.raises(SpecError, match=r"b\.attn:2:5: `a\.attn` uses itself"):
        parse_file(tmp_path / "a.attn")


@pytest.mark.parametrize(("name", "path"), bundled_blocks().items(), ids=list(bundled_blocks()))
def test_a_bundled_variant_equals_its_listing(name, path):
    variant = parse_file(path).variant(name)
    again = parse(variant.listing).variant()
    assert meaning(again) == meaning(variant)
    assert again.listing == variant.listing
    assert re.fullmatch(r"[ -~\n]+", variant.listing)
    assert not set(variant.listing) & set("#\"'\\")


def test_the_index_of_bundled_variants_agrees_with_the_parser():
    files = sorted(set(bundled_blocks().values()))
    assert files == sorted(files[0].parent.glob("*.attn"))
    assert list(bundled_blocks().items()) == [(n, f) for f in files for n in parse_file(f).names]


def test_the_manuals_specs_compile():
    manual = (Path(__file__).parents[2] / "docs/language.md").read_text("utf-8")
    programs = [parse(text) for text in re.findall(r"```attn\n(.*?)```", manual, re.DOTALL)]
    assert len([program.variant(name) for program in programs for name in program.names]) >= 4


def test_the_front_end_needs_no_torch():
    code = (
        "import sys, attnc.dsl, attnc.specs;"
        "attnc.dsl.parse_file(attnc.specs.bundled()['llama3']).variant();"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
