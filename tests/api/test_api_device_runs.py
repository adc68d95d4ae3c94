"""The record of runs on devices, and `attnc runs`."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from attnc import dsl, targets
from attnc.cli import app
from attnc.verify import device_runs

SPEC = "attention mine { heads = 2; head_dim = 16; let span = 9; mask = window(span) }"


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.fixture
def run(tmp_path):
    (tmp_path / "mine.attn").write_text(SPEC)
    source = device_runs.source_hash(
        targets.get("cuda"), dsl.parse(SPEC).variant(None, {"span": 5})
    )
    return device_runs.DeviceRun(
        "mine.attn", "mine", {"span": "5"}, "cuda", "a GPU", "sm_80", "2026-01-01", 9, source
    )


@pytest.mark.parametrize("dense", [False, True])
def test_a_run_s_hash_covers_the_backward_pass(monkeypatch, run, dense):
    cuda = targets.get("cuda")
    written = cuda.backward_sources
    monkeypatch.setattr(
        type(cuda), "backward_sources", lambda _, v: {} if v.dense == dense else written(v)
    )
    variant = dsl.parse(SPEC).variant(None, {"span": 5})
    assert device_runs.source_hash(cuda, variant) != run.source_sha256


def test_a_run_is_current_until_its_source_changes(tmp_path, run):
    file = tmp_path / "runs.json"
    device_runs.add(file, [run])

    def state():
        result = command("runs", file, "--json")
        return result.exit_code, json.loads(result.stdout)["runs"][0]["state"]

    assert state() == (0, "current")
    (tmp_path / "mine.attn").write_text(SPEC.replace("window", "chunk"))
    assert state() == (1, "changed")
    (tmp_path / "mine.attn").unlink()
    assert state() == (1, "gone")


def test_a_later_run_replaces_only_its_own_subject(tmp_path, run):
    file, other = tmp_path / "runs.json", replace(run, architecture="sm_90a")
    device_runs.add(file, [run, other])
    device_runs.add(file, [replace(run, date="2026-02-02")])
    assert device_runs.read(file) == [replace(run, date="2026-02-02"), other]


@pytest.mark.parametrize("text", ["my notes", "[]", '{"format": 2}', '{"format": 1, "runs": [{}]}'])
def test_another_kind_of_file_is_refused_and_kept(tmp_path, text):
    file = tmp_path / "runs.json"
    file.write_text(text)
    for words in ["runs", file], ["verify", "smollm2", "--record", file]:
        result = command(*words)
        assert result.exit_code == 1 and str(file) in result.stderr
    assert file.read_text() == text


@pytest.mark.cuda
def test_only_runs_on_a_device_are_recorded(tmp_path, run, device):
    file = tmp_path / "runs.json"
    result = command("verify", tmp_path / "mine.attn", "--target", "cuda", "--record", file)
    assert result.exit_code == 0, result.output
    if device.type == "cpu":
        assert "only built for sm_90a" in result.stdout and not file.exists()
    else:
        assert "1 of 1 ran today's source" in command("runs", file).stdout
