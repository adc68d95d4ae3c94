"""`attnc_spec`: a spec in a model's config, and what it makes of one layer.

The text is evaluated over a `model` whose mask, score and sink are opaque inputs. So it can name
nothing of an engine's, and means the same in each.
"""

import re
import warnings
from functools import lru_cache
from typing import Any

from attnc.dsl import SpecFile, ir, syntax
from attnc.dsl.errors import InputError, SpecError
from attnc.dsl.ir import Variant
from attnc.dsl.parser import parse_items
from attnc.dsl.source import Source, Span, normalise
from attnc.integrations import KEY

MASK, SCORE, SINK = "mask_of_the_model", "score_of_the_model", "sink_of_the_model"
INDEX = "layer_index"
_FIXED = "heads", "kv_heads", "head_dim", "value_dim", "latent", "dtype", "kv_dtype", "layout"
_CROSSING = "is_encoder_decoder", "add_cross_attention", "cross_attention_layers"
_EXAMPLE = "write `attention layer extends model { ... }`"


def spec_of(*configs: Any) -> str | None:
    """Of a model's config and that of its text part. It refuses what no engine could run."""
    text = text_in(*configs)
    if text is not None and any(getattr(x, name, None) for x in configs for name in _CROSSING):
        raise InputError(f"`{KEY}` cannot describe cross-attention, which this model has")
    return text


def text_in(*configs: Any) -> str | None:
    """It reads only the key, so it is quick enough for every call of a layer."""
    found = [x for x in (getattr(each, KEY, None) for each in configs) if x is not None]
    if not found:
        return None
    first, *others = found
    if not isinstance(first, str):
        raise InputError(f"`{KEY}`: expected a spec's text, got a {type(first).__name__}")
    if any(other != first for other in others):
        raise InputError(f"the config and its text config differ in `{KEY}`; set one to None")
    return first


def without_attnc(found: object, remedy: str) -> InputError:
    return InputError(
        f"this model's attention is defined by the `{KEY}` in its config, which {found} would "
        f"ignore; {remedy}, or set `{KEY}` to None"
    )


def index_in(name: str) -> int | None:
    """Of a module such as `model.layers.3.self_attn`."""
    numbers = re.findall(r"(?:^|\.)(\d+)(?=\.|$)", name)
    return int(numbers[0]) if len(numbers) == 1 else None


@lru_cache(maxsize=16)
def read(text: str) -> tuple[frozenset[str], frozenset[str]]:
    """The names that it gives, and those that it reads. No file is opened."""
    source = Source(KEY, normalise(text))
    blocks, given, used = {}, set(), []
    for item in parse_items(source):
        if isinstance(item, syntax.Use):
            message = f"`use` is refused in `{KEY}`, which may be a stranger's"
            raise SpecError(message, item.span, "paste the file's text here")
        if isinstance(item, syntax.Definition):
            given.add(item.name.text)
            own = {each.text for each in item.parameters}
            used += [name for name in syntax.mentions(item.body) if name.text not in own]
        elif isinstance(item, syntax.Block):
            blocks[item.name.text] = item
            for statement in item.statements:
                if isinstance(statement, syntax.InputDeclaration):
                    message = f"no engine has a value for the input `{statement.name.text}`"
                    raise SpecError(message, statement.name.span, "compute it from `q`, `k` or `h`")
                given.add(statement.name.text)
                used += syntax.mentions(statement.value)
    if "model" in blocks:
        raise SpecError("`model` is the engine's block", blocks["model"].name.span, _EXAMPLE)
    if "layer" not in blocks:
        raise SpecError("there is no block named `layer`", Span(source, 1, 1), _EXAMPLE)
    for block in blocks.values():
        if block.parent is None:
            raise SpecError(
                f"`{block.name.text}` does not extend `model`", block.name.span, _EXAMPLE
            )
    for name in used:
        if name.text == "page":
            message = f"`page` differs between engines, so `{KEY}` cannot read it"
            raise SpecError(message, name.span, "write the number")
    return frozenset(given), frozenset(name.text for name in used)


def evaluated(text: str, index: int | None, fields: tuple[str, ...], has_sink: bool) -> Variant:
    """The block `layer`. `fields` are the constant statements of `model`."""
    given, used = read(text)
    if INDEX in given or INDEX not in used:
        return _evaluated(text, "", fields, has_sink)
    if index is None:
        raise InputError(f"`{KEY}` reads `{INDEX}`, and this model's layers have no numbers")
    return _evaluated(text, f"def {INDEX} = {index}", fields, has_sink)


def fields_of(layer: Variant) -> dict[str, ir.Expr]:
    """The expressions that an evaluated block has. The mask is last."""
    fields = {"scale": layer.scale, "score": layer.score, "sink": layer.sink, "mask": layer.mask}
    return {name: x for name, x in fields.items() if x is not None}


@lru_cache(maxsize=1024)
def _evaluated(text: str, definition: str, fields: tuple[str, ...], has_sink: bool) -> Variant:
    model = [*fields, f"input {MASK}: bool; mask = {MASK}", f"input {SCORE}: f32; score = {SCORE}"]
    model += [f"input {SINK}: f32; sink = {SINK}"] * has_sink
    # The user's text comes first, so that errors give its own line numbers.
    text = normalise(text)
    whole = "\n".join([text, definition, "attention model {", *model, "}"])
    program = SpecFile(Source(KEY, whole))
    (variant, doubts), own = program.checked("layer"), program.variant("model", lenient=True)
    # Beside values of another format, keys of a plain type are a format too, and would be blamed.
    values = ["v_dtype"] * (str(variant.v_dtype) != str(variant.kv_dtype))
    for name in (*values, *_FIXED, "page"):
        if (stated := getattr(variant, name)) != (fixed := getattr(own, name)):
            raise InputError(f"`{KEY}` sets `{name}` to {stated}, and the engine's is {fixed}")
    for node in ir.walk(*variant.expressions):
        if ir.is_builtin(node, "r", "t", "q_len", "kv_len"):
            message = f"`{node.name}` depends on how an engine batches, so `{KEY}` cannot read it"
            raise SpecError(message, node.span, "use `q` and `k`")
    for doubt in doubts:
        if doubt.line <= text.count("\n") + 1:
            warnings.warn(doubt, stacklevel=2)
    return variant
