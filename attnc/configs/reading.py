"""Finding a model's config, and reading its settings. No code of the model's is ever run."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from attnc.dsl.errors import AttncError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ConfigError(AttncError):
    """A config cannot be read, or describes no attention that a spec could."""


@dataclass
class Config:
    """A language model's settings. It remembers which were asked for."""

    model_type: str
    settings: Mapping[str, Any]
    # Whether transformers filled in the defaults, which a config.json may leave out.
    has_defaults: bool
    has_images: bool = False
    # Whether transformers has a masked language model of this type, as it has for BERT.
    fills_masks: bool = False
    asked: set[str] = field(default_factory=set)

    def get(self, *names: str) -> Any:
        """The first of these synonyms that is set."""
        self.asked.update(names)
        return next((self.settings[n] for n in names if self.settings.get(n) is not None), None)

    def count(self, *names: str) -> int | None:
        value = self.get(*names)
        if value is not None and (type(value) is not int or value < 1):
            raise ConfigError(f"`{names[0]}` should be a positive integer, not {shown(value)}")
        return value

    def required(self, *names: str) -> int:
        value = self.count(*names)
        if value is None:
            raise ConfigError(f"the config of {shown(self.model_type)} has no `{names[0]}`")
        return value

    def number(self, name: str) -> float | None:
        value: float | None = self.get(name)
        if value is not None and (type(value) not in (int, float) or not 0 <= value < math.inf):
            raise ConfigError(f"`{name}` should be a number from 0 up, not {shown(value)}")
        return value

    def part(self, *names: str) -> "Config":
        value = self.get(*names) or {}
        if not isinstance(value, dict):
            raise ConfigError(f"`{names[0]}` should be an object, not {shown(value)}")
        return Config(self.model_type, value, self.has_defaults)


def shown(value: object) -> str:
    """On one line, so that it can stand in a comment."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 40 else text[:37] + "..."


def read(source: str) -> Config:
    """`source` is a config.json, a folder that holds one, or a model's name on the Hub."""
    path = _located(source)
    try:
        whole = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON: {error}") from None
    if not isinstance(whole, dict) or not isinstance(whole.get("model_type", ""), str):
        raise ConfigError(f"{path} is not a model's config, an object with a `model_type`")
    completed = _with_defaults(path, whole.get("model_type", ""))
    outer = Config("", completed or whole, completed is not None)
    text = dict(outer.part("text_config").settings or outer.settings)
    for name in ("architectures", "dtype", "torch_dtype", "is_encoder_decoder"):
        text[name] = outer.get(name) or text.get(name)
    model_type = str(text.get("model_type") or whole.get("model_type") or "model")
    has_images = outer.get("vision_config") is not None
    return Config(model_type, text, outer.has_defaults, has_images, _fills_masks(model_type))


def _located(source: str) -> Path:
    path = Path(source)
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix == ".json" or not _HUB_NAME.fullmatch(source):
        return path
    if find_spec("huggingface_hub") is None:
        raise ConfigError(
            f"`{source}` is no file, and fetching a model's config needs huggingface_hub: "
            "pip install 'attnc[transformers]'"
        )
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, "config.json"))
    except Exception as error:  # its HTTP library's errors have no base in common with its own
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"`{source}` is no file, and the Hub gave no config: {reason}") from None


def _with_defaults(path: Path, model_type: str) -> dict[str, Any] | None:
    if find_spec("transformers") is None:
        return None
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING:
        return None
    try:
        completed: dict[str, Any] = CONFIG_MAPPING[model_type].from_json_file(path).to_dict()
    except Exception as error:  # each class validates in its own way
        raise ConfigError(f"transformers rejects this config: {error}") from None
    return completed


def _fills_masks(model_type: str) -> bool:
    if find_spec("transformers") is None:
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
