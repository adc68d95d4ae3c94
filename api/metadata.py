"""`check=True`: the checks that read the metadata's values, and so wait for the device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attnc.arguments import wrong
from attnc.dsl import reference
from attnc.dsl.ir import Builtin, Variant, walk

# Pairs of a row and a key, times heads, that are tested at once.
_CHUNK = 1 << 24


def check_metadata(
    variant: Variant,
    *,
    tokens: int,
    cache_size: int,
    cu_q_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor | None,
    kv_starts: Tensor | None,
    key_range: Tensor | None,
    max_q_len: int | None,
    inputs: Mapping[str, Any],
) -> None:
    """`cache_size` counts pages, or the rows of an unpaged cache."""
    _check_rows(cu_q_lens, tokens, max_q_len)
    lengths = kv_lens.long()
    if (r := _first(lengths < 0)) is not None:
        raise wrong("kv_lens", "lengths of at least 0", f"kv_lens[{r}] = {lengths[r]}")

    # Only keys in [start, stop) of a request that has rows need to exist.
    start, stop = torch.zeros_like(lengths), lengths
    if key_range is not None:
        start, stop = key_range[:, 0].long().clamp(min=0), stop.minimum(key_range[:, 1])
    live = (cu_q_lens.diff() > 0) & (start < stop)

    if kv_starts is not None:
        first, end = kv_starts, kv_starts + stop
        if (r := _first(live & ((first < 0) | (end > cache_size)))) is not None:
            raise wrong(
                "kv_starts",
                f"keys within the {cache_size} rows of `k_cache`",
                f"rows {first[r]} to {end[r] - 1}, with kv_lens[{r}] = {lengths[r]}",
            )
        return

    assert block_table is not None
    page, width = variant.page, block_table.shape[1]
    if (r := _first(live & (stop > width * page))) is not None:
        raise wrong(
            "kv_lens",
            f"at most {width * page} keys, as `block_table` has {width} columns of {page}",
            f"kv_lens[{r}] = {lengths[r]}",
        )
    column_start = torch.arange(width, device=lengths.device) * page
    absent = (block_table < 0) | (block_table >= cache_size)
    absent &= live[:, None] & (column_start < stop[:, None])
    for r in absent.any(1).nonzero()[:, 0].tolist():
        keys = torch.arange(int(start[r]), int(stop[r]), device=lengths.device)
        keys = keys[absent[r, keys // page]]
        rows = range(int(cu_q_lens[r]), int(cu_q_lens[r + 1]))
        key = _a_seen_key(variant, r, rows, int(lengths[r]), keys, inputs)
        if key is not None:
            raise wrong(
                "block_table",
                f"one of the cache's {cache_size} pages wherever a query sees a key",
                f"block_table[{r}, {key // page}] = {block_table[r, key // page]} for key {key}",
            )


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
    by_head = any(isinstance(e, Builtin) and e.name in ("h", "g") for e in walk(variant.mask))
    return reference.visible(
        variant,
        r=r,
        t=t[:, None, None],
        q=(t - rows.stop + kv_len)[:, None, None],
        h=torch.arange(variant.heads if by_head else 1, device=t.device)[:, None],
        k=k,
        q_len=len(rows),
        kv_len=kv_len,
        inputs=inputs,
    )


def _check_rows(cu_q_lens: Tensor, tokens: int, max_q_len: int | None) -> None:
    ends = cu_q_lens.long()
    q_lens = ends.diff()
    if ends[0] != 0:
        raise wrong("cu_q_lens", "a first entry of 0", f"{ends[0]}")
    if (r := _first(q_lens < 0)) is not None:
        got = f"cu_q_lens[{r}] = {ends[r]} and then {ends[r + 1]}"
        raise wrong("cu_q_lens", "entries that never decrease", got)
    if ends[-1] > tokens:
        raise wrong("cu_q_lens", f"a last entry of at most tokens={tokens}", f"{ends[-1]}")
    if max_q_len is not None and (r := _first(q_lens > max_q_len)) is not None:
        raise wrong("max_q_len", f"at least {q_lens[r]}, the rows of request {r}", str(max_q_len))


def _a_seen_key(
    variant: Variant, r: int, rows: range, kv_len: int, keys: Tensor, inputs: Mapping[str, Any]
) -> int | None:
    """One of `keys` that some row of the request sees, if there is any."""
    device = keys.device
    picks = None if variant.keys is None else inputs[variant.keys.name]
    width = len(keys) if picks is None else picks.shape[1]
    step = max(1, _CHUNK // max(1, width * variant.heads))
    for first in rows[::step]:
        t = torch.arange(first, min(first + step, rows.stop), device=device)
        k = keys[None, None, :] if picks is None else picks[t, None, :].long()
        seen = shown(variant, r, rows, kv_len, t, k, inputs)
        if picks is not None:
            seen = seen & torch.isin(k, keys)
        seen, k = torch.broadcast_tensors(seen, k)
        if seen.any():
            return int(k[seen].min())
    return None


def _first(where: Tensor) -> int | None:
    return int(where.nonzero()[0, 0]) if where.any() else None
