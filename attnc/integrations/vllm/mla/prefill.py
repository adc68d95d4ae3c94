"""Attention on keys and values that vLLM has expanded from latent rows, for long prefills."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from attnc.call.op import Op
from attnc.integrations.layers import Layer, op_for
from attnc.integrations.serving import Builds
from attnc.integrations.vllm import NAME
from attnc.integrations.vllm.settings import target_of


def choose(config: Any) -> None:
    """Unless the user has chosen another."""
    if config.attention_config.mla_prefill_backend is None:
        if NAME not in MLAPrefillBackendEnum.__members__:
            MLAPrefillBackendEnum.register(NAME, f"{__name__}.{Prefill.__name__}")
        config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum[NAME]


class Prefill(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._dtype, target = self.vllm_config.model_config.dtype, target_of(self.vllm_config)
        heads, width = self.num_heads, self.qk_nope_head_dim + self.qk_rope_head_dim
        sizes = (heads, heads, width, self.v_head_dim), self._dtype, self._dtype, self.scale
        self._new, self._context = (
            op_for("vllm_expanded", target, Layer(*sizes, mask)) for mask in ("causal", "true")
        )

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def prepare(self, builds: Builds) -> None:
        for op in self._new, self._context:
            builds.add(op, self._dtype, self._dtype, paged=False)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: None = None,
    ) -> Any:
        edges = self._prefill_metadata.query_start_loc
        return _attend(self._new, q, k, v, edges, edges, out=out, return_lse=return_softmax_lse)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        edges = chunk.query_start_loc, chunk.cu_seq_lens
        return _attend(self._context, q, k, v, *edges, out=out, return_lse=True)


def _attend(
    op: Op, q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, **rest: Any
) -> Any:
    return op(q, k, v, cu_q, cu_k.diff(), kv_starts=cu_k[:-1], **rest)
