"""What vLLM asks before it gives a latent layer a backend."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend

from attnc.integrations.vllm import mla
from attnc.integrations.vllm.mla.attention import KV_CACHE_DTYPES, LatentImpl, SparseImpl
from attnc.integrations.vllm.mla.metadata import LatentBuilder, SparseBuilder


class LatentBackend(MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(KV_CACHE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return mla.DENSE

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return LatentBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """A tile of 64 keys is then one copy."""
        return 64

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class SparseBackend(LatentBackend):
    @staticmethod
    def get_name() -> str:
        return mla.SPARSE

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return SparseBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return False
