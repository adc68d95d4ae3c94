"""The jobs of `attnc verify`, run here or in worker processes."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from attnc.dsl.errors import AttncError, TargetError
from attnc.specs import bundled_blocks
from attnc.targets.base import Reach
from attnc.verify import Report, device_runs


@dataclass(frozen=True)
class Job:
    """One variant on one target, in terms that a worker process can take."""

    spec: str
    name: str
    overrides: dict[str, str]
    target: str
    architecture: str | None
    device: str | None
    seed: int
    case: str | None
    tuned: bool = True

    def run(self, advance: Callable[[Job, float], None] | None = None) -> Report | AttncError:
        from attnc.verify import build, verify

        try:
            if self.architecture is not None:
                return build(
                    self.spec,
                    self.name,
                    target=self.target,
                    overrides=self.overrides,
                    architecture=self.architecture,
                )
            return verify(
                self.spec,
                self.name,
                target=self.target,
                overrides=self.overrides,
                device=self.device,
                seed=self.seed,
                case=self.case,
                tuned=self.tuned,
                progress=(lambda done, total: advance(self, done / total)) if advance else None,
            )
        except AttncError as error:
            return error


def record_run(file: Path, job: Job, report: Report) -> None:
    if not report.passed or report.reach is not Reach.DEVICE:
        return
    run = device_runs.DeviceRun(
        spec=job.spec if job.spec in bundled_blocks() else os.path.relpath(job.spec, file.parent),
        variant=report.variant,
        overrides=job.overrides,
        target=report.target,
        device=report.device,
        architecture=report.architecture,
        date=date.today().isoformat(),
        cases=report.cases,
        source_sha256=report.source_sha256,
    )
    device_runs.add(file, [run])


def run_all(
    work: Sequence[Job], jobs: int, advance: Callable[[Job, float], None]
) -> Iterator[tuple[int, Report | AttncError]]:
    workers = min(jobs, len(work))
    if workers == 1:
        yield from enumerate(job.run(advance) for job in work)
        return
    # CUDA does not survive a fork.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    try:
        futures = {pool.submit(job.run): index for index, job in enumerate(work)}
        for future in as_completed(futures):
            yield futures[future], future.result()
    except BrokenProcessPool:
        raise TargetError("a worker died, perhaps for lack of memory; use fewer --jobs") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    import torch

    # The workers already fill the cores.
    torch.set_num_threads(1)
