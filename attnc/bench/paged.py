"""A problem restated as a server restates it for kernels that know only causal masks and windows.

None of this is timed: a server does it once a step, for all layers.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnc.bench.problem import Problem
from attnc.bench.suite import Batch, Figures


@dataclass(frozen=True)
class Paged:
    q: Tensor
    k: Tensor
    v: Tensor  # of a latent cache, a view of `k`
    table: Tensor
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]

    @property
    def page(self) -> int:
        return self.k.shape[1]

    def ints(self, values: tuple[int, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)

    def offsets(self, lengths: tuple[int, ...]) -> Tensor:
        return self.ints((0, *accumulate(lengths)))

    def page_list(self) -> tuple[Tensor, Tensor]:
        """The table in compressed rows: each request's offset, and the pages in use."""
        counts = tuple(-(-length // self.page) for length in self.kv_lens)
        columns = torch.arange(self.table.shape[1], device=self.q.device)
        return self.offsets(counts), self.table[columns < self.ints(counts)[:, None]]


def restate(problem: Problem, figures: Figures) -> Paged:
    """The same attention with no chunk and no list of keys left in it."""
    (k, v), batch = problem.split_caches, problem.batch
    v = k[..., : figures.v_dim] if v is None else v
    paged = Paged(problem.q, k, v, problem.block_table, batch.q_lens, batch.kv_lens)
    if figures.topk:
        return _request_per_row(paged, problem)
    return _request_per_chunk(paged, figures.chunk) if figures.chunk else paged


def can_restate(figures: Figures) -> bool:
    if figures.reads_tables or figures.fp8 or figures.index:
        return False
    if figures.topk:
        return not (figures.window or figures.chunk)
    return not (figures.window and figures.keep_first) and figures.chunk % figures.page == 0


def cascade(paged: Paged, batch: Batch) -> tuple[Paged, Paged]:
    """A request for each group of neighbours on the pages that they share, and what is left."""
    counts = [prefix[0][1] // paged.page for prefix in batch.prefixes]
    groups = [list(group) for _, group in groupby(range(len(counts)), batch.prefixes.__getitem__)]
    prefixes = replace(
        paged,
        table=paged.table[[group[0] for group in groups], : max(counts)],
        q_lens=tuple(sum(paged.q_lens[r] for r in group) for group in groups),
        kv_lens=tuple(counts[group[0]] * paged.page for group in groups),
    )
    rows = [row[count:] for row, count in zip(paged.table, counts, strict=True)]
    own = (length - count * paged.page for length, count in zip(paged.kv_lens, counts, strict=True))
    return prefixes, replace(paged, table=pad_sequence(rows, batch_first=True), kv_lens=tuple(own))


def _request_per_chunk(paged: Paged, chunk: int) -> Paged:
    q_lens, kv_lens, rows = [], [], []
    for request, (q_len, kv_len) in enumerate(zip(paged.q_lens, paged.kv_lens, strict=True)):
        first_query = kv_len - q_len
        for index in range(first_query // chunk, -(-kv_len // chunk)):
            begin, end = index * chunk, min((index + 1) * chunk, kv_len)
            q_lens.append(end - max(begin, first_query))
            kv_lens.append(end - begin)
            rows.append(paged.table[request, begin // paged.page : -(-end // paged.page)])
    table = pad_sequence(rows, batch_first=True)
    return replace(paged, table=table, q_lens=tuple(q_lens), kv_lens=tuple(kv_lens))


def _request_per_row(paged: Paged, problem: Problem) -> Paged:
    """Pages of one token, so a row's picked slots are its block table. Holes come last in a row."""
    slots = problem.picked_slots()
    return replace(
        paged,
        k=paged.k.flatten(0, 1).unsqueeze(1),
        v=paged.v.flatten(0, 1).unsqueeze(1),
        table=slots.clamp(min=0),
        q_lens=(1,) * len(slots),
        kv_lens=tuple((slots >= 0).sum(1).tolist()),
    )
