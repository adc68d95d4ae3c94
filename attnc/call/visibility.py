"""What a mask shows to the rows of a request, by the reference interpreter."""

from collections.abc import Mapping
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
    return reference.visible(
        variant,
        r=r,
        t=t[:, None, None],
        q=(t - rows.stop + kv_len)[:, None, None],
        h=torch.arange(heads, device=t.device)[:, None],
        k=k,
        q_len=len(rows),
        kv_len=kv_len,
        inputs=inputs,
    )


def a_seen_key(
    variant: Variant, r: int, rows: range, kv_len: int, keys: Tensor, inputs: Mapping[str, Any]
) -> int | None:
    """One of `keys` that some row of the request sees, if there is any."""
    device = keys.device
    picks = None if variant.keys is None else inputs[variant.keys.name]
    width = len(keys) if picks is None else picks.shape[-1] * variant.key_block
    step = max(1, _CHUNK // max(1, width * variant.heads))
    for first in rows[::step]:
        t = torch.arange(first, min(first + step, rows.stop), device=device)
        k = keys[None, None, :] if picks is None else reference.listed_keys(variant, picks[t])
        if variant.keys_by_head:
            k = k.repeat_interleave(variant.group, 1)
        seen = shown(variant, r, rows, kv_len, t, k, inputs)
        if picks is not None:
            seen = seen & torch.isin(k, keys)
        seen, k = torch.broadcast_tensors(seen, k)
        if seen.any():
            return int(k[seen].min())
    return None
