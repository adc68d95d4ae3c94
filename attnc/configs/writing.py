"""Sorts a model's layers into kinds, and writes a block for each."""

import re
import textwrap
from dataclasses import dataclass, field, replace

from attnc.configs import layers
from attnc.configs.layers import KINDS, Statements
from attnc.configs.notes import doubts
from attnc.configs.reading import Config, ConfigError, shown
from attnc.dsl import parse
from attnc.dsl.errors import SpecError

_MOST_LAYERS = 10_000
# Their code gives every layer the window or the indexer that the config has.
_ALL_ALIKE = ("deepseek_v32", "mistral", "mixtral", "phi3", "qwen3_moe")


@dataclass
class Block:
    name: str
    kind: str
    statements: Statements
    layers: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Draft:
    name: str
    text: str
    blocks: list[Block]
    notes: list[str]


def draft(config: Config) -> Draft:
    _require_a_decoder(config)
    notes: list[str] = []
    kinds = _layer_kinds(config, notes)
    blocks = _blocks(config, kinds)
    for kind in dict.fromkeys(kind for kind in kinds if kind not in KINDS):
        where = _layers([i for i, each in enumerate(kinds) if each == kind], len(kinds))
        notes.append(f"not understood, and given no block: {shown(kind)}, in {where}")
    if not blocks:
        raise ConfigError(f"no layer is of a kind that attnc knows: {'; '.join(notes)}")

    parts = [_block(block, blocks[0], len(kinds)) for block in blocks]
    if "indexed_attention" in kinds:
        comment = "# Makes `picks`. `weight` includes the model's constant factors."
        parts.append(f"{comment}\nindexer {_stem(config)}_index {_body(layers.indexer(config))}")
    notes += doubts(config)
    header = [f"The attention of {shown(config.model_type)}, from its config."]
    header += [f"Note: {note}." for note in notes]
    text = "\n\n".join(["\n".join(map(_comment, header)), *parts]) + "\n"
    try:
        program = parse(text)
        for name in program.names:
            program.variant(name)
    except SpecError as error:
        reason = "; ".join(filter(None, (error.message, error.remedy)))
        raise ConfigError(f"this config gives no valid spec: {reason}") from None
    return Draft(_stem(config), text, blocks, notes)


def _require_a_decoder(config: Config) -> None:
    signs = {
        "is_encoder_decoder": config.get("is_encoder_decoder"),
        "is_causal": config.get("is_causal") is False,
        "use_bidirectional_attention": config.get("use_bidirectional_attention") in (True, "all"),
        "architectures": "ForMaskedLM" in str(config.get("architectures")),
        # An embedding model is a bare encoder, whose architecture names no task.
        "model_type": config.fills_masks and not config.get("is_decoder", "causal"),
        "patch_size": config.get("patch_size") and not config.get("vocab_size"),
    }
    for name in (name for name, holds in signs.items() if holds):
        raise ConfigError(
            f"`{name}` is {shown(config.get(name))}, and `attnc new` understands only causal "
            "decoders; an encoder's block has `mask = true`"
        )


def _layer_kinds(config: Config, notes: list[str]) -> list[str]:
    listed = config.get("layer_types")
    if listed is not None:
        if not (listed and isinstance(listed, list) and all(isinstance(k, str) for k in listed)):
            raise ConfigError(f"`layer_types` should be a list of names, not {shown(listed)}")
        # The list is their outcome.
        config.get("use_sliding_window", "max_window_layers", "sliding_window_pattern")
        config.get("full_attention_interval")
        if "sliding_attention" not in listed and config.has_defaults:
            config.get("sliding_window")
        return listed
    count = config.required("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if count > _MOST_LAYERS:
        raise ConfigError(f"`num_hidden_layers` should be at most {_MOST_LAYERS}, not {count}")
    kind = "full_attention"
    if config.get("index_topk"):
        kind = "indexed_attention"
    elif config.get("sliding_window") and config.get("use_sliding_window") is not False:
        kind = "sliding_attention"
    elif config.get("attention_chunk_size"):
        kind = "chunked_attention"
    if kind != "full_attention" and config.model_type not in _ALL_ALIKE:
        notes.append(f"there is no `layer_types`, so every layer is taken for {shown(kind)}")
    return [kind] * count


def _blocks(config: Config, kinds: list[str]) -> list[Block]:
    """Full attention comes first, so that the others can extend it."""
    exceptions = config.part("per_layer_config")
    keys = {key.lstrip("0") or "0": key for key in map(str, exceptions.settings)}
    blocks: list[Block] = []
    for kind in KINDS:
        for layer in (i for i, each in enumerate(kinds) if each == kind):
            own = exceptions.part(keys.get(str(layer), "")).settings
            statements = layers.attention(
                replace(config, settings={**config.settings, **own}), kind
            )
            # So that one which is not understood is reported like any other.
            config.settings = {**own, **config.settings}
            block = next((b for b in blocks if (b.kind, b.statements) == (kind, statements)), None)
            if block is None:
                earlier = sum(b.kind == kind for b in blocks)
                name = f"{_stem(config)}_{KINDS[kind]}{earlier + 1 if earlier else ''}"
                blocks.append(block := Block(name, kind, statements))
            block.layers.append(layer)
    if len(blocks) == 1:
        blocks[0].name = _stem(config)
    return blocks


def _stem(config: Config) -> str:
    stem = re.sub(r"\W", "_", config.model_type.removesuffix("_text"), flags=re.ASCII)[:60]
    return stem if stem[:1].isalpha() else f"model_{stem}"


def _block(block: Block, first: Block, total: int) -> str:
    statements, head = block.statements, f"attention {block.name}"
    if block is not first and first.statements.keys() <= statements.keys():
        statements = dict(s for s in statements.items() if s not in first.statements.items())
        head += f" extends {first.name}"
    remark = f"{_layers(block.layers, total).capitalize()}."
    if "latent" in statements:
        remark += " Latent attention, with the projections absorbed into the queries."
    if "input start: i32[tokens]" in statements:
        remark += " [start, stop) is each row's image, and empty for a row of text."
    return f"{_comment(remark)}\n{head} {_body(statements)}"


def _body(statements: Statements) -> str:
    width = max((len(name) for name, value in statements.items() if value), default=0)
    lines = (f"{name:{width}} = {value}" if value else name for name, value in statements.items())
    return "\n  ".join(["{", *lines]) + "\n}"


def _layers(numbers: list[int], total: int) -> str:
    if len(numbers) == total:
        return "every layer"
    if len(numbers) > 4 and numbers == list(
        range(numbers[0], numbers[-1] + 1, numbers[1] - numbers[0])
    ):
        return f"layers {numbers[0]}, {numbers[1]}, ..., {numbers[-1]}"
    return f"layer{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _comment(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ")
