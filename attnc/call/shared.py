"""Eager calls of the operations that belong to no variant."""

from typing import Any

from attnc.call import dispatch
from attnc.call.adapt import arrays_of
from attnc.call.arrays import F32, FLOATS, I32, Array, Arrays
from attnc.call.torch.overlap import apart, same_view, writable
from attnc.call.wording import integer, is_tensor, wrong_shape
from attnc.targets.base import SharedKernels, Target

_built: dict[tuple[Target, Arrays], SharedKernels] = {}


def merge_states(
    out_a: Array,
    lse_a: Array,
    out_b: Array,
    lse_b: Array,
    target: str | Target = dispatch.AUTO,
    out: Array | None = None,
    lse_out: Array | None = None,
) -> tuple[Array, Array]:
    arrays = arrays_of("out_a", out_a)
    shape = arrays.shape("out_a", out_a, FLOATS)
    if len(shape) != 3:
        raise wrong_shape("out_a", shape, "tokens", "heads", "value_dim")
    tokens, heads, width = shape
    dtype = str(out_a.dtype).removeprefix("torch.")
    for name, given in ("out", out), ("lse_out", lse_out):
        if given is not None:
            arrays.in_place(name)
    outs = [("out_a", out_a), ("out_b", out_b)]
    lses = [("lse_a", lse_a), ("lse_b", lse_b)]
    for name, value in outs if out is None else [*outs, ("out", out)]:
        if (got := arrays.shape(name, value, (dtype,))) != shape:
            raise wrong_shape(name, got, ("tokens", tokens), ("heads", heads), ("value_dim", width))
    for name, value in lses if lse_out is None else [*lses, ("lse_out", lse_out)]:
        if (got := arrays.shape(name, value, F32)) != (heads, tokens):
            raise wrong_shape(name, got, ("heads", heads), ("tokens", tokens))
    if out is not None:
        writable("out", out)
        apart("out", out, *_others(out, outs), *lses, ("lse_out", lse_out))
    if lse_out is not None:
        writable("lse_out", lse_out)
        apart("lse_out", lse_out, *_others(lse_out, lses), *outs)

    kernels = _kernels(target, arrays)
    if not tokens or not heads:
        return (
            arrays.full(shape, 0, dtype) if out is None else out,
            arrays.full((heads, tokens), 0, "float32") if lse_out is None else lse_out,
        )
    merged: tuple[Array, Array]
    if is_tensor(out_a):
        merged = _merge_views(kernels, out_a, lse_a, out_b, lse_b, out, lse_out)
    else:
        merged = kernels.merge_states(out_a, lse_a, out_b, lse_b)
    return merged


def to_slots(
    picks: Array,
    request_of_row: Array,
    block_table: Array,
    page: int,
    target: str | Target = dispatch.AUTO,
) -> Array:
    arrays = arrays_of("picks", picks)
    shape = arrays.shape("picks", picks, I32)
    if len(shape) != 2:
        raise wrong_shape("picks", shape, "tokens", "any")
    if (got := arrays.shape("request_of_row", request_of_row, I32)) != (shape[0],):
        raise wrong_shape("request_of_row", got, ("tokens", shape[0]))
    if len(got := arrays.shape("block_table", block_table, I32)) != 2:
        raise wrong_shape("block_table", got, "requests", "any")
    page = integer("page", page, 1)

    kernels = _kernels(target, arrays)
    empty = 0 in shape or 0 in got
    slots: Array = (
        arrays.full(shape, -1, "int32")
        if empty
        else kernels.to_slots(picks, request_of_row, block_table, page)
    )
    return slots


def _merge_views(
    kernels: SharedKernels, out_a: Any, lse_a: Any, out_b: Any, lse_b: Any, out: Any, lse_out: Any
) -> tuple[Any, Any]:
    """Kernels take a head's channels as one run of memory, so others go by way of a copy."""
    out_a, out_b = (x if x.stride(2) == 1 else x.contiguous() for x in (out_a, out_b))
    if out is None or out.stride(2) == 1:
        return kernels.merge_states(out_a, lse_a, out_b, lse_b, out, lse_out)
    merged, lse = kernels.merge_states(out_a, lse_a, out_b, lse_b, None, lse_out)
    return out.copy_(merged), lse


def _others(written: Array, read: list[tuple[str, Array]]) -> list[tuple[str, Array]]:
    """Writing over the very same view is safe, as each row is read before it is written."""
    return [(name, value) for name, value in read if not same_view(written, value)]


def _kernels(target: str | Target, arrays: Arrays) -> Any:
    chosen = arrays.target(dispatch.named(target))
    if (chosen, arrays) not in _built:
        _built[chosen, arrays] = arrays.shared_kernels(chosen)
    return _built[chosen, arrays]
