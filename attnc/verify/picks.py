"""Runs one case of an indexer, and judges its picks by the reference's sums.

Two sums that differ by less than a kernel's rounding may come in either order, so picks are not
compared entry by entry. No key that is left may beat a pick by more than the bound on both sums,
and of equal keys with equal sums the lower must be taken first.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attnc.call.op import Op
from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.dsl import reference
from attnc.dsl.ir import Variant
from attnc.dsl.reference.batch import Cache
from attnc.verify.attention import WROTE_OUTSIDE, Outcome, poisoned_allocations
from attnc.verify.batch import Batch
from attnc.verify.inputs import are_long_enough
from attnc.verify.layouts import place, poison, wrote_outside
from attnc.verify.tolerance import F32_SLACK


def check_picks(op: Op, batch: Batch) -> Outcome:
    variant, case, device = op.variant, batch.case, batch.device
    assert variant.top is not None
    hostile = batch.hostile()
    empty = torch.empty((case.tokens, variant.top), dtype=torch.int32, device=device)

    def call() -> Tensor:
        q, k_cache, _, *lengths = hostile.positional
        out = poison(place(empty, case.layout))
        keywords = {"k_scale": hostile.keywords["k_scale"], **hostile.inputs}
        with poisoned_allocations():
            op(q, k_cache, *lengths, out=out, check=are_long_enough(variant, case), **keywords)
        return out

    picks = call()
    clean: Any = batch.clean
    q, k_cache, _, *lengths = clean.positional
    k_scale = clean.keywords["k_scale"]
    outcome = judge(variant, picks, q, k_cache, *lengths, k_scale=k_scale, inputs=clean.inputs)
    if not outcome.fault and wrote_outside(picks):
        return Outcome(outcome.ratio, WROTE_OUTSIDE)
    # Only a device runs programs in an order that varies.
    if not outcome.fault and device.type != "cpu" and not torch.equal(picks, call()):
        return Outcome(outcome.ratio, "the same call gave different picks the second time")
    return outcome


def judge(
    variant: Variant,
    picks: Tensor,
    q: Tensor,
    k_cache: Tensor,
    cu_q_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    inputs: Mapping[str, Any] | None = None,
) -> Outcome:
    """A sum's bound is twice plain PyTorch's largest error in its row, plus f32's slack."""
    arguments = q, k_cache, cu_q_lens, kv_lens, block_table
    exact, plain = (
        reference.index_sums(variant, *arguments, k_scale=k_scale, inputs=inputs, precision=dtype)
        for dtype in (torch.float64, TORCH_DTYPES[variant.dtype])
    )
    cache = Cache(variant, k_cache, torch.ones((), device=q.device), block_table, None)
    is_padding = torch.ones(len(q), dtype=torch.bool, device=q.device)
    ratio = 0.0
    for part, rounded in zip(exact, plain, strict=True):
        is_padding[part.rows] = False
        k = torch.arange(part.values.shape[1], device=q.device)
        keys = cache.gather(part.request, k, torch.float64)[0].nan_to_num()
        kinds = keys.unique(dim=0, return_inverse=True)[1] if len(k) else k
        errors = (rounded.values - part.values).nan_to_num(0.0, 0.0, 0.0).abs()
        for t, sums, margins in zip(
            part.rows.tolist(), part.values, 2 * errors + F32_SLACK * part.sizes, strict=True
        ):
            bound = float(margins.max()) if len(k) else 0.0
            own, fault = _judge_row(picks[t].long(), sums, bound, kinds)
            if fault:
                return Outcome(own, f"picks[{t}] {fault} (request {part.request})", part.request)
            ratio = max(ratio, own)
    if (picks[is_padding] != -1).any():
        return Outcome(math.inf, "a padding row has a pick other than -1")
    return Outcome(ratio)


def _judge_row(row: Tensor, sums: Tensor, bound: float, kinds: Tensor) -> tuple[float, str]:
    """The worst inversion over its bound, and what is wrong. Equal keys have equal `kinds`."""
    visible = sums > -math.inf
    count = min(int(visible.sum()), len(row))
    chosen = row[:count]
    if (chosen < 0).any() or (row[count:] != -1).any():
        return math.inf, f"has {int((row != -1).sum())} picks, expected {count} and then -1s"
    if (chosen.diff() <= 0).any():
        return math.inf, "is not in rising order"
    if count and (chosen[-1] >= len(sums) or not visible[chosen].all()):
        hidden = next(k for k in chosen.tolist() if k >= len(sums) or not visible[k])
        return math.inf, f"holds key {hidden}, which the row does not see"
    left = visible.index_fill(0, chosen, False).nonzero()[:, 0]
    if not len(left):
        return 0.0, ""

    worst, best = chosen[sums[chosen].argmin()], left[sums[left].argmax()]
    gap = float(sums[best] - sums[worst]) if sums[best] > sums[worst] else 0.0
    ratio = gap and (gap / (2 * bound) if bound else math.inf)
    if ratio > 1:
        return ratio, (
            f"holds key {worst} with the sum {sums[worst]:.7g} and not key {best} with "
            f"{sums[best]:.7g}, where each is good to {bound:.3g}"
        )
    # Only these sums can be those of a key that is left.
    rivals = chosen[sums[chosen] <= sums[best]]
    left = left[sums[left] >= sums[worst]]
    for key in rivals.flip(0)[:64].tolist():
        passed_over = left[(left < key) & (sums[left] == sums[key]) & (kinds[left] == kinds[key])]
        if len(passed_over):
            return math.inf, f"holds key {key} and not key {passed_over[0]}, which ties with it"
    return ratio, ""
