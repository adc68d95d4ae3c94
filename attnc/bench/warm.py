"""Compile in parallel before timing, which must be serial: the compilers keep caches on disk."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from attnc.bench.rivals import Rival, contenders
from attnc.bench.run import absence, our_launch, problem_of
from attnc.bench.suite import TRAINING, Case
from attnc.bench.training.run import train_once
from attnc.call import loading

# Room for one process's CUDA context and tensors, on average.
_BYTES_PER_JOB = 4 << 30


@dataclass(frozen=True)
class Build:
    """Cases that share compiled code, for a rival or (with None) for us."""

    rival: Rival | None
    cases: list[Case]

    def __str__(self) -> str:
        return f"{self.rival.name if self.rival else 'ours'} on {self.cases[0].name}"


def affordable_jobs(device: torch.device) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    return max(2, min(os.cpu_count() or 1, free // _BYTES_PER_JOB))


def builds_of(cases: Sequence[Case], rivals: Sequence[Rival]) -> list[Build]:
    """The slowest come first: those of torch.compile, then those with the most cases."""
    builds: dict[object, Build] = {}
    for case in cases:
        builds.setdefault(case.spec, Build(None, [])).cases.append(case)
        for rival in contenders(case, rivals):
            if rival.prebuilt:
                continue
            # An unpaged kernel is compiled for its lengths, a paged one for its variant.
            key = rival.name, case.figures or case.name, None if rival.paged else case.batch
            build = builds.setdefault(key, Build(rival, []))
            if rival.paged or not build.cases:
                build.cases.append(case)
    return sorted(builds.values(), key=lambda b: (not b.rival or b.rival.paged, -len(b.cases)))


def run_once(build: Build, target: str, device: torch.device) -> None:
    """Nothing is lost if this fails: the timed run compiles the kernel itself, or reports it."""
    rival = build.rival
    if rival and absence(rival):
        return
    op = loading.compile(build.cases[0].spec, target=target)
    for case in build.cases:
        if case.part == TRAINING:
            train_once(case, op, rival, device)
            torch.cuda.empty_cache()
            continue
        problem = problem_of(case, op, device)
        if rival is None:
            our_launch(op, problem)()
            our_launch(op, problem, planned=False)()
        else:
            assert case.figures is not None and rival.prepare is not None
            rival.prepare(rival.load(), problem, case.figures)()
        del problem
        torch.cuda.empty_cache()
