"""The jobs of `attnc verify`, run here or in worker processes."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Self

from attnc.dsl.errors import AttncError, TargetError
from attnc.specs import bundled_blocks
from attnc.targets.base import Reach
from attnc.verify import Report, device_runs
from attnc.workers import Failure, Workers


@dataclass(frozen=True)
class Job:
    """One variant on one target, in terms that a worker process can take."""

    spec: str
    name: str
    overrides: dict[str, str]
    target: str
    architecture: str | None
    options: dict[str, Any]  # of `verify`

    def run(self, advance: Callable[[Self, float], None] | None = None) -> Report | AttncError:
        from attnc.verify import build, verify

        shared: dict[str, Any] = {"target": self.target, "overrides": self.overrides}
        progress = (lambda done, total: advance(self, done / total)) if advance else None
        try:
            if self.architecture is not None:
                return build(self.spec, self.name, architecture=self.architecture, **shared)
            return verify(self.spec, self.name, progress=progress, **shared, **self.options)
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
    if min(jobs, len(work)) == 1:
        yield from enumerate(job.run(advance) for job in work)
        return
    with Workers(jobs) as workers:
        for index, result in workers.run([job.run for job in work]):
            if isinstance(result, Failure):
                result = TargetError(
                    f"cannot verify `{work[index].name}` on {work[index].target}: {result.words}; "
                    "if memory ran out, use fewer --jobs"
                )
            yield index, result
