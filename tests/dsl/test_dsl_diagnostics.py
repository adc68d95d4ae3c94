"""The full text of each error. A file in `diagnostics/` holds specs, each with its error."""

import pickle
from pathlib import Path

import pytest

from attnc.dsl import parse, parse_file
from attnc.dsl.errors import SpecError


def cases():
    for file in sorted((Path(__file__).parent / "diagnostics").glob("*.txt")):
        for number, case in enumerate(file.read_text("utf-8").split("\n=====\n")):
            yield pytest.param(*case.rstrip("\n").split("\n---\n"), id=f"{file.stem}-{number}")


def error_of(text):
    with pytest.raises(SpecError) as caught:
        program = parse(text, "a.attn")
        for name in (*program.names, None):
            program.variant(name)
    return caught.value


@pytest.mark.parametrize(("spec", "expected"), list(cases()))
def test_wording(spec, expected):
    error = error_of(spec)
    assert str(error) == expected
    assert error.remedy


def test_an_error_has_its_parts_and_survives_pickling():
    error = error_of("attention a {\n  heads = 8\n  head_dims = 64\n}")
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert (each.file, each.line, each.column) == ("a.attn", 3, 3)
        assert each.message == "unknown field `head_dims`"
        assert each.remedy == "did you mean `head_dim`?"
        assert str(each) == str(error)


def test_the_caret_follows_tabs():
    error = error_of("attention a {\n\theads = 8; head_dim = 8\n\tmask\t= casual\n}")
    assert str(error).split("\n")[1:3] == ["  \tmask\t= casual", "  \t    \t  ^^^^^^"]


def test_a_long_line_is_cut_around_the_caret():
    terms = "k > 0 and " * 200
    error = error_of(
        f"attention a {{ heads = 1; head_dim = 8; mask = {terms} casual or {terms} true }}"
    )
    _, line, carets, _ = str(error).split("\n")
    assert len(line) < 300
    assert line[carets.index("^") :].startswith("casual")


def test_terminal_escapes_in_a_spec_are_not_echoed():
    assert "\x1b" not in str(error_of("attention a { head = 8 } # \x1b[2J"))


def test_a_missing_file(tmp_path):
    path = tmp_path / "gone.attn"
    with pytest.raises(SpecError) as caught:
        parse_file(path)
    assert str(caught.value) == (
        f"{path}:1:1: cannot read `{path}`: no such file or directory\ncheck the path"
    )
