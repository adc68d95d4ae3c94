"""All that is known of one variant's skipping and its cache, as JSON's values and in words."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from attnc.codegen.mask.runs import Runs
from attnc.codegen.program import lower
from attnc.dsl.errors import SpecWarning, TargetError, quoted
from attnc.dsl.ir import Variant
from attnc.explain import caches, pictures
from attnc.explain.formulas import formulas
from attnc.explain.given import of_mask
from attnc.explain.survey import Survey, has_one_head
from attnc.targets.base import Target


def facts_of(
    variant: Variant,
    tiles: Survey | None,
    cost: Survey | None,
    file: Path | None,
    slips: Sequence[SpecWarning],
    targets: Sequence[Target],
) -> dict[str, Any]:
    """`cost` is at a real length, and `file` has the inputs of both surveys."""
    schedules: dict[str, Any] = {}
    for target in targets:
        try:
            schedules[target.name] = {
                device: list(map(asdict, shapes))
                for device, shapes in target.schedules(variant).items()
            }
        except TargetError as error:
            schedules[target.name] = str(error)
    counts = ("skipped", "unmasked", "masked", "wasted")
    return {
        "name": variant.name,
        "intervals": formulas(variant),
        "tile": tiles and asdict(tiles.tile),
        "tiles": tiles and {**tiles.request._asdict(), **{n: getattr(tiles, n) for n in counts}},
        "runs": tiles and tiles.runs and asdict(tiles.runs),
        "inputs": (str(file) if file else "random") if of_mask(variant) else None,
        "cost": cost and {**cost.request._asdict(), "visited_per_visible": cost.visited},
        "advice": [slip.as_json() for slip in slips],
        "cache": caches.facts_of(variant),
        "schedules": schedules,
    }


def as_text(
    variant: Variant, tiles: Survey | None, slips: Sequence[SpecWarning], facts: dict[str, Any]
) -> str:
    if tiles is None:
        parts = [f"{variant.name}: each row reads the keys that it lists, within its may intervals"]
    else:
        (q_len, kv_len), shape = tiles.request, tiles.tile
        total = tiles.skipped + tiles.unmasked + tiles.masked
        shares = (f"{getattr(tiles, n) / total:.0%} {n}" for n in ("skipped", "unmasked", "masked"))
        parts = [
            f"{variant.name}: {q_len:,} queries down, {kv_len:,} keys across, in tiles of "
            f"{shape.rows} rows by {shape.keys} keys"
            + (f", from {_start(shape.align)}" if shape.align else "")
            + (", one head to a tile" if has_one_head(shape, tiles.request) else "")
            + (_gathering(tiles.runs) if tiles.runs else "")
            + (", with random inputs" if facts["inputs"] == "random" else ""),
            pictures.as_text(tiles),
            f"Tiles: {', '.join(shares)}. Of the scores computed, {tiles.wasted:.1%} are hidden.",
            _cost(facts["inputs"], **facts["cost"]),
        ]
    headings = {"may": "A row may see only", "must": "It sees, with no need of the mask"}
    for kind, lines in facts["intervals"].items():
        indented = ("    " + line if line.startswith("where") else line for line in lines)
        parts.append(
            f"{headings[kind]}:\n" + textwrap.indent("\n".join(indented) or "no key", "  ")
        )
    if tiles and (stages := _stages(variant)):
        parts.append(f"Within the keys that it may see, more are skipped by {stages}.")
    parts.append(caches.as_text(facts["cache"]))
    parts += (f"slow: {slip}" for slip in slips)
    parts.append("\n".join(["Tiles on each target, as rows x keys:", *_schedule_lines(facts)]))
    return "\n\n".join(parts) + "\n"


def _cost(inputs: str | None, q_len: int, kv_len: int, visited_per_visible: float | None) -> str:
    figure = f"{visited_per_visible:.2f}" if visited_per_visible else "no key is visible"
    line = f"Keys visited / keys visible: {figure}, for {q_len:,} queries on {kv_len:,} keys"
    if inputs == "random":
        return (
            f"{line}.\nThat is with random inputs, and yours may differ widely: add --inputs FILE."
        )
    return f"{line}, with the inputs in {inputs}." if inputs else f"{line}."


def _stages(variant: Variant) -> str:
    lowered = lower(variant)
    stages = {
        "a search of ranges of keys": lowered.search,
        "a test of each tile": lowered.tile_test,
    }
    words = " and ".join(name for name, stage in stages.items() if stage)
    tables = quoted(dict.fromkeys(each.table.name for each in lowered.summaries))
    return words + (f", with summaries of {tables} that each call makes" if tables else "")


def _gathering(runs: Runs) -> str:
    keys = f", gathered from runs of {runs.keys}" + f" that lie {runs.stride} apart" * (
        runs.stride > 1
    )
    return keys + f", with queries taken {runs.height} lines of {runs.period} at a time" * (
        runs.height > 1
    )


def _start(align: int) -> str:
    return "the first key in sight" + (f", rounded down to a multiple of {align}" * (align > 1))


def _size(shape: dict[str, Any]) -> str:
    return f"{shape['rows']}x{shape['keys']}"


def _notes(shapes: Sequence[dict[str, Any]]) -> tuple[str, ...]:
    """Where tiles lie, unless they start at multiples of their width and hold every head."""
    sizes: dict[str, list[str]] = {}
    for shape in shapes:
        if shape["align"]:
            sizes.setdefault(f"from {_start(shape['align'])}", []).append(_size(shape))
        if tokens := shape["one_head_from"]:
            note = f"one head to a tile, in requests of {tokens} tokens or more"
            sizes.setdefault(note, []).append(_size(shape))
    return tuple(f"{' and '.join(these)}: {note}" for note, these in sizes.items())


def _schedule_lines(facts: dict[str, Any]) -> list[str]:
    lines = []
    for target, by_device in facts["schedules"].items():
        if isinstance(by_device, str):
            lines.append(f"  {target:7} {by_device}")
            continue
        alike: dict[tuple[str, ...], list[str]] = {}
        for device, shapes in by_device.items():
            alike.setdefault((" or ".join(map(_size, shapes)), *_notes(shapes)), []).append(device)
        for (sizes, *notes), on in alike.items():
            lines.append(f"  {target:7} {sizes:28} on {', '.join(on)}")
            lines += (f"  {'':9} {note}" for note in notes)
    return lines
