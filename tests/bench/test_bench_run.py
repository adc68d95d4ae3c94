"""A run from end to end on the CPU, with mock rivals and a scripted stopwatch."""

import json
import os
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import cycle

import pytest
import torch
from typer.testing import CliRunner

import attnc
from attnc import workers
from attnc.bench import calls, floor, indexer, page, report, rivals, run, session, timing, warm
from attnc.bench.parts import cases_in
from attnc.bench.problem import make_problem
from attnc.bench.results import CaseResult, Measurement, summarise
from attnc.bench.suite import Batch, Case, Figures, load_suite
from attnc.cli import app
from support.mock_rivals import MODULES

CPU = torch.device("cpu")
CEILINGS = floor.Ceilings(launch_us=5, flops_per_us=1e6, bytes_per_us=1e4)


def stopwatch(*times):
    readings = cycle(times)
    return lambda launch: timing.Timing(next(readings), launch())


def run_one(case, chosen, *times, target="reference"):
    op = attnc.compile(case.spec, target=target)
    return run.run_case(case, op, chosen, CEILINGS, CPU, stopwatch(*times))


@pytest.fixture
def mocked(monkeypatch):
    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(calls, "WORKSPACE_BYTES", 16)


def test_each_rival_is_asked_for_the_cases_that_it_can_express():
    asked = {
        case.name: [rival.name for rival in rivals.contenders(case, rivals.find_rivals())]
        for case in load_suite().cases
    }
    for name, names in asked.items():
        if name.startswith("streaming"):
            assert names == ["flex"]
        else:
            assert names == ["fa3", "flashmla" if name[:3] in ("mla", "dsa") else "vllm_triton"]


@pytest.mark.parametrize("variant", ["plain", "local", "capped", "chunked", "latent", "sparse"])
def test_every_paged_rival_is_given_the_same_problem(tiny, mocked, variant):
    for batch in ("decode", "draft", "mixed"):
        result = run_one(tiny[f"{variant}/{batch}"], rivals.find_rivals(["all"]), 10)
        assert result.passed and len(result.rivals) >= 3
        for name, measurement in result.rivals.items():
            assert measurement.status == "ok", (batch, name, measurement)


def test_a_cascade_is_told_the_groups_and_the_floor_reads_each_page_once(tiny, mocked):
    groups = (((0, 18),),) * 3 + (((1, 8),),) * 2
    batch = Batch((1, 2, 1, 1, 1), (30, 21, 19, 9, 15), groups, plans_with_table=True)
    case = replace(tiny["plain/decode"], batch=batch)
    result = run_one(case, rivals.find_rivals(["fa3", "fa3_cascade"]), 10)
    assert result.passed and [each.status for each in result.rivals.values()] == ["ok"] * 2
    assert result.bytes == (94 - 2 * 16 - 8) * 2 * 64 + 6 * 4 * 64
    mixed = replace(case, batch=replace(batch, prefixes=(*groups[1:], groups[0])))
    assert not rivals.contenders(mixed, rivals.find_rivals(["fa3_cascade"]))


@pytest.mark.parametrize("layout", ["interleaved", "concat"])
def test_rivals_are_given_views_of_a_fused_cache(tiny, mocked, layout):
    case = tiny["local/mixed"]
    op = attnc.compile(case.spec, target="reference", layout=layout)
    result = run.run_case(case, op, rivals.find_rivals(["all"]), CEILINGS, CPU, stopwatch(10))
    assert result.passed and len(result.rivals) >= 3
    assert {measurement.status for measurement in result.rivals.values()} == {"ok"}


@pytest.fixture
def uncompiled(monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **o: compile_with(f, **o | {"backend": "eager"})
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    "features",
    [
        {"window": 6, "keep_first": 2, "chunk": 20, "softcap": 1.5},
        {"image": 2, "window": 6, "f16": True},
        {"tree": True, "block": 4},
    ],
    ids=" ".join,
)
def test_flex_is_given_the_same_problem(tiny, uncompiled, features):
    case = tiny["plain/draft"]
    figures = replace(case.figures, **features)
    case = replace(case, figures=figures, spec=figures.spec("a"))
    flex = run_one(case, rivals.find_rivals(), 10).rivals["flex"]
    assert flex.status == "ok", flex


def test_an_indexer_is_timed_beside_pytorch_and_both_are_checked(uncompiled, monkeypatch):
    monkeypatch.setattr(indexer, "RIVAL_QUERIES", 8)
    figures = Figures(q_heads=4, kv_heads=1, dim=16, page=4, index=6, f16=True)
    case = Case("a/b", figures.spec("a"), figures, Batch((16, 16), (40, 40)))
    result = run_one(case, rivals.find_rivals(), 10, 10, 30)
    assert (result.passed, result.rival, result.speedup) == (True, "torch_index", 3)
    assert result.flops == 2 * 2 * sum(range(25, 41)) * 4 * 16
    judge = indexer.IndexJudge(run.problem_of(case, attnc.compile(case.spec), CPU))
    first_keys = torch.arange(6).expand(32, 6)
    assert "holds key" in judge.fault_of_ours(first_keys)
    assert "misses" in judge.fault_of_rival(first_keys)


