"""`attnc explain`."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from attnc import targets
from attnc.cli import options
from attnc.cli.options import option, refuse
from attnc.cli.output import finish
from attnc.cli.selection import require_variants, select_targets
from attnc.cli.writing import require_room
from attnc.dsl.errors import TargetError
from attnc.explain import MOST_KEYS
from attnc.targets.base import TileShape
from attnc.targets.files import write

# Tiles of rows that are sampled for a figure with no picture.
_COSTED_LINES = 96


def explain(
    specs: list[str] = options.SPECS,
    name: str | None = options.NAME,
    settings: list[str] | None = options.SET,
    context: int | None = option(
        "--context",
        "The request's keys. Default: as the inputs imply, or to suit the mask.",
        min=1,
        max=MOST_KEYS,
    ),
    tokens: int | None = option("--tokens", "Its new tokens. Default: all.", min=1, max=MOST_KEYS),
    file: Path | None = option(
        "--inputs FILE",
        "The inputs that the mask reads: .npz, .safetensors or .pt. Default: random.",
    ),
    tile: str = option(
        "--tile ROWSxKEYS",
        "A row is one query head of one token. A cuda or pallas architecture, such as sm_90a or "
        "v6e, stands for the tiles that the request gets there.",
        "128x64",
    ),
    output: Path | None = option("--output -o", "Also draw it in this .svg or .png file."),
    as_json: bool = options.JSON,
) -> None:
    """Show a mask, the tiles that its kernels skip, and what keeps them from skipping more."""
    from attnc.codegen.program import lower
    from attnc.explain import account, given, pictures
    from attnc.explain.advice import advice
    from attnc.explain.lengths import requests
    from attnc.explain.survey import survey, tile_for

    formats = {".svg": pictures.as_svg, ".png": pictures.as_png}
    owners = {
        on: each for each in map(targets.get, ("cuda", "pallas")) for on in each.architectures
    }
    asked = None if tile in owners else _tile(tile, list(owners))
    is_unknown = output and output.suffix.lower() not in formats
    refuse("--output", is_unknown, "its name must end in .svg or .png")
    selected = require_variants(specs, name, settings, as_json)
    refuse("--output", output and len(selected) > 1, "it takes one variant: add --name")

    explained, found = [], given.read_file(file) if file else {}
    for variant in (each.variant for each in selected):
        tiles = cost = None
        if variant.keys is None:
            inputs = given.checked(variant, found, file) if file else None
            drawn, costed = requests(variant, inputs, tokens, context)
            shape = asked or tile_for(owners[tile].schedules(variant)[tile], variant, drawn)
            walked = getattr(owners.get(tile), "walked", None)
            program, shape = walked(variant, shape) if walked else (lower(variant), shape)
            tiles = cost = survey(program, drawn, shape, inputs)
            if costed != drawn:
                cost = survey(program, costed, shape, inputs, _COSTED_LINES)
        if output:
            if tiles is None:
                raise TargetError(
                    f"`{variant.name}` reads the keys that it lists, so it has no picture"
                )
            require_room(output, pictures.MARK)
            write(output, formats[output.suffix.lower()](tiles))
        slips = list(advice(variant, cost))
        explained.append(account.facts_of(variant, tiles, cost, file, slips, select_targets(None)))
        if not as_json:
            text = account.as_text(variant, tiles, slips, explained[-1])
            # A console that cannot show the blocks still gets the rest.
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding))
    finish(as_json, variants=explained)


def _tile(text: str, architectures: Sequence[str]) -> TileShape:
    if given := re.fullmatch(r"(\d{1,4})x(\d{1,4})", text):
        rows, keys = map(int, given.groups())
        if 1 <= rows <= 1024 and 16 <= keys <= 1024:
            return TileShape(rows, keys)
    expected = "expected 1 to 1024 rows by 16 to 1024 keys, as in 128x64, or one of "
    raise typer.BadParameter(expected + ", ".join(architectures), param_hint="--tile")
