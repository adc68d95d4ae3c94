"""Specs as people save them, and text of any size or shape."""

import codecs
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnc.dsl import limits, parse, parse_file
from attnc.dsl.errors import SpecError
from attnc.dsl.ir import operands
from attnc.dsl.reference import visible
from attnc.specs import bundled

SPEC = "# Café\n" + bundled()["gpt_oss_local"].read_text("utf-8")
TEXTS = {
    "plain": SPEC,
    "bom": "\ufeff" + SPEC,
    "crlf": SPEC.replace("\n", "\r\n"),
    "cr": SPEC.replace("\n", "\r"),
    "crcrlf": SPEC.replace("\n", "\r\r\n"),
    "line-separator": SPEC.replace("\n", "\u2028"),
    "tabs": re.sub(" +", "\t", SPEC),
    "no-break-spaces": SPEC.replace(" ", "\xa0"),
    "zero-width-spaces": SPEC.replace(" ", " \u200b"),
    "no-final-newline": SPEC.rstrip(),
    "final-comment": SPEC + "# the end",
}
FILES = {
    **{name: text.encode() for name, text in TEXTS.items()},
    **{
        name: SPEC.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "utf-16-be-bom": codecs.BOM_UTF16_BE + TEXTS["crlf"].encode("utf-16-be"),
    "bom-then-cp1252": codecs.BOM_UTF8 + SPEC.encode("cp1252"),
}


def summary(program):
    variant = program.variant("gpt_oss_local")
    return variant.listing, variant.mask.span.line


@pytest.mark.parametrize("form", TEXTS)
def test_a_string_reads_the_same(form):
    assert summary(parse(TEXTS[form])) == summary(parse(SPEC))


@pytest.mark.parametrize("form", FILES)
def test_a_file_reads_the_same(form, tmp_path):
    (tmp_path / "a.attn").write_bytes(FILES[form])
    assert summary(parse_file(tmp_path / "a.attn")) == summary(parse(SPEC))


def spec(body, top=""):
    return f"{top}\nattention a {{ heads = 1; head_dim = 8\n{body}\n}}"


def lines(template, count):
    return "\n".join(template.format(this=i + 1, last=i) for i in range(count))


TOO_DEEP = "nests more than 150 levels"
TOO_MUCH = {
    "parentheses": (spec(f"mask = {'(' * 5000}true{')' * 5000}"), TOO_DEEP),
    "nots": (spec(f"mask = {'not ' * 5000}causal"), TOO_DEEP),
    "powers": (spec(f"score = {'s ** ' * 5000}s"), TOO_DEEP),
    "conditionals": (spec(f"score = {'s if causal else ' * 2000}s"), TOO_DEEP),
    "sum": (spec(f"score = {'s + ' * 5000}s"), TOO_DEEP),
    "lets": (spec("let x0 = k\n" + lines("let x{this} = x{last} + 1", 500)), TOO_DEEP),
    "forward-lets": (spec(lines("let x{last} = x{this}", 2000)), TOO_DEEP),
    "indices": (spec("input x: i32[1]\n" + lines("let x{last} = x[x{this}]", 500)), TOO_DEEP),
    "dims": (spec(lines("input x{last}: i32[x{this}]", 500)), TOO_DEEP),
    "defs": (
        spec("mask = f2000", "def f0 = true\n" + lines("def f{this} = f{last}", 2000)),
        TOO_DEEP,
    ),
    "doubling-defs": (
        spec(
            "score = f40(s)", "def f0(x) = x\n" + lines("def f{this}(x) = f{last}(f{last}(x))", 40)
        ),
        "more than 100,000 terms",
    ),
    "ancestors": (
        "attention b0 {}\n" + lines("attention b{this} extends b{last} {{}}", 100),
        "more than 64 ancestors",
    ),
    "tokens": (spec(f"mask = {'causal or ' * 30000}true"), "more than 50,000 tokens"),
    "size": ("#" * (limits.FILE_SIZE + 1), "larger than 1,000,000 bytes"),
    "number": (spec(f"page = {'9' * 5000}"), "number is longer than 100 characters"),
    "name": (spec(f"let {'x' * 5000} = 1"), "name is longer than 100 characters"),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_past_a_limit(kind):
    text, message = TOO_MUCH[kind]
    with pytest.raises(SpecError) as caught:
        parse(text).variant()
    assert message in caught.value.message
    assert len(str(caught.value)) < 1000


def test_too_many_files(tmp_path):
    for i in range(limits.FILES + 1):
        (tmp_path / f"{i}.attn").write_text(f'use "{i + 1}.attn"')
    with pytest.raises(SpecError, match="uses more than 64 files"):
        parse_file(tmp_path / "0.attn")


def depth(expr):
    return 1 + max(map(depth, operands(expr)), default=0)


@pytest.mark.parametrize("joiner", [" or ", " | ", " and ", " & "])
def test_a_long_chain_is_flat(joiner):
    mask = parse(spec("mask = " + joiner.join(f"(k == {i})" for i in range(1000)))).variant().mask
    assert (len(mask.args), depth(mask)) == (1000, 3)


def test_a_long_maximum_is_balanced():
    terms = ", ".join(f"s + {i}" for i in range(1024))
    assert depth(parse(spec(f"score = max({terms})")).variant().score) == 12


@pytest.mark.parametrize(
    "mask",
    [
        f"{'abs(' * 148}k{')' * 148} == 3",
        f"{'x[' * 148}k{']' * 148} == 3",
        f"k{' + 0' * 148} == 3",
    ],
    ids=["calls", "reads", "sum"],
)
def test_the_deepest_expression_compiles_prints_and_runs(mask):
    variant = parse(parse(spec(f"input x: i32[4]; mask = {mask}")).variant().listing).variant()
    assert depth(variant.mask) == limits.DEPTH
    place = {"r": 0, "t": 0, "q": 0, "h": 0, "q_len": 1, "kv_len": 4, "inputs": {"x": [0, 1, 2, 3]}}
    assert [bool(visible(variant, k=k, **place)) for k in (2, 3)] == [False, True]


WORDS = [
    re.findall(r"\w+|\n|\S", path.read_text("utf-8")) for path in sorted(set(bundled().values()))
]
PIECES = sorted(
    {word for words in WORDS for word in words} | {"none", "def", "if", "else", "**", ";"}
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(sorted(set(bundled().values()))), st.data())
def test_any_edit_gives_a_variant_or_a_located_error(path, data):
    words = re.findall(r"[\w.]+|[<>=]=|//|\*\*|\n|\S", re.sub("#.*", "", path.read_text("utf-8")))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(words)))
        piece = data.draw(st.sampled_from(PIECES) | st.text(max_size=2))
        words[at : at + data.draw(st.integers(0, 2))] = [piece]
    try:
        program = parse(" ".join(words))
        for name in program.names:
            listing = program.variant(name).listing
            assert parse(listing).variant().listing == listing
    except SpecError as error:
        assert str(error).startswith(f"<spec>:{error.line}:{error.column}: ")
        assert error.remedy
