"""`attnc new`."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from attnc.cli.output import finish
from attnc.cli.selection import Json
from attnc.configs.reading import ConfigError


def new(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_CONFIG_JSON",
            help="A config.json, a model's folder, or its name on the Hugging Face Hub.",
            show_default=False,
        ),
    ],
    file: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="FILE", help="The default is MODEL_TYPE.attn; - is stdout."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Write a spec from a Hugging Face model's code, with a block for each kind of layer."""
    if find_spec("transformers") is None or find_spec("torch") is None:
        raise ConfigError(
            "`attnc new` runs the model's code in transformers: pip install 'attnc[transformers]'"
        )
    from attnc.configs.running import observe
    from attnc.configs.writing import draft

    spec = draft(observe(model))
    file = file or Path(f"{spec.name}.attn")
    to_stdout = str(file) == "-"
    if not to_stdout:
        try:
            with file.open("w" if force else "x", encoding="utf-8") as opened:
                opened.write(spec.text)
        except FileExistsError:
            raise ConfigError(f"{file} exists; pass --force to replace it, or -o FILE") from None
    if not as_json:
        for note in spec.notes:
            print(f"note: {note}", file=sys.stderr)
        print(spec.text if to_stdout else f"{file}\n", end="")
    blocks = [{"name": block.name, "layers": block.layers} for block in spec.blocks]
    files = [] if to_stdout else [str(file)]
    finish(as_json, files=files, spec=spec.text, variants=blocks, notes=spec.notes)
