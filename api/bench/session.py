"""A whole run: compile, measure the device, then time and report each case in turn."""

import os
from collections.abc import Sequence
from functools import cache, partial

import torch
from rich.console import Console

import attnc
from attnc.bench.floor import measure_ceilings
from attnc.bench.report import JsonLines, Table
from attnc.bench.results import CaseResult, summarise
from attnc.bench.rivals import Rival, contenders
from attnc.bench.run import absence, run_case
from attnc.bench.suite import Case
from attnc.bench.timing import environment
from attnc.bench.warm import affordable_jobs, warm_caches


def run_cases(
    cases: Sequence[Case],
    target: str,
    rivals: Sequence[Rival],
    device: torch.device,
    report: Table | JsonLines,
    jobs: int | None = None,
) -> list[CaseResult]:
    compile_spec = cache(partial(attnc.compile, target=target))
    # A wrong spec or target is found before any time is spent.
    ops = [compile_spec(case.spec) for case in cases]
    rivals = [rival for rival in rivals if any(contenders(case, [rival]) for case in cases)]
    absent = {rival.name: reason for rival in rivals if (reason := absence(rival))}
    present = [rival for rival in rivals if rival.name not in absent]
    progress = Console(stderr=True)

    jobs = jobs or affordable_jobs(device, os.cpu_count() or 1)
    if jobs > 1:
        with progress.status("Compiling") as status:
            for note in warm_caches(cases, target, present, device, jobs, status.update):
                progress.print(f"Not compiled ahead: {note}", style="yellow", markup=False)

    ceilings = measure_ceilings(device)
    facts = environment(device) | {"target": target}
    report.start([case.name for case in cases], [r.name for r in present], facts, ceilings, absent)
    results = []
    for case, op in zip(cases, ops, strict=True):
        results.append(run_case(case, op, rivals, ceilings, device))
        report.case(results[-1])
    report.finish(summarise(results))
    return results
