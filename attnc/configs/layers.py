"""From what a layer computed to its statements. What matches nothing here is refused."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

from attnc.configs.reading import ConfigError
from attnc.configs.tracing import Value
from attnc.dsl.errors import InputError
from attnc.dsl.fields import MAX_WIDTH, MIN_WIDTH
from attnc.mods.recording import BATCH, KEY, QUERY, ZERO, Recording
from attnc.mods.translation import Frame

# Each statement by what stands before its `=`; an input's has none.
Statements = dict[str, object]
# The `op` of a mask that transformers built. Its operand is the model's predicate.
MASK = "mask"
OWN_CODE = "its attention does not go through transformers' attention interface"
# Parts of a mask as they are traced for a padded batch, and as they are said for one whole request.
_PHRASES = {
    r"k <= q(?! [-+])": "causal",
    r"k > q - (?P<span>\d+)": "q - k < span",
    r"\(k - x\[r\]\) // (?P<span>\d+) == \(q - x\[r\]\) // (?P=span)": "q // span == k // span",
    r"\(?x\[r, q\] == x\[r, k\] and x\[r, q\] >= 0\)?": "start[t] <= k < stop[t]",
}


def shape(query: Value, key: Value, value: Value, scale: float | None) -> Statements:
    """All three are `[1, heads, tokens, dim]`."""
    heads, tokens, head_dim = query.tensor.shape[1:]
    kv_heads, keys, width = value.tensor.shape[1:]
    if keys != tokens:
        raise ConfigError(f"it has {keys} keys for {tokens} tokens")
    statements: Statements = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    scale = head_dim**-0.5 if scale is None else float(scale)
    rank, rotary = _latent(key, value)
    if is_latent := MIN_WIDTH <= rank <= MAX_WIDTH - rotary:
        statements |= {"kv_heads": 1, "head_dim": f"{rank} + {rotary}", "value_dim": rank}
        statements |= {"latent": "true", "page": 64}
    elif width != head_dim:
        statements["value_dim"] = width
    root = round(scale**-2) if 1e-3 < scale < 1 else 0
    if not (root and math.isclose(scale, root**-0.5, rel_tol=1e-12)):
        statements["scale"] = scale
    elif root != head_dim or is_latent:
        statements["scale"] = f"1 / sqrt({root})"
    return statements


def _latent(key: Value, value: Value) -> tuple[int, int]:
    """The widths of the latent and of the rotary part, or zeros.

    Projections can be absorbed where one product, with no bias, gives the values and the keys'
    first part, and all heads share the keys' second part.
    """
    match key:
        case (
            Value(op="cat", operands=[[own, shared], _])
            | Value(op="copy_", operands=[Value(op="copy_", operands=[_, own]), shared])
        ) if value.op == "mm" and own.operands is value.operands and not shared.tensor.stride(1):
            return value.operands[0].tensor.shape[-1], shared.tensor.shape[-1]
    return 0, 0


def mask(given: Value | None) -> Statements:
    if given is None or given.op != MASK:
        raise ConfigError("its mask is not one that transformers' mask builders made")
    statements: Statements = {}
    text = _traced(given.operands[0], given.tensor.shape[-1])
    rest = text
    for pattern, phrase in _PHRASES.items():
        found = re.search(pattern, text)
        if found and not (found.groups() and statements):  # a block has one `span`
            text, rest = text.replace(found[0], phrase), rest.replace(found[0], "")
            statements |= {"let span": int(found["span"])} if found.groups() else {}
    if re.sub(r"and|or|[() ]", "", rest) or "causal" not in text:
        raise ConfigError(f"its mask is `{text}`, and only causal decoders are understood")
    if "start[t]" in text:
        statements |= dict.fromkeys(("input start: i32[tokens]", "input stop: i32[tokens]"))
    if text in ("q - k < span and causal", "causal and q - k < span"):
        text = "window(span)"
    elif text == "q // span == k // span and causal":
        text = "chunk(span)"
    return statements if text == "causal" else statements | {"mask": text}


def _traced(predicate: Callable[..., Any], length: int) -> str:
    """With each `let` put in its place, and `x` for any input."""
    recording = Recording(torch.device("cpu"))
    try:
        recording.run("mask", predicate, BATCH, ZERO, QUERY, KEY)
        *others, text = recording.translated(Frame((1, 1, length, length))).statements
    except InputError as error:
        raise ConfigError(str(error)) from None
    for name, value in reversed(re.findall(r"let (\w+) = (.*)", "\n".join(others))):
        is_compound = " " in value.replace(", ", "")
        text = re.sub(rf"\b{name}\b", f"({value})" if is_compound else value, text)
    return re.sub(r"\bt\d+\[", "x[", text.removeprefix("mask = "))


def written_out(softmax: Value, values: Value) -> Statements:
    """Of a layer that multiplies by itself, and does not call transformers' attention."""
    match softmax.operands[0]:
        case Value(op="add", operands=[Value(op="baddbmm") as scores, given]):
            bias, queries, keys = scores.operands
            slopes = bias.tensor.diff()
            if not bias.is_learned and torch.allclose(slopes, slopes[..., :1, :1]):
                q, k, v = (Value(x.tensor[None]) for x in (queries, keys, values))
                statements = shape(q, k, v, scores.keywords.get("alpha", 1))
                if (slopes * scores.keywords.get("beta", 1)).any():
                    statements["input slopes: f32[heads]"] = None
                    statements["score"] = "s - slopes[h] * (q - k)"
                return statements | mask(given)
    raise ConfigError(OWN_CODE)


def indexer(scores: Value) -> Statements | None:
    """If `scores` are a weighted sum of rectified dot products, for each token and its past."""
    match scores:
        case Value(op="masked_fill" | "add", operands=[Value(op="bmm") as total, hidden, *_]):
            rectified, seen = total.operands[1], hidden.tensor.squeeze()
            if rectified.op != "relu" or hidden.is_learned:
                return None
            dots = rectified.operands[0]
            if dots.op == "mul" and isinstance(factor := dots.operands[1], float) and factor > 0:
                dots = dots.operands[0]
            if dots.op == "bmm" and torch.equal(seen == 0, torch.ones_like(seen).tril() > 0):
                heads, head_dim = rectified.tensor.shape[1], dots.operands[0].tensor.shape[-1]
                return {"heads": heads, "head_dim": head_dim, "page": 64}
    return None
