"""A batch of SGLang's as the metadata of a call."""

from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from torch import Tensor

from attnc.integrations.layers import unsupported
from attnc.integrations.serving import Plans


@dataclass
class Step:
    cu_q_lens: Tensor
    kv_lens: Tensor
    # The block table of the whole pool, and then that of a pool for windowed layers, if any.
    tables: list[Tensor]
    # Where the new tokens go in that second pool.
    window_slots: Tensor | None
    max_q_len: int = 1
    plans: Plans = field(default_factory=Plans)


class Steps:
    def __init__(self, runner: Any) -> None:
        self._slots, self._ids = runner.req_to_token_pool.req_to_token, runner.runner_ids
        self._page, router = runner.page_size, runner.token_to_kv_pool.layer_router
        self._has_window_pool = router.routes_to(IdSpaceKind.SLIDING_WINDOW)
        self._captured: Step | None = None

    def reserve(self, requests: int) -> None:
        """Decode steps then fill one set of tensors, which captured graphs read."""
        if self._captured is None:
            self._captured = self._empty(requests, self._slots.shape[1], requests)

    def of(self, batch: Any) -> Step:
        mode, requests, kept = batch.forward_mode, batch.batch_size, self._captured
        is_decode = mode.is_decode_or_idle()
        if not (is_decode or mode.is_extend_or_draft_extend_or_mixed()):
            raise unsupported(f"a batch of `{mode.name}` in SGLang")
        longest = int(batch.seq_lens_cpu[:requests].max()) if requests else 0
        new_slots = batch.out_cache_loc
        if is_decode and kept and requests <= len(kept.kv_lens):
            tables = [table[:requests] for table in kept.tables]
            slots = None if kept.window_slots is None else kept.window_slots[:requests]
            step = Step(kept.cu_q_lens[: requests + 1], kept.kv_lens[:requests], tables, slots)
        else:
            step = self._empty(requests, longest, 0 if new_slots is None else len(new_slots))
        if not is_decode:
            step.cu_q_lens[1:] = batch.extend_seq_lens.cumsum(0)
            step.max_q_len = max(1, *batch.extend_seq_lens_cpu)
        step.kv_lens.copy_(batch.seq_lens[:requests])

        # SGLang lists each token's slot. Those of a page lie together.
        firsts = self._slots[:, : longest : self._page][batch.req_pool_indices[:requests]]
        step.tables[0][:, : firsts.shape[1]] = firsts // self._page
        if step.window_slots is not None:
            step.tables[1][:, : firsts.shape[1]] = self._in_window_pool(firsts) // self._page
            # A graph's padding writes to slot 0, which belongs to no request.
            step.window_slots.zero_()
            if new_slots is not None:
                new_slots = new_slots[: len(step.window_slots)]
                step.window_slots[: len(new_slots)] = self._in_window_pool(new_slots)
        return step

    def _in_window_pool(self, slots: Tensor) -> Tensor:
        found: Tensor = self._ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots)
        return found

    def _empty(self, requests: int, keys: int, tokens: int) -> Step:
        """For a token a request."""
        zeros, pools = self._slots.new_zeros, 1 + self._has_window_pool
        edges = torch.arange(requests + 1, dtype=torch.int32, device=self._slots.device)
        tables = zeros(pools, requests, -(-keys // self._page), dtype=torch.int32)
        slots = zeros(tokens, dtype=torch.int64) if self._has_window_pool else None
        return Step(edges, zeros(requests, dtype=torch.int32), list(tables), slots)
