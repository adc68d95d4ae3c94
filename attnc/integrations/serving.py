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


class Builds:
    """Builds each op's kernels once, however many layers share it."""

    def __init__(self, device: torch.device, shares: bool = False) -> None:
        """`shares` says that plans will be given their block tables."""
        self._device, self._shares, self._built = device, shares, set[Op]()

    def add(self, op: Op, dtype: torch.dtype, kv_dtype: torch.dtype, paged: bool = True) -> None:
        """`kv_dtype` is that of the cache's tensor, so for a format it is `uint8`."""
        if op not in self._built:
            self._built.add(op)
            _call(op, dtype, kv_dtype, self._device, paged, self._shares)


def _call(
    op: Op, dtype: torch.dtype, kv_dtype: torch.dtype, on: torch.device, paged: bool, shares: bool
) -> None:
    """A call builds all of an op's kernels for its kind of cache, so one token is enough. A plan
    of two requests builds those for shared prefixes.
    """
    variant = op.variant
    target = dispatch.fastest(on, variant).name if op.target == dispatch.AUTO else op.target
    if target == "reference":
        return

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=on)

    def cache(name: str) -> Tensor:
        whole = zeros(1, *variant.shape_of(name), dtype=kv_dtype)
        return whole if paged else whole[0]

    caches = cache("k"), None if variant.latent else cache("v")
    if paged:
        widths = variant.head_dim, variant.value_dim
        k, v = (zeros(1, variant.kv_heads, width, dtype=dtype) for width in widths)
        op.append(k, None if variant.latent else v, *caches, zeros(1, dtype=torch.int64))
    inputs: dict[str, Any] = {
        each.name: zeros(
            *(size if isinstance(size, int) else 1 + (size == "requests") for size in each.dims),
            dtype=getattr(torch, each.type.element),
        )
        for each in variant.read_inputs
    }
    q = zeros(1, variant.heads, variant.head_dim, dtype=dtype)
    edges, table = torch.arange(3, device=on).int().clamp(max=1), [zeros(2, 1)] * paged
    lengths = edges, edges.diff()
    if not paged:
        inputs["kv_starts"] = zeros(2)
    op(q, *caches[: 1 if variant.is_indexer else 2], *lengths, *table, **inputs)
    if paged and shares:
        op.plan(*lengths, tokens=1, block_table=table[0], **inputs)
