"""What is different about timing an indexer: its call, its check, and its rival in PyTorch."""

from types import ModuleType

import torch
from torch import Tensor

from attnc.bench.inductor import compiled
from attnc.bench.problem import Problem
from attnc.bench.suite import Figures
from attnc.bench.timing import Launch
from attnc.call.op import Op
from attnc.dsl import reference
from attnc.verify.picks import judge

# The rival's logits are [queries, heads, keys], so it takes this many queries at a time.
RIVAL_QUERIES = 256
CHECKED_ROWS = 4
# The share of a row's picks that a rival may miss. Its bf16 logits reorder the closest sums.
RIVAL_MISSES = 0.02


def index_launch(op: Op, problem: Problem) -> Launch:
    q, k_cache, _, *batch = problem.arguments
    assert problem.variant.top is not None
    out = torch.empty(len(q), problem.variant.top, dtype=torch.int32, device=q.device)
    return lambda: op(q, k_cache, *batch, out=out, **problem.inputs)


class IndexJudge:
    """The reference's picks for the last rows of the last request."""

    def __init__(self, problem: Problem) -> None:
        self._variant = problem.variant
        self._rows = rows = min(problem.batch.q_lens[-1], CHECKED_ROWS)
        lengths = problem.cu_q_lens.new_tensor([0, rows]), problem.kv_lens[-1:]
        self._arguments = problem.q[-rows:], problem.k_cache, *lengths, problem.block_table[-1:]
        self._inputs = {"weight": problem.inputs["weight"][-rows:]}
        self._exact = reference.index(self._variant, *self._arguments, inputs=self._inputs)

    def error(self, out: Tensor) -> float:
        """The largest share of a row's picks that `out` misses."""
        found = map(torch.isin, self._exact, self._sample(out))
        return 1 - min(float(row.float().mean()) for row in found)

    def fault_of_ours(self, out: Tensor) -> str | None:
        if (out < -1).any():
            return "some picks were not written"
        picks = self._sample(out)
        return judge(self._variant, picks, *self._arguments, inputs=self._inputs).fault or None

    def fault_of_rival(self, out: Tensor) -> str | None:
        error = self.error(out)
        return None if error <= RIVAL_MISSES else f"a row misses {error:.1%} of its picks"

    def _sample(self, out: Tensor) -> Tensor:
        return out.flatten(0, -2)[-self._rows :].int()


def plain_index(q: Tensor, keys: Tensor, weight: Tensor, position: Tensor, top: int) -> Tensor:
    """Unpaged: q [requests, queries, heads, dim] and keys [requests, keys, dim]."""
    logits = torch.einsum("rqhd,rkd->rqhk", q, keys)
    sums = (logits.float().relu() * weight[..., None]).sum(2)
    later = torch.arange(keys.shape[1], device=q.device) > position[:, None]
    return sums.masked_fill(later, -torch.inf).topk(top, sorted=False).indices


def compiled_index(module: ModuleType, problem: Problem, figures: Figures) -> Launch:
    """All requests have the same lengths. The launch returns only its last slice of queries."""
    q_len, kv_len = problem.batch.q_lens[0], problem.batch.kv_lens[0]
    keys = problem.unpaged(problem.k_cache)[:, :, 0].contiguous()
    positions = torch.arange(kv_len - q_len, kv_len, device=keys.device)
    slices = -(-q_len // RIVAL_QUERIES)
    queries, weights = (
        rows.unflatten(0, (-1, q_len)).tensor_split(slices, 1)
        for rows in (problem.q, problem.inputs["weight"])
    )
    parts = list(zip(queries, weights, positions.tensor_split(slices), strict=True))
    index, top = compiled(plain_index), figures.index
    return lambda: [index(q, keys, weight, position, top) for q, weight, position in parts][-1]
