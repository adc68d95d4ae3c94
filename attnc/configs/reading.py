"""Finding and loading a model's config. No code from the model's repository is ever run."""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from attnc.dsl.errors import AttncError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MOST_LAYERS = 1000
# One names code. The others change what a forward pass returns, and not what it computes.
_DROPPED = "auto_map", "output_attentions", "return_dict"


class ConfigError(AttncError):
    """A config cannot be read, or its model's attention cannot be established."""


def shown(value: object) -> str:
    """On one line, so that it can stand in a comment."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 40 else text[:37] + "..."


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def read(source: str, notes: list[str]) -> Any:
    """`source` is a config.json, a folder that holds one, or a model's name on the Hub."""
    import transformers

    path = _located(source)
    try:
        whole = json.loads(text := path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON: {error}") from None
    if not isinstance(whole, dict) or not isinstance(kind := whole.get("model_type"), str):
        raise ConfigError(f"{path} is not a model's config, an object with a `model_type`")
    classes = re.findall(r"\w+", str(whole.get("architectures") or "")) * ("auto_map" in whole)
    foreign = [name for name in classes if not hasattr(transformers, name)]
    if foreign or kind not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            f"this transformers has no code for {shown([*foreign, kind][0])}, and a repository's "
            "own is never run; upgrade transformers, or write the spec by hand"
        )
    if "auto_map" in whole:
        notes.append("this follows transformers' code, and not the code that `auto_map` names")
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(json.loads(text, object_hook=_tamed)))
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each class validates in its own way
            raise ConfigError(f"transformers rejects this config: {reason(error)}") from None


def _tamed(settings: dict[str, Any]) -> dict[str, Any]:
    """Each object in turn, since a part of a model is built from its own config."""
    for name, value in settings.items():
        if name.endswith(("layers", "n_layer")) and type(value) is int and value > _MOST_LAYERS:
            raise ConfigError(f"{shown(name)} should be at most {_MOST_LAYERS}, not {value}")
    return {name: value for name, value in settings.items() if name not in _DROPPED}


def _located(source: str) -> Path:
    from huggingface_hub import hf_hub_download

    path = Path(source)
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix == ".json" or not _HUB_NAME.fullmatch(source):
        return path
    try:
        return Path(hf_hub_download(source, "config.json"))
    except Exception as error:  # its HTTP library's errors have no base in common with its own
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"`{source}` is no file, and the Hub gave no config: {cause}") from None
