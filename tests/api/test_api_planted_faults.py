"""Faults planted in generated source must make verify fail, at the specs' real sizes."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from attnc import targets
from attnc.cli import app
from attnc.verify import verify
from attnc.verify.case import parse_case
from support.planted import Planted

pytestmark = pytest.mark.triton


def failure(name, *edits, **options):
    target = Planted(*edits)
    report = verify(name, target=target, **options)
    assert not report.passed
    # The fault must show in the numbers: a patch that broke the source would fail too.
    assert re.match(r"(out|lse|[kv]_cache)\[", report.failure.message), report.failure
    return report.failure


@pytest.mark.slow(but={"span": [4097]})
@pytest.mark.parametrize("span", [4095, 4097])
def test_a_window_off_by_one(span):
    # The mask and its bounds move together, as they would if the compiler miscounted.
    edits = (r"< 4096\b", f"< {span}"), (r"- 4095\b", f"- {span - 1}")
    (request,) = parse_case(failure("mistral", *edits).case).requests
    assert 4096 <= request.kv_len < 4300


def test_a_sink_counted_in_every_split():
    case = parse_case(failure("gpt_oss_full", (r"\(split == 0\)", "(split >= 0)")).case)
    assert len(case.requests) == 1 and case.options().keys() <= {"splits", "kv_heads"}


# Each shows only in a case that is large in one way: the spec, a pattern in its source, what
# replaces that, and what is true of the shrunk case.
PAST_A_SIZE = {
    "a third KV head reads the second's cache": (
        "llama3",
        r"k_cache \+= g\b",
        "k_cache += tl.where(g == 2, 1, g)",
        lambda case: not case.kv_heads,
    ),
    "a sink at h % (2 * group)": (
        "gpt_oss_full",
        r"(?<!def )\b_sink\(h\b",
        r"\g<0> % (2 * GROUP)",
        lambda case: not case.kv_heads,
    ),
    "a wrong page past 512 keys": (
        "llama3",
        r"tl\.load\(table \+ column,",
        "tl.load(table + column % (512 // PAGE),",
        lambda case: case.longest > 512,
    ),
    "a wrong page past 4,096 keys": (
        "llama3",
        r"tl\.load\(table \+ column,",
        "tl.load(table + column % (4096 // PAGE),",
        lambda case: case.longest > 4096,
    ),
    "a merge that is wrong past 16 splits": (
        "llama3",
        r"acc \* decay \+ tl\.sum\(values",
        "acc + tl.sum(values",
        lambda case: case.splits > 16,
    ),
}


@pytest.mark.slow(but={"fault": list(PAST_A_SIZE)[:1]})
@pytest.mark.parametrize("fault", PAST_A_SIZE)
def test_a_fault_that_small_cases_miss(fault):
    name, pattern, replacement, is_large = PAST_A_SIZE[fault]
    assert is_large(parse_case(failure(name, (pattern, replacement)).case))


DROPPED_MASK = r"s = tl\.where\(_visible\(.*", "pass"


def test_the_token_mask_dropped_in_edge_tiles():
    (request,) = parse_case(failure("llama3", DROPPED_MASK).case).requests
    assert request.q_len > 1


def test_append_ignoring_its_scale():
    found = failure("smollm2", (r"tl\.div_rn\(", "tl.maximum("), case="append")
    assert "expected exactly" in found.message


def test_the_printed_command_repeats_the_failure(monkeypatch):
    found = failure("gpt_oss_local", DROPPED_MASK, overrides={"span": 5}, seed=7)
    program, *words = shlex.split(found.command)
    assert program == "attnc" and CliRunner().invoke(app, words).exit_code == 0
    monkeypatch.setattr(targets, "get", lambda name: Planted(DROPPED_MASK))
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 1 and result.stdout.startswith("FAIL")
    assert found.message in result.stdout and found.command in result.stdout
