"""`attnc verify`."""

from __future__ import annotations

import multiprocessing
import os
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from attnc import device_runs
from attnc.cli.output import console, count, finish, progress_bar
from attnc.cli.selection import (
    Json,
    Name,
    Settings,
    Specs,
    Targets,
    able_targets,
    select_targets,
    select_variants,
    show_skipped,
)
from attnc.dispatch import built_instead, takes_jax
from attnc.dsl.errors import AttncError, InputError, TargetError, quoted
from attnc.dsl.ir import Variant
from attnc.loading import require_torch
from attnc.specs import bundled_blocks
from attnc.targets.base import Reach, Target

if TYPE_CHECKING:
    from attnc.verify import Report


def verify(
    specs: Specs,
    target_names: Targets = None,
    name: Name = None,
    settings: Settings = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="cpu, cuda or cuda:N. Default: a GPU if there is one that the target can use."
        ),
    ] = None,
    architectures: Annotated[
        list[str] | None,
        typer.Option(
            "--arch",
            metavar="ARCH",
            help="Only build, for a device that may be absent, such as sm_90. May be repeated.",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="Chooses the data and some lengths.")
    ] = 0,
    case: Annotated[
        str | None, typer.Option(help="Run only this case, as a failure prints it.")
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="Worker processes.")] = 1,
    as_json: Json = False,
    record: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Add what passes on a device to this file, for `attnc runs`."
        ),
    ] = None,
) -> None:
    """Build and run kernels on cases made from the spec, and compare with the reference."""
    if architectures and (device or case):
        raise typer.BadParameter("it runs nothing: drop --device and --case", param_hint="--arch")
    if record and (architectures or case):
        raise typer.BadParameter(
            "it takes whole runs: drop --arch and --case", param_hint="--record"
        )
    if record:
        device_runs.require_room(record)
    # JAX's interpreter is the slowest, so its report comes last.
    chosen = select_targets(target_names)
    chosen = chosen if target_names else sorted(chosen, key=takes_jax)
    places = _places(chosen, architectures)
    selected, spec_errors = select_variants(specs, name, settings)
    if spec_errors:
        finish(as_json, spec_errors)
    require_torch()
    from attnc.verify.case import parse_case
    from attnc.verify.run import choose_device

    try:
        if device is not None:
            device = str(choose_device(device))
        if case is not None:
            parse_case(case)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
    may_build = device is None and case is None and choose_device(None).type == "cpu"
    work: list[_Job] = []
    skipped: list[dict[str, str]] = []
    for each in selected:
        variant = each.variant
        if architectures and not target_names:
            owners = [target for target in chosen if {*architectures} & {*target.architectures}]
            able = able_targets(variant, owners, lambda target: target.toolchain(), skipped)
            places = [(t.name, a) for t in able for a in t.architectures if a in architectures]
        elif not architectures:
            attempt = partial(_require_runnable, variant, device, may_build)
            able = chosen if target_names else able_targets(variant, chosen, attempt, skipped)
            places = [
                (target.name, architecture)
                for target in able
                for architecture in (may_build and built_instead(target)) or [None]
            ]
        work += (
            _Job(each.spec, variant.name, each.overrides, target, architecture, device, seed, case)
            for target, architecture in places
        )
    if not as_json:
        show_skipped(skipped)

    results: dict[int, Report | AttncError] = {}
    with progress_bar() as bar:
        task = bar.add_task("verifying", total=len(work))
        # On a shared terminal only the bar's own console can print above the bar.
        screen = bar.console if sys.stdout.isatty() and sys.stderr.isatty() else console()

        def advance(job: _Job, part: float) -> None:
            bar.update(task, description=job.name, completed=len(results) + part)

        for index, result in _run_all(work, jobs, advance):
            results[index] = result
            # At once, so that an interrupted run keeps what it has passed.
            if record and not isinstance(result, AttncError):
                _record(record, work[index], result)
            bar.update(task, completed=len(results))
            if not as_json and not isinstance(result, AttncError):
                _show(screen, result, max(len(job.name) for job in work))
    ordered = [result for _, result in sorted(results.items())]
    reports = [result for result in ordered if not isinstance(result, AttncError)]
    passed = sum(report.passed for report in reports)
    if record and not any(report.reach is Reach.DEVICE for report in reports):
        print(f"nothing ran on a device, so {record} is unchanged", file=sys.stderr)
    if not as_json and len(work) > 1:
        print(f"{passed} of {len(work)} passed")
    finish(
        as_json,
        [result for result in ordered if isinstance(result, AttncError)],
        passed=passed == len(work),
        reports=[{"passed": report.passed, **asdict(report)} for report in reports],
        skipped=skipped,
    )


def _require_runnable(
    variant: Variant, device: str | None, may_build: bool, target: Target
) -> None:
    from attnc.verify.run import choose_device

    target.toolchain()
    if not (may_build and built_instead(target)):
        choose_device(device, target)
    target.sources(variant)


def _places(
    chosen: Sequence[Target], architectures: Sequence[str] | None
) -> list[tuple[str, str | None]]:
    """Each target, with each of the architectures that is its own; None to run it."""
    if not architectures:
        return [(target.name, None) for target in chosen]
    known = [architecture for target in chosen for architecture in target.architectures]
    for architecture in architectures:
        if architecture not in known:
            remedy = f"use one of {quoted(known)}" if known else "this target builds nothing"
            raise typer.BadParameter(f"unknown `{architecture}`; {remedy}", param_hint="--arch")
    return [(t.name, a) for t in chosen for a in t.architectures if a in architectures]


@dataclass(frozen=True)
class _Job:
    """One variant on one target, in terms that a worker process can take."""

    spec: str
    name: str
    overrides: dict[str, str]
    target: str
    architecture: str | None
    device: str | None
    seed: int
    case: str | None

    def run(self, advance: Callable[[_Job, float], None] | None = None) -> Report | AttncError:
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
                progress=(lambda done, total: advance(self, done / total)) if advance else None,
            )
        except AttncError as error:
            return error


def _record(file: Path, job: _Job, report: Report) -> None:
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


def _run_all(
    work: Sequence[_Job], jobs: int, advance: Callable[[_Job, float], None]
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


def _show(screen: Console, report: Report, width: int) -> None:
    if report.reach is Reach.BUILT:
        detail = f"{report.reach} for {report.device}: {count(report.cases, 'kernel')}"
    else:
        where = (
            f"{report.reach} ({report.device})" if report.reach is Reach.DEVICE else report.reach
        )
        detail = f"{where}: {count(report.cases, 'case')}"
        if report.passed:
            detail += f", worst error {report.worst:.2f} of its bound"
    verdict = Text("ok  ", "green") if report.passed else Text("FAIL", "bold red")
    line = f"  {report.variant:{width}}  {report.target}  {detail}, {report.seconds:.1f} s"
    screen.print(verdict + line)
    for note in report.notes:
        screen.print(Text(f"      {note}", "dim"))
    if report.failure:
        screen.print(textwrap.indent(str(report.failure), "      "))