def test_the_rival_is_the_fastest_one_that_is_right(tiny, mocked):
    fa3, vllm_triton = rivals.find_rivals(["fa3", "vllm_triton"])

    def refuse(module, problem, figures):
        raise RuntimeError("head size 16 is not supported")

    def ignore_the_window(module, problem, figures):
        return fa3.prepare(module, problem, replace(figures, window=0))

    chosen = [
        fa3,
        vllm_triton,
        replace(fa3, name="wrong", prepare=ignore_the_window),
        replace(fa3, name="failing", prepare=refuse),
        replace(fa3, name="missing", module="attnc.no_such_rival"),
    ]
    result = run_one(tiny["local/mixed"], chosen, 10, 20, 40, 30, 1)
    statuses = [measurement.status for measurement in result.rivals.values()]
    assert statuses == ["ok", "ok", "wrong", "failed", "absent"]
    assert result.rivals["failing"].detail == "RuntimeError: head size 16 is not supported"
    assert (result.rival, result.speedup, result.speedup_with_planning) == ("vllm_triton", 3, 1.5)


@pytest.mark.kernels_only
def test_a_generated_kernel_is_timed_with_and_without_its_plan(tiny, target):
    result = run_one(tiny["local/mixed"], (), 10, 12, target=target)
    assert (result.ours.valid_us, result.ours_with_planning.valid_us) == (10, 12), result


def test_an_error_that_a_rival_may_have_is_too_large_for_us(tiny):
    op = attnc.compile(tiny["plain/mixed"].spec, target="reference")
    problem = make_problem(op.variant, tiny["plain/mixed"].batch, CPU)
    judge, out = run.Judge(problem), run.our_launch(op, problem)()
    assert judge.fault_of_ours(out) is None
    out[12, 3, 5] += 0.025
    assert "out[12, 3, 5]" in judge.fault_of_ours(out)
    assert judge.fault_of_rival(out) is None


def test_means_are_geometric_and_keep_latent_cases_apart():
    def result(name, latent, ours, theirs):
        others = {"fa3": Measurement("ok", theirs)} if theirs else {}
        timed = Measurement("ok", ours), Measurement("ok", 2 * ours)
        return CaseResult(name, latent, 0, 0, 5, *timed, others)

    results = [result("a", False, 10, 80), result("b", False, 40, 20), result("c", False, 20, None)]
    means = summarise([*results, result("d", True, 10, 1)])
    assert (means["standard"].cases, means["standard"].compared) == (3, 2)
    assert means["standard"].speedup == pytest.approx(2)
    assert means["standard"].speedup_with_planning == pytest.approx(1)
    assert means["standard"].over_floor == pytest.approx(4)
    assert (means["standard"].slowest_case, means["standard"].slowest_speedup) == ("b", 0.5)
    assert means["latent"].speedup == pytest.approx(0.1)


def test_ceilings_count_both_halves_of_a_product_and_of_a_copy():
    ceilings = floor.measure_ceilings(CPU, stopwatch(3, 2, 5, 4), side=16)
    assert ceilings == floor.Ceilings(3, 2 * 16**3 / 2, 2 * (8 * 16**2 * 4) / 4)


@pytest.fixture
def bench(monkeypatch, workloads, mocked):
    monkeypatch.setattr(timing, "require_gpu", lambda: CPU)
    monkeypatch.setattr(session, "measure_ceilings", lambda device: CEILINGS)
    monkeypatch.setattr(session, "run_case", partial(run.run_case, timer=stopwatch(10, 20, 40, 30)))
    options = ["--workloads", str(workloads), "--target", "reference", "--jobs", "1"]
    return lambda *arguments: CliRunner().invoke(app, ["bench", *options, *arguments])


def test_the_table(bench):
    done = bench("--case", "plain/decode", "--case", "latent/decode")
    assert done.exit_code == 0, done.output
    rows = {words[0]: words[2:] for line in done.stdout.splitlines() if (words := line.split())}
    assert rows["case"][:5] == ["ours", "+planning", "fa3", "flashmla", "vllm_triton"]
    assert rows["plain/decode"][:-1] == ["10.0", "20.0", "40.0", "-", "*30.0", "3.00x"]
    assert rows["latent/decode"][:-1] == ["10.0", "20.0", "40.0", "*30.0", "-", "3.00x"]
    assert "speed-up 3.00x (1.50x with planning counted) on 1 of 1 cases" in done.stdout
    assert f"torch {torch.__version__}" in done.stdout


