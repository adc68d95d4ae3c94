"""`attnc verify`."""

import sys
import textwrap
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.text import Text

from attnc.call.dispatch import takes_jax
from attnc.call.loading import require_torch
from attnc.cli import options
from attnc.cli.options import blaming, option, refuse
from attnc.cli.output import console, finish, progress_bar
from attnc.cli.selection import require_variants, select_targets, show_skipped
from attnc.cli.verify_against import verify_against
from attnc.cli.verify_jobs import Job, record_run, run_all
from attnc.cli.verify_places import Places, require_known
from attnc.cli.writing import require_room
from attnc.dsl.errors import AttncError, count
from attnc.targets.base import Reach
from attnc.verify import Report, device_runs


def verify(
    specs: list[str] = options.SPECS,
    target_names: list[str] | None = options.TARGETS,
    name: str | None = options.NAME,
    settings: list[str] | None = options.SET,
    device: str | None = option(
        "--device",
        "cpu, cuda, cuda:N or xpu. Default: a GPU if there is one that the target can use.",
    ),
    architectures: list[str] | None = option(
        "--arch ARCH",
        "Only build, for a device that may be absent, such as sm_90. May be repeated.",
    ),
    seed: int = option("--seed", "Chooses the data and some lengths.", 0, min=0, max=2**32 - 1),
    case: str | None = option("--case", "Run only this case, as a failure prints it."),
    jobs: int = option("--jobs -j", "Worker processes.", 1, min=1),
    as_json: bool = options.JSON,
    record: Path | None = option(
        "--record FILE", "Add what passes on a device to this file, for `attnc runs`."
    ),
    against: str | None = option(
        "--against FILE", "Only compare the spec with this Python file's own mask or attention."
    ),
) -> None:
    """Build and run kernels on cases made from the spec, and compare with the reference."""
    if against is not None:
        others = target_names or device or architectures or case or record
        refuse("--against", others, "it runs no kernel: drop the options that choose one")
        selected = require_variants(specs, name, settings, as_json)
        require_torch()
        return verify_against(selected, against, seed, as_json)
    refuse(
        "--arch", architectures and (device or case), "it runs nothing: drop --device and --case"
    )
    if record:
        refuse("--record", architectures or case, "it takes whole runs: drop --arch and --case")
        if record.exists():
            device_runs.read(record)  # so that no run is made in vain
        require_room(record, mark=b"")
    # JAX's interpreter is the slowest, so its report comes last.
    chosen = select_targets(target_names)
    chosen = chosen if target_names else sorted(chosen, key=takes_jax)
    require_known(architectures or (), chosen)
    selected = require_variants(specs, name, settings, as_json)
    require_torch()
    from attnc.verify.case import parse_case
    from attnc.verify.run import choose_device

    with blaming(None):
        if device is not None:
            device = str(choose_device(device))
        if case is not None:
            parse_case(case)
    may_build = device is None and case is None and choose_device(None).type == "cpu"
    places = Places(chosen, bool(target_names), architectures or (), device, may_build)
    # `attnc runs` compares a record with the untuned source.
    run = {"device": device, "seed": seed, "case": case, "tuned": record is None}
    work = [
        Job(each.spec, each.variant.name, each.overrides, target, architecture, run)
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
            bar.update(task, completed=len(results))
            if isinstance(result, AttncError):
                continue
            # At once, so that an interrupted run keeps what it has passed.
            if record:
                record_run(record, work[index], result)
            if not as_json:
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
        where = f" ({report.device})" if report.reach is Reach.DEVICE else ""
        detail = f"{report.reach}{where}: {count(report.cases, 'case')}"
        if report.passed:
            detail += f", worst error {report.worst:.2f} of its bound"
    verdict = Text("ok  ", "green") if report.passed else Text("FAIL", "bold red")
    line = f"  {report.variant:{width}}  {report.target}  {detail}, {report.seconds:.1f} s"
    screen.print(verdict + line)
    for note in report.notes:
        screen.print(Text(f"      {note}", "dim"))
    if report.failure:
        screen.print(textwrap.indent(str(report.failure), "      "))
