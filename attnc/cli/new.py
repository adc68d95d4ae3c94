"""`attnc new`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from attnc.cli import options
from attnc.cli.options import argument, option
from attnc.cli.output import finish
from attnc.cli.writing import require_room
from attnc.configs.reading import ConfigError
from attnc.targets.files import write


def new(
    model: str = argument(
        "MODEL_OR_CONFIG_JSON",
        "A config.json, a model's folder, or its name on the Hugging Face Hub.",
    ),
    file: Path | None = option("--out -o FILE", "The default is MODEL_TYPE.attn; - is stdout."),
    force: bool = option("--force", "Replace FILE if it exists.", False),
    as_json: bool = options.JSON,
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
        if os.path.lexists(file) and not force:
            raise ConfigError(f"{file} exists; pass --force to replace it, or -o FILE")
        require_room(file, mark=b"")  # any text may go, but no folder or device
        write(file, spec.text)
    if not as_json:
        for note in spec.notes:
            print(f"note: {note}", file=sys.stderr)
        print(spec.text if to_stdout else f"{file}\n", end="")
    blocks = [{"name": block.name, "layers": block.layers} for block in spec.blocks]
    files = [] if to_stdout else [str(file)]
    finish(as_json, files=files, spec=spec.text, variants=blocks, notes=spec.notes)
