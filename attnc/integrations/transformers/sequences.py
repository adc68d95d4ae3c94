"""Where the sequences of a row begin: for `cu_seq_lens_q`, and for the positions of a spec."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnc.call.wording import describe, wrong
from attnc.integrations.layers import both, unsupported
from attnc.integrations.transformers.masks import Mask

_TABLE = "i32[requests, _]"


def packed(
    mask: Mask, cu_q: Tensor | None, cu_k: Tensor | None, sizes: tuple[int, int, int]
) -> Mask:
    """As for FlashAttention, the offsets count through the rows of the batch, end to end."""

    def make() -> Mask:
        batch, q_len, kv_len = sizes
        if not isinstance(cu_q, Tensor) or cu_q.ndim != 1 or cu_q.is_floating_point():
            raise wrong("cu_seq_lens_q", "a vector of offsets", describe(cu_q))
        if cu_q.shape[0] < 2:
            raise wrong("cu_seq_lens_q", "at least two offsets", describe(cu_q))
        if q_len != kv_len or (cu_k is not None and cu_k.shape != cu_q.shape):
            raise unsupported("`cu_seq_lens_q` with cached keys, or another sequence's")
        if not mask.packing and "//" in " ".join([mask.seen, *mask.statements]):
            remedy = "pass `position_ids` too, with use_cache=False and no `attention_mask`"
            raise unsupported("`cu_seq_lens_q` alone in a model that attends in chunks", remedy)
        if cu_k is not None and cu_k is not cu_q:
            torch._assert_async((cu_k == cu_q).all(), "`cu_seq_lens_k` is not `cu_seq_lens_q`")
        tokens = torch.arange(batch * q_len, dtype=cu_q.dtype, device=cu_q.device)
        numbers = torch.searchsorted(cu_q.contiguous(), tokens, right=True, out_int32=True)
        _require_cover(cu_q, mask.given.get("attention_mask"), batch, q_len)
        new = mask.but()
        new.add("sequence", _TABLE, numbers.view(batch, q_len))
        new.not_padding = both(new.not_padding, "sequence[r, q] == sequence[r, k]")
        new.packing = "sequence"
        return new

    return _once(mask, "packed", cu_q, make)


def placed(mask: Mask) -> Mask:
    """With the input `origin`, if a sequence may begin after its row does. A spec that ignores the
    model's mask still sees only the keys of its own sequence.
    """

    def make() -> Mask:
        new, padding = mask.but(), mask.given.get("attention_mask")
        if mask.q != "q":
            new.not_padding = both(mask.not_padding, f"{mask.k} < kv_len + q_shift[0]")
        if name := mask.packing:
            numbers = mask.inputs[name]
            is_first = numbers != numbers.roll(1, 1)
            places = torch.arange(numbers.shape[1], device=numbers.device)
            origin = (places * is_first).cummax(1).values
            if padding is not None:
                origin = _next_kept(padding.to(origin.device), origin)
            new.add("origin", _TABLE, origin.int())
            if name != "sequence":
                new.not_padding = both(new.not_padding, f"{name}[r, q] == {name}[r, k]")
        elif padding is not None:
            new.add(
                "origin",
                "i32[requests]",
                _first_kept(padding).expand(mask.given["batch_size"]).int(),
            )
        return new

    return _once(mask, "placed", None, make)


def origin_in(mask: Mask) -> str:
    if "origin" not in mask.inputs:
        return ""
    return "origin[r, q]" if mask.packing else "origin[r]"


def _require_cover(offsets: Tensor, padding: Tensor | None, batch: int, length: int) -> None:
    """Offsets that skip padding, or count through one row, would cut the others at wrong places.

    What follows the last offset is one more sequence, so it must be padding, or end the last row.
    """
    end = offsets[-1]
    fits = (offsets[0] == 0) & (offsets.diff() >= 0).all() & (end <= batch * length)
    if padding is None:
        fits = fits & (end > (batch - 1) * length)
    else:
        kept = padding[:, :length].expand(batch, -1).flatten().to(offsets.device)
        fits = fits & ((kept == 0) | (torch.arange(kept.shape[0], device=kept.device) < end)).all()
    message = "`cu_seq_lens_q` must rise from 0, and count through every row, padding included"
    torch._assert_async(fits, message)


def _next_kept(padding: Tensor, places: Tensor) -> Tensor:
    """Each place, moved on past the padding that it points at."""
    length = places.shape[1]
    every = torch.arange(length, device=places.device)
    following = every.where(padding[:, :length].bool(), length).flip(1).cummin(1).values.flip(1)
    return following.expand_as(places).gather(1, places)


def _first_kept(padding: Tensor) -> Tensor:
    return (padding.cumsum(1) == 0).sum(1)


def _once(mask: Mask, name: str, source: Any, make: Callable[[], Mask]) -> Mask:
    """For all the layers of a forward pass. A compiler finds what they share by itself."""
    if torch.compiler.is_dynamo_compiling():
        return make()
    if name not in mask.shared or mask.shared[name][0] is not source:
        mask.shared[name] = source, make()
    made: Mask = mask.shared[name][1]
    return made
