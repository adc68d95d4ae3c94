"""Decode context parallelism: ranks that share a KV head each keep some of its keys.

A rank attends for all their query heads over its own keys, and vLLM joins the results. So its
`k` and `kv_len` count only those keys, and the input `length` has each request's whole length.
"""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.distributed import get_dcp_group
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

INPUT = "input length: i32[requests]"
QUERY = "q + (length[r] - kv_len)"


class Share(NamedTuple):
    """Ranks take `run` keys each, in turn."""

    rank: int
    ranks: int
    run: int
    is_all_to_all: bool

    @property
    def key(self) -> str:
        """The position of this rank's key `k`."""
        if self.run == 1:
            return f"k * {self.ranks} + {self.rank}"
        return f"(k // {self.run} * {self.ranks} + {self.rank}) * {self.run} + k % {self.run}"

    @property
    def causal(self) -> str:
        """As a bound on `k` itself, by which kernels skip tiles."""
        seen, lap = f"({QUERY} + 1)", self.ranks * self.run
        in_last_lap = f"min(max({seen} % {lap} - {self.rank * self.run}, 0), {self.run})"
        return f"k < {seen} // {lap} * {self.run} + {in_last_lap}"

    def gathered(self, own: Tensor, heads_axis: int) -> Tensor:
        whole: Tensor = get_dcp_group().all_gather(own.contiguous(), dim=heads_axis)
        return whole

    def joined(self, out: Tensor, lse: Tensor) -> Tensor:
        """This rank's heads, over all keys."""
        join = dcp_a2a_lse_reduce if self.is_all_to_all else cp_lse_ag_out_rs
        own: Tensor = join(out, lse.T.contiguous(), get_dcp_group())
        return own


def share_of(impl: Any, cache_spec: Any, config: Any) -> Share | None:
    """None if this rank keeps all of the layer's keys."""
    if impl.dcp_world_size == 1 or not getattr(cache_spec, "dcp_sharded", False):
        return None
    parallel = config.parallel_config
    run, is_all_to_all = parallel.cp_kv_cache_interleave_size, parallel.dcp_comm_backend == "a2a"
    return Share(impl.dcp_rank, impl.dcp_world_size, run, is_all_to_all)
