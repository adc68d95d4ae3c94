"""Lays a model's `attnc_spec` over the blocks that its code gives."""

import re
from collections.abc import Iterator

from attnc.configs.layers import Statements
from attnc.configs.reading import ConfigError
from attnc.dsl import names, syntax
from attnc.dsl.parser import parse_items
from attnc.dsl.source import Source, normalise
from attnc.integrations import KEY, model_spec
from attnc.integrations.rewriting import rewritten

# A latent block has other values of these than the layer that an engine shows to the spec.
_ABSORBED = {"kv_heads", "head_dim", "value_dim", "latent", "g"}
_WORD = re.compile(r"#.*|\b(attention|extends)(\s+)(\w+)|\b[A-Za-z_]\w*")


def alike(text: str, model: Statements, layers: list[int]) -> list[list[int]]:
    """The layers, in groups to which the spec does the same."""
    if "latent" in model and (read := _ABSORBED & model_spec.read(text)[1]):
        raise ConfigError(f"`{KEY}` reads `{min(read)}`, which absorbing the projections changes")
    fields = tuple(f"{name} = {model[name]}" for name in names.CONSTANT_FIELDS if name in model)
    groups: dict[tuple[object, ...], list[int]] = {}
    for layer in layers:
        own = model_spec.evaluated(text, layer, fields, "sink" in model)
        printed = rewritten(model_spec.fields_of(own), {}, "")
        groups.setdefault((*printed, own.batch_invariant), []).append(layer)
    return list(groups.values())


def applied(text: str, name: str, parent: str, model: Statements, layer: int) -> str:
    """The spec's text for one layer, with `layer` called `name` and `model` called `parent`.

    A file may hold several of these, so each has its own `def`s and blocks. A `let` is renamed only
    if the parent has that word, whose meaning it would change.
    """
    text = normalise(text).strip()
    given, used = model_spec.read(text)
    if model_spec.INDEX in used - given:
        text = f"def {model_spec.INDEX} = {layer}\n{text}"
    taken = set(re.findall(r"\w+", f"{model} {names.FIELDS}"))
    words = {word: f"{name}_{word}" for word in _own_names(text, taken)}
    blocks = {"layer": name, "model": parent}

    def renamed(match: re.Match[str]) -> str:
        if block := match[3]:
            return match[1] + match[2] + blocks.get(block, f"{name}_{block}")
        return words.get(match[0], match[0])

    return _WORD.sub(renamed, text)


def _own_names(text: str, taken: set[str]) -> Iterator[str]:
    for item in parse_items(Source(KEY, text)):
        if isinstance(item, syntax.Definition | syntax.Format):
            yield item.name.text
        elif isinstance(item, syntax.Block):
            lets = (each.name.text for each in item.statements if isinstance(each, syntax.Let))
            yield from taken.intersection(lets)
