"""Specs as people save them, and any text at all."""

import codecs
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnc.dsl import SpecFile, parse, parse_file
from attnc.dsl.errors import SpecError
from attnc.dsl.library import read_source
from attnc.dsl.names import BUILTINS, FIELDS, FUNCTIONS
from attnc.dsl.recovery import all_errors
from attnc.dsl.source import Source, normalise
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
    **{name: SPEC.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "utf-16-be-bom": codecs.BOM_UTF16_BE + TEXTS["crlf"].encode("utf-16-be"),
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


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("\r\n# Café".encode("cp1252"), ":2:6: byte 0xe9 is not UTF-8"),
        (codecs.BOM_UTF8 + "# Café".encode("latin-1"), ":1:6: byte 0xe9 is not UTF-8"),
        ("# ab".encode("utf-16")[:-1], ":1:4: byte 0x62 is not UTF-16"),
    ],
)
def test_what_cannot_be_decoded_is_named(data, cause, tmp_path):
    (tmp_path / "a.attn").write_bytes(data)
    with pytest.raises(SpecError, match=f"(?s){cause}.*save it as UTF-8"):
        parse_file(tmp_path / "a.attn")


WORDS = [
    re.findall(r"\w+|\n|\S", path.read_text("utf-8")) for path in sorted(set(bundled().values()))
]
PIECES = sorted(
    {word for words in WORDS for word in words} | {"none", "def", "if", "else", "**", ";"}
)


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def assert_a_result_or_located_errors(source):
    """Through all that `attnc check` does."""
    errors = all_errors(source)
    for error in errors:
        assert str(error).startswith(f"{error.file}:{error.line}:{error.column}: ")
        assert error.remedy
    try:
        program = SpecFile(source)
        variants = [program.variant(name) for name in program.names]
    except SpecError as error:
        assert errors, f"the search for every error missed {error}"
        return
    assert not errors
    for variant in variants:
        assert parse(variant.listing).variant().listing == variant.listing
        assert all(slip.remedy for slip in program.checked(variant.name)[1])


FILES_TO_EDIT = st.sampled_from(sorted(set(bundled().values())))


@pytest.mark.lengthy
@seeded(250)
@given(FILES_TO_EDIT, st.data())
def test_any_edit_of_words_gives_a_variant_or_a_located_error(path, data):
    words = re.findall(r"[\w.]+|[<>=]=|//|\*\*|\n|\S", re.sub("#.*", "", path.read_text("utf-8")))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(words)))
        piece = data.draw(st.sampled_from(PIECES) | st.text(max_size=2))
        words[at : at + data.draw(st.integers(0, 2))] = [piece]
    assert_a_result_or_located_errors(Source("a.attn", normalise(" ".join(words))))


@pytest.mark.lengthy
@seeded(200)
@given(FILES_TO_EDIT, st.sampled_from(["utf-8", "utf-16", "utf-16-be", "utf-32"]), st.data())
def test_any_bytes_do_too(tmp_path_factory, path, encoding, data):
    saved = bytearray(path.read_text("utf-8").encode(encoding))
    at = data.draw(st.integers(0, len(saved)))
    saved[at : at + data.draw(st.sampled_from([0, 1, 9, len(saved)]))] = data.draw(st.binary())
    file = tmp_path_factory.getbasetemp() / "bytes.attn"
    file.write_bytes(saved)
    try:
        source = read_source(file)
    except SpecError as error:
        assert "save it as UTF-8" in str(error)
    else:
        assert_a_result_or_located_errors(source)


def filled(templates, *parts):
    return st.builds(str.format, st.sampled_from(templates), *parts)


ATOMS = [*BUILTINS, *FIELDS, "true", "none", "inf", "bf16", "x", "y", "table", "super.mask", "_"]
ATOMS += ["0", "1", "64", "0.5", "1e39", "2147483647", "-2147483648", "causal"]
OPERATORS = "+ - * / // % ** & | ^ << >> < <= == != and or"
ANY_EXPRESSION = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        filled([f"({{}} {operator} {{}})" for operator in OPERATORS.split()], inner, inner)
        | filled([f"{name}({{}})" for name in (*FUNCTIONS, "not ", "-", "chunk")], inner)
        | filled(["({} if {} else {})", "table[{}, {}]", "max({}, {}, {})"], inner, inner, inner)
    ),
    max_leaves=5,
)
STATEMENTS = [f"{field} = {{}}" for field in FIELDS] + ["input z: f32[{}]", "let y = {}"]
STATEMENTS += ["mask = {} < k", "mask = {}", "score = {}", "let x = {}"] * 4


@pytest.mark.lengthy
@seeded(200)
@given(st.lists(filled(STATEMENTS, ANY_EXPRESSION), min_size=1, max_size=2))
def test_any_grammatical_block_does_too(statements):
    parent = "attention a { heads = 2; head_dim = 8; let x = 3; input table: i32[_, 4] }"
    text = f"{parent}\nattention b extends a {{ {'; '.join(statements)} }}"
    assert_a_result_or_located_errors(Source("a.attn", text))
