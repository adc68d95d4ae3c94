"""`attnc tune`, with Triton's interpreter for a GPU and made-up times."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from attnc.bench import timing
from attnc.bench.timing import Timing
from attnc.cli import app
from attnc.targets.triton import TritonTarget
from attnc.tune import run, tasks, trials
from attnc.tuned import store
from attnc.verify import Failure
from attnc.workers import Workers

pytestmark = pytest.mark.triton

SPEC = "attention a { heads = 1; head_dim = 16; dtype = f16 }"
WORKLOADS = {
    "variants": {"own": {"q_heads": 1, "kv_heads": 1, "dim": 16, "page": 16}},
    "batches": {"decode": [[1, 1, 40, 40]], "draft": [[1, 2, 5, 5]]},
    "cases": {"own": ["draft"]},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.attn").write_text(SPEC)
    Path("work.json").write_text(json.dumps(WORKLOADS))


@pytest.fixture
def card(monkeypatch):
    """Its `times` are by `short_keys`; 48 does not fit, and any in `wrong` gives zeros."""
    card = SimpleNamespace(times={64: 10.0, 128: 8.0, 32: 12.0}, wrong=())
    real_launch, outs = trials.our_launch, {}

    def our_launch(op, problem):
        keys = op._entry.named._settings.get("short_keys", 64)
        if (keys, problem.batch) not in outs:
            outs[keys, problem.batch] = real_launch(op, problem)()
        return lambda: (keys, outs[keys, problem.batch])

    def timer(launch):
        keys, out = launch()
        return Timing(card.times[keys], out * (keys not in card.wrong))

    monkeypatch.setattr(TritonTarget, "choices", lambda *_: {"short_keys": (64, 128, 48, 32)})
    monkeypatch.setattr(trials, "our_launch", our_launch)
    monkeypatch.setattr(run, "QUICK_TIMER", timer)
    monkeypatch.setattr(timing, "require_gpu", lambda command: torch.device("cpu"))
    return card


def verdict(monkeypatch, failure):
    monkeypatch.setattr(tasks, "verify", lambda *_, **__: SimpleNamespace(failure=failure))


def tune(line="a.attn --target triton"):
    words = f"tune {line} --workloads work.json --jobs 1".split()
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_the_winner_is_verified_stored_and_reported(card, file):
    result = tune("a.attn --target triton --json")
    assert result.exit_code == 0, result.output
    (found,) = json.loads(result.stdout)["results"]
    assert (found["settings"], found["defaults"]) == ({"short_keys": 128}, {"short_keys": 64})
    assert (found["stored"], found["complete"], found["timed"]) == (True, True, 3)
    assert found["ratio"] == pytest.approx(1.25)
    times = {"default_us": 10, "tuned_us": 8, "ratio": 1.25}
    assert found["batches"] == [pytest.approx({"batch": b, **times}) for b in ("decode", "draft")]
    assert "cannot be 48" in found["refused"]["short_keys=48"]
    (tuning,) = store.read(file)
    assert (tuning.place, tuning.settings) == ("cpu (sm_90)", {"short_keys": 128})


def test_a_winner_that_fails_verification_is_not_stored(card, file, monkeypatch):
    verdict(monkeypatch, Failure("1:17", "out[0, 0, 0] is nan", ""))
    result = tune("--target triton")
    assert result.exit_code == 1 and not file.exists()
    assert "own on triton, cpu: short_keys 64 -> 128\n" in result.stdout
    assert "draft" in result.stdout and "decode" not in result.stdout
    assert "short_keys=128, failed verification and was not stored: case 1:17" in result.stderr


def test_a_wrong_schedule_cannot_win_and_a_wrong_default_is_an_error(card, file):
    card.wrong = (128,)
    (found,) = json.loads(tune("a.attn --target triton --case draft --json").stdout)["results"]
    assert (found["settings"], found["ratio"]) == ({}, 1) and not file.exists()
    assert "the result is wrong" in found["refused"]["short_keys=128"]
    card.wrong = (64,)
    result = tune("a.attn --target triton --case draft")
    assert result.exit_code == 1 and "cannot tune `a` on triton: untuned: on draft" in result.stderr


def test_a_fault_is_blamed_on_its_schedule_and_ends_the_run(card, file, monkeypatch):
    """32 is timed last, so no failure of the incumbent follows it."""
    real_launch, faults = trials.our_launch, []

    def synchronize():
        if faults:
            raise RuntimeError("an illegal instruction")

    def our_launch(op, problem):
        if op.variant.name == "b" and op._entry.named._settings.get("short_keys") == 32:
            faults.append(op)
        synchronize()
        return real_launch(op, problem)

    monkeypatch.setattr(trials, "our_launch", our_launch)
    monkeypatch.setattr("attnc.workers._release_device", synchronize)
    verdict(monkeypatch, None)
    for name, mask in ("b", "window(50)"), ("c", "window(60)"):
        Path(f"{name}.attn").write_text(SPEC.replace("a {", f"{name} {{ mask = {mask};"))
    result = tune("a.attn b.attn c.attn --target triton --case draft")
    assert result.exit_code == 1
    assert "`b` on triton: short_keys=32: on draft, RuntimeError: an illegal" in result.stderr
    assert "`c` on triton: an earlier kernel faulted" in result.stderr
    assert [each.settings for each in store.read(file)] == [{"short_keys": 128}]


def test_tuning_again_clears_a_stale_entry(card, file):
    store.put(file, store.Tuning(SPEC, "triton", "cpu", "sm_90", {"gone": 1}))
    result = tune("a.attn --target triton --case draft --seconds 0")
    assert "nothing beat the default" in result.stdout and "time ran out" in result.stdout
    assert result.exit_code == 0 and store.read(file) == []


def test_a_damaged_file_stops_it_before_any_timing(card):
    card.times = {}
    Path("mine.json").write_text("{")
    result = tune("a.attn --target triton -o mine.json")
    assert result.exit_code == 1 and "cannot use the tuning file mine.json" in result.stderr
    assert "cannot write" in tune("a.attn --target triton -o a.attn/mine.json").stderr


def test_with_no_target_it_tunes_what_auto_takes(card, file):
    result = tune("a.attn")
    assert result.exit_code == 1 and "a: the reference target has no knobs" in result.stderr


def test_no_gpu_is_a_clear_error(file, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = tune()
    assert result.exit_code == 1 and "`attnc tune` times kernels on a GPU" in result.stderr


@pytest.mark.parametrize(
    "line", ["a.attn", "-o t.json --set page=4", "a.attn -o t.json --case no", "--target no"]
)
def test_wrong_usage(line):
    assert tune(line).exit_code == 2


@dataclass(frozen=True)
class Crash:
    spec: str = SPEC

    def __call__(self):
        os._exit(1)


@pytest.mark.exhaustive
@pytest.mark.compiles
def test_workers_build_ahead_and_outlive_a_compiler_that_crashes():
    fits, large = (tasks.Task(SPEC, "triton", (("short_keys", n),), "sm_90") for n in (32, 48))
    with Workers(2) as workers:
        ahead = tasks.Tasks(workers)
        ahead.start([Crash(), fits, large])
        assert ahead.fault(Crash()) == "its process ended with status 1"
        assert "cannot be 48" in ahead.fault(large) and ahead.fault(fits) is None