def test_the_table_has_a_mean_for_any_part_whose_baseline_ran_alone(capsys):
    table, timed = report.Table(), Measurement("ok", 10)
    table.start(report.Heading([], [], {"device": "cpu"}, CEILINGS, {}))
    parts = {case.part for case in cases_in(["all"], (), drawn=1)}
    table.finish([CaseResult(part, False, 0, 0, 5, timed, timed, {}, part) for part in parts])
    assert capsys.readouterr().out.count("2.00x the floor's time") == len(parts) == 8


def test_json_is_a_line_for_each_case(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, rivals.find_rivals(["vllm_triton"])[0].module, None)
    head, *cases, tail = map(json.loads, bench("--json", "--case", "plain").stdout.splitlines())
    assert list(head["absent"]) == ["vllm_triton"] and head["environment"]["device"] == "cpu"
    assert [case["case"] for case in cases] == ["plain/decode", "plain/draft", "plain/mixed"]
    assert [case["rival"] for case in cases] == ["fa3"] * 3
    assert tail["summary"]["standard"]["compared"] == 3


def test_a_case_that_raises_does_not_end_the_run(bench, monkeypatch):
    right = run.count_work
    monkeypatch.setattr(run, "count_work", lambda p: right(p) if len(p.q) > 3 else 1 / 0)
    done = bench("--json", "--case", "plain")
    _, *cases, tail = map(json.loads, done.stdout.splitlines())
    assert [case["passed"] for case in cases] == [False, True, True] and done.exit_code == 1
    assert cases[0]["ours"]["detail"].startswith("ZeroDivisionError")
    assert (tail["summary"]["all"]["cases"], tail["summary"]["all"]["compared"]) == (3, 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_lose_only_the_kernels_that_crash_or_hang(bench, monkeypatch, tmp_path):
    """Forked, so that they have the mocks. Time runs out for a hang alone, whatever the load."""
    context, right = workers.get_context("fork"), run.problem_of
    monkeypatch.setattr(workers, "get_context", lambda method: context)

    class Worker(workers._Worker):
        def __init__(self):
            super().__init__()
            self.poll, self.pipe.poll = self.pipe.poll, self.answers

        def answers(self, seconds):
            for _ in range(20 * int(seconds)):
                if (has_answered := self.poll(0.05)) or (tmp_path / str(self.process.pid)).exists():
                    return has_answered

    def problem_of(case, *rest):
        if case.name == "capped/decode":
            os._exit(3)
        if case.name == "local/decode":
            (tmp_path / str(os.getpid())).touch()
            time.sleep(600)
        return right(case, *rest)

    monkeypatch.setattr(workers, "_Worker", Worker)
    for module in run, warm:
        monkeypatch.setattr(module, "problem_of", problem_of)
    chosen = [f"--case={name}/decode" for name in ("plain", "local", "capped", "latent")]
    done = bench("--json", "--jobs", "2", "--timeout", "120", "--rival", "fa3", *chosen)
    _, *cases, _ = map(json.loads, done.stdout.splitlines())
    details = ["", "it took over 120 s", "its process ended with status 3", ""]
    assert [case["ours"]["detail"] for case in cases] == details and done.exit_code == 1
    assert [case["rival"] for case in cases] == ["fa3", None, None, "fa3"]
    assert "Not compiled ahead: ours on capped/decode" in done.stderr


def test_a_saved_run_regenerates_its_part_of_a_page(bench, tmp_path):
    saved, path = tmp_path / "run.jsonl", tmp_path / "speed.md"
    assert "plain/decode" in bench("--case", "plain/decode", "--save", str(saved)).stdout

    def show(*arguments):
        return CliRunner().invoke(app, ["bench", "--from", str(saved), *arguments])

    path.write_text("Mine.\n")
    assert "has no place for the table" in show("--page", str(path)).stderr
    path.write_text(f"Before.\n{page.BEGIN}\nStale.\n{page.END}\nAfter.\n")
    assert show("--page", str(path)).exit_code == 0
    text = path.read_text()
    assert text.startswith("Before.") and text.endswith("After.\n") and "Stale" not in text
    assert "--case plain/decode" in " ".join(text.split()) and "(speed.svg)" in text
    assert "| 10.0 | 20.0 | vllm_triton | 30.0 | 3.00 (1.50) |" in show().stdout
    assert "plain/decode" in path.with_suffix(".svg").read_text()
    saved.write_text(2 * saved.read_text())
    assert "several runs" in show().stderr


def test_save_replaces_only_a_saved_run(bench, tmp_path):
    saved = tmp_path / "run.jsonl"
    saved.write_text('{"mine": 1}\n')
    refused = bench("--case", "plain/decode", "--save", str(saved))
    assert refused.exit_code == 1 and "attnc did not write this file" in refused.stderr
    assert saved.read_text() == '{"mine": 1}\n' and not refused.stdout
    saved.write_text("")
    for name in "plain/decode", "local/decode":
        assert bench("--case", name, "--save", str(saved)).exit_code == 0
        assert [result.case for result in page.read_run(saved).results] == [name]
    # A run that cannot start costs the earlier one nothing.
    assert bench("--target", "nothing", "--save", str(saved)).exit_code == 1
    assert page.read_run(saved).results[0].case == "local/decode"
    nowhere = bench("--save", str(tmp_path / "absent" / "run.jsonl"))
    assert "run.jsonl: No such file" in nowhere.stderr and not nowhere.stdout


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_run_keeps_the_lines_that_it_has_saved(bench, monkeypatch, tmp_path):
    saved, right = tmp_path / "run.jsonl", run.problem_of

    def problem_of(case, *rest):
        if case.name == "plain/mixed":
            os.kill(os.getpid(), signal.SIGKILL)
        return right(case, *rest)

    def command():
        torch.set_num_threads(1)  # its pool does not survive the fork
        bench("--case", "plain", "--save", str(saved))

    monkeypatch.setattr(run, "problem_of", problem_of)
    process = workers.get_context("fork").Process(target=command, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    assert [each.case for each in page.read_run(saved).results] == ["plain/decode", "plain/draft"]


def test_a_page_s_chart_replaces_only_a_chart_and_the_page_keeps_its_bytes(bench, tmp_path):
    saved, path, picture = (tmp_path / name for name in ("run.jsonl", "speed.md", "speed.svg"))
    bench("--case", "plain/decode", "--save", str(saved))
    command = ["bench", "--from", str(saved), "--page", str(path)]
    mine = b"Caf\xe9\r\n" + f"{page.BEGIN}\r\n{page.END}\r\nAfter.\r\n".encode()
    logo = '<svg xmlns="http://www.w3.org/2000/svg"/>'
    path.write_bytes(mine)
    picture.write_text(logo)
    refused = CliRunner().invoke(app, command)
    assert refused.exit_code == 1 and "speed.svg: attnc did not write" in refused.stderr
    assert (path.read_bytes(), picture.read_text()) == (mine, logo)
    picture.unlink()
    assert [CliRunner().invoke(app, command).exit_code for _ in range(2)] == [0, 0]
    held = path.read_bytes()
    assert held.startswith(b"Caf\xe9\r\n") and held.endswith(b"\r\nAfter.\r\n")
    assert b"plain/decode" in held and "plain/decode" in picture.read_text()


def test_specs_are_timed_on_the_batches_of_the_suite(bench):
    done = bench("gpt_oss_local", "bloom", "--set", "heads=8", "--case", "mixed", "--json")
    assert done.exit_code == 0, done.output
    _, known, unknown, _ = map(json.loads, done.stdout.splitlines())
    assert (known["case"], known["rival"]) == ("gpt_oss_local/mixed", "vllm_triton")
    assert known["flops"] == 2 * (5 + 30 + sum(range(11, 22))) * 8 * 128
    assert (unknown["case"], unknown["rivals"], unknown["passed"]) == ("bloom/mixed", {}, True)


def test_a_wrong_output_of_ours_fails_the_command(bench, monkeypatch):
    right = run.our_launch
    monkeypatch.setattr(run, "our_launch", lambda *arguments: lambda: right(*arguments)() * 1.1)
    done = bench("--case", "plain/decode", "--no-rivals")
    assert done.exit_code == 1
    assert "ours wrong: out[" in done.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["--rival", "fa9"],
        ["--case", "nothing"],
        ["--set", "page=1"],
        ["--no-rivals", "--rival=fa3"],
        ["--part", "fp4"],
        ["--page", "page.md"],
        ["--from", "run.jsonl"],
        ["--timeout", "5"],
    ],
    ids=" ".join,
)
def test_wrong_usage(bench, arguments):
    assert bench(*arguments).exit_code == 2


def test_a_wrong_spec_is_explained(bench):
    done = bench("llama3", "--set", "head_dims=64")
    assert done.exit_code == 1
    assert "did you mean `head_dim`?" in done.stderr


def test_without_a_gpu_the_command_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    done = CliRunner().invoke(app, ["bench"])
    assert done.exit_code == 1
    assert "times kernels on a GPU" in done.stderr


@pytest.mark.gpu
def test_a_replay_rewrites_the_output_that_is_checked(device):
    source = torch.randn(1 << 20, device=device)
    timed = timing.time_graph(lambda: source + 1, milliseconds=5)
    assert timed.us > 0 and torch.equal(timed.out, source + 1)
