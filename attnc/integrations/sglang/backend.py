"""The layers of an SGLang model: their specs, their cache writes and their calls."""

import os
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from attnc.call import dispatch
from attnc.call.op import Op
from attnc.dsl.errors import InputError
from attnc.integrations import model_spec, serving
from attnc.integrations.layers import Custom, Layer, op_for, unsupported
from attnc.integrations.sglang.steps import Step, Steps


class AttncBackend(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        super().__init__()
        _require_plain(runner)
        # SGLang reads these by name.
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.forward_metadata: Step | None = None

        self._runner, self._steps, config = runner, Steps(runner), runner.model_config
        self._target = os.environ.get("ATTNC_TARGET", dispatch.AUTO)
        dispatch.named(self._target)
        self._finds_prefixes = _shares_prefixes()
        self._spec = model_spec.spec_of(config.hf_config, config.hf_text_config)
        self._ops: dict[tuple[Any, bool], Op] = {}
        self._prepare(runner.model)

    def _prepare(self, model: torch.nn.Module) -> None:
        """Refuses what it must, and builds every kernel, before any request."""
        builds = serving.Builds(self.req_to_token_pool.req_to_token.device, self._finds_prefixes)
        for owner in model.modules():
            for layer in owner.children():
                if isinstance(layer, RadixAttention):
                    keys, _ = self._caches(layer)
                    op = self._op(layer, getattr(owner, "sinks", None) is not None)
                    builds.add(op, self._runner.dtype, keys.dtype)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._steps.reserve(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if in_capture and not forward_batch.forward_mode.is_decode_or_idle():
            raise unsupported("whole CUDA graphs of prefills in SGLang", "use breakable ones")
        self.forward_metadata = self._steps.of(forward_batch)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        for name, value in others.items():
            if value is not None and value is not False:
                raise unsupported(f"`{name}` in SGLang's attention")
        step = self.forward_metadata
        assert step is not None
        keys, values = self._caches(layer)
        scales: dict[str, Any] = {}
        if keys.itemsize == 1:
            scales = {"k_scale": layer.k_scale_float, "v_scale": layer.v_scale_float}
        if save_kv_cache and k is not None:
            windowed = window_write_locs(self.runner_ids, step.window_slots)
            slots = KVWriteLoc.for_batch(forward_batch, window_locs=windowed)
            self.kv_layers.layer(layer.layer_id).store(layer, slots, k, v, **scales)

        inputs: dict[str, Any] = {} if sinks is None else {"sinks": sinks}
        op = self._op(layer, sinks is not None)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        lengths = step.cu_q_lens, step.kv_lens
        is_windowed = self.kv_layers.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW)
        table = step.tables[-1 if is_windowed else 0]
        hints: dict[str, Any] = {"tokens": len(q), "max_q_len": step.max_q_len}
        hints["block_table"] = table if self._finds_prefixes else None
        plan = step.plans.of(op, layer, *lengths, **hints, **inputs)
        out: Tensor = op(q, keys, values, *lengths, table, plan=plan, **scales, **inputs)
        return out.flatten(1)

    forward_decode = forward_extend

    def _caches(self, layer: Any) -> list[Tensor]:
        """Views of `[pages, page, kv_heads, dim]`."""
        stored, page = self.kv_layers.read(layer.layer_id), self._runner.page_size
        caches = stored.key(), stored.value()
        if caches[0].ndim != 3 or caches[0].shape[2] != layer.qk_head_dim:
            raise unsupported(f"SGLang's cache of shape {list(caches[0].shape)}", "use its default")
        return [x[: len(x) - len(x) % page].unflatten(0, (-1, page)) for x in caches]

    def _op(self, layer: Any, has_sinks: bool) -> Op:
        if (layer, has_sinks) not in self._ops:
            runner = self._runner
            _require_plain_layer(layer, runner)
            mask, kept = _mask(layer, runner.attention_chunk_size)
            score = f"softcap(s, {float(layer.logit_cap)!r})" if layer.logit_cap else "s"
            shape = layer.tp_q_head_num, layer.tp_k_head_num, layer.qk_head_dim, layer.v_head_dim
            stored = shape, runner.dtype, self._caches(layer)[0].dtype
            model = Layer(*stored, layer.scaling, mask, score, has_sinks, runner.page_size)
            custom = None if self._spec is None else self._custom(self._spec, layer, kept)
            self._ops[layer, has_sinks] = op_for("sglang_layer", self._target, model, custom)
        return self._ops[layer, has_sinks]

    def _custom(self, text: str, layer: Any, kept: int | None) -> Custom:
        parallel, shard = get_parallel(), None
        if (ranks := parallel.attn_tp_size) > 1:
            heads = layer.tp_q_head_num, layer.tp_k_head_num
            all_kv_heads = self._runner.model_config.get_total_num_kv_heads()
            shard = serving.shard_of(parallel.attn_tp_rank, ranks, *heads, all_kv_heads)
        is_stepwise = layer.attn_type is not AttentionType.ENCODER_ONLY
        return Custom(text, layer.layer_id, kept=kept, is_stepwise=is_stepwise, shard=shard)


def _mask(layer: Any, chunk: int | None) -> tuple[str, int | None]:
    """And how many keys the cache surely keeps. SGLang's window leaves out the query's own key."""
    side = layer.sliding_window_size
    if layer.attn_type is AttentionType.ENCODER_ONLY:
        return f"abs(q - k) <= {side}" if side >= 0 else "true", None
    if layer.use_irope and chunk:
        return f"chunk({chunk})", 1
    return (f"window({side + 1})", side + 1) if side >= 0 else ("causal", None)


def _require_plain(runner: Any) -> None:
    parallel = get_parallel()
    # Such a model hands its images' mask to SGLang's Triton backend, and to no other.
    masks_images = hasattr(runner.model, "prepare_attn_masks") and runner.model_config.is_multimodal
    _refuse(
        {
            "MLA": runner.use_mla_backend,
            "images whose tokens see each other": masks_images,
            "speculative decoding": not runner.spec_algorithm.is_none(),
            "context parallelism": parallel.dcp_enabled or parallel.attn_cp_size > 1,
            "unified memory": runner.runner_ids.is_translating,
            # It would freeze how much of the block table a step copies.
            "SGLANG_ENABLE_METADATA_GLUE_GRAPH": envs.SGLANG_ENABLE_METADATA_GLUE_GRAPH.get(),
        }
    )


def _require_plain_layer(layer: Any, runner: Any) -> None:
    _refuse(
        {
            "cross-attention": layer.is_cross_attention,
            "prompts that are not causal": layer.attn_type is AttentionType.DECODER_BIDIRECTIONAL,
            "`xai_temperature_len`": layer.xai_temperature_len > 0,
            "`window_anchor_at_start`": layer.window_anchor_at_start,
            "`pos_encoding_mode`": layer.pos_encoding_mode != "NONE",
            "`logit_capping_method`": layer.logit_cap and layer.logit_capping_method != "tanh",
            "`out_dtype`": layer.out_dtype not in (None, runner.dtype),
        }
    )


def _refuse(wishes: dict[str, object]) -> None:
    for what, is_asked in wishes.items():
        if is_asked:
            raise unsupported(f"{what} in SGLang", "use another --attention-backend")


def _shares_prefixes() -> bool:
    if (wish := os.environ.get("ATTNC_SHARED_PREFIXES", "0")) not in ("0", "1"):
        raise InputError(f"`ATTNC_SHARED_PREFIXES`: expected 0 or 1, got {wish!r}")
    return wish == "1"
