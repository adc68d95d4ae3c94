"""Joining the results of torch.distributed's processes, and sharing keys out among them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnc.call.adapt import arrays_of
from attnc.call.arrays import F32, FLOATS, I32
from attnc.call.dispatch import AUTO
from attnc.call.op import merge_states
from attnc.call.wording import describe, integer, wrong, wrong_shape
from attnc.dsl.ir import INT_MAX
from attnc.parallel.heads import place
from attnc.targets.base import Target

Group = dist.ProcessGroup | None


def gather_heads(part: Tensor, group: Group = None) -> Tensor:
    """Every rank's `out` or `lse`, in rank order. Only a packed call's `lse` has heads first."""
    if len(_shape("part", part, FLOATS)) not in (2, 3, 4):
        raise wrong("part", "a shard's `out` or `lse`", describe(part))
    return torch.cat(_gathered(part, group), 0 if part.dim() == 2 else 1)


def split_context(kv_lens: Tensor, rank: int, world: int, page: int) -> Tensor:
    """The `key_range` of `rank`: an even share of each request's pages.

    The last rank's range has no end, so the ranges still cover a request that has grown.
    """
    if len(shape := _shape("kv_lens", kv_lens, I32)) != 1:
        raise wrong_shape("kv_lens", shape, "requests")
    rank, world = place(rank, world)
    step = world * integer("page", page, 1)
    # At least a page, so that one range holds key 0, and with it the sink, even with no keys.
    share = ((kv_lens.long() + step - 1) // step).clamp(min=1) * page
    stop = share * (rank + 1) if rank + 1 < world else torch.full_like(share, INT_MAX)
    return torch.stack([share * rank, stop], 1).clamp(max=INT_MAX).int()


def merge_contexts(
    out: Tensor, lse: Tensor, group: Group = None, *, target: str | Target = AUTO
) -> tuple[Tensor, Tensor]:
    """Attention over all ranks' keys, from each rank's result over its own.

    Every rank merges in rank order, so all get the same bits, and in f32, so that the number of
    roundings does not grow with the ranks.
    """
    if len(shape := _shape("out", out, FLOATS)) != 3:
        raise wrong_shape("out", shape, "tokens", "heads", "value_dim")
    if (got := _shape("lse", lse, F32, like=out)) != (shape[1], shape[0]):
        raise wrong_shape("lse", got, ("heads", shape[1]), ("tokens", shape[0]))
    (total, *outs), (total_lse, *lses) = _gathered(out, group), _gathered(lse, group)
    total = total.float()
    for part, part_lse in zip(outs, lses, strict=True):
        into = () if total.requires_grad or total_lse.requires_grad else (total, total_lse)
        total, total_lse = merge_states(total, total_lse, part.float(), part_lse, target, *into)
    return total.to(out.dtype), total_lse


def _shape(name: str, value: object, dtypes: tuple[str, ...], like: Any = None) -> tuple[int, ...]:
    if not isinstance(value, Tensor):
        raise wrong(name, "a torch tensor", describe(value))
    return arrays_of(name, value if like is None else like).shape(name, value.detach(), dtypes)


def _gathered(part: Tensor, group: Group) -> list[Tensor]:
    if not dist.is_initialized():
        remedy = "call torch.distributed.init_process_group first"
        raise wrong("group", "a process group", "none", remedy)
    if dist.get_world_size(group) < 0:
        raise wrong("group", "a group that this process is in", "another")
    return list(_Gather.apply(part, group))  # type: ignore[no-untyped-call]


class _Gather(torch.autograd.Function):
    """Every rank uses every part, so a part's gradient is the sum of what all ranks find for it."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> tuple[Tensor, ...]:
        ctx.group = group
        parts = [part.new_empty(part.shape) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, part.contiguous(), group)
        return tuple(parts)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor, None]:
        sums = torch.stack(d_parts).float()
        dist.all_reduce(sums, group=ctx.group)
        return sums[dist.get_rank(ctx.group)].to(d_parts[0].dtype), None
