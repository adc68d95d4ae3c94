"""`attnc explain`."""

import re
import sys
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from attnc.cli.output import finish
from attnc.cli.selection import Json, Name, Settings, Specs, select_targets, select_variants
from attnc.codegen.lower import lower
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.explain import pictures
from attnc.explain.advice import advice
from attnc.explain.formulas import formulas
from attnc.explain.survey import MOST_KEYS, Survey, survey, telling_length
from attnc.targets.base import TileShape
from attnc.verify.case import Request

_FORMATS = {".svg": pictures.as_svg, ".png": pictures.as_png}


def explain(
    specs: Specs,
    name: Name = None,
    settings: Settings = None,
    context: Annotated[
        int | None,
        typer.Option(min=1, max=MOST_KEYS, help="The request's keys. Default: to suit the mask."),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, max=MOST_KEYS, help="Its new tokens. Default: all.")
    ] = None,
    tile: Annotated[
        str, typer.Option(metavar="ROWSxKEYS", help="A row is one query head of one token.")
    ] = "128x64",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also draw it in this .svg or .png file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a mask, the tiles that its kernels skip, and what keeps them from skipping more."""
    shape = _tile(tile)
    if output and output.suffix.lower() not in _FORMATS:
        raise typer.BadParameter("its name must end in .svg or .png", param_hint="--output")
    selected, errors = select_variants(specs, name, settings)
    if errors:
        finish(as_json, errors)
    if output and len(selected) > 1:
        raise typer.BadParameter("it takes one variant: add --name", param_hint="--output")

    explained = []
    for variant in (each.variant for each in selected):
        kv_len = context or max(telling_length(variant), tokens or 0)
        request = Request(tokens or kv_len, kv_len)
        tiles = None if variant.keys else survey(lower(variant), request, shape)
        if output and tiles is None:
            raise TargetError(
                f"`{variant.name}` reads the keys that it lists, so it has no picture"
            )
        if output and tiles:
            output.write_bytes(_FORMATS[output.suffix.lower()](tiles))
        explained.append(_facts(variant, tiles))
        if not as_json:
            text = _text(variant, tiles, explained[-1])
            # A console that cannot show the blocks still gets the rest.
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding))
    finish(as_json, variants=explained)


def _tile(text: str) -> TileShape:
    rows, keys = (
        map(int, given.groups())
        if (given := re.fullmatch(r"(\d{1,4})x(\d{1,4})", text))
        else (0, 0)
    )
    if not (1 <= rows <= 1024 and 16 <= keys <= 1024):
        message = "expected 1 to 1024 rows by 16 to 1024 keys, as in 128x64"
        raise typer.BadParameter(message, param_hint="--tile")
    return TileShape(rows, keys)


def _facts(variant: Variant, tiles: Survey | None) -> dict[str, Any]:
    schedules: dict[str, Any] = {}
    for target in select_targets(None):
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
        "tiles": tiles and {**tiles.request._asdict(), **{n: getattr(tiles, n) for n in counts}},
        "advice": [slip.as_json() for slip in advice(variant)],
        "schedules": schedules,
    }


def _text(variant: Variant, tiles: Survey | None, facts: dict[str, Any]) -> str:
    if tiles is None:
        parts = [f"{variant.name}: each row reads the keys that it lists, within its may intervals"]
    else:
        (q_len, kv_len), shape = tiles.request, tiles.tile
        total = tiles.skipped + tiles.unmasked + tiles.masked
        shares = (f"{getattr(tiles, n) / total:.0%} {n}" for n in ("skipped", "unmasked", "masked"))
        parts = [
            f"{variant.name}: {q_len:,} queries down, {kv_len:,} keys across, in tiles of "
            f"{shape.rows} rows by {shape.keys} keys"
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


def _schedule_lines(facts: dict[str, Any]) -> list[str]:
    lines = []
    for target, by_device in facts["schedules"].items():
        if isinstance(by_device, str):
            lines.append(f"  {target:7} {by_device}")
            continue
        alike: dict[str, list[str]] = {}
        for device, shapes in by_device.items():
            sizes = " or ".join(f"{shape['rows']}x{shape['keys']}" for shape in shapes)
            alike.setdefault(sizes, []).append(device)
        lines += (f"  {target:7} {sizes:19} on {', '.join(on)}" for sizes, on in alike.items())
    return lines
