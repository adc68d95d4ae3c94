"""Sorts a model's layers into kinds, and writes a block for each."""

import re
import textwrap
from dataclasses import dataclass, field, replace
from itertools import pairwise

from attnc.configs import own_spec
from attnc.configs.layers import Statements
from attnc.configs.reading import ConfigError, shown
from attnc.configs.running import Model
from attnc.dsl import parse
from attnc.dsl.errors import SpecError
from attnc.integrations import KEY

# What a block's name ends in. Full attention comes first, so that the others can extend it.
_KINDS = "full", "local", "chunk", "sparse"
# By the statement that calls for it.
_REMARKS = {
    "latent": "Latent attention, with the projections absorbed into the queries.",
    "input start: i32[tokens]": "[start, stop) is each row's image or prefix, or else empty.",
    "input slopes: f32[heads]": "`slopes` are the model's ALiBi slopes.",
}


@dataclass
class Block:
    name: str
    statements: Statements
    layers: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Draft:
    name: str
    text: str
    blocks: list[Block]
    notes: list[str]


def draft(model: Model) -> Draft:
    stem = re.sub(r"\W", "_", model.config.model_type.removesuffix("_text"))
    blocks, total, notes = _blocks(model, stem), model.depth, model.notes
    if others := sorted(set(range(total)) - model.layers.keys()):
        notes = [*notes, f"no block for {_layers(others, total)}: no softmax attention over text"]
    header = [f"The attention of {shown(model.config.model_type)}, from its config and its code."]
    header += [f"Note: {note}." for note in notes]
    parts = ["\n".join(map(_comment, header))]
    if model.spec is None:
        parts += [_block(block, blocks[0], total) for block in blocks]
    else:
        blocks, texts = _with_spec(model.spec, blocks, total)
        parts += texts
    if model.indexer and "keys" in blocks[-1].statements:
        statements = model.indexer | {"top": blocks[-1].statements["let top"]}
        statements |= {"input weight: f32[tokens, heads]": None}
        body = _body(statements | {"score": "weight[t, h] * max(s, 0)"})
        comment = "# Makes `picks`. `weight` includes the model's constant factors."
        parts.append(f"{comment}\nindexer {stem}_index {body}")
    text = "\n\n".join(parts) + "\n"
    try:
        program = parse(text)
        for name in program.names:
            program.variant(name)
    except SpecError as error:
        reason = "; ".join(filter(None, (error.message, error.remedy)))
        raise ConfigError(f"this config gives no valid spec: {reason}") from None
    return Draft(stem, text, blocks, notes)


def _kind(statements: Statements) -> str:
    if "keys" in statements:
        return "sparse"
    if "let span" not in statements:
        return "full"
    return "chunk" if statements["mask"] == "chunk(span)" else "local"


def _blocks(model: Model, stem: str) -> list[Block]:
    blocks: list[Block] = []
    dtype = {"dtype": "f16"} if model.is_f16 else {}
    for layer, own in sorted(model.layers.items(), key=lambda item: _KINDS.index(_kind(item[1]))):
        block = next((b for b in blocks if b.statements == own | dtype), None)
        if block is None:
            earlier = sum(_kind(b.statements) == _kind(own) for b in blocks)
            block = Block(f"{stem}_{_kind(own)}{earlier + 1 if earlier else ''}", own | dtype)
            blocks.append(block)
        block.layers.append(layer)
    if len(blocks) == 1:
        blocks[0].name = stem
    return blocks


def _with_spec(spec: str, blocks: list[Block], total: int) -> tuple[list[Block], list[str]]:
    """The blocks that the layers run, and the texts of those and of the ones that they extend."""
    plain = [replace(block, name=f"{block.name}_plain") for block in blocks]
    made, texts = [], [_block(block, plain[0], total, f", without `{KEY}`") for block in plain]
    for block, parent in zip(blocks, plain, strict=True):
        groups = own_spec.alike(spec, block.statements, block.layers)
        for layers in groups:
            name = block.name + f"_{layers[0]}" * (len(groups) > 1)
            made.append(Block(name, block.statements, layers))
            remark = _comment(f"{_layers(layers, total).capitalize()}.")
            own = own_spec.applied(spec, name, parent.name, block.statements, layers[0])
            texts.append(f"{remark}\n{own}")
    return made, texts


def _block(block: Block, first: Block, total: int, proviso: str = "") -> str:
    statements, head = block.statements, f"attention {block.name}"
    if block is not first and first.statements.keys() <= statements.keys():
        statements = dict(s for s in statements.items() if s not in first.statements.items())
        head += f" extends {first.name}"
    remarks = [remark for name, remark in _REMARKS.items() if name in statements]
    remark = " ".join([f"{_layers(block.layers, total).capitalize()}{proviso}.", *remarks])
    return f"{_comment(remark)}\n{head} {_body(statements)}"


def _body(statements: Statements) -> str:
    width = max((len(name) for name, x in statements.items() if x is not None), default=0)
    lines = (name if x is None else f"{name:{width}} = {x}" for name, x in statements.items())
    return "\n  ".join(["{", *lines]) + "\n}"


def _layers(numbers: list[int], total: int) -> str:
    if len(numbers) == total:
        return "every layer"
    if len(numbers) > 4 and len({b - a for a, b in pairwise(numbers)}) == 1:
        return f"layers {numbers[0]}, {numbers[1]}, ..., {numbers[-1]}"
    return f"layer{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _comment(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ")
