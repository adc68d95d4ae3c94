"""An indexer's entry points on torch tensors. templates/cuda/index/host.j2 is the same in C++."""

from typing import Any

from torch import Tensor

from attnc.codegen.ir.python_forms import on_host
from attnc.codegen.program import lower
from attnc.codegen.work import IndexWork
from attnc.dsl.ir import Variant
from attnc.targets.cuda import records
from attnc.targets.cuda.appending import Appender
from attnc.targets.cuda.driver import Module
from attnc.targets.cuda.index_schedule import IndexLimits, IndexTiles, items_wanted


class IndexKernels(Appender):
    def __init__(self, variant: Variant, tiles: IndexTiles, module: Module) -> None:
        super().__init__(variant, module, IndexLimits.threads)
        work = lower(variant).work
        assert isinstance(work, IndexWork)
        self._capacity, self._slices = on_host(work.paged_capacity), on_host(work.slices)
        self._tiles, self._calling = tiles, self._packer("index", "iiii")
        self._summaries = self._summariser(self._calling)

        prefix, threads = records.prefix(variant), 32 * IndexLimits.rows
        self._plan, self._select = (
            module.kernel(f"{prefix}_{name}_kernel", IndexLimits.threads)
            for name in ("plan", "select")
        )
        self._fast = self._plain = module.kernel(f"{prefix}_score_plain_kernel", threads)
        if tiles.stages:
            self._fast = module.kernel(f"{prefix}_score_kernel", threads, tiles.shared_bytes)

    def index(
        self,
        /,
        q: Tensor,
        k_cache: Tensor,
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        *,
        out: Tensor | None = None,
        **keywords: Any,
    ) -> Tensor:
        variant, tokens = self._variant, q.shape[0]
        requests, table_width = block_table.shape
        assert variant.top is not None
        picks = kv_lens.new_empty(tokens, variant.top) if out is None else out
        capacity = self._capacity(pages=1, table_width=table_width)
        width, most = self._slices(tokens=tokens, capacity=capacity, TILE_KEYS=self._tiles.keys)
        # As `plan_bytes`, in words.
        workspace = kv_lens.new_empty((requests // 64 + 1) * 64 + most * width)
        keywords.update(q=q, k_cache=k_cache, tokens=tokens, requests=requests)
        keywords.update(cu_q_lens=cu_q_lens, kv_lens=kv_lens, block_table=block_table)
        held: list[Any] = []
        values = self._calling.values(keywords, held)
        at = self._calling.places["picks"]  # an input may have that name too
        values[0], values[at : at + 2] = workspace.data_ptr(), (picks.data_ptr(), picks.stride(0))

        bits = q.data_ptr() | (q.stride(0) | q.stride(1)) * variant.dtype.bytes
        if not variant.formats:
            page, slot, *_ = k_cache.stride()
            bits |= k_cache.data_ptr() | (page | slot) * variant.kv_dtype.bytes
        score = self._plain if bits & 15 else self._fast
        before = self._summaries.launches(values, q, held) if self._summaries else ()
        for first in range(0, tokens, most):
            count = min(most, tokens - first)
            programs = items_wanted(count, self._module.cores)
            # A block for each item that there can be. Those with none leave at once.
            blocks = count // IndexLimits.rows + min(requests, count) + programs
            arguments = self._calling.struct.pack(*values, first, first + count, width, programs)
            launches = *before, (self._plan, 1), (score, blocks), (self._select, count)
            self._module.launch(arguments, launches)
            before = ()
        return picks
