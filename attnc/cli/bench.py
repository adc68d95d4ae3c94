"""`attnc bench`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import typer

from attnc.bench import chart, page
from attnc.bench.parts import DRAWN, cases_in
from attnc.bench.recognise import cases_of
from attnc.bench.report import JsonLines, Report, Table
from attnc.bench.suite import CASES, TRAINING, load_suite, select
from attnc.bench.training.cases import of_variants
from attnc.call.loading import require_torch
from attnc.cli import options
from attnc.cli.options import argument, blaming, option, refuse
from attnc.cli.selection import require_variants
from attnc.cli.writing import require_room, write_all
from attnc.targets.files import write


def bench(
    specs: list[str] | None = argument(
        "SPEC",
        "Spec files or bundled names, each timed on every batch of the workloads. "
        "With none, the workloads' own cases are timed.",
        None,
    ),
    workloads: Path | None = option(
        "--workloads FILE", "Variants, batches and cases, as JSON. Default: bundled."
    ),
    patterns: list[str] | None = options.CASES,
    target: str = option("--target", "The target to time.", "auto"),
    rival_names: list[str] | None = option(
        "--rival NAME",
        "Only these rivals: fa3, fa3_cascade, flashmla, vllm_triton, flex, torch_index, "
        "flashinfer, cudnn, fa3_training, 'all', or 'default', which leaves out flashinfer because "
        "it compiles for minutes.",
    ),
    no_rivals: bool = option("--no-rivals", "Time our kernels alone.", False),
    settings: list[str] | None = options.SET,
    jobs: int | None = option(
        "--jobs", "Processes that compile before the timing starts. Default: as many as fit.", min=1
    ),
    as_json: bool = option("--json", "Print one JSON object a line, as results arrive.", False),
    parts: list[str] | None = option(
        "--part NAME",
        "What to time: cases (default), drawn, masks, sparse, fp8, context, prefixes, trees, "
        "training, or 'all'.",
    ),
    draw: int | None = option(
        "--draw N", f"Time N batches drawn at random. `--part drawn` draws {DRAWN}.", min=1
    ),
    seed: int = option("--seed", "The seed of the drawn batches.", 0),
    timeout: float | None = option(
        "--timeout SECONDS",
        "Give up on a compilation or a case that takes longer, as one that hangs does.",
        min=1,
    ),
    save: Path | None = option("--save FILE", "Also write the JSON lines to this file."),
    saved: Path | None = option(
        "--from FILE", "Time nothing: print a run's JSON lines as Markdown."
    ),
    page_path: Path | None = option(
        "--page FILE.md", "With --from: put the table in this page, and write a chart beside it."
    ),
) -> None:
    """Time kernels on a GPU, beside hand-written rivals and the hardware's floor."""
    refuse("--page", page_path and not saved, "it needs --from, the run to show")
    if saved:
        timed = specs or parts or draw or patterns or workloads or save or as_json
        refuse("--from", timed, "it times nothing, so takes only --page")
        _show(page.read_run(saved), page_path)
        return
    refuse("--timeout", timeout and jobs == 1, "one process cannot stop itself")
    refuse("--set", settings and not specs, "it applies to SPEC arguments; none was given")
    refuse("--no-rivals", no_rivals and rival_names, "it cannot be given with --rival")
    if save:
        require_room(save, JsonLines.MARK)
    suite = load_suite(workloads)
    cases, layers = suite.cases, []
    if specs:
        selected = require_variants(specs, None, settings, as_json)
        attention = [each.variant for each in selected if not each.variant.is_indexer]
        if not attention:
            raise typer.BadParameter("it times `attention` blocks, and these are all indexers")
        cases, layers = cases_of(attention, suite), list(of_variants(attention))
    names = [*(parts or ()), *(["drawn"] if draw else ())] or [CASES]
    if workloads or (specs and TRAINING not in names):
        names.append(CASES)
    with blaming("--part"):
        cases = cases_in(names, cases, draw or DRAWN, seed, layers)
    with blaming("--case"):
        cases = select(cases, patterns or ())

    require_torch()
    from attnc.bench import rivals, session, timing

    with blaming("--rival"):
        chosen = () if no_rivals else rivals.find_rivals(rival_names or ())
    device = timing.require_gpu()
    # The options that decide what is measured.
    words = ["attnc", "bench", *(specs or ()), *(["--no-rivals"] if no_rivals else ())]
    given: dict[str, Sequence[object] | None] = {
        "--workloads": [workloads] if workloads else None,
        "--set": settings,
        "--part": parts,
        "--draw": [draw] if draw else None,
        "--seed": [seed] if any(case.part in ("drawn", "trees") for case in cases) else None,
        "--case": patterns,
        "--rival": rival_names,
        "--target": None if target == "auto" else [target],
    }
    for flag, values in given.items():
        for value in values or ():
            words += [flag, str(value)]
    command = shlex.join(words)
    reports: list[Report] = [JsonLines(command, save)] if save else []
    reports.append(JsonLines(command) if as_json else Table())
    results = session.run_cases(cases, target, chosen, device, reports, jobs, timeout)
    if not all(result.passed for result in results):
        raise typer.Exit(1)


def _show(run: page.Run, path: Path | None) -> None:
    if path is None:
        print(page.markdown(run))
        return
    picture, drawn = path.with_suffix(".svg"), chart.chart(run.parts)
    text = page.with_section(path, page.markdown(run, picture.name if drawn else None))
    if drawn:
        write_all(path.parent, {picture: drawn.encode()}, chart.MARK)
    write(path, text)
