"""A step's metadata. It is vLLM's own device tensors, so a captured graph sees them change."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

from attnc.integrations.layers import unsupported
from attnc.integrations.serving import Builds
from attnc.integrations.vllm.settings import shares_prefixes


@dataclass
class AttncMetadata:
    """The fields have the names that vLLM's wrappers of a builder read and replace."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    # Under context parallelism, how many of those keys this rank has.
    dcp_local_seq_lens: Tensor | None
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    # i32[tokens, 2]: the first and last position of each row's image; -1 for a row of text.
    spans: Tensor | None


def first(rows: Tensor, count: int) -> Tensor:
    """A decode step may be bound by the host, where a needless view costs microseconds."""
    return rows if rows.shape[0] == count else rows[:count]


class AttncMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        model = vllm_config.model_config
        if model.rswa_window is not None:
            raise unsupported("`rswa_window` in vLLM")
        self._spans: Tensor | None = None
        if model.is_mm_prefix_lm:
            most = vllm_config.scheduler_config.max_num_batched_tokens
            self._spans = torch.full((most, 2), -1, dtype=torch.int32, device=device)

        # Builders are made once the model and its cache are known, and before any request.
        layers = vllm_config.compilation_config.static_forward_context
        builds = Builds(device, shares_prefixes(vllm_config))
        for name in layer_names:
            layers[name].impl.prepare(layers[name], kv_cache_spec, builds)

    def update_draft_decode_metadata(self, metadata: AttncMetadata) -> None:
        """The drafter moves the lengths on in place, and each pass plans from them anew."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> AttncMetadata:
        """A common prefix is in every request's block table too, and is read from there."""
        common = common_attn_metadata
        if isinstance(common.causal, Tensor):
            raise unsupported("a `causal` flag for each request in vLLM")
        requests, local = common.num_reqs, common.dcp_local_seq_lens
        return AttncMetadata(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            query_start_loc=first(common.query_start_loc, requests + 1),
            seq_lens=first(common.seq_lens, requests),
            dcp_local_seq_lens=None if local is None else first(local, requests),
            block_table=first(common.block_table_tensor, requests),
            slot_mapping=common.slot_mapping,
            causal=common.causal,
            spans=self._fill_spans(common),
        )

    def _fill_spans(self, common: Any) -> Tensor | None:
        """Written in place at every step, with images or not, as one graph serves both."""
        if self._spans is None:
            if any((common.mm_req_doc_ranges or {}).values()):
                raise unsupported("`mm_req_doc_ranges` in a model that is no prefix LM")
            return None
        rows = np.full((common.num_actual_tokens, 2), -1, dtype=np.int32)
        lengths = common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound
        fill_mm_prefix_query_ranges(rows, common.mm_req_doc_ranges, *lengths)
        # Through pinned memory of this step's own, as an earlier step's copy may still be queued.
        spans: Tensor = async_tensor_h2d(rows, out=self._spans[: len(rows)])
        return spans
