"""The operations that belong to no variant."""

import torch
from torch import Tensor

from attnc import dispatch
from attnc.arguments import F32, FLOATS, I32, device_of, integer, tensor, wrong_shape
from attnc.overlap import apart, same_view, writable
from attnc.targets.base import SharedKernels, Target

_built: dict[tuple[Target, torch.device], SharedKernels] = {}


def merge_states(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    target: str | Target = dispatch.AUTO,
    out: Tensor | None = None,
    lse_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over two sets of keys, from the results over each.

    An infinite lse marks an empty part. `out` and `lse_out` may each be one of the inputs.
    """
    device = device_of("out_a", out_a)
    shape = tensor("out_a", out_a, FLOATS, device)
    if len(shape) != 3:
        raise wrong_shape("out_a", shape, "tokens", "heads", "value_dim")
    tokens, heads, width = shape
    outs = [("out_a", out_a), ("out_b", out_b)]
    lses = [("lse_a", lse_a), ("lse_b", lse_b)]
    for name, value in outs if out is None else [*outs, ("out", out)]:
        if (got := tensor(name, value, (out_a.dtype,), device)) != shape:
            raise wrong_shape(name, got, ("tokens", tokens), ("heads", heads), ("value_dim", width))
    for name, value in lses if lse_out is None else [*lses, ("lse_out", lse_out)]:
        if (got := tensor(name, value, F32, device)) != (heads, tokens):
            raise wrong_shape(name, got, ("heads", heads), ("tokens", tokens))
    if out is not None:
        writable("out", out)
        apart("out", out, *_others(out, outs), *lses, ("lse_out", lse_out))
    if lse_out is not None:
        writable("lse_out", lse_out)
        apart("lse_out", lse_out, *_others(lse_out, lses), *outs)

    kernels = _kernels(target, device)
    if not tokens or not heads:
        return (
            torch.empty_like(out_a) if out is None else out,
            torch.empty_like(lse_a) if lse_out is None else lse_out,
        )
    # Kernels take a head's channels as one run of memory, so others go by way of a copy.
    out_a, out_b = (x if x.stride(2) == 1 else x.contiguous() for x in (out_a, out_b))
    if out is None or out.stride(2) == 1:
        return kernels.merge_states(out_a, lse_a, out_b, lse_b, out, lse_out)
    merged, lse = kernels.merge_states(out_a, lse_a, out_b, lse_b, None, lse_out)
    return out.copy_(merged), lse


def to_slots(
    picks: Tensor,
    request_of_row: Tensor,
    block_table: Tensor,
    page: int,
    target: str | Target = dispatch.AUTO,
) -> Tensor:
    """Positions within each row's request as slots of the cache; -1 where there is none."""
    device = device_of("picks", picks)
    shape = tensor("picks", picks, I32, device)
    if len(shape) != 2:
        raise wrong_shape("picks", shape, "tokens", "any")
    if (got := tensor("request_of_row", request_of_row, I32, device)) != (shape[0],):
        raise wrong_shape("request_of_row", got, ("tokens", shape[0]))
    if len(got := tensor("block_table", block_table, I32, device)) != 2:
        raise wrong_shape("block_table", got, "requests", "any")
    page = integer("page", page, 1)

    kernels = _kernels(target, device)
    if not picks.numel() or not block_table.numel():
        return picks.new_full(shape, -1)
    return kernels.to_slots(picks, request_of_row, block_table, page)


def _others(written: Tensor, read: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Writing over the very same view is safe, as each row is read before it is written."""
    return [(name, value) for name, value in read if not same_view(written, value)]


def _kernels(target: str | Target, device: torch.device) -> SharedKernels:
    chosen = dispatch.named(target) or dispatch.fastest(device)
    if (chosen, device) not in _built:
        _built[chosen, device] = chosen.shared_kernels(device)
    return _built[chosen, device]
