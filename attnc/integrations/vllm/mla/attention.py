"""A latent layer's call on its cache, with queries that have absorbed the projections.

vLLM's common code writes the cache, and expands the keys of long prefills for prefill.py.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.platforms import current_platform

from attnc.call.op import Op
from attnc.integrations import model_spec
from attnc.integrations.layers import Custom, Layer, op_for, unsupported
from attnc.integrations.serving import Builds, shard_of
from attnc.integrations.vllm.caches import FP8, PLAIN
from attnc.integrations.vllm.mla import indexer as own_indexer
from attnc.integrations.vllm.mla import prefill
from attnc.integrations.vllm.plans import plan_of
from attnc.integrations.vllm.settings import shares_prefixes, target_of

_FORMAT = "fp8_ds_mla"
KV_CACHE_DTYPES = (*PLAIN, *FP8, _FORMAT)
_UNABSORBING = "DeepseekV32Attention"
_COMMON = {
    *("num_heads", "head_size", "scale", "num_kv_heads", "alibi_slopes", "sliding_window"),
    *("kv_cache_dtype", "logits_soft_cap", "attn_type", "kv_sharing_target_layer_name"),
    *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim"),
    *("v_head_dim", "kv_b_proj", "indexer"),
}


class LatentImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        for name, value in arguments.items():
            is_known = name in _COMMON and name not in ("alibi_slopes", "logits_soft_cap")
            if value is not None and not is_known:
                raise unsupported(f"the argument `{name}` of a latent layer in vLLM")
        super().__init__(**{name: arguments.get(name) for name in _COMMON})
        if self.kv_cache_dtype in FP8 and current_platform.fp8_dtype() != torch.float8_e4m3fn:
            raise unsupported(f"a cache of {current_platform.fp8_dtype()}, this device's fp8")
        self.supports_quant_query_input = False

        self._config = config = get_current_vllm_config()
        self._window, self._target = arguments["sliding_window"], target_of(config)
        self._spec = model_spec.spec_of(
            config.model_config.hf_config, config.model_config.hf_text_config
        )
        # vLLM expands a prefill's context in parts, whose keys have lost their positions.
        self.may_expand = self._spec is None and self._window is None
        self._finds_prefixes = shares_prefixes(config)
        self._ops: dict[int, Op] = {}
        prefill.choose(config)

    def prepare(self, layer: Any, page: int, builds: Builds) -> None:
        """Builds every kernel that a step may need."""
        stored = self._kv_dtype(layer)
        stored = torch.uint8 if isinstance(stored, str) else stored
        builds.add(self._op(layer, page), layer.act_dtype, stored)
        if self.may_expand and isinstance(layer.prefill_backend, prefill.Prefill):
            layer.prefill_backend.prepare(builds)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        batch, op = attn_metadata.absorbed, self._op(layer, cache.shape[1])
        q = q if isinstance(q, Tensor) else _joined(*q, layer)
        keywords = self._inputs(len(q))
        lengths = batch.cu_q_lens, batch.kv_lens
        table = batch.block_table if self._finds_prefixes else None
        hints = {"max_q_len": batch.max_q_len, "block_table": table}
        keywords["plan"] = plan_of(op, layer, *lengths, tokens=len(q), **hints, **keywords)
        if self.kv_cache_dtype in FP8:
            keywords["k_scale"] = layer._k_scale
        return op(q, cache.unsqueeze(2), None, *lengths, batch.block_table, **keywords), None

    def _statements(self) -> tuple[str, ...]:
        return ()

    def _inputs(self, tokens: int) -> dict[str, Any]:
        return {}

    def _kv_dtype(self, layer: Any) -> torch.dtype | str:
        name: str = self.kv_cache_dtype
        if name in PLAIN:
            plain: torch.dtype = layer.act_dtype if name == "auto" else getattr(torch, name)
            return plain
        return torch.float8_e4m3fn if name in FP8 else name

    def _op(self, layer: Any, page: int) -> Op:
        if page not in self._ops:
            model = Layer(
                (self.num_heads, self.num_heads, self.qk_head_dim, self.v_head_dim),
                layer.act_dtype,
                self._kv_dtype(layer),
                self.scale,
                "causal" if self._window is None else f"window({self._window})",
                page=page,
                statements=self._statements(),
                latent=(self.head_size, self.kv_lora_rank),
            )
            self._ops[page] = op_for("vllm_latent", self._target, model, self._custom(layer))
        return self._ops[page]

    def _custom(self, layer: Any) -> Custom | None:
        if self._spec is None:
            return None
        shard = None
        if (ranks := self._config.parallel_config.tensor_parallel_size) > 1:
            heads = self.num_heads
            shard = shard_of(get_tensor_model_parallel_rank(), ranks, heads, heads, ranks * heads)
        index = model_spec.index_in(layer.layer_name)
        return Custom(self._spec, index, kept=self._window, is_stepwise=True, shard=shard)


class SparseImpl(LatentImpl, SharedTopkIndicesBuffer):
    """Picks are positions within a request, which is how `keys` takes them."""

    is_sparse = True

    def __init__(
        self, topk_indices_buffer: Tensor, index_group_builder: Any = None, **arguments: Any
    ) -> None:
        """An index group only shares the slots that other backends make of the picks."""
        super().__init__(**arguments)
        self.init_topk_indices_buffer(self.indexer, topk_indices_buffer)
        self.supports_dense_mha_prefill = self.may_expand
        own_indexer.adopt(self.indexer, self._config)

    def prepare(self, layer: Any, page: int, builds: Builds) -> None:
        """V3.2's layer is told to leave its queries unabsorbed, which spares a copy of them."""
        super().prepare(layer, page, builds)
        if type(layer).__name__ == _UNABSORBING and self.qk_nope_head_dim != self.kv_lora_rank:
            layer._should_prepare_mqa_query = lambda *step: False

    def record_logical_topk_ready(self) -> None:
        """The picks are read on the stream that wrote them."""

    def _statements(self) -> tuple[str, ...]:
        return f"input picks: i32[tokens, {self.topk_indices_buffer.shape[1]}]", "keys = picks"

    def _inputs(self, tokens: int) -> dict[str, Any]:
        return {"picks": self.topk_indices_buffer[:tokens]}


def _joined(plain: Tensor, rotary: Tensor, layer: Any) -> Tensor:
    """Queries as wide as a latent row. `plain` is absorbed here if vLLM has not done so."""
    rank, is_absorbed = layer.kv_lora_rank, plain.shape[-1] == layer.kv_lora_rank
    if is_absorbed and not rotary.shape[-1]:
        return plain
    whole = plain.new_empty(*plain.shape[:2], layer.head_size)
    if not is_absorbed:
        torch.bmm(plain.transpose(0, 1), layer.W_UK_T, out=whole[..., :rank].transpose(0, 1))
        whole[..., rank:] = rotary
    elif plain.is_cuda and (rank, layer.head_size, plain.itemsize) == (512, 576, 2):
        _custom_ops.concat_mla_q(plain, rotary, whole)
    else:
        torch.cat([plain, rotary], -1, out=whole)
    return whole
