"""What the backends of servers share: a step's plans, and kernels that are built ahead."""

from typing import Any

import torch
from torch import Tensor

from attnc.call import dispatch
from attnc.call.op import Op
from attnc.call.plan import Plan


class Plans:
    """The first layer to use an op plans for the others, and does so in every pass.

    A server may run one step's metadata twice, to warm up and then to capture, and the plan has to
    be in the graph.
    """

    def __init__(self) -> None:
        self._made: dict[Op, tuple[object, Plan]] = {}

    def of(self, op: Op, layer: object, cu_q_lens: Tensor, kv_lens: Tensor, /, **rest: Any) -> Plan:
        planner, plan = self._made.get(op, (layer, None))
        if plan is None or planner is layer:
            plan = op.plan(cu_q_lens, kv_lens, **rest)
            self._made[op] = layer, plan
        return plan


def shard_of(
    rank: int, ranks: int, heads: int, kv_heads: int, all_kv_heads: int
) -> tuple[int, int, int]:
    """For `Custom`, from a shard's counts. A shard of one KV head may share it with others."""
    total = kv_heads * ranks if kv_heads > 1 else min(ranks, all_kv_heads)
    return rank * heads, ranks * heads, total


def build(op: Op, dtype: torch.dtype, kv_dtype: torch.dtype, on: torch.device, paged: bool) -> None:
    """A call builds all of an op's kernels for its kind of cache, so one token is enough."""
    variant = op.variant
    if (
        dispatch.fastest(on, variant).name if op.target == dispatch.AUTO else op.target
    ) == "reference":
        return

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=on)

    rows = (1, variant.page) if paged else (1,)
    widths = variant.head_dim, variant.value_dim
    caches = [zeros(*rows, variant.kv_heads, width, dtype=kv_dtype) for width in widths]
    where: dict[str, Any] = {"block_table": zeros(1, 1)} if paged else {"kv_starts": zeros(1)}
    if paged:
        k, v = (zeros(1, variant.kv_heads, width, dtype=dtype) for width in widths)
        op.append(k, v, caches[0], caches[1], zeros(1, dtype=torch.int64))
    inputs: dict[str, Any] = {
        each.name: zeros(
            *(size if isinstance(size, int) else 1 for size in each.dims),
            dtype=getattr(torch, each.type.element),
        )
        for each in variant.read_inputs
    }
    q, edges = (
        zeros(1, variant.heads, variant.head_dim, dtype=dtype),
        torch.arange(2, device=on).int(),
    )
    op(q, *caches, edges, edges[1:].clone(), **where, **inputs)
