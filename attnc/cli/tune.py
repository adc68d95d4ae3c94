"""`attnc tune`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from attnc.bench.recognise import cases_of
from attnc.bench.suite import Batch, load_suite, select
from attnc.call.dispatch import AUTO
from attnc.call.loading import require_torch
from attnc.cli import options
from attnc.cli.options import argument, blaming, option, refuse
from attnc.cli.output import finish
from attnc.cli.selection import require_variants, select_targets
from attnc.dsl import parse
from attnc.dsl.errors import TargetError, count
from attnc.dsl.ir import Variant
from attnc.tune.results import Result
from attnc.tuned import store
from attnc.tuned.meaning import meaning


def tune(
    specs: list[str] | None = argument(
        "SPEC...",
        "Spec files or bundled names, each tuned on every batch of the workloads. "
        "With none, the workloads' own variants are tuned on their own cases.",
        None,
    ),
    target: str = option(
        "--target", "The target to tune. `auto` is the one that `load` would take.", AUTO
    ),
    name: str | None = options.NAME,
    settings: list[str] | None = options.SET,
    workloads: Path | None = option(
        "--workloads FILE", "Batches, as `attnc bench` takes. Default: bundled."
    ),
    patterns: list[str] | None = options.CASES,
    seconds: float = option(
        "--seconds", "Start no new candidate of a variant after this long.", 60, min=0
    ),
    jobs: int | None = option(
        "--jobs -j",
        "Processes that compile and verify. Default: all cores but one, up to 16.",
        min=1,
    ),
    file: Path | None = option(
        "--out -o FILE", f"The tuning file to add to. Default: ${store.VARIABLE}, or else your own."
    ),
    as_json: bool = options.JSON,
) -> None:
    """Search schedules on this GPU, verify the fastest, and store it for `load` and `gen`."""
    flag = "--set" if settings else "--name"
    refuse(flag, not specs and (settings or name), "it applies to SPEC arguments; none was given")
    named = None if target == AUTO else select_targets([target])[0]
    path = file or store.location()
    if path is None:
        raise typer.BadParameter(f"{store.VARIABLE} is `{store.OFF}`; unset it, or give -o FILE")
    selected = require_variants(specs, name, settings, as_json) if specs else []
    work = _work([each.variant for each in selected], workloads, patterns or ())

    require_torch()
    from attnc.bench import timing
    from attnc.tune import run

    device = timing.require_gpu("tune")
    subjects, skipped = [], []
    for variant, batches in work:
        subject = run.subject_of(variant, batches, named, device)
        if isinstance(subject, str):
            skipped.append({"variant": variant.name, "reason": subject})
        else:
            subjects.append(subject)
    reasons = [f"{each['variant']}: {each['reason']}" for each in skipped]
    if not subjects:
        raise TargetError("there is nothing to tune; " + "; ".join(reasons))
    for reason in reasons:
        print(f"skipped {reason}", file=sys.stderr)

    def show(result: Result) -> None:
        print(_table(result), end="\n\n", file=sys.stderr if as_json else sys.stdout, flush=True)

    results, errors = run.tune_all(subjects, path, seconds, jobs or run.default_jobs(), show)
    if not as_json and (stored := [each.variant for each in results if each.stored]):
        print(f"verified, and stored in {path}: {', '.join(stored)}")
    finish(as_json, errors, file=str(path), results=list(map(_fields, results)), skipped=skipped)


def _work(
    variants: Sequence[Variant], workloads: Path | None, patterns: Sequence[str]
) -> list[tuple[Variant, dict[str, Batch]]]:
    """Variants of one meaning share a schedule, and so one search."""
    suite = load_suite(workloads)
    with blaming("--case"):
        cases = select(cases_of(variants, suite) if variants else suite.cases, patterns)
    by_spec = {spec: parse(spec).variant(None) for spec in {case.spec for case in cases}}
    work: dict[object, tuple[Variant, dict[str, Batch]]] = {}
    for case in cases:
        variant = by_spec[case.spec]
        _, batches = work.setdefault(meaning(variant), (variant, {}))
        batches[case.name.partition("/")[2]] = case.batch
    return list(work.values())


def _table(result: Result) -> str:
    changes = [
        f"{knob} {result.defaults.get(knob, 'unset')} -> {value}"
        for knob, value in result.settings.items()
        if value != result.defaults.get(knob)
    ]
    mean = "geometric mean"
    width = max(len(mean), *(len(each.batch) for each in result.batches))
    return "\n".join(
        [
            f"{result.variant} on {result.target}, {result.device}: "
            + (", ".join(changes) or "nothing beat the default"),
            f"  {'batch':{width}}  default us    tuned us  ratio",
            *(
                f"  {b.batch:{width}}  {b.default_us:10.1f}  {b.tuned_us:10.1f}  {b.ratio:5.3f}"
                for b in result.batches
            ),
            f"  {mean:{width + 24}}  {result.ratio:5.3f}",
            f"  {count(result.timed, 'schedule')} timed and {len(result.refused)} refused in "
            f"{result.seconds:.0f} s" + ("" if result.complete else "; time ran out"),
        ]
    )


def _fields(result: Result) -> dict[str, Any]:
    batches = [asdict(each) | {"ratio": each.ratio} for each in result.batches]
    return asdict(result) | {"batches": batches, "ratio": result.ratio}
