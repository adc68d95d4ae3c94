"""One layer of a vLLM model: its spec, its cache write and its call."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from attnc.call import dispatch
from attnc.call.op import Op
from attnc.integrations.layers import op_for, unsupported
from attnc.integrations.vllm.metadata import AttncMetadata

_FP8 = ("fp8", "fp8_e4m3")
KV_CACHE_DTYPES = ("auto", "float16", "bfloat16", *_FP8)
_UNCACHED = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class AttncImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **others: Any,
    ) -> None:
        if others:
            raise unsupported(f"the layer argument `{next(iter(others))}` in vLLM")
        if kv_cache_dtype not in KV_CACHE_DTYPES:
            choices = ", ".join(KV_CACHE_DTYPES)
            raise unsupported(f"`kv_cache_dtype={kv_cache_dtype}`", f"use one of: {choices}")
        if kv_cache_dtype in _FP8 and current_platform.fp8_dtype() != torch.float8_e4m3fn:
            raise unsupported(f"a cache of {current_platform.fp8_dtype()}, this device's fp8")
        # vLLM reads these by name.
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.logits_soft_cap, self.sinks = logits_soft_cap, sinks

        self._window, self._alibi_sqrt = sliding_window, use_alibi_sqrt
        self._slopes = None
        if alibi_slopes is not None:
            self._slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        settings = get_current_vllm_config().additional_config
        settings = settings if isinstance(settings, dict) else {}
        self._target = settings.get("attnc_target", dispatch.AUTO)
        dispatch.named(self._target)  # a wrong name fails before the weights load
        self._ops: dict[tuple[object, ...], Op] = {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _UNCACHED or not kv_cache.numel():
            return
        k_cache, v_cache = self._halves(kv_cache)
        op = self._op(layer, key.dtype, k_cache, causal=True, spans=False)
        op.append(key, value, k_cache, v_cache, slot_mapping, check=False, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: AttncMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise unsupported("`output_scale`, which fuses the output's quantisation")
        step = attn_metadata
        if step is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        tokens = step.num_actual_tokens
        keywords: dict[str, Any]
        if self.attn_type in _UNCACHED:
            keys, values, kv_lens = key, value, step.query_start_loc.diff()
            causal, keywords = False, {"kv_starts": step.query_start_loc[:-1]}
        else:
            (keys, values), kv_lens = self._halves(kv_cache), step.seq_lens
            causal, keywords = step.causal, {"block_table": step.block_table, **self._scales(layer)}

        inputs: dict[str, Any] = {}
        if self.sinks is not None:
            inputs["sinks"] = self.sinks
        if self._slopes is not None:
            inputs["slopes"] = self._slopes = self._slopes.to(query.device)
        spans = step.spans if causal else None
        if spans is not None:
            inputs["image_first"], inputs["image_last"] = spans.unbind(1)

        op = self._op(layer, query.dtype, keys, causal, spans is not None)
        keywords |= {"out": output[:tokens], "plan": step.plan(op, layer, kv_lens, inputs)}
        op(query[:tokens], keys, values, step.query_start_loc, kv_lens, **keywords, **inputs)
        return output

    def _halves(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of `[blocks, kv_heads, block_size, K then V]`, which may lie in any order."""
        if self.kv_cache_dtype in _FP8:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
        by_token = kv_cache.transpose(1, 2)
        return by_token[..., : self.head_size], by_token[..., self.head_size :]

    def _scales(self, layer: Any) -> dict[str, Tensor]:
        """A checkpoint may bring scales, which only a quantised cache applies."""
        if self.kv_cache_dtype not in _FP8:
            return {}
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale}

    def _op(self, layer: Any, dtype: torch.dtype, keys: Tensor, causal: bool, spans: bool) -> Op:
        """The page size is known only once the cache is, and may differ between its builds."""
        page = keys.shape[1] if keys.dim() == 4 else None
        kind = dtype, keys.dtype, page, causal, spans
        if kind not in self._ops:
            statements = [f"scale = {self.scale!r}", *self._mask(layer, causal, spans)]
            statements += self._logits()
            if page is not None:
                statements.append(f"page = {page}")
            shape = self.num_heads, self.num_kv_heads, self.head_size, layer.head_size_v
            stored = shape, dtype, keys.dtype
            self._ops[kind] = op_for("vllm_layer", self._target, *stored, *statements)
        return self._ops[kind]

    def _mask(self, layer: Any, causal: bool, spans: bool) -> list[str]:
        window, chunk = self._window, getattr(layer, "attention_chunk_size", None)
        terms = []
        if window is not None:
            terms.append(f"window({window})" if causal else f"abs(q - k) < {window}")
        if chunk is not None:
            terms.append(f"chunk({chunk})" if causal else f"q // {chunk} == k // {chunk}")
        mask = " and ".join(terms) or ("causal" if causal else "true")
        if not spans:
            return [f"mask = {mask}"]
        image = "image_first[t] <= k <= image_last[t]"
        if window is not None and layer.mm_prefix_clamp_sliding_window:
            image += f" and q - k < {window}"
        declarations = "input image_first: i32[tokens]", "input image_last: i32[tokens]"
        return [*declarations, f"mask = {mask} or {image}"]

    def _logits(self) -> list[str]:
        statements, score = [], "s"
        if self.logits_soft_cap:
            score = f"softcap(s, {float(self.logits_soft_cap)!r})"
        if self._slopes is not None:
            distance = "sqrt(max(q - k, 0))" if self._alibi_sqrt else "abs(q - k)"
            score += f" - slopes[h] * {distance}"
            statements.append("input slopes: f32[heads]")
        if self.sinks is not None:
            statements += ["input sinks: f32[heads]", "sink = sinks[h]"]
        return [*statements, f"score = {score}"]
