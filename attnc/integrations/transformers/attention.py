"""A layer's call. Each row of the batch is a request, and its keys are read where they lie."""

from typing import Any

import torch
from torch import Tensor

from attnc.call.op import Op
from attnc.call.wording import describe, wrong
from attnc.integrations.layers import op_for, unsupported
from attnc.integrations.transformers.masks import Mask
from attnc.targets.base import Target

# A model hands each layer all the keywords of its forward pass. These are not meant for attention.
_FOR_OTHERS = {
    *("cache_position", "labels", "logits_to_keep", "num_items_in_batch", "position_ids"),
    *("output_hidden_states", "output_router_logits", "return_dict", "shift_labels"),
    *("token_type_ids", "use_cache"),
    "deterministic",  # of FlashAttention's backward pass
}
_REMEDIES = {
    "cu_seq_lens_q": "mark packed sequences by `position_ids`, with no cache",
    "dropout": "call model.eval()",
    "output_attentions": 'the weights are never stored, so use attn_implementation="eager"',
}


def attention(
    target: str | Target,
    /,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[batch, heads, length, dim]` to `[batch, length, heads, value_dim]`.

    As in eager attention, the model's mask overrules `is_causal` and `sliding_window`.
    """
    refuse_unknown(others)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    mask = _mask(attention_mask, is_causal, sliding_window)
    query, key, value = _prepared(query, key, value)
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = query.shape, value.shape
    if key.shape[:3] != (batch, kv_heads, kv_len) or len(value) != batch:
        expected = f"keys and values for a batch of {batch}, of one length and head count"
        raise wrong("key", expected, f"shapes {list(key.shape)} and {list(value.shape)}")
    if mask.sizes not in (None, (batch, q_len, kv_len)):
        expected = f"a mask for batch, queries and keys of {(batch, q_len, kv_len)}"
        raise wrong("attention_mask", expected, f"one for {mask.sizes}")

    statements, sinks = list(mask.statements), {}
    if scaling is not None:
        statements.append(f"scale = {float(scaling)!r}")
    if softcap is not None:
        statements.append(f"score = softcap(s, {float(softcap)!r})")
    if s_aux is not None:
        statements += ["input sinks: f32[heads]", "sink = sinks[h]"]
        sinks["sinks"] = s_aux
    shape = heads, kv_heads, head_dim, value_dim
    op = op_for("hf_layer", target, shape, query.dtype, key.dtype, *statements)

    keys, values, pitch = _unpaged(key, value)
    sizes = batch, q_len, kv_len, pitch
    if (kind := (op, query.device, sizes)) not in mask.steps:
        mask.steps[kind] = _step(op, mask, query.device, *sizes)
    lengths, keywords = mask.steps[kind]
    rows = query.transpose(1, 2).reshape(batch * q_len, heads, head_dim)
    out = op(rows, keys, values, *lengths, **(keywords | sinks))
    return out.view(batch, q_len, heads, value_dim), None


def refuse_unknown(others: dict[str, Any]) -> None:
    for name, value in others.items():
        is_off = value is None or (
            name in _REMEDIES and not isinstance(value, Tensor) and not value
        )
        if not is_off and name not in _FOR_OTHERS:
            remedy = _REMEDIES.get(name, "use another attn_implementation")
            raise unsupported(f"`{name}` in transformers' attention", remedy)


def _mask(given: Mask | Tensor | None, is_causal: bool, window: int | None) -> Mask:
    if isinstance(given, Mask):
        return given
    if given is not None:
        remedy = "pass a padding mask of shape [batch, length]"
        raise unsupported(f"a ready-made `attention_mask`, {describe(given)}", remedy)
    if window is None:
        return Mask(("mask = causal" if is_causal else "mask = true",))
    if not is_causal:
        # Models disagree on whether such a window counts its far end.
        raise unsupported("a two-sided `sliding_window` in a layer that has no mask")
    return Mask((f"mask = window({int(window)})",))


def _prepared(*tensors: Tensor) -> list[Tensor]:
    """Under autocast, rotary embeddings leave queries and keys in f32 and values in 16 bits."""
    kind = tensors[0].device.type
    if torch.is_autocast_enabled(kind):
        tensors = tuple(x.to(torch.get_autocast_dtype(kind)) for x in tensors)
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _unpaged(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, int]:
    """Views of `[rows, kv_heads, dim]`, in which request `r` starts at row `r * pitch`.

    Where heads lie outside tokens, as in a cache, the rows between two requests alias other heads.
    They belong to no request, and are not read.
    """
    pitch = _pitch(key)
    if pitch is None or pitch != _pitch(value):
        key, value = (x.clone(memory_format=torch.contiguous_format) for x in (key, value))
        pitch = key.shape[1] * key.shape[2]
    rows = (len(key) - 1) * pitch + key.shape[2]
    keys, values = (
        x.as_strided((rows, x.shape[1], x.shape[3]), (x.stride(2), x.stride(1), 1))
        for x in (key, value)
    )
    return keys, values, pitch


def _pitch(x: Tensor) -> int | None:
    """How many tokens apart two requests lie, if that is a whole number."""
    if len(x) == 1:
        return 0
    return x.stride(0) // x.stride(2) if x.stride(2) and not x.stride(0) % x.stride(2) else None


def _step(
    op: Op, mask: Mask, device: torch.device, batch: int, q_len: int, kv_len: int, pitch: int
) -> tuple[tuple[Tensor, Tensor], dict[str, Any]]:
    """The arguments that are the same for every layer that has one mask and one op."""
    numbers = torch.arange(batch + 1, dtype=torch.int32, device=device)
    cu_q_lens, kv_lens = numbers * q_len, numbers.new_full((batch,), kv_len)
    inputs = {n: x.to(device) if isinstance(x, Tensor) else x for n, x in mask.inputs.items()}
    plan = op.plan(cu_q_lens, kv_lens, tokens=batch * q_len, max_q_len=q_len, **inputs)
    return (cu_q_lens, kv_lens), {"kv_starts": numbers[:-1] * pitch, "plan": plan, **inputs}
