"""One layer of a vLLM model: its cache write and its call."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from attnc.call.op import Op
from attnc.integrations.layers import unsupported
from attnc.integrations.serving import Builds
from attnc.integrations.vllm.caches import Cache
from attnc.integrations.vllm.context import Share, share_of
from attnc.integrations.vllm.metadata import AttncMetadata
from attnc.integrations.vllm.plans import plan_of
from attnc.integrations.vllm.settings import shares_prefixes, target_of
from attnc.integrations.vllm.specs import Kind, op_of

_UNCACHED = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class AttncImpl(AttentionImpl):
    supports_dcp = can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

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
        # vLLM reads these by name.
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.logits_soft_cap, self.sinks = logits_soft_cap, sinks

        self.window, self.alibi_sqrt = sliding_window, use_alibi_sqrt
        self._wide_sinks: Tensor | None = None
        self.slopes = None
        if alibi_slopes is not None:
            self.slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self._cache = Cache(kv_cache_dtype, head_size)
        self._config = get_current_vllm_config()
        self._target, self._finds_prefixes = target_of(self._config), shares_prefixes(self._config)
        self._share: Share | None = None
        self._ops: dict[Kind, Op] = {}

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Kernels read f32. Graphs hold the copy's address, so new weights are written into it."""
        if self.sinks is not None and self.sinks.dtype != torch.float32:
            if self._wide_sinks is None:
                self._wide_sinks = torch.empty_like(self.sinks, dtype=torch.float32)
            self._wide_sinks.copy_(self.sinks.detach())

    def prepare(self, layer: Any, cache_spec: Any, builds: Builds) -> None:
        """Refuses what it must, and builds every kernel that a step may need."""
        is_cached, dtype = self.attn_type not in _UNCACHED, layer.dtype
        stored, page = dtype, None
        if is_cached:
            stored = torch.uint8 if self._cache.format else layer.kv_cache_torch_dtype
            page, self._share = cache_spec.block_size, share_of(self, cache_spec, self._config)
        kinds = [(False, False)]
        if self.attn_type == AttentionType.DECODER:
            is_either = layer.is_draft_layer or self._config.attention_config.use_non_causal
            kinds = [(True, self._config.model_config.is_mm_prefix_lm), *kinds * is_either]
        if is_cached:
            kinds.append((True, False))  # which writes the cache
        for causal, has_images in kinds:
            op = self._op(layer, dtype, stored, page, causal, has_images)
            builds.add(op, dtype, stored, paged=is_cached)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _UNCACHED or not kv_cache.numel():
            return
        (keys, values), scales = self._cache.halves(kv_cache), self._cache.scales(layer)
        op = self._op(layer, key.dtype, keys.dtype, keys.shape[1], causal=True, has_images=False)
        op.append(key, value, keys, values, slot_mapping, check=False, **scales)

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
        step, share = attn_metadata, self._share
        if step is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        tokens = step.num_actual_tokens
        keywords: dict[str, Any]
        kv_lens: Any
        if self.attn_type in _UNCACHED:
            keys, values, kv_lens = key, value, step.query_start_loc.diff()
            causal, keywords = False, {"kv_starts": step.query_start_loc[:-1]}
        else:
            keys, values = self._cache.halves(kv_cache)
            kv_lens = step.seq_lens if share is None else step.dcp_local_seq_lens
            causal = step.causal
            keywords = {"block_table": step.block_table, **self._cache.scales(layer)}

        query, page = query[:tokens], keys.shape[1] if keys.dim() == 4 else None
        if query.itemsize == 1:
            query = _dequantised(query, layer._q_scale, output.dtype)
        spans = step.spans if causal else None
        op = self._op(layer, query.dtype, keys.dtype, page, causal, spans is not None)
        lengths, inputs = (step.query_start_loc, kv_lens), self._inputs(step, spans, query.device)
        if op.variant.batch_invariant:
            # Where a prompt is cut into chunks depends on the other requests.
            keywords["splits"] = 1
        else:
            table = keywords.get("block_table") if self._finds_prefixes else None
            hints = {"max_q_len": step.max_query_len, "block_table": table}
            keywords["plan"] = plan_of(op, layer, *lengths, tokens=tokens, **hints, **inputs)
        if share is None:
            op(query, keys, values, *lengths, out=output[:tokens], **keywords, **inputs)
        else:
            query = share.gathered(query, 1)
            part = op(query, keys, values, *lengths, return_lse=True, **keywords, **inputs)
            output[:tokens] = share.joined(*part)
        return output

    def _inputs(
        self, step: AttncMetadata, spans: Tensor | None, device: torch.device
    ) -> dict[str, Any]:
        inputs: dict[str, Tensor] = {}
        if self.sinks is not None:
            inputs["sinks"] = self.sinks if self._wide_sinks is None else self._wide_sinks
        if self.slopes is not None:
            inputs["slopes"] = self.slopes = self.slopes.to(device)
        if self._share is not None:
            inputs = {name: self._share.gathered(by_head, 0) for name, by_head in inputs.items()}
            inputs["length"] = step.seq_lens
        if spans is not None:
            inputs["image_first"], inputs["image_last"] = spans.unbind(1)
        return inputs

    def _op(
        self,
        layer: Any,
        dtype: torch.dtype,
        stored: torch.dtype,
        page: int | None,
        causal: bool,
        has_images: bool,
    ) -> Op:
        kv_dtype = stored if page is None else self._cache.format or stored
        if (kind := Kind(dtype, kv_dtype, page, causal, has_images, self._share)) not in self._ops:
            self._ops[kind] = op_of(layer, kind, self._target, self._config)
        return self._ops[kind]


def _dequantised(query: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Some drafters pass fp8, with one scale or one for each KV head."""
    grouped: Tensor = query.float().unflatten(1, (scale.numel(), -1))
    return (grouped * scale.view(-1, 1, 1)).flatten(1, 2).to(dtype)
