"""A step's metadata: vLLM's common kind, and the requests that attend to the cache itself."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

from attnc.integrations.layers import unsupported
from attnc.integrations.serving import Builds
from attnc.integrations.vllm.metadata import first
from attnc.integrations.vllm.settings import shares_prefixes

# To expand a key costs as much as about 170 absorbed queries lose on it, and a trip through memory.
_MOST_ABSORBED_ROWS = 256


@dataclass
class Requests:
    """Views of vLLM's own device tensors, so a captured graph sees them change."""

    cu_q_lens: Tensor
    kv_lens: Tensor
    block_table: Tensor
    max_q_len: int

    @classmethod
    def first(cls, count: int, common: Any, max_q_len: int) -> "Requests":
        lengths = first(common.query_start_loc, count + 1), first(common.seq_lens, count)
        return cls(*lengths, first(common.block_table_tensor, count), max_q_len)


@dataclass
class LatentMetadata(MLACommonMetadata):
    absorbed: Requests | None = None


@dataclass(kw_only=True)
class SparseMetadata(SparseMLACommonMetadata):
    absorbed: Requests | None = None


class _Builder:
    """It comes before one of vLLM's builders."""

    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True
    reorder_batch_threshold: int

    def _prepare(self, page: int, names: list[str], config: Any, device: torch.device) -> None:
        """Builders are made once the model and its cache are known, and before any request."""
        layers = config.compilation_config.static_forward_context
        builds = Builds(device, shares_prefixes(config))
        for layer in map(layers.get, names):
            if layer.non_causal_multi_token_decode:
                raise unsupported("a latent layer that is not causal")
            layer.impl.prepare(layer, page, builds)
        may_expand = all(layers[name].impl.may_expand for name in names)
        most = _MOST_ABSORBED_ROWS if may_expand else config.scheduler_config.max_num_batched_tokens
        self.reorder_batch_threshold = max(self.reorder_batch_threshold or 1, most)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """The drafter moves the lengths on in place, and each pass plans from them anew."""

    def _absorbed(self, step: Any, common: Any, has_prefills: bool) -> Requests | None:
        if has_prefills or not step.num_prefills:
            return Requests.first(step.num_reqs, common, step.max_query_len)
        if not step.num_decodes:
            return None
        longest = int(common.query_start_loc_cpu[: step.num_decodes + 1].diff().max())
        return Requests.first(step.num_decodes, common, longest)


class LatentBuilder(_Builder, MLACommonMetadataBuilder):
    query_len_support: ClassVar[Any] = QueryLenSupport.VARLEN

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, LatentMetadata)
        self._prepare(kv_cache_spec.block_size, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> LatentMetadata:
        step: LatentMetadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        step.absorbed = self._absorbed(step, common_attn_metadata, has_prefills=False)
        return step


class SparseBuilder(_Builder, SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMetadata

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        self._prepare(kv_cache_spec.block_size, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> SparseMetadata:
        """vLLM expands prefills only if each is so short that all its keys are picked."""
        step: SparseMetadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        is_sparse = step.prefill is None or step.prefill.route is SparseMLAPrefillRoute.SPARSE_MQA
        step.absorbed = self._absorbed(step, common_attn_metadata, has_prefills=is_sparse)
        return step

    def _build_req_id_per_token(self, common_attn_metadata: Any) -> None:
        """Other backends need each token's request, to turn its picks into slots."""
