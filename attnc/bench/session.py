"""A whole run: compile, measure the device, then time and report each case in turn."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from rich.console import Console

from attnc.bench.floor import measure_ceilings
from attnc.bench.report import Heading, Report
from attnc.bench.results import CaseResult, Ceilings, Measurement
from attnc.bench.rivals import Rival, contenders
from attnc.bench.run import absence, run_case
from attnc.bench.suite import TRAINING, Case
from attnc.bench.timing import environment
from attnc.bench.training.cases import lines
from attnc.bench.training.run import run_training
from attnc.bench.warm import affordable_jobs, builds_of, run_once
from attnc.call import loading
from attnc.dsl.errors import TargetError
from attnc.workers import Failure, Workers

# The process that times, and those that take over from it after a kernel's fault.
_KEPT_WORKERS = 4

_compile = cache(loading.compile)


def run_cases(
    cases: Sequence[Case],
    target: str,
    rivals: Sequence[Rival],
    device: torch.device,
    reports: Sequence[Report],
    jobs: int | None = None,
    timeout: float | None = None,
) -> list[CaseResult]:
    """With one job, all happens in this process. Otherwise the first worker does the timing: it
    has already imported the slowest compiler, and a fault or a hang costs only its own case.
    """
    began, progress = time.monotonic(), Console(stderr=True, markup=False, highlight=False)
    # A wrong spec or target is found before any time is spent.
    latent = {case.name: _compile(case.spec, target=target).variant.latent for case in cases}
    rivals = [rival for rival in rivals if any(contenders(case, [rival]) for case in cases)]
    builds = builds_of(cases, rivals)
    jobs = jobs or affordable_jobs(device)
    with Workers(min(jobs, len(builds)) if jobs > 1 else 0, timeout) as workers:
        # By case, and by rival or None for us. These would hang again.
        hung: dict[tuple[str, str | None], Failure] = {}
        if jobs > 1:
            outcomes = workers.run([partial(run_once, build, target, device) for build in builds])
            with progress.status("Compiling") as status:
                for done, (index, failure) in enumerate(outcomes, 1):
                    status.update(f"Compiled {done} of {len(builds)}")
                    if failure is None:
                        continue
                    build = builds[index]
                    progress.print(f"Not compiled ahead: {build}: {failure.words}", style="yellow")
                    if failure.timed_out:
                        kernel = build.rival.name if build.rival else None
                        hung |= {(case.name, kernel): failure for case in build.cases}
            workers.keep(_KEPT_WORKERS)
            progress.print(f"Compiled in {time.monotonic() - began:.0f} s.")

        names = [line.name for c in cases for line in (lines(c) if c.part == TRAINING else [c])]
        heading = workers.call(partial(_survey, names, target, rivals, device))
        if isinstance(heading, Failure):
            raise TargetError(f"cannot measure the device: {heading.words}")
        for report in reports:
            report.start(heading)

        results: list[CaseResult] = []
        for case in cases:
            stuck = {r.name: _failed(f) for r in rivals if (f := hung.get((case.name, r.name)))}
            others = [rival for rival in rivals if rival.name not in stuck]
            task = partial(_time_case, case, target, others, heading.ceilings, device)
            timed = hung[case.name, None] if (case.name, None) in hung else workers.call(task)
            if isinstance(timed, Failure):
                ours = _failed(timed)
                failed = CaseResult(case.name, latent[case.name], 0, 0, 0, ours, ours, {})
                timed = [replace(failed, part=case.part, baseline=case.baseline)]
            for result in timed:
                lost = {} if result.baseline else stuck
                results.append(replace(result, rivals={**result.rivals, **lost}))
                for report in reports:
                    report.case(results[-1])
        for report in reports:
            report.finish(results)
    return results


def _survey(
    cases: list[str], target: str, rivals: Sequence[Rival], device: torch.device
) -> Heading:
    absent = {rival.name: reason for rival in rivals if (reason := absence(rival))}
    present = [rival.name for rival in rivals if rival.name not in absent]
    facts = environment(device) | {"target": target}
    return Heading(cases, present, facts, measure_ceilings(device), absent)


def _time_case(
    case: Case, target: str, rivals: Sequence[Rival], ceilings: Ceilings, device: torch.device
) -> list[CaseResult]:
    given = case, _compile(case.spec, target=target), rivals, ceilings, device
    return run_training(*given) if case.part == TRAINING else [run_case(*given)]


def _failed(failure: Failure) -> Measurement:
    return Measurement("failed", detail=failure.words)
