"""All that is known of one variant's skipping, as JSON's values and in words."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from attnc.codegen.program import lower
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.explain import pictures
from attnc.explain.advice import advice
from attnc.explain.formulas import formulas
from attnc.explain.survey import Survey, has_one_head
from attnc.targets.base import Target


def facts_of(variant: Variant, tiles: Survey | None, targets: Sequence[Target]) -> dict[str, Any]:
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
        "advice": [slip.as_json() for slip in advice(variant)],
        "schedules": schedules,
    }


def as_text(variant: Variant, tiles: Survey | None, facts: dict[str, Any]) -> str:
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
            + (", with random inputs" if lower(variant).inputs_of(lower(variant).visible) else ""),
            pictures.as_text(tiles),
            f"Tiles: {', '.join(shares)}. Of the scores computed, {tiles.wasted:.1%} are hidden.",
        ]
    headings = {"may": "A row may see only", "must": "It sees, with no need of the mask"}
    for kind, lines in facts["intervals"].items():
        indented = ("    " + line if line.startswith("where") else line for line in lines)
        parts.append(
            f"{headings[kind]}:\n" + textwrap.indent("\n".join(indented) or "no key", "  ")
        )
    parts += (f"slow: {slip}" for slip in advice(variant))
    parts.append("\n".join(["Tiles on each target, as rows x keys:", *_schedule_lines(facts)]))
    return "\n\n".join(parts) + "\n"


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
