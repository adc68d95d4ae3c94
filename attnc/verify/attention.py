"""Runs one attention case, and compares it with the reference."""

from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnc.call.op import Op
from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.dsl import reference
from attnc.dsl.ir import DType, Variant
from attnc.dsl.reference import formats
from attnc.verify.batch import SPACING, Arguments, Batch
from attnc.verify.case import Case
from attnc.verify.inputs import are_long_enough
from attnc.verify.layouts import bits, place, poison, wrote_outside
from attnc.verify.tolerance import compare, farther, yardsticks

WROTE_OUTSIDE = "the call wrote to memory next to `out`"


@dataclass(frozen=True)
class Outcome:
    # The largest error over its bound.
    ratio: float = 0.0
    # What went wrong; empty if nothing did.
    fault: str = ""
    # The request that shows it.
    request: int | None = None
    # After a kernel faults, every later call on that device fails too.
    device_may_be_lost: bool = False


def check_batch(op: Op, batch: Batch) -> Outcome:
    variant, case, device = batch.variant, batch.case, batch.device
    hostile = batch.hostile()
    dtype = TORCH_DTYPES[variant.dtype]
    shape = case.tokens, variant.heads, variant.value_dim
    out = place(torch.empty(shape, dtype=dtype, device=device), case.layout)
    got = _call(op, case, hostile, out)

    # The reference takes listed keys a row at a time. On a GPU each row would wait for the device
    # many times, and each wait is slow where processes share it.
    clean = batch.clean if variant.keys is None else batch.clean.on_cpu()
    q, *others = clean.positional
    assert q is not None

    def attend(q: Tensor, precision: torch.dtype) -> tuple[Tensor, Tensor]:
        return _reference(variant, replace(clean, positional=(q, *others)), precision)

    exact, plain = yardsticks(variant, q, attend)
    if dtype.itemsize == 2 and variant.kv_dtype not in (variant.dtype, DType.FP8_E4M3):
        plain = farther(exact, plain, _with_rounded_cache(variant, clean))
    worst = compare(variant, got, exact, plain)
    if not worst.passed:
        token = worst.index[0 if worst.name == "out" else 1]
        if token >= batch.ends[-1]:
            return Outcome(worst.ratio, f"{worst} (a padding row)")
        request = bisect(batch.ends, token) - 1
        at = token - batch.ends[request + 1] + case.requests[request].kv_len
        return Outcome(worst.ratio, f"{worst} (request {request}, q = {at})", request)
    if wrote_outside(out):
        return Outcome(worst.ratio, WROTE_OUTSIDE)
    # Only a device runs programs in an order that varies.
    if device.type != "cpu":
        again = _call(op, case, hostile, place(out, case.layout))
        if not all(torch.equal(bits(a), bits(b)) for a, b in zip(got, again, strict=True)):
            return Outcome(worst.ratio, "the same call gave different bits the second time")
    return Outcome(worst.ratio)


def _reference(variant: Variant, call: Any, precision: torch.dtype) -> tuple[Tensor, Tensor]:
    return reference.attention(
        variant, *call.positional, **call.keywords, inputs=call.inputs, precision=precision
    )


def _with_rounded_cache(variant: Variant, call: Arguments) -> tuple[Tensor, Tensor]:
    """Exact, but for the rounding that brings a cache to the matrix units. Every kernel has that
    error, while plain PyTorch's later roundings may cancel it.
    """
    q, k, v, *metadata = call.positional
    assert q is not None and k is not None
    if variant.formats:
        k = formats.read_all(variant.formats["k"], k)
        v = None if v is None else formats.read_all(variant.formats["v"], v)
        variant = replace(variant, kv_dtype=DType.F32, v_format=None)
    k, v = (x if x is None else x.to(q.dtype).to(x.dtype) for x in (k, v))
    return _reference(variant, replace(call, positional=(q, k, v, *metadata)), torch.float64)


def _call(op: Op, case: Case, arguments: Arguments, out: Tensor) -> tuple[Tensor, Tensor]:
    if case.dense:
        return dense_call(op, case, arguments)
    options: dict[str, Any] = {
        "splits": case.splits or None,
        "max_q_len": max(request.q_len for request in case.requests) if case.max_q_len else None,
    }
    with poisoned_allocations():
        if case.plan:
            cu_q_lens, kv_lens = arguments.positional[3:5]
            assert cu_q_lens is not None and kv_lens is not None
            given = {"key_range": arguments.keywords["key_range"], **options, **arguments.inputs}
            given |= {"block_table": arguments.positional[5]} if case.prefix else {}
            # Refreshing a plan of other lengths shows what a refresh leaves behind.
            stale = op.plan(cu_q_lens // 2, kv_lens.flip(0), tokens=case.tokens, **given)
            options = {"plan": op.plan(cu_q_lens, kv_lens, tokens=case.tokens, out=stale, **given)}
        _, lse = op(
            *arguments.positional,
            out=poison(out),
            return_lse=True,
            check=are_long_enough(op.variant, case),
            **arguments.keywords,
            **options,
            **arguments.inputs,
        )
    return out, lse


def dense_call(op: Op, case: Case, arguments: Arguments) -> tuple[Tensor, Tensor]:
    """On views of an unpaged call's tensors, with the results as that call would give them."""
    q, k, v = arguments.positional[:3]
    batch, kv_len = len(case.requests), case.longest

    def keys(rows: Any) -> Any:
        return rows[SPACING:].unflatten(0, (batch, -1))[:, :kv_len].transpose(1, 2)

    assert q is not None
    views = q.unflatten(0, (batch, -1)).transpose(1, 2), keys(k), v if v is None else keys(v)
    with poisoned_allocations():
        out, lse = op.dense(*views, return_lse=True, **arguments.inputs)
    return out.transpose(1, 2).flatten(0, 1), lse.transpose(0, 1).flatten(1)


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """In deterministic mode `torch.empty` gives NaN, which reaches a target's own scratch."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(before or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
