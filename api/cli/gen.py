"""`attnc gen`."""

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
from attnc.cli.writing import write_all
from attnc.dsl.errors import SpecError
from attnc.dsl.ir import Variant
from attnc.targets.base import Target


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
) -> None:
    """Write stand-alone kernels, with the shared operations. Needs no torch and no device."""
    chosen = select_targets(target_names)
    for target in chosen:
        if not target.shared_sources():
            raise typer.BadParameter(f"`{target.name}` generates no source", param_hint="--target")
    selected, errors = select_variants(specs, name, settings)
    if errors:
        finish(as_json, errors)
    written: dict[Target, dict[Variant, Mapping[str, str]]] = {target: {} for target in chosen}

    def render(variant: Variant, target: Target) -> None:
        written[target][variant] = target.sources(variant)

    skipped: list[dict[str, str]] = []
    for variant in _distinct(selected):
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
        print(*files, sep="\n")
    finish(as_json, files=list(map(str, files)), skipped=skipped)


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
    for variant, sources in by_variant.items():
        for file, text in sources.items():
            if owner := owners.get(file.casefold()):
                raise SpecError(
                    f"`{variant.name}` and {owner} would both be written to {target.name}/{file}",
                    remedy="rename the block",
                )
            files[file], owners[file.casefold()] = text, f"`{variant.name}`"
    return files
