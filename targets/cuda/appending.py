"""What attention and indexers share: `append`."""

from typing import Any

import torch
from torch import Tensor

from attnc.codegen.program import lower
from attnc.dsl.ir import Variant
from attnc.targets.cuda import records
from attnc.targets.cuda.driver import Module
from attnc.targets.cuda.packing import Packer
from attnc.targets.cuda.schedule import append_lanes
from attnc.targets.cuda.summaries import Summaries
from attnc.targets.views import cache_views


class Appender:
    def __init__(self, variant: Variant, module: Module, threads: int) -> None:
        self._variant, self._module, self._threads = variant, module, threads
        self._appending = self._packer("append")
        self._append = module.kernel(f"{records.prefix(variant)}_append_kernel", threads)
        self._block_rows = threads // append_lanes(variant)

    def _packer(self, operation: str, derived: str = "") -> Packer:
        table = lower(self._variant).operations[operation]
        summaries = len(lower(self._variant).summaries) if derived else 0
        return Packer(records.of(self._variant, operation), table, summaries, derived)

    def _summariser(self, packer: Packer) -> Summaries | None:
        program = lower(self._variant)
        if not program.summaries:
            return None
        prefix = records.prefix(self._variant)
        return Summaries(program, prefix, self._module, packer.places, self._threads)

    def append(
        self,
        k: Tensor,
        v: Tensor | None,
        k_cache: Tensor,
        v_cache: Tensor | None,
        slots: Tensor,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        tokens = min(slots.shape[0], k.shape[0])
        given: dict[str, Any] = cache_views(self._variant, k_cache, v_cache)
        given.update(k=k, v=v, slots=slots, k_scale=k_scale, v_scale=v_scale)
        given.update(tokens=tokens, wide_slots=slots.dtype is torch.int64)
        held: list[Any] = []
        arguments = self._appending.struct.pack(*self._appending.values(given, held))
        blocks = -(-tokens * self._variant.kv_heads // self._block_rows)
        self._module.launch(arguments, [(self._append, blocks)])
        return k_cache, v_cache
