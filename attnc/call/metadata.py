"""`check=True`: the checks that read the metadata's values, and so wait for the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.call.arrays import Arrays
from attnc.call.wording import wrong
from attnc.dsl.ir import Variant
from attnc.dsl.overruns import overruns

Ints = NDArray[np.int64]


def check_metadata(
    variant: Variant,
    arrays: Arrays,
    tokens: int,
    cache_size: int,
    cu_q_lens: Any,
    kv_lens: Any,
    block_table: Any,
    kv_starts: Any,
    key_range: Any,
    max_q_len: int | None,
    inputs: Mapping[str, Any],
) -> None:
    """`cache_size` counts pages, or the rows of an unpaged cache."""

    def read(name: str, value: Any) -> Ints:
        return arrays.read(name, value).astype(np.int64)

    ends, lengths = read("cu_q_lens", cu_q_lens), read("kv_lens", kv_lens)
    _check_rows(ends, tokens, max_q_len)
    if (r := _first(lengths < 0)) is not None:
        raise wrong("kv_lens", "lengths of at least 0", f"kv_lens[{r}] = {lengths[r]}")

    # Only keys in [start, stop) of a request that has rows need to exist.
    start, stop = np.zeros_like(lengths), lengths
    if key_range is not None:
        ranges = read("key_range", key_range)
        start, stop = ranges[:, 0].clip(min=0), np.minimum(stop, ranges[:, 1])
    live = (np.diff(ends) > 0) & (start < stop)

    if kv_starts is not None:
        first = read("kv_starts", kv_starts)
        end = first + stop
        if (r := _first(live & ((first < 0) | (end > cache_size)))) is not None:
            raise wrong(
                "kv_starts",
                f"keys within the {cache_size} rows of `k_cache`",
                f"rows {first[r]} to {end[r] - 1}, with kv_lens[{r}] = {lengths[r]}",
            )
    else:
        spans = ends, lengths, start, stop, live
        _check_table(variant, arrays, read("block_table", block_table), cache_size, spans, inputs)

    for declared in (each for each in variant.read_inputs if each not in variant.slot_sources):
        if found := overruns(variant, declared):
            shape = inputs[declared.name].shape
            shortest = min(shape[axis] for _, axis in found.sizes.values())
            for r in np.flatnonzero(live & (lengths > shortest)).tolist():
                tensors = _for_reference(arrays, inputs)
                from attnc.dsl.reference.batch import Request

                row, past, *keys = map(int, (ends[r], ends[r + 1], lengths[r], start[r], stop[r]))
                request = Request(r, row, past - row, keys[0], keys[1], keys[2], has_sink=True)
                if request.overruns(variant, tensors, declared):
                    got = f"shape {list(shape)}, with kv_lens[{r}] = {lengths[r]}"
                    remedy = "pad it, or guard the read in the spec"
                    raise wrong(declared.name, "an element for each position", got, remedy)


def _check_table(
    variant: Variant,
    arrays: Arrays,
    block_table: Ints,
    cache_size: int,
    spans: tuple[NDArray[Any], ...],
    inputs: Mapping[str, Any],
) -> None:
    ends, lengths, start, stop, live = spans
    page, width = variant.page, block_table.shape[1]
    if (r := _first(live & (stop > width * page))) is not None:
        raise wrong(
            "kv_lens",
            f"at most {width * page} keys, as `block_table` has {width} columns of {page}",
            f"kv_lens[{r}] = {lengths[r]}",
        )
    column_start = np.arange(width) * page
    absent = (block_table < 0) | (block_table >= cache_size)
    absent &= live[:, None] & (column_start < stop[:, None])
    for r in np.flatnonzero(absent.any(1)).tolist():
        keys = np.arange(start[r], stop[r], dtype=np.int64)
        keys = keys[absent[r, keys // page]]
        rows = range(int(ends[r]), int(ends[r + 1]))
        key = _a_seen_key(variant, arrays, r, rows, int(lengths[r]), keys, inputs)
        if key is not None:
            raise wrong(
                "block_table",
                f"one of the cache's {cache_size} pages wherever a query sees a key",
                f"block_table[{r}, {key // page}] = {block_table[r, key // page]} for key {key}",
            )


def check_slots(slots: NDArray[Any], capacity: int) -> None:
    if (at := _first((slots < -1) | (slots >= capacity))) is not None:
        expected = f"slots below the cache's {capacity}, or -1 for none"
        raise wrong("slots", expected, f"slots[{at}] = {slots[at]}")
    used, counts = np.unique(slots[slots >= 0], return_counts=True)
    if (at := _first(counts > 1)) is not None:
        first, second = np.flatnonzero(slots == used[at])[:2]
        raise wrong("slots", "each slot once", f"slots[{first}] = slots[{second}] = {used[at]}")


def _check_rows(ends: Ints, tokens: int, max_q_len: int | None) -> None:
    q_lens = np.diff(ends)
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
    variant: Variant,
    arrays: Arrays,
    r: int,
    rows: range,
    kv_len: int,
    keys: Ints,
    inputs: Mapping[str, Any],
) -> int | None:
    if not len(keys):
        return None
    candidates = arrays.for_reference("block_table", keys)
    tensors = _for_reference(arrays, inputs)
    import torch

    from attnc.call.visibility import sights

    for k, seen in sights(variant, r, rows, kv_len, candidates, tensors):
        if variant.keys is not None:
            seen = seen & torch.isin(k, candidates)
        if seen.any():
            return int(k.masked_select(seen).min())
    return None


def _for_reference(arrays: Arrays, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Only the checks that evaluate the mask need torch."""
    return {
        name: value if isinstance(value, int | float) else arrays.for_reference(name, value)
        for name, value in inputs.items()
    }


def _first(where: NDArray[np.bool_]) -> int | None:
    return int(where.argmax()) if where.any() else None
