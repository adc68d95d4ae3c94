"""Faults planted in generated source must make verify fail, at the specs' real sizes."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from attnc import targets
from attnc.cli import app
from attnc.targets.triton import TritonTarget
from attnc.verify import verify
from attnc.verify.case import parse_case

pytestmark = pytest.mark.triton


class Planted(TritonTarget):
    """Triton, with each pattern replaced in a variant's source."""

    def __init__(self, *edits):
        self.edits = edits

    def sources(self, variant):
        ((name, text),) = super().sources(variant).items()
        for pattern, replacement in self.edits:
            text, count = re.subn(pattern, replacement, text)
            assert count, f"the source no longer has {pattern!r}: plant this fault another way"
        return {name: text}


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
