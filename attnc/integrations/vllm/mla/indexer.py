"""DeepSeek V3.2's indexer on attnc. vLLM's fused kernels still write its cache."""

from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    max_decode_query_len,
)
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

from attnc.call.loading import load
from attnc.call.op import Op
from attnc.integrations.layers import unsupported
from attnc.integrations.serving import Builds
from attnc.integrations.vllm.mla.metadata import Requests
from attnc.integrations.vllm.settings import INDEXER, target_of, wants_indexer


def adopt(indexer: Any, config: Any) -> None:
    """vLLM has no hook for this: the cache names a backend, and the layer calls a function."""
    if indexer is None or not wants_indexer(config):
        return
    from vllm.models.deepseek_v32 import attention

    if type(indexer) is not attention.DeepseekV32Indexer:
        raise unsupported(f"`{INDEXER}` for a `{type(indexer).__name__}`", "leave it out")
    _intercept(attention)
    indexer.k_cache.get_attn_backend = lambda: IndexerBackend
    indexer.k_cache.index_sizes = indexer.n_head, indexer.head_dim, indexer.topk_tokens


@dataclass
class IndexerMetadata:
    op: Op
    tokens: int
    batch: Requests
    slot_mapping: Tensor


class IndexerBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        (sizes,) = {layers[name].index_sizes for name in layer_names}
        self._op = _op(target_of(vllm_config), kv_cache_spec.block_size, *sizes)
        Builds(device).add(self._op, torch.bfloat16, torch.uint8)

    def update_draft_decode_metadata(self, metadata: IndexerMetadata) -> None:
        """The drafter moves the lengths on in place."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> IndexerMetadata:
        common = common_attn_metadata
        batch = Requests.first(common.num_reqs, common, common.max_query_len)
        # A narrow table saves passes. Only decodes are captured, and theirs must stay whole.
        if common.max_query_len > max_decode_query_len(self.vllm_config):
            pages = -(-common.max_seq_len // self.kv_cache_spec.block_size)
            batch.block_table = batch.block_table[:, :pages]
        return IndexerMetadata(self._op, common.num_actual_tokens, batch, common.slot_mapping)


class IndexerBackend(DeepseekV32IndexerBackend):
    @staticmethod
    def get_name() -> str:
        return "ATTNC_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[IndexerBuilder]:
        return IndexerBuilder

    @classmethod
    def supports_pcp(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True


@cache
def _op(target: str, page: int, heads: int, head_dim: int, top: int) -> Op:
    """vLLM folds every factor into the weights."""
    sizes: dict[str, Any] = {"heads": heads, "head_dim": head_dim, "top": top, "page": page}
    return load("deepseek_v32_index", target=target, kv_dtype="fp8_ds_index", scale=1.0, **sizes)


@cache
def _intercept(module: Any) -> None:
    theirs = module.sparse_attn_indexer

    @wraps(theirs)
    def either(hidden_states: Tensor, prefix: str, *arguments: Any, **keywords: Any) -> Any:
        steps = get_forward_context().attn_metadata
        if not (isinstance(steps, dict) and isinstance(steps[prefix], IndexerMetadata)):
            # With no metadata vLLM is measuring memory, and its own logits need more than these.
            return theirs(hidden_states, prefix, *arguments, **keywords)
        k_cache, q, _, _, weights, *_, picks = arguments
        _pick(prefix, keywords["dense_mha_metadata_layer_name"], q, k_cache, weights, picks)
        return picks

    module.sparse_attn_indexer = either


@eager_break_during_capture  # type: ignore[untyped-decorator]
def _pick(
    prefix: str, owner: str, q: Tensor, k_cache: Tensor, weights: Tensor, picks: Tensor
) -> None:
    context = get_forward_context()
    steps = context.attn_metadata
    if should_skip_indexer_scoring(steps.get(owner), context.cudagraph_runtime_mode):
        return
    step = steps[prefix]
    batch, rows = step.batch, slice(step.tokens)
    # bf16 holds each fp8 value exactly.
    arrays = q[rows].bfloat16(), k_cache, batch.cu_q_lens, batch.kv_lens, batch.block_table
    step.op(*arrays, weight=weights[rows], out=picks[rows])
