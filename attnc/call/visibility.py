"""What a mask shows to the rows of a request, by the reference interpreter."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from attnc.dsl import reference
from attnc.dsl.ir import Variant

# Pairs of a row and a key, times heads, that are tested at once.
_CHUNK = 1 << 24


def shown(
    variant: Variant,
    r: int,
    rows: range,
    kv_len: int,
    t: Tensor,
    k: Tensor,
    inputs: Mapping[str, Any],
) -> Tensor:
    """The mask as bool[len(t), heads, keys] for some of the `rows` of request `r`. Where it treats
    all heads alike, one stands for them.
    """
    heads = variant.heads if variant.mask_reads_head else 1
    t, h = t[:, None, None], torch.arange(heads, device=t.device)[:, None]
    request = {"r": r, "q_len": len(rows), "kv_len": kv_len}
    q = t - rows.stop + kv_len
    return reference.visible(variant, **request, t=t, q=q, h=h, k=k, inputs=inputs)


def sights(
    variant: Variant, r: int, rows: range, kv_len: int, keys: Tensor, inputs: Mapping[str, Any]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For a few rows at a time: `keys`, or else each row's own list, and what is `shown` of it."""
    picks = None if variant.keys is None else inputs[variant.keys.name]
    width = len(keys) if picks is None else picks.shape[-1] * variant.key_block
    heads = variant.heads if variant.keys_by_head or variant.mask_reads_head else 1
    step = max(1, _CHUNK // max(1, width * heads))
    for first in rows[::step]:
        t = torch.arange(first, min(first + step, rows.stop), device=keys.device)
        k = keys if picks is None else reference.listed_keys(variant, picks[t])
        if variant.keys_by_head:
            k = k.repeat_interleave(variant.group, 1)
        yield k, shown(variant, r, rows, kv_len, t, k, inputs)
