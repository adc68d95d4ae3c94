"""Checks of `append`, `merge_states` and `to_slots` at a variant's sizes."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from attnc.call.op import Op, merge_states, to_slots
from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.dsl import reference
from attnc.dsl.ir import Variant
from attnc.targets.base import Target
from attnc.verify import layouts
from attnc.verify.attention import WROTE_OUTSIDE, Outcome, poisoned_allocations
from attnc.verify.layouts import bits, place, poison
from attnc.verify.tolerance import compare_lse, compare_out

# Ties, subnormals and overflows of e4m3.
_AWKWARD = (272.0, 304.0, 448.0, 464.0, -1000.0, 2.0**-10, 3 * 2.0**-10, -0.0)


def check_append(op: Op, seed: int, device: torch.device, gap: int = 0) -> Outcome:
    """With a `gap` in MiB ahead of the cache, one call of many tokens."""
    variant = op.variant
    random = torch.Generator().manual_seed(seed)
    dtype = TORCH_DTYPES[variant.dtype]
    widths = [variant.head_dim] if variant.latent else [variant.head_dim, variant.value_dim]
    count = 4 + (260 // variant.kv_heads if gap else 0)
    pages = 2 + 2 * count // variant.page
    size = pages * variant.page
    by_head = (0.25 + torch.rand(2, variant.kv_heads, generator=random)).to(device)
    settings: list[tuple[str, torch.dtype, dict[str, Any]]] = [
        ("dense", torch.int64, {}),
        ("strided", torch.int32, {"k_scale": by_head[0], "v_scale": by_head[1]}),
        ("unaligned", torch.int32, {"k_scale": 0.375, "v_scale": 3.0}),
    ]

    def placed(caches: Iterable[Tensor | None], layout: str, start: int = 0) -> list[Any]:
        return layouts.place_caches(
            variant, [x if x is None else x[start:] for x in caches], layout
        )

    for layout, slot_dtype, scales in settings[:1] if gap else settings:
        inside = (torch.randperm(size - 2, generator=random)[:count] + 1).tolist()
        slots = torch.tensor([-1, *inside, size, -5, size + 7], dtype=slot_dtype)
        if slot_dtype is torch.int64:
            # Outside the cache, though its low half is not.
            slots[-1], slots[1], slots[2] = 2**32 + inside[0], 0, size - 1
        slots = place(slots.to(device), layout, channels=False)
        new: list[Any] = [None, None]
        old: list[Any] = [None, None]
        for index, width in enumerate(widths):
            rows = 3 * torch.randn(len(slots) + 2, variant.kv_heads, width, generator=random)
            rows[3, :, : len(_AWKWARD)] = torch.tensor(_AWKWARD[:width])
            if variant.formats:
                rows[4] *= 1e-6  # under the least magnitude that sets a scale
                rows[1, -1], rows[2, 0, -1] = 0.0, -torch.finfo(dtype).max / 4
            rows[0] = rows[len(slots) :] = math.nan
            new[index] = place(rows.to(device, dtype), layout)
            held = torch.randn(pages, variant.page, variant.kv_heads, width, generator=random)
            old[index] = held.to(device)
        caches = layouts.stored(variant, old[0], old[1])
        got, expected = placed(caches, layout), placed(caches, layout)
        if gap:
            skipped, (k_cache, v_cache) = layouts.after_gap(got, gap)
            moved = slots.where(slots < 0, slots + skipped * variant.page)
            op.append(new[0], new[1], k_cache, v_cache, moved, **scales)
            got = placed((k_cache, v_cache), layout, skipped)
        else:
            op.append(new[0], new[1], got[0], got[1], slots, **scales)
        reference.append(variant, new[0], new[1], expected[0], expected[1], slots, **scales)
        for name, a, b in zip(("k_cache", "v_cache"), got, expected, strict=True):
            if a is not None and not torch.equal(bits(layouts.whole(a)), bits(layouts.whole(b))):
                setting = f"{layout} views, slots {slots.tolist()[:8]}, scales {scales or 'none'}"
                return Outcome(math.inf, f"{_difference(name, a, b)} ({setting})")
    return Outcome()


def check_merge_states(
    target: Target, variant: Variant, seed: int, device: torch.device
) -> Outcome:
    random = torch.Generator().manual_seed(seed)

    def check(tokens: int, heads: int, in_place: bool) -> Outcome:
        dtype = TORCH_DTYPES[variant.dtype]
        outs = torch.randn(2, tokens, heads, variant.value_dim, generator=random).to(device, dtype)
        lses = 3 * torch.randn(2, heads, tokens, generator=random).to(device)
        # Every pairing of empty parts, and parts too far apart for an exp without the maximum.
        lses[0, :, 0] = lses[0, :, 2] = lses[1, :, 2] = -math.inf
        lses[1, :, 1] = lses[0, :, 3] = lses[1, :, 3] = math.inf
        lses[0, :, 4] += 200
        outs[lses.isinf().transpose(1, 2)] = math.nan
        exact = reference.merge_states(outs[0], lses[0], outs[1], lses[1])
        # Plain PyTorch merges in f32 too, so its error is the output's rounding.
        plain = exact[0].to(dtype), exact[1].float()

        out_a, lse_a = place(outs[0], "strided"), place(lses[0], "strided", channels=False)
        out_b, lse_b = place(outs[1], "unaligned"), place(lses[1], "dense", channels=False)
        out, lse_out = (out_a, lse_b) if in_place else (poison(place(outs[0], "dense")), None)
        with poisoned_allocations():
            out, lse = merge_states(out_a, lse_a, out_b, lse_b, target, out=out, lse_out=lse_out)
        both = compare_out(out, exact[0], plain[0]), compare_lse(lse, exact[1], plain[1])
        worst = max(both, key=lambda each: each.ratio)
        if not worst.passed:
            return Outcome(worst.ratio, f"{worst}{' (in place)' if in_place else ''}")
        return Outcome(worst.ratio, WROTE_OUTSIDE if layouts.wrote_outside(out) else "")

    outcomes = check(7, variant.heads, False), check(135, min(variant.heads, 2), True)
    return max(outcomes, key=lambda outcome: (bool(outcome.fault), outcome.ratio))


def check_to_slots(target: Target, variant: Variant, seed: int, device: torch.device) -> Outcome:
    random = torch.Generator().manual_seed(seed)
    page = variant.page
    # Many rows and requests; then long lists, and a wide table.
    for layout, rows, count, requests, columns in (
        ("dense", 35, 20, 1100, 5),
        ("strided", 6, 2100, 3, 9000),
    ):
        table = torch.randint((1 << 31) // page, (requests, columns), generator=random)
        table[1, 2] = -1
        picks = torch.randint(-2, columns * page + 2, (rows, count), generator=random)
        picks[:, :4] = torch.tensor([-1, 2 * page, columns * page - 1, columns * page])
        request_of_row = torch.randint(requests, (rows,), generator=random)
        request_of_row[:6] = torch.tensor([0, requests - 1, 1, -1, requests, 1])
        a, b, c = (
            place(x.to(device, torch.int32), layout, channels=False)
            for x in (picks, request_of_row, table)
        )
        with poisoned_allocations():
            got = to_slots(a, b, c, page, target)
        expected = reference.to_slots(a, b, c, page)
        if not torch.equal(got, expected):
            return Outcome(math.inf, f"{_difference('slots', got, expected)} ({layout} views)")
    return Outcome()


def _difference(name: str, got: Tensor, expected: Tensor) -> str:
    places = (bits(got) != bits(expected)).nonzero()
    if not len(places):
        return f"the call wrote to memory next to `{name}`"
    at = tuple(places[0].tolist())
    return f"{name}{list(at)} is {got[at].item()}, expected exactly {expected[at].item()}"
