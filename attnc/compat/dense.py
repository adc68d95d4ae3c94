"""torch's `scaled_dot_product_attention` and FlashAttention's `flash_attn_func`, as dense calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.call.dispatch import AUTO
from attnc.call.wording import describe, flag, wrong
from attnc.compat import refusals
from attnc.compat.ops import FROM_ZERO, SCALE, band, flash_score, op_for, window_of
from attnc.compat.refusals import FLOATS, dtype_of, shape_of, unsupported
from attnc.dsl.errors import InputError
from attnc.targets.base import Target

_TORCH_NAMES = {"q": "query", "k": "key", "v": "value", "dot_scale": "scale", "table": "attn_mask"}
_FLASH_NAMES = {"dot_scale": "softmax_scale", "slopes": "alibi_slopes"}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    target: str | Target = AUTO,
) -> Tensor:
    """On `[..., heads, length, dim]`. `is_causal` aligns the first query with the first key."""
    if dropout_p:
        raise unsupported("dropout_p", "dropout")
    flag("is_causal", is_causal)
    given = {"query": query, "key": key, "value": value}
    for name, x in given.items():
        if not isinstance(x, Tensor) or x.ndim < 2 or x.is_nested:
            raise wrong(name, "a tensor of [..., length, dim]", describe(x))
    rank = max([x.ndim for x in given.values()])
    q, k, v = (_with_rank(x, max(rank, 4)) for x in autocast(query, key, value))
    heads = _broadcast("key", q.shape[-3:-2], *[x.shape[-3:-2] for x in (k, v) if not enable_gqa])
    kv_heads = _broadcast("value", k.shape[-3:-2], v.shape[-3:-2])
    batch = _broadcast("key", q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (
        x.expand(*batch, *count, -1, -1).flatten(0, -4)
        for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )

    masks, statements = [f"k <= {FROM_ZERO}"] * is_causal, []
    inputs: dict[str, Any] = {}
    if attn_mask is not None:
        table = _table(attn_mask, batch, (*heads, q.shape[2], k.shape[2]))
        axes = zip(("r", "h", FROM_ZERO, "k"), table.shape, strict=True)
        read = f"table[{', '.join(['0' if size == 1 else index for index, size in axes])}]"
        if table.dtype is torch.bool:
            masks.append(read)
            statements.append("input table: bool[_, _, _, _]")
        else:
            statements.append(f"input table: f32[_, _, _, _]; score = s + {read}")
        inputs["table"] = table
    statements.append(f"mask = {' and '.join(masks) or 'true'}")
    if scale is not None:
        statements.append(SCALE)
        inputs["dot_scale"] = scale
    out = _attend(q, k, v, target, statements, {}, inputs, _TORCH_NAMES)
    return out.view((*batch, *out.shape[1:])[-rank:])


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    target: str | Target = AUTO,
) -> Tensor:
    """On `[batch, length, heads, dim]`. `causal` aligns the last query with the last key."""
    if dropout_p:
        raise unsupported("dropout_p", "dropout")
    if return_attn_probs:
        raise unsupported("return_attn_probs", "returning the probabilities")
    flag("deterministic", deterministic)
    batch, _, _, head_dim = shape_of("q", q, "batch", "q_len", "heads", "head_dim")
    keys = shape_of("k", k, ("batch", batch), "kv_len", "kv_heads", ("head_dim", head_dim))
    shape_of("v", v, *keys[:3], "value_dim")
    mask, bounds = band(*window_of(window_size, causal))
    values: dict[str, Any] = {**bounds, "batch_invariant": deterministic}
    inputs = {"dot_scale": head_dim**-0.5 if softmax_scale is None else softmax_scale}
    statements = [SCALE, mask, flash_score("s", softcap, alibi_slopes, values, inputs)]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return _attend(q, k, v, target, statements, values, inputs, _FLASH_NAMES).transpose(1, 2)


def autocast(*tensors: Tensor) -> list[Tensor]:
    """As torch's own attention has them under `torch.autocast`."""
    kind = tensors[0].device.type
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        # It leaves float64 and ints as they are.
        return [x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x for x in tensors]
    return list(tensors)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    target: str | Target,
    statements: list[str],
    values: dict[str, Any],
    inputs: dict[str, Any],
    their_names: dict[str, str],
) -> Tensor:
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    sizes = {"heads": q.shape[1], "kv_heads": k.shape[1], "head_dim": q.shape[3]}
    dtype = dtype_of(their_names.get("q", "q"), q, FLOATS)
    op = op_for(q, target, *statements, value_dim=v.shape[3], dtype=dtype, **sizes, **values)
    try:
        out: Tensor = op.dense(q, k, v, **inputs)
    except InputError as error:
        raise refusals.renamed(error, their_names) from None
    return out


def _table(mask: Tensor, batch: tuple[int, ...], inner: tuple[int, ...]) -> Tensor:
    """With four axes. One along which it is broadcast keeps its size of 1, as does its gradient."""
    if not isinstance(mask, Tensor):
        raise wrong("attn_mask", "a tensor", describe(mask))
    if type(mask).__name__ == "CausalBias":  # a tensor that holds no values
        raise unsupported("attn_mask", "a `CausalBias`", "use `is_causal`, or `flash_attn_func`")
    dtype_of("attn_mask", mask, {"bool": "bool", **FLOATS})
    whole = *batch, *inner
    if _broadcast("attn_mask", whole, mask.shape) != whole:
        raise wrong("attn_mask", f"a shape that broadcasts to {list(whole)}", describe(mask))
    mask = _with_rank(mask, len(whole))
    if any([size != 1 for size in mask.shape[:-3]]):  # noqa: C419
        mask = mask.expand(*batch, -1, -1, -1)
    return mask.flatten(0, -4)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.ndim)]


def _broadcast(name: str, *shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        sizes = " and ".join(str(list(shape)) for shape in shapes)
        remedy = "grouped heads need enable_gqa=True" if name == "key" else ""
        raise wrong(name, "sizes that broadcast", sizes, remedy) from None
