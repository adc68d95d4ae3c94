"""From what an engine says about a layer to an op. Layers that are alike share one."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from attnc.call.loading import from_listing
from attnc.call.op import Op
from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.dsl.errors import InputError, SpecError
from attnc.integrations import KEY, model_spec
from attnc.integrations.reach import may_add_keys
from attnc.integrations.rewriting import rewritten

_DTYPES = {dtype: word.value for word, dtype in TORCH_DTYPES.items()}
_SHAPE = "heads", "kv_heads", "head_dim", "value_dim"


class Layer(NamedTuple):
    """The block `model`."""

    # Heads, KV heads, and the widths of a key and of a value.
    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    # Or the name of a built-in format.
    kv_dtype: torch.dtype | str
    scale: float | None
    mask: str
    score: str = "s"
    has_sinks: bool = False
    page: int | None = None
    # Inputs, `let`s and other fields.
    statements: tuple[str, ...] = ()
    # False for a key that is padding, or another sequence's. No spec can show it.
    real: str = "true"
    # The widths of a latent row and of its value, if the queries have absorbed the projections.
    # `shape` stays what a spec sees.
    latent: tuple[int, int] | None = None
    # Of the ranks that each attend to some of the keys, only one may.
    adds_sink: bool = True


class Custom(NamedTuple):
    """A model's `attnc_spec`, and how it sees one layer."""

    text: str
    layer_index: int | None
    # A position counts from `origin`, on the scale of `q` and `k`.
    q: str = "q"
    k: str = "k"
    origin: str = ""
    # If the engine drops keys that the model cannot see, how many it surely has, up to a query's.
    kept: int | None = None
    # Whether a query may run before the keys that follow it exist.
    is_stepwise: bool = False
    # If heads are sharded: this shard's first, and all the model's heads and KV heads.
    shard: tuple[int, int, int] | None = None


@lru_cache(maxsize=4096)
def op_for(name: str, target: Any, layer: Layer, custom: Custom | None = None) -> Op:
    shape = layer.shape if layer.latent is None else (layer.shape[0], 1, *layer.latent)
    lines = [*_constants(layer, shape), *["latent = true"] * bool(layer.latent), *layer.statements]
    lines += ["input sinks: f32[heads]"] * layer.has_sinks
    if custom is None:
        lines += [
            f"score = {layer.score}",
            *["sink = sinks[h]"] * (layer.has_sinks and layer.adds_sink),
        ]
        lines.append(f"mask = {both(layer.mask, layer.real)}")
    else:
        lines = [line for line in lines if not line.startswith("scale =")]
        lines += _customised(layer, custom)
    try:
        return _op("\n".join([f"attention {name} {{", *lines, "}"]), target)
    except SpecError as error:
        # Its place in a text that the user never saw would not help.
        raise unsupported(f"this layer: {error.message}") from None


def both(a: str, b: str) -> str:
    if "true" in (a, b):
        return b if a == "true" else a
    return " and ".join(f"({x})" if " or " in x or " if " in x else x for x in (a, b))


def unsupported(what: str, remedy: str = "") -> InputError:
    return InputError(f"attnc does not support {what}" + (remedy and f"; {remedy}"))


_op = cache(from_listing)


def _constants(layer: Layer, shape: tuple[int, ...]) -> list[str]:
    lines = [f"{field} = {size}" for field, size in zip(_SHAPE, shape, strict=True)]
    for field, dtype in ("dtype", layer.dtype), ("kv_dtype", layer.kv_dtype):
        if not isinstance(dtype, str) and dtype not in _DTYPES:
            raise unsupported(str(dtype), "use bfloat16, float16 or float32")
        lines.append(f"{field} = {dtype if isinstance(dtype, str) else _DTYPES[dtype]}")
    if layer.scale is not None:
        lines.append(f"scale = {float(layer.scale)!r}")
    return lines if layer.page is None else [*lines, f"page = {layer.page}"]


def _customised(layer: Layer, custom: Custom) -> list[str]:
    first, *heads = custom.shard or (0, *layer.shape[:2])
    seen = layer if layer.latent is None else layer._replace(kv_dtype=layer.dtype)
    constants = _constants(seen, (*heads, *layer.shape[2:]))
    index = custom.layer_index
    variant = model_spec.evaluated(custom.text, index, tuple(constants), layer.has_sinks)
    where = f"`{KEY}`" + ("" if index is None else f" in layer {index}")
    if custom.kept is not None and may_add_keys(variant.mask, least=custom.kept):
        raise InputError(
            f"{where} may see keys outside the model's own window or chunk, which the cache "
            "drops; write `super.mask and (...)`, or take the window out of the config and "
            "write it in the spec"
        )
    if custom.is_stepwise and may_add_keys(variant.mask, most=-1):
        raise InputError(
            f"{where} may see keys after the query, which a server that prefills in chunks does "
            "not have yet; write `super.mask and (...)` or `causal and (...)`"
        )

    names = {"q": custom.q, "k": custom.k, model_spec.MASK: layer.mask}
    names |= {model_spec.SCORE: layer.score, model_spec.SINK: "sinks[h]"}
    if custom.shard or layer.latent:
        names |= {"h": f"h + {first}", "g": f"(h + {first}) // {variant.group}"}
    given = model_spec.fields_of(variant)
    if not layer.adds_sink:
        given.pop("sink", None)
    *lines, mask = rewritten(given, names, custom.origin)
    if variant.batch_invariant and "batch_invariant = true" not in layer.statements:
        lines.append("batch_invariant = true")
    lines += [f"product_dtype = {variant.product_dtype}"] * variant.e4m3_products
    return [*lines, f"mask = {both(mask.removeprefix('mask = '), layer.real)}"]
