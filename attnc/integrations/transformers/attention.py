"""A layer's call, as `op.dense`. torch.compile traces all of it."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnc.call.op import Op, dense_series
from attnc.call.torch.recording import TracedOp, constant, static
from attnc.call.tracing import keyed_target
from attnc.call.wording import describe, wrong, wrong_shape
from attnc.integrations import KEY, model_spec
from attnc.integrations.layers import Custom, Layer, op_for, unsupported
from attnc.integrations.transformers import sequences
from attnc.integrations.transformers.layers import spec_in
from attnc.integrations.transformers.masks import Mask

# A model hands each layer all the keywords of its forward pass. These are not meant for attention.
_FOR_OTHERS = {
    *("cache_position", "labels", "logits_to_keep", "num_items_in_batch", "position_ids"),
    *("output_hidden_states", "output_router_logits", "return_dict", "shift_labels"),
    *("seq_idx", "token_type_ids", "use_cache"),
    *("deterministic", "max_length_q", "max_length_k"),  # hints for FlashAttention
}
_REMEDIES = {
    "dropout": "call model.eval(), or set the config's attention dropout to 0",
    "output_attentions": 'the weights are never stored, so use attn_implementation="eager"',
}
_ROW = "q - (kv_len - q_len)"


def attention(
    target: str,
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
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[batch, heads, length, dim]` to `[batch, length, heads, value_dim]`.

    As in eager attention, the model's mask overrules `is_causal` and `sliding_window`.
    """
    refuse_unknown(others)
    spec: Any = spec_in(module)
    is_compiling, shared = torch.compiler.is_dynamo_compiling(), None
    # A decode step is bound by the host, so layers that bring nothing of their own go a short way.
    is_plain = None is spec is s_aux is position_bias is indices is cu_seq_lens_q is cu_seq_lens_k
    if is_plain and not is_compiling and isinstance(attention_mask, Mask):
        shared, kind = attention_mask.shared, (scaling, softcap)
        if (series := shared.get(kind)) and series.fits((query, key, value)):
            return series.attend(query, key, value), None

    query, key, value = _prepared(query, key, value)
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = query.shape, value.shape
    sizes = batch, q_len, kv_len
    score = "s" if softcap is None else f"softcap(s, {static(float(softcap))[0]!r})"
    if isinstance(attention_mask, Mask):
        mask = attention_mask
        if mask.sizes != sizes:
            mask, score = _ready_made(mask.tensor(), heads, sizes, score, spec)
    elif attention_mask is not None:
        mask, score = _ready_made(attention_mask, heads, sizes, score, spec)
    else:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask = _unmasked(is_causal, sliding_window)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        mask = sequences.packed(mask, cu_seq_lens_q, cu_seq_lens_k, sizes)
    if position_bias is not None:
        mask = mask.but()
        score += f" + {_table(mask, 'position_bias', position_bias, heads, sizes)}"
    if indices is not None:
        mask = _sparse(mask, indices, batch, q_len)
    if spec is not None:
        mask = sequences.placed(mask)
        index, kept = [None if x is None else static(x)[0] for x in (spec[1], mask.kept)]
        spec = spec[0], index, mask.q, mask.k, sequences.origin_in(mask), kept
        if heads < getattr(module.config, "num_attention_heads", 0):
            constant(_require_no_heads, spec[0])

    inputs, device = mask.inputs, query.device
    if inputs:
        inputs = {n: x.to(device) if isinstance(x, Tensor) else x for n, x in inputs.items()}
    if s_aux is not None:
        inputs = {**inputs, "sinks": s_aux}
    shape: Any = heads, kv_heads, head_dim, value_dim
    rest = query.dtype, mask.seen, score, s_aux is not None, mask.statements, mask.not_padding, spec
    op: Any
    if is_compiling:
        scaling = None if scaling is None else static(scaling)[0]
        op = TracedOp(constant(_identity, target, static(*shape), scaling, *rest))
    else:
        op = _op(target, shape, scaling, *rest)
    if shared is not None and kind not in shared:
        shared[kind] = series = dense_series(op, query, key, value, **inputs)
        if series:
            return series.attend(query, key, value), None
    return op.dense(query, key, value, **inputs).transpose(1, 2), None


