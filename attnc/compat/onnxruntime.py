"""ONNX Runtime's com.microsoft.PagedAttention, on torch tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.call.dispatch import AUTO
from attnc.call.op import to_slots
from attnc.call.wording import describe, integer, number, wrong
from attnc.compat import refusals, rows
from attnc.compat.ops import SCALE, SINKS, band, op_for
from attnc.compat.refusals import FLOATS, FP8, STORED, dtype_name, dtype_of, shape_of, unsupported
from attnc.dsl.errors import InputError
from attnc.targets.base import Target

_THEIR_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "k_cache": "key_cache",
    "v_cache": "value_cache",
    "cu_q_lens": "cumulative_sequence_length",
    "kv_lens": "past_seqlens",
    "slots": "slot_mapping",
    "sinks": "head_sink",
    "blocks": "block_table",
}


def paged_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    cumulative_sequence_length: Tensor,
    past_seqlens: Tensor,
    block_table: Tensor,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    head_sink: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    attention_metadata: Tensor | Sequence[int] | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    softcap: float = 0.0,
    local_window_size: int = -1,
    is_causal: int = 1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    rotary_offset: int = 0,
    qk_norm_epsilon: float = 1e-6,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    k_cache_dtype: str = "",
    v_cache_dtype: str = "",
    kv_cache_layout: str = "SEPARATE",
    v_head_size: int = 0,
    target: str | Target = AUTO,
) -> Tensor:
    """`output[tokens, num_heads * v_head_size]`. The caches are updated in place.

    The operator's inputs come in its order, and its attributes as keywords.
    """
    if kv_cache_layout not in ("SEPARATE", "LATENT"):
        raise wrong("kv_cache_layout", "'SEPARATE' or 'LATENT'", repr(kv_cache_layout))
    latent = kv_cache_layout == "LATENT"
    heads, kv_heads = integer("num_heads", num_heads, 1), integer("kv_num_heads", kv_num_heads, 1)
    dims = "blocks", "block_size", ("kv_num_heads", kv_heads), "head_size"
    _, page, _, width = shape_of("key_cache", key_cache, *dims)
    kv_dtype = _stored("k", key_cache, k_cache_dtype, k_quant_type, k_scale)
    if not latent:
        shape_of("value_cache", value_cache, *key_cache.shape)
    if not latent or v_cache_dtype or v_quant_type != "NONE" or v_scale is not None:
        values = key_cache if latent else value_cache
        _stored("v", values, v_cache_dtype, v_quant_type, v_scale)
    value_dim = integer("v_head_size", v_head_size, 0) or width
    if value_dim != width and not latent:
        raise wrong("v_head_size", "0, as `kv_cache_layout` is 'SEPARATE'", str(v_head_size))
    if value_dim != width and not scale:
        raise wrong("scale", "a number, as `v_head_size` is not the head size", describe(scale))
    q, k, v = _heads(query, key, value, heads, kv_heads, width, latent)
    dtype, tokens = dtype_of("query", query, FLOATS), q.shape[0]

    if integer("local_window_size", local_window_size, -1) == 0:
        raise wrong("local_window_size", "-1 or a number of keys", "0")
    mask, bounds = band(local_window_size - 1, 0 if _switch("is_causal", is_causal) else -1)
    # The operator hides the keys of a block that is not mapped.
    mapped = f"mask = ({mask.removeprefix('mask = ')}) and blocks[r, k // page] >= 0"
    statements = [SCALE, "input blocks: i32[requests, _]", mapped]
    fields: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads, "head_dim": width, **bounds}
    fields.update(value_dim=value_dim, latent=latent, dtype=dtype, kv_dtype=kv_dtype, page=page)
    # The operator reads a scale of 0 as none.
    keywords: dict[str, Any] = {"dot_scale": number("scale", scale or width**-0.5)}
    keywords.update(k_scale=k_scale, v_scale=v_scale, max_q_len=_row_bound(attention_metadata))
    keywords["blocks"] = block_table
    if number("softcap", softcap):
        statements.append("score = softcap(s, cap)")
        fields["cap"] = refusals.positive("softcap", softcap)
    if head_sink is not None:
        shape_of("head_sink", head_sink, ("num_heads", heads))
        dtype_of("head_sink", head_sink, FLOATS)
        statements.append(SINKS)
        keywords["sinks"] = head_sink
    op = op_for(query, target, *statements, **fields)

    cu_q_lens = cumulative_sequence_length
    (requests,) = refusals.ints("past_seqlens", past_seqlens, "batch_size")
    refusals.ints("cumulative_sequence_length", cu_q_lens, ("batch_size + 1", requests + 1))
    _, blocks = refusals.ints("block_table", block_table, ("batch_size", requests), "max_blocks")
    room = page * blocks
    angles = _angles(cos_cache, sin_cache, do_rotary, rotary_interleaved, rotary_offset, width)
    if angles:
        room = min(room, angles[0].shape[0])
    # As in the operator, a request whose length makes no sense stores nothing and gives zeros.
    q_lens = cu_q_lens.diff()
    fits = (past_seqlens >= 0) & (past_seqlens <= room - q_lens)
    kv_lens = (past_seqlens + q_lens).where(fits, 0)
    request, place = rows.positions(cu_q_lens, kv_lens, tokens)

    if q_norm_weight is not None or k_norm_weight is not None:
        epsilon = refusals.positive("qk_norm_epsilon", qk_norm_epsilon)
        q = _normalised(q, "q_norm_weight", q_norm_weight, epsilon)
        k = _normalised(k, "k_norm_weight", k_norm_weight, epsilon)
    if angles:
        cos, sin = (table[place.clamp(0, table.shape[0] - 1)] for table in angles)
        q, k = (_rotated(x, cos, sin, rotary_offset, bool(rotary_interleaved)) for x in (q, k))
    try:
        if slot_mapping is None:
            slots = to_slots(place[:, None], request, block_table, page, target)[:, 0]
        else:
            shape_of("slot_mapping", slot_mapping, ("tokens", tokens))
            slots = slot_mapping.where(place >= 0, -1)
        op.append(k.to(query.dtype), v, key_cache, value_cache, slots, k_scale, v_scale)
        batch = cu_q_lens, kv_lens, block_table
        out: Tensor = op(q.to(query.dtype), key_cache, value_cache, *batch, **keywords)
    except InputError as error:
        raise refusals.renamed(error, _THEIR_NAMES) from None
    return out.flatten(1)


def _heads(
    query: Any, key: Any, value: Any, heads: int, kv_heads: int, width: int, latent: bool
) -> tuple[Any, Any, Any]:
    """Views of [tokens, heads, head_size]."""
    if key is None and value is None and not latent:
        packed = "(num_heads + 2 * kv_num_heads) * head_size", (heads + 2 * kv_heads) * width
        shape_of("query", query, "tokens", packed)
        q, k, v = query.unflatten(1, (-1, width)).split([heads, kv_heads, kv_heads], 1)
        return q, k, v
    tokens, _ = shape_of("query", query, "tokens", ("num_heads * head_size", heads * width))
    dims = ("tokens", tokens), ("kv_num_heads * head_size", kv_heads * width)
    shape_of("key", key, *dims)
    dtype_of("key", key, {dtype_name(query): ""})
    if not latent:
        shape_of("value", value, *dims)
        value = value.unflatten(1, (kv_heads, width))
    return query.unflatten(1, (heads, width)), key.unflatten(1, (kv_heads, width)), value


def _stored(side: str, cache: Any, stated: str, quant_type: str, scale: Any) -> str:
    """The `kv_dtype` of a cache, once its attributes agree with it. `side` is "k" or "v"."""
    if stated and stated != dtype_name(cache).replace("_", ""):
        raise unsupported(f"{side}_cache_dtype", f"{stated!r} in a cache of {dtype_name(cache)}")
    kv_dtype = dtype_of("key_cache" if side == "k" else "value_cache", cache, STORED)
    if quant_type == "PER_CHANNEL":
        raise unsupported(f"{side}_quant_type", "'PER_CHANNEL'", "use 'PER_TENSOR'")
    expected = "PER_TENSOR" if kv_dtype == FP8 else "NONE"
    if quant_type != expected:
        reason = f"{expected!r} for a cache of {dtype_name(cache)}"
        raise wrong(f"{side}_quant_type", reason, repr(quant_type))
    if kv_dtype == FP8:
        shape_of(f"{side}_scale", scale, 1)
    elif scale is not None:
        raise wrong(f"{side}_scale", f"None, as `{side}_quant_type` is 'NONE'", describe(scale))
    return kv_dtype


def _angles(
    cos: Any, sin: Any, do_rotary: int, interleaved: int, offset: int, width: int
) -> tuple[Tensor, ...]:
    """The two tables, or nothing without rotary."""
    _switch("rotary_interleaved", interleaved)
    if not _switch("do_rotary", do_rotary):
        for name, table in ("cos_cache", cos), ("sin_cache", sin):
            if table is not None:
                raise wrong(name, "None, as `do_rotary` is 0", describe(table))
        if offset:
            raise wrong("rotary_offset", "0, as `do_rotary` is 0", describe(offset))
        return ()
    length, pairs = shape_of("cos_cache", cos, "positions", "rotary_dim / 2")
    shape_of("sin_cache", sin, length, pairs)
    dtype_of("cos_cache", cos, FLOATS)
    dtype_of("sin_cache", sin, FLOATS)
    if not length or integer("rotary_offset", offset, 0) + 2 * pairs > width:
        expected = (
            f"a position or more, and pairs that fit in {width} channels from `rotary_offset`"
        )
        raise wrong("cos_cache", expected, describe(cos))
    return cos, sin


def _normalised(heads: Tensor, name: str, weight: Any, epsilon: float) -> Tensor:
    """RMS norm, in f32."""
    shape_of(name, weight, ("head_size", heads.shape[-1]))
    dtype_of(name, weight, FLOATS)
    x = heads.float()
    gain: Tensor = weight.float()
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, offset: int, interleaved: bool) -> Tensor:
    """`cos` and `sin` are [tokens, pairs], and turn the `2 * pairs` channels from `offset`."""
    pairs = cos.shape[1]
    x, cos, sin = heads.float(), cos.float()[:, None], sin.float()[:, None]
    before, turning, after = x.tensor_split([offset, offset + 2 * pairs], -1)
    axis = -1 if interleaved else -2
    a, b = turning.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([before, turned, after], -1)


def _switch(name: str, value: Any) -> bool:
    if value not in (0, 1):
        raise wrong(name, "0 or 1", describe(value))
    return bool(value)


def _row_bound(metadata: Any) -> int | None:
    """Its other entries bound the keys, which the kernels count on the device. 0 is no bound."""
    if metadata is None:
        return None
    bounds = metadata.tolist() if isinstance(metadata, Tensor) and metadata.is_cpu else metadata
    if not isinstance(bounds, tuple | list) or len(bounds) not in (2, 3):
        raise wrong("attention_metadata", "2 or 3 ints on the host", describe(metadata))
    return integer("attention_metadata", bounds[0], 0) or None
