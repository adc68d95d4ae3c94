"""`attnc check` on files with several errors, and on likely slips."""

import json

import pytest
from typer.testing import CliRunner

from attnc.cli import app
from attnc.specs import bundled
from support.machine import within_seconds

WRONG = """\
def near(n) = q - k < n && causal
attention a {
  heads = 8; head_dims = 64
  let span = 12x
  input bias: f32[heads
  dtype = bfloat16
  mask = window(span) and near(3)
  score = s + tanh(true)
  sink = k
}
attention b extends a { page = 0; kv_heads = 3 }
attention c { heads = 2.5; mask = (k < q and
    nope) }
"""


@pytest.fixture
def check(tmp_path):
    def check(text):
        (tmp_path / "spec.attn").write_text(text)
        result = CliRunner().invoke(app, ["check", str(tmp_path / "spec.attn"), "--json"])
        return result.exit_code, json.loads(result.stdout)

    return check


def test_every_error_is_reported_once_and_none_that_follows_from_another(check):
    status, answer = check(WRONG)
    assert status == 1
    places = [(error["line"], error["column"]) for error in answer["errors"]]
    assert places[:7] == [(1, 25), (3, 14), (4, 14), (5, 18), (6, 11), (8, 15), (9, 10)]
    assert places[7:] == [(11, 32), (11, 46), (12, 23), (13, 5)]


def test_a_file_of_nothing_but_errors_is_refused_quickly(check):
    with within_seconds(2):
        status, answer = check("attention a {\n" + "x = $\n" * 20000 + "}")
    assert status == 1 and answer["errors"][0]["line"] == 2


def test_wrong_blocks_do_not_each_cost_a_reading_of_the_file(check):
    block = "attention b{0} {{ heads = 1; head_dim = 8; score = nope }}\n"
    with within_seconds(2):
        _, answer = check("".join(map(block.format, range(300))) + "attention right extends b0 {}")
    assert [error["line"] for error in answer["errors"]] == list(range(1, 31))


def test_long_comments_do_not_cut_the_search_for_errors_short(check):
    _, answer = check(WRONG + f"# {'Notes on the model. ' * 4}\n" * 200)
    assert len(answer["errors"]) == 11


@pytest.mark.parametrize(
    ("statements", "warning"),
    [
        ("input bias: f32[heads]", "nothing reads the input `bias`"),
        ("mask = false", "hides every key"),
        ("mask = k < q and k > q", "hides every key"),
        ("mask = first(4) and window(128) and k > 5", "hides every key"),
        ("mask = q - k < 128", "lets in every later one"),
        ("input n: i32; mask = k > q - n", "lets in every later one"),
        ("mask = true", None),
        ("mask = abs(q - k) <= 64", None),
        ("mask = k >= q", None),
        ("mask = q - k == 5000 and q % 1024 == 7", None),
        ("mask = k == 70000", None),
        ("input ids: i32[_]; mask = ids[k] == 3", None),
    ],
)
def test_a_slip_is_a_warning_and_no_failure(check, statements, warning):
    status, answer = check(f"attention a {{ heads = 2; head_dim = 8\n{statements} }}")
    assert status == 0
    assert [warning in each["message"] for each in answer["warnings"]] == [True] * bool(warning)
    assert all(each["line"] == 2 for each in answer["warnings"])


def test_an_axis_of_slots_is_reported_as_written(check):
    _, found = check("attention a { heads = 2; head_dim = 8; input w: f32[slots, heads, _] }")
    assert found["variants"][0]["inputs"][0]["dims"] == ["slots", 2, "_"]


def test_no_bundled_variant_has_a_slip():
    result = CliRunner().invoke(app, ["check", *bundled(), "--json"])
    assert json.loads(result.stdout)["warnings"] == []
