"""`attnc bench`. Importing this module needs no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from attnc.bench.recognise import figures_of
from attnc.bench.report import JsonLines, Table
from attnc.bench.suite import Case, Suite, load_suite, select
from attnc.dsl.errors import InputError
from attnc.dsl.ir import Variant
from attnc.loading import require_torch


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
            help="Only these rivals: fa3, flashmla, vllm_triton, flex, flashinfer, 'all', or "
            "'default', which leaves out flashinfer because it compiles for minutes.",
        ),
    ] = None,
    no_rivals: Annotated[bool, typer.Option("--no-rivals", help="Time our kernels alone.")] = False,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Override a constant field or a `let`."),
    ] = None,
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
) -> None:
    """Time kernels on a GPU, beside hand-written rivals and the hardware's floor."""
    if settings and not specs:
        raise typer.BadParameter("it applies to SPEC arguments; none was given", param_hint="--set")
    if no_rivals and rival_names:
        raise typer.BadParameter("it cannot be given with --rival", param_hint="--no-rivals")
    suite = load_suite(workloads)
    cases = suite.cases
    if specs:
        # Not at the top, because `attnc.cli` imports this module.
        from attnc.cli.output import finish
        from attnc.cli.selection import select_variants

        selected, errors = select_variants(specs, None, settings)
        if errors:
            finish(as_json, errors)
        attention = [each.variant for each in selected if not each.variant.is_indexer]
        if not attention:
            raise typer.BadParameter("it times `attention` blocks, and these are all indexers")
        cases = cases_of(attention, suite)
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
    report = JsonLines() if as_json else Table()
    results = session.run_cases(cases, target, chosen, timing.require_gpu(), report, jobs)
    if not all(result.passed for result in results):
        raise typer.Exit(1)


def cases_of(variants: Sequence[Variant], suite: Suite) -> tuple[Case, ...]:
    """Every variant on every batch of the suite."""
    cases = []
    for variant in variants:
        figures = figures_of(variant)
        for name, batch in suite.batches.items():
            cases.append(Case(f"{variant.name}/{name}", variant.listing, figures, batch))
    return tuple(cases)
