"""`attnc verify`."""

import sys
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from attnc.call.dispatch import takes_jax
from attnc.call.loading import require_torch
from attnc.cli.output import console, count, finish, progress_bar
from attnc.cli.selection import (
    Json,
    Name,
    Settings,
    Specs,
    Targets,
    select_targets,
    select_variants,
    show_skipped,
)
from attnc.cli.verify_jobs import Job, record_run, run_all
from attnc.cli.verify_places import Places, require_known
from attnc.dsl.errors import AttncError, InputError
from attnc.targets.base import Reach
from attnc.verify import Report, device_runs


def verify(
    specs: Specs,
    target_names: Targets = None,
    name: Name = None,
    settings: Settings = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="cpu, cuda, cuda:N or xpu. Default: a GPU if there is one that the target can use."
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
    require_known(architectures or (), chosen)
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
    places = Places(chosen, bool(target_names), architectures or (), device, case)
    # `attnc runs` compares a record with the untuned source.
    options = device, seed, case, record is None
    work = [
        Job(each.spec, each.variant.name, each.overrides, target, architecture, *options)
        for each in selected
        for target, architecture in places.of(each.variant)
    ]
    if not as_json:
        show_skipped(places.skipped)

    results: dict[int, Report | AttncError] = {}
    with progress_bar() as bar:
        task = bar.add_task("verifying", total=len(work))
        # On a shared terminal only the bar's own console can print above the bar.
        screen = bar.console if sys.stdout.isatty() and sys.stderr.isatty() else console()

        def advance(job: Job, part: float) -> None:
            bar.update(task, description=job.name, completed=len(results) + part)

        for index, result in run_all(work, jobs, advance):
            results[index] = result
            # At once, so that an interrupted run keeps what it has passed.
            if record and not isinstance(result, AttncError):
                record_run(record, work[index], result)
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
        skipped=places.skipped,
    )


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
