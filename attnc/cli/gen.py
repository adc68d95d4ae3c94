"""`attnc gen`."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from attnc.cli.output import finish
from attnc.cli.selection import (
    Json,
    Name,
    Selected,
    Settings,
    Specs,
    Targets,
    able_targets,
    select_targets,
    select_variants,
    show_skipped,
)
from attnc.cli.shadows import needed_files
from attnc.cli.writing import write_all
from attnc.dsl.errors import SpecError
from attnc.dsl.ir import Variant
from attnc.targets.base import Target
from attnc.tuned import stored
from attnc.tuned.store import Tuning


def gen(
    specs: Specs,
    folder: Annotated[
        Path,
        typer.Option("--out", "-o", metavar="DIR", help="Write DIR/TARGET/...", show_default=False),
    ],
    target_names: Targets = None,
    name: Name = None,
    settings: Settings = None,
    as_json: Json = False,
    tuned: Annotated[
        bool, typer.Option("--tuned", help="Use the schedules that `attnc tune` stored.")
    ] = False,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="With --tuned: part of a device's name, such as H100, if several were tuned.",
        ),
    ] = None,
) -> None:
    """Write stand-alone kernels, with the shared operations. Needs no torch and no device."""
    if device is not None and not tuned:
        raise typer.BadParameter("it picks a stored schedule: add --tuned", param_hint="--device")
    chosen = select_targets(target_names)
    for target in chosen:
        if not target.shared_sources():
            raise typer.BadParameter(f"`{target.name}` generates no source", param_hint="--target")
    selected, errors = select_variants(specs, name, settings)
    if errors:
        finish(as_json, errors)
    written: dict[Target, dict[Variant, Mapping[str, str]]] = {target: {} for target in chosen}
    variants = _distinct(selected)
    tunings = stored.for_source(variants, chosen, device) if tuned else {}
    # Ahead of `able_targets`, which would take a stale schedule for a target's limit.
    scheduled = {(v, t): stored.applied(tuning, t, v) for (v, t), tuning in tunings.items()}

    def render(variant: Variant, target: Target) -> None:
        written[target][variant] = scheduled.get((variant, target), target).sources(variant)

    skipped: list[dict[str, str]] = []
    for variant in variants:
        if target_names:
            for target in chosen:
                render(variant, target)
        else:
            able_targets(variant, chosen, partial(render, variant), skipped)
    files = {
        folder / target.name / file: text
        for target, by_variant in written.items()
        if by_variant
        for file, text in _sources(target, by_variant).items()
    }
    write_all(folder, files)
    if not as_json:
        show_skipped(skipped)
        if tuned:
            _show_tunings(variants, tunings)
        print(*files, sep="\n")
    used = [
        {"variant": v.name, "target": t.name, "device": each.device, "settings": each.settings}
        for (v, t), each in tunings.items()
    ]
    finish(as_json, files=list(map(str, files)), skipped=skipped, tuned=used)


def _show_tunings(
    variants: Sequence[Variant], tunings: Mapping[tuple[Variant, Target], Tuning]
) -> None:
    for variant in variants:
        used = [f"{t.name} for {each.place}" for (v, t), each in tunings.items() if v is variant]
        words = f"tuned on {' and '.join(used)}" if used else "no stored schedule, so not tuned"
        print(f"{variant.name}: {words}", file=sys.stderr)


def _distinct(selected: Sequence[Selected]) -> list[Variant]:
    by_name: dict[str, Selected] = {}
    for each in selected:
        first = by_name.setdefault(each.variant.name, each)
        if first.variant.listing != each.variant.listing:
            raise SpecError(
                f"{first.spec} and {each.spec} define different variants "
                f"named `{each.variant.name}`",
                remedy="rename one, or generate them into different folders",
            )
    return [each.variant for each in by_name.values()]


def _sources(target: Target, by_variant: Mapping[Variant, Mapping[str, str]]) -> dict[str, str]:
    files = dict(target.shared_sources())
    # Some file systems ignore case.
    owners = {file.casefold(): "the shared operations" for file in files}
    texts = (text for sources in (files, *by_variant.values()) for text in sources.values())
    needed = needed_files(texts)
    for variant, sources in by_variant.items():
        for file, text in sources.items():
            if file in needed:
                raise SpecError(
                    f"`{variant.name}` would be written to {target.name}/{file}, and hide the "
                    f"`{file.removesuffix('.py')}` that the generated source needs",
                    remedy="rename the block",
                )
            if owner := owners.get(file.casefold()):
                raise SpecError(
                    f"`{variant.name}` and {owner} would both be written to {target.name}/{file}",
                    remedy="rename the block",
                )
            files[file], owners[file.casefold()] = text, f"`{variant.name}`"
    return files
