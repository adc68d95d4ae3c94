"""`attnc bench`."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from attnc.bench import page
from attnc.bench.parts import DRAWN, cases_in
from attnc.bench.recognise import cases_of
from attnc.bench.report import JsonLines, Report, Several, Table
from attnc.bench.suite import CASES, load_suite, select
from attnc.call.loading import require_torch
from attnc.cli.output import finish
from attnc.cli.selection import Settings, select_variants
from attnc.dsl.errors import InputError


def bench(
    specs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SPEC",
            help="Spec files or bundled names, each timed on every batch of the workloads. "
            "With none, the workloads' own cases are timed.",
            show_default=False,
        ),
    ] = None,
    workloads: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Variants, batches and cases, as JSON. Default: bundled."
        ),
    ] = None,
    patterns: Annotated[
        list[str] | None,
        typer.Option(
            "--case",
            metavar="GLOB",
            help="Only these cases: a variant, a batch, or both as in 'llama3/decode*'.",
        ),
    ] = None,
    target: Annotated[str, typer.Option(help="The target to time.")] = "auto",
    rival_names: Annotated[
        list[str] | None,
        typer.Option(
            "--rival",
            metavar="NAME",
            help="Only these rivals: fa3, flashmla, vllm_triton, flex, torch_index, flashinfer, "
            "'all', or 'default', which leaves out flashinfer because it compiles for minutes.",
        ),
    ] = None,
    no_rivals: Annotated[bool, typer.Option("--no-rivals", help="Time our kernels alone.")] = False,
    settings: Settings = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Processes that compile before the timing starts. Default: as many as fit.",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object a line, as results arrive.")
    ] = False,
    parts: Annotated[
        list[str] | None,
        typer.Option(
            "--part",
            metavar="NAME",
            help="What to time: cases (the default), drawn, masks, sparse, fp8, context, or 'all'.",
        ),
    ] = None,
    draw: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help=f"Time N batches drawn at random. `--part drawn` draws {DRAWN}.",
            show_default=False,
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the drawn batches.")] = 0,
    timeout: Annotated[
        float | None,
        typer.Option(
            min=1,
            metavar="SECONDS",
            help="Give up on a compilation or a case that takes longer, as one that hangs does.",
        ),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the JSON lines to this file.")
    ] = None,
    saved: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="FILE", help="Time nothing: print a run's JSON lines as Markdown."
        ),
    ] = None,
    page_path: Annotated[
        Path | None,
        typer.Option(
            "--page",
            metavar="FILE.md",
            help="With --from: put the table in this page, and write a chart beside it.",
        ),
    ] = None,
) -> None:
    """Time kernels on a GPU, beside hand-written rivals and the hardware's floor."""
    if page_path and not saved:
        raise typer.BadParameter("it needs --from, the run to show", param_hint="--page")
    if saved:
        if specs or parts or draw or patterns or workloads or save or as_json:
            raise typer.BadParameter("it times nothing, so takes only --page", param_hint="--from")
        if page_path:
            page.update(page_path, page.read_run(saved))
        else:
            print(page.markdown(page.read_run(saved)))
        return
    if timeout and jobs == 1:
        raise typer.BadParameter("one process cannot stop itself", param_hint="--timeout")
    if settings and not specs:
        raise typer.BadParameter("it applies to SPEC arguments; none was given", param_hint="--set")
    if no_rivals and rival_names:
        raise typer.BadParameter("it cannot be given with --rival", param_hint="--no-rivals")
    suite = load_suite(workloads)
    cases = suite.cases
    if specs:
        selected, errors = select_variants(specs, None, settings)
        if errors:
            finish(as_json, errors)
        attention = [each.variant for each in selected if not each.variant.is_indexer]
        if not attention:
            raise typer.BadParameter("it times `attention` blocks, and these are all indexers")
        cases = cases_of(attention, suite)
    names = [*(parts or ()), *(["drawn"] if draw else ())] or [CASES]
    if specs or workloads:
        names.append(CASES)
    try:
        cases = cases_in(names, cases, draw or DRAWN, seed)
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint="--part") from None
    try:
        cases = select(cases, patterns or ())
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint="--case") from None

    require_torch()
    from attnc.bench import rivals, session, timing

    try:
        chosen = () if no_rivals else rivals.find_rivals(rival_names or ())
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint="--rival") from None
    device = timing.require_gpu()
    # The options that decide what is measured.
    command = ["attnc", "bench", *(specs or ()), *(["--no-rivals"] if no_rivals else ())]
    options: dict[str, Sequence[object] | None] = {
        "--workloads": [workloads] if workloads else None,
        "--set": settings,
        "--part": parts,
        "--draw": [draw] if draw else None,
        "--seed": [seed] if any(case.part == "drawn" for case in cases) else None,
        "--case": patterns,
        "--rival": rival_names,
        "--target": None if target == "auto" else [target],
    }
    for flag, values in options.items():
        for value in values or ():
            command += [flag, str(value)]
    with ExitStack() as stack:
        report: Report = JsonLines(command=shlex.join(command)) if as_json else Table()
        if save:
            file = stack.enter_context(save.open("w", encoding="utf-8"))
            report = Several(JsonLines(file, shlex.join(command)), report)
        results = session.run_cases(cases, target, chosen, device, report, jobs, timeout)
    if not all(result.passed for result in results):
        raise typer.Exit(1)
