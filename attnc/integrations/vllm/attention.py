"""One layer of a vLLM model: its spec, its cache write and its call."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from attnc.call import dispatch
from attnc.call.op import Op
from attnc.integrations import model_spec, serving
from attnc.integrations.layers import Custom, Layer, op_for, unsupported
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
        self._config = get_current_vllm_config()

    def prepare(self, layer: Any, page: int | None, device: torch.device, built: set[Op]) -> None:
        """Refuses what it must, and builds every kernel that a step may need."""
        is_cached, dtype = self.attn_type not in _UNCACHED, layer.dtype
        kv_dtype = layer.kv_cache_torch_dtype if is_cached else dtype
        if is_cached and self.kv_cache_dtype in _FP8:
            kv_dtype = torch.float8_e4m3fn
        kinds = [(False, False)]
        if self.attn_type == AttentionType.DECODER:
            is_either = layer.is_draft_layer or self._config.attention_config.use_non_causal
            kinds = [(True, self._config.model_config.is_mm_prefix_lm), *kinds * is_either]
        if is_cached:
            kinds.append((True, False))  # which writes the cache
        for causal, spans in kinds:
            op = self._op(layer, dtype, kv_dtype, page if is_cached else None, causal, spans)
            if op not in built:
                built.add(op)
                serving.build(op, dtype, kv_dtype, device, is_cached)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _UNCACHED or not kv_cache.numel():
            return
        k_cache, v_cache = self._halves(kv_cache)
        op = self._op(layer, key.dtype, k_cache.dtype, k_cache.shape[1], causal=True, spans=False)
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

        query, page = query[:tokens], keys.shape[1] if keys.dim() == 4 else None
        if query.itemsize == 1:
            query = _dequantised(query, layer._q_scale, output.dtype)
        op = self._op(layer, query.dtype, keys.dtype, page, causal, spans is not None)
        lengths, sizes = (step.query_start_loc, kv_lens), {"max_q_len": step.max_query_len}
        keywords["plan"] = step.plans.of(op, layer, *lengths, tokens=tokens, **sizes, **inputs)
        op(query, keys, values, *lengths, out=output[:tokens], **keywords, **inputs)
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

    def _op(
        self,
        layer: Any,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        page: int | None,
        causal: bool,
        spans: bool,
    ) -> Op:
        """The page size is known only once the cache is, and may differ between its builds."""
        if (kind := (dtype, kv_dtype, page, causal, spans)) not in self._ops:
            shape = self.num_heads, self.num_kv_heads, self.head_size, layer.head_size_v
            statements = ["input slopes: f32[heads]"] * (self._slopes is not None)
            statements += [
                "input image_first: i32[tokens]",
                "input image_last: i32[tokens]",
            ] * spans
            logits = self._mask(layer, causal, spans), self._score(), self.sinks is not None
            model = Layer(shape, dtype, kv_dtype, self.scale, *logits, page, tuple(statements))
            self._ops[kind] = op_for("vllm_layer", self._target, model, self._custom(layer, causal))
        return self._ops[kind]

    def _custom(self, layer: Any, causal: bool) -> Custom | None:
        """A drafter's layers follow the drafter's config."""
        model, drafting = self._config.model_config, self._config.speculative_config
        if layer.is_draft_layer and drafting is not None:
            model = drafting.draft_model_config or model
        if (text := model_spec.spec_of(model.hf_config, model.hf_text_config)) is None:
            return None
        kept = None
        if self.attn_type not in _UNCACHED:
            kept = 1 if getattr(layer, "attention_chunk_size", None) else self._window
        shard = None
        if (ranks := self._config.parallel_config.tensor_parallel_size) > 1:
            heads = self.num_heads, self.num_kv_heads, model.get_total_num_kv_heads()
            shard = serving.shard_of(get_tensor_model_parallel_rank(), ranks, *heads)
        index = model_spec.index_in(layer.layer_name)
        return Custom(text, index, kept=kept, is_stepwise=causal, shard=shard)

    def _mask(self, layer: Any, causal: bool, spans: bool) -> str:
        window, chunk = self._window, getattr(layer, "attention_chunk_size", None)
        terms = []
        if window is not None:
            terms.append(f"window({window})" if causal else f"abs(q - k) < {window}")
        if chunk is not None:
            terms.append(f"chunk({chunk})" if causal else f"q // {chunk} == k // {chunk}")
        mask = " and ".join(terms) or ("causal" if causal else "true")
        if not spans:
            return mask
        image = "image_first[t] <= k <= image_last[t]"
        if window is not None and layer.mm_prefix_clamp_sliding_window:
            image += f" and q - k < {window}"
        return f"{mask} or {image}"

    def _score(self) -> str:
        score = f"softcap(s, {float(self.logits_soft_cap)!r})" if self.logits_soft_cap else "s"
        if self._slopes is None:
            return score
        return (
            f"{score} - slopes[h] * {'sqrt(max(q - k, 0))' if self._alibi_sqrt else 'abs(q - k)'}"
        )


def _dequantised(query: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Some drafters pass fp8, with one scale or one for each KV head."""
    grouped: Tensor = query.float().unflatten(1, (scale.numel(), -1))
    return (grouped * scale.view(-1, 1, 1)).flatten(1, 2).to(dtype)