def refuse_unknown(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if value is None or name in _FOR_OTHERS:
            continue
        if name not in _REMEDIES or isinstance(value, Tensor) or value:
            remedy = _REMEDIES.get(name, "use another attn_implementation")
            raise unsupported(f"`{name}` in transformers' attention", remedy)


@lru_cache(maxsize=4096)
def _op(target: str, shape: Any, scaling: float | None, dtype: torch.dtype, *rest: Any) -> Op:
    """It takes plain values, which are all that torch.compile can hold constant."""
    seen, score, has_sinks, statements, real, spec = rest
    layer = Layer(shape, dtype, dtype, scaling, seen, score, has_sinks, None, statements, real)
    named: Any = keyed_target(target)
    return op_for("hf_layer", named, layer, spec and Custom(*spec))


def _identity(*arguments: Any) -> tuple[str, str]:
    return _op(*arguments).identity


def _require_no_heads(text: str) -> bool:
    is_shard = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_shard and model_spec.read(text)[1] & {"h", "g", "heads", "kv_heads"}:
        raise unsupported(f"an `{KEY}` that reads heads, with tensor parallelism in transformers")
    return True


def _prepared(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Under autocast, rotary embeddings leave queries and keys in f32 and values in 16 bits."""
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    tensors = [x if x.dtype is dtype else x.to(dtype) for x in (query, key, value)]
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _unmasked(is_causal: bool, window: int | None) -> Mask:
    if window is None:
        return Mask("causal" if is_causal else "true")
    if not is_causal:
        # Models disagree on whether such a window counts its far end.
        raise unsupported("a two-sided `sliding_window` in a layer that has no mask")
    return Mask(f"window({static(window)[0]})")


def _ready_made(
    given: Tensor, heads: int, sizes: tuple[int, int, int], score: str, spec: object
) -> tuple[Mask, str]:
    """Bools say what is seen. Floats are added to the score, and the least of them hides a key."""
    if spec is not None:
        what = f"`{KEY}` with a mask tensor, which does not say where sequences begin"
        raise unsupported(what, "pass a padding mask of shape [batch, length], or `position_ids`")
    mask = Mask("true")
    read = _table(mask, "attention_mask", given, heads, sizes)
    if given.dtype is torch.bool:
        mask.seen = read
        return mask, score
    least = max(torch.finfo(given.dtype).min, torch.finfo(torch.float32).min)
    mask.seen = f"not {read} <= {least!r}"
    return mask, f"{score} + {read}"


def _table(mask: Mask, name: str, given: Tensor, heads: int, sizes: tuple[int, int, int]) -> str:
    """Adds an input that broadcasts to `[batch, heads, q_len, kv_len]`. Returns a pair's entry."""
    is_tensor = isinstance(given, Tensor)
    if (
        not is_tensor
        or given.ndim != 4
        or not (given.dtype is torch.bool or given.is_floating_point())
    ):
        raise wrong(name, "bools or floats of [batch, heads, q_len, kv_len]", describe(given))
    (batch, q_len, kv_len), at = sizes, []
    wanted = batch, heads, q_len, kv_len
    for size, whole, index in zip(given.shape, wanted, ("r", "h", _ROW, "k"), strict=True):
        if size != 1 and size != whole:
            raise wrong_shape(name, given.shape, *[f"1 or {each}" for each in wanted])
        at.append("0" if size == 1 else index)
    if given.dtype is torch.bool:
        mask.add(name, "bool[_, _, _, _]", given)
    else:
        mask.add(name, "f32[_, _, _, _]", given.float())
    return f"{name}[{', '.join(at)}]"


def _sparse(mask: Mask, indices: Tensor, batch: int, q_len: int) -> Mask:
    if indices.ndim != 3 or indices.shape[0] != batch or indices.shape[1] != q_len:
        raise wrong_shape("indices", indices.shape, ("batch", batch), ("q_len", q_len), "top")
    new = mask.but()
    new.add("picks", "i32[tokens, _]", indices.flatten(0, 1).int())
    new.statements = *new.statements, "keys = picks"
    return new
