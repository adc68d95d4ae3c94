"""What vLLM asks before it chooses a backend. It imports this module once `ATTNC` is chosen."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention import chunked_local_attention
from vllm.v1.attention.backend import AttentionBackend, AttentionType

from attnc.dsl.fields import MAX_WIDTH, MIN_WIDTH
from attnc.integrations.vllm import NAME, caches
from attnc.integrations.vllm.attention import AttncImpl
from attnc.integrations.vllm.metadata import AttncMetadataBuilder

_HEAD_SIZES = range(MIN_WIDTH, MAX_WIDTH + 1)


class AttncBackend(AttentionBackend):
    """It states no block sizes and no cache layouts, since the kernels read any."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(caches.KV_CACHE_DTYPES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[AttncImpl]:
        return AttncImpl

    @staticmethod
    def get_builder_cls() -> type[AttncMetadataBuilder]:
        return AttncMetadataBuilder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return caches.sized(spec)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size in _HEAD_SIZES

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v in _HEAD_SIZES

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def _always(cls) -> bool:
        return True

    supports_alibi_sqrt = supports_batch_invariance = supports_mm_prefix = supports_non_causal = (
        _always
    )
    supports_per_head_quant_scales = supports_sink = supports_sliding_window = _always


_with_virtual_batches = chunked_local_attention.create_chunked_local_attention_backend


def _for_chunked_layers(underlying_attn_backend: type, attention_chunk_size: int) -> Any:
    """vLLM cuts a chunked layer's requests at chunk borders on the host, which rules out full
    CUDA graphs, and gives a backend no way to decline. Here the chunk is a term of the mask.
    """
    if issubclass(underlying_attn_backend, AttncBackend):
        return underlying_attn_backend
    return _with_virtual_batches(underlying_attn_backend, attention_chunk_size)


# A chunked layer asks for its backend, which imports this module, before it looks this name up.
chunked_local_attention.create_chunked_local_attention_backend = _for_chunked_layers
