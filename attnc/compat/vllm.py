"""vLLM's attention call, its merge of partial results and its cache write."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.call.dispatch import AUTO
from attnc.call.op import merge_states
from attnc.call.wording import describe, integer, wrong
from attnc.compat import refusals, rows
from attnc.compat.ops import SCALE, SINKS, band, flash_score, op_for, window_of
from attnc.compat.refusals import FLOATS, FP8, STORED, dtype_name, dtype_of, shape_of, unsupported
from attnc.dsl.errors import InputError
from attnc.dsl.ir import E4M3_MAX
from attnc.targets.base import Target

_ATTENTION_NAMES = {
    "k_cache": "k",
    "v_cache": "v",
    "cu_q_lens": "cu_seqlens_q",
    "kv_lens": "seqused_k",
    "kv_starts": "cu_seqlens_k",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
    "max_q_len": "max_seqlen_q",
    "splits": "num_splits",
    "return_lse": "return_softmax_lse",
    "dot_scale": "softmax_scale",
    "sinks": "s_aux",
    "slopes": "alibi_slopes",
}
_MERGE_NAMES = {
    "out_a": "prefix_output",
    "lse_a": "prefix_lse",
    "out_b": "suffix_output",
    "lse_b": "suffix_lse",
    "out": "output",
    "lse_out": "output_lse",
}
_CACHE_NAMES = {
    "k": "key",
    "v": "value",
    "k_cache": "key_cache",
    "v_cache": "value_cache",
    "slots": "slot_mapping",
}
_F32 = {"float32": "f32"}
_FP8_CACHES = {"float8_e4m3fn": FP8, "uint8": FP8}


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int | Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int | Tensor,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 3,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    *,
    target: str | Target = AUTO,
) -> Any:
    """`out`, or with `return_softmax_lse`, `(out, lse[heads, tokens])`.

    `max_seqlen_k` and `scheduler_metadata` restate what the lengths say, and the kernels work both
    out on the device. `deterministic` is for the gradients: every forward pass is.
    """
    if dropout_p:
        raise unsupported("dropout_p", "dropout")
    if return_attn_probs:
        raise unsupported("return_attn_probs", "returning the probabilities")
    split = "interleaved context parallelism", "see attnc.parallel"
    if cp_world_size != 1 or cp_rank != 0:
        raise unsupported("cp_world_size" if cp_world_size != 1 else "cp_rank", *split)
    refusals.refuse_any(*split, cp_tot_seqused_k=cp_tot_seqused_k)
    refusals.refuse_any("a quantised output", "quantise the result", output_scale=output_scale)
    refusals.refuse_any(
        "this part of FlashAttention-4",
        "write a spec with that `mask` or those `keys`",
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        aux_tensor_leading_dims=aux_tensor_leading_dims,
        dynamic_causal=dynamic_causal,
        gather_kv_indices=gather_kv_indices,
        gather_kv_valid_length=gather_kv_valid_length,
    )
    if fa_version not in (2, 3, 4):
        raise wrong("fa_version", "2, 3 or 4", describe(fa_version))
    for name, bound in ("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k):
        if not isinstance(bound, Tensor):  # as a reduction gives it
            integer(name, bound, 0)

    tokens, heads, head_dim = shape_of("q", q, "tokens", "heads", "head_dim")
    outer = ("rows",) if block_table is None else ("blocks", "block_size")
    cache_shape = shape_of("k", k, *outer, "kv_heads", ("head_dim", head_dim))
    value_dim = shape_of("v", v, *cache_shape[:-1], "value_dim")[-1]
    requests = refusals.ints("cu_seqlens_q", cu_seqlens_q, "requests + 1")[0] - 1
    kv_lens, kv_starts = _key_lengths(cu_seqlens_k, seqused_k, block_table, requests)
    is_q_fp8, kv_dtype = dtype_of("q", q, STORED) == FP8, dtype_of("k", k, STORED)

    mask, bounds = band(*window_of(window_size, causal))
    statements, score = [SCALE, mask], "s"
    scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
    keywords: dict[str, Any] = {"dot_scale": scale}
    values: dict[str, Any] = {"heads": heads, "kv_heads": cache_shape[-2], **bounds}
    values["page"] = 16 if block_table is None else cache_shape[1]

    # As in the original, a descale belongs to an fp8 tensor, and says nothing of any other.
    by_request = requests, cache_shape[-2]
    on_q = _descale("q_descale", q_descale, *by_request) if is_q_fp8 else None
    on_k = _descale("k_descale", k_descale, *by_request) if kv_dtype == FP8 else None
    on_v = _descale("v_descale", v_descale, *by_request) if kv_dtype == FP8 else None
    on_dot = on_k if on_q is None else on_q if on_k is None else on_q * on_k
    if on_dot is not None and on_dot.dim() == 2:
        statements.append("input descale: f32[requests, kv_heads]")
        score, keywords["descale"] = "s * descale[r, g]", on_dot
    else:
        keywords["k_scale"] = on_dot
    if on_v is not None and on_v.dim() == 1:
        keywords["v_scale"], on_v = on_v, None

    statements.append(flash_score(score, softcap, alibi_slopes, values, keywords))
    if s_aux is not None:
        statements.append(SINKS)
        keywords["sinks"] = s_aux

    if deterministic and any(map(_needs_gradient, (q, k, v, q_v, alibi_slopes, s_aux))):
        values["batch_invariant"] = True

    v_cache: Tensor | None = None
    if q_v is None:
        q, k, v_cache = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    else:
        if is_q_fp8 or kv_dtype == FP8:
            raise unsupported("q_v", "fp8")
        shape_of("q_v", q_v, ("tokens", tokens), ("heads", heads), ("value_dim", value_dim))
        dtype_of("q_v", q_v, {dtype_name(q): ""})
        q, k, values["latent"] = torch.cat([q_v, q], -1), _latent_cache(k, v), True
    q = q.to(torch.bfloat16) if is_q_fp8 else q
    values.update(head_dim=q.shape[2], value_dim=value_dim, dtype=FLOATS[dtype_name(q)])
    op = op_for(q, target, *statements, kv_dtype=kv_dtype, **values)
    keywords.update(kv_starts=kv_starts, out=out, max_q_len=max_seqlen_q, splits=num_splits or None)
    keywords["return_lse"] = return_softmax_lse
    try:
        result = op(q, k, v_cache, cu_seqlens_q, kv_lens, block_table, **keywords)
    except InputError as error:
        raise refusals.renamed(error, _ATTENTION_NAMES) from None

    out, lse = result if return_softmax_lse else (result, None)
    if on_v is not None:
        request = rows.request_of_row(cu_seqlens_q, tokens).clamp(max=requests - 1)
        out.unflatten(1, (cache_shape[-2], -1)).mul_(on_v[request][..., None, None])
    if lse is None:
        return out
    if fa_version == 2:
        lse = lse.masked_fill(lse == -torch.inf, torch.inf)
    return out, lse.T if fa_version == 4 and q_v is not None else lse


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def _key_lengths(
    cu_seqlens_k: Any, seqused_k: Any, block_table: Any, requests: int
) -> tuple[Any, Any]:
    """`kv_lens` and `kv_starts`."""
    if block_table is not None:
        if cu_seqlens_k is not None:
            raise wrong("cu_seqlens_k", "None beside `block_table`", "a tensor", "pass `seqused_k`")
        return seqused_k, None
    refusals.ints("cu_seqlens_k", cu_seqlens_k, ("requests + 1", requests + 1))
    return cu_seqlens_k.diff() if seqused_k is None else seqused_k, cu_seqlens_k[:-1]


def _descale(name: str, value: Any, requests: int, kv_heads: int) -> Any:
    """[kv_heads] or [1] where the strides show that all requests share it, which costs nothing."""
    if value is None:
        return None
    if isinstance(value, Tensor) and value.numel() == 1:
        dtype_of(name, value, _F32)
        return value.reshape(1)
    shape_of(name, value, ("requests", requests), ("kv_heads", kv_heads))
    dtype_of(name, value, _F32)
    if not requests:
        return None
    return value[0] if requests == 1 or value.stride(0) == 0 else value


def _latent_cache(k: Tensor, v: Tensor) -> Tensor:
    """The cache of which `v` is the first channels and `k` the rest."""
    if _needs_gradient(k) or _needs_gradient(v):
        return torch.cat([v, k], -1)  # autograd would not see `k` in a wider view of `v`
    width = v.shape[-1]
    if (
        k.dtype != v.dtype
        or k.untyped_storage().data_ptr() != v.untyped_storage().data_ptr()
        or k.storage_offset() != v.storage_offset() + width
        or any(n > 1 and a != b for n, a, b in zip(k.shape, k.stride(), v.stride(), strict=True))
    ):
        remedy = "`v` and `k` must be `cache[..., :n]` and `cache[..., n:]`"
        raise unsupported("q_v", "a `k` that lies apart from `v`", remedy)
    return v.as_strided((*v.shape[:-1], width + k.shape[-1]), v.stride())


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
    *,
    target: str | Target = AUTO,
) -> None:
    """Writes its results in place. Rows from `prefill_tokens_with_context` are the suffix's."""
    shape = shape_of("output", output, "tokens", "heads", "value_dim")
    if output_scale is not None:
        dtype_of("output", output, {"float8_e4m3fn": FP8})
        if not isinstance(output_scale, Tensor) or output_scale.numel() != 1:
            raise wrong("output_scale", "a tensor of one element", describe(output_scale))
        shape_of("prefix_output", prefix_output, *shape)
    merged = output if output_scale is None else prefix_output.new_empty(shape)

    outs, lses = [merged, prefix_output, suffix_output], [output_lse, prefix_lse, suffix_lse]
    count = shape[0]
    if prefill_tokens_with_context is not None:
        count = min(count, integer("prefill_tokens_with_context", prefill_tokens_with_context, 0))
    if count < shape[0]:
        # The cut would hide a wrong number of rows.
        shape_of("prefix_output", prefix_output, *shape)
        shape_of("suffix_output", suffix_output, *shape)
        for name, lse in zip(("output_lse", "prefix_lse", "suffix_lse"), lses, strict=True):
            if lse is not None:
                shape_of(name, lse, ("heads", shape[1]), ("tokens", shape[0]))
        outs = [out[:count] for out in outs]
        lses = [None if lse is None else lse[:, :count] for lse in lses]
    try:
        merge_states(outs[1], lses[1], outs[2], lses[2], target, outs[0], lses[0])
    except InputError as error:
        raise refusals.renamed(error, _MERGE_NAMES) from None
    if count < shape[0]:
        merged[count:] = suffix_output[count:]
        if output_lse is not None:
            output_lse[:, count:] = suffix_lse[:, count:]
    if output_scale is not None:
        output.copy_((merged.float() / output_scale.reshape(())).clamp(-E4M3_MAX, E4M3_MAX))


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    *,
    target: str | Target = AUTO,
) -> None:
    """Stores the new tokens in place. As in the original, only an fp8 cache is scaled."""
    _, kv_heads, head_dim = shape_of("key", key, "tokens", "kv_heads", "head_dim")
    value_dim = shape_of("value", value, "tokens", "kv_heads", "value_dim")[2]
    page = shape_of("key_cache", key_cache, "blocks", "block_size", "kv_heads", "head_dim")[1]
    dtype = dtype_of("key", key, FLOATS)
    if kv_cache_dtype in ("fp8", "fp8_e4m3"):
        stored, scales = _FP8_CACHES, [k_scale, v_scale]
    elif kv_cache_dtype == "auto" or kv_cache_dtype in FLOATS:
        name = dtype_name(key) if kv_cache_dtype == "auto" else kv_cache_dtype
        stored, scales = {name: FLOATS[name]}, []
    else:
        choices = ", ".join(["auto", *FLOATS, "fp8", "fp8_e4m3"])
        raise unsupported("kv_cache_dtype", repr(kv_cache_dtype), f"use one of: {choices}")
    kv_dtype = dtype_of("key_cache", key_cache, stored)
    shapes = {"heads": kv_heads, "head_dim": head_dim, "value_dim": value_dim, "page": page}
    op = op_for(key, target, dtype=dtype, kv_dtype=kv_dtype, **shapes)
    try:
        op.append(key, value, key_cache, value_cache, slot_mapping, *scales)
    except InputError as error:
        raise refusals.renamed(error, _CACHE_NAMES) from None
