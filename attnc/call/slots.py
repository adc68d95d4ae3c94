"""`k_slot` and `q_slot`: a call fills the two inputs that they read, from its own metadata."""

from typing import Any

from attnc.call.adapt import arrays_of
from attnc.call.checks import Checks
from attnc.call.narrowing import spoiled_lengths
from attnc.call.wording import is_jax_array, is_tensor, wrong
from attnc.dsl.ir import Read, Variant, mentions, walk


def fill(variant: Variant, inputs: dict[str, Any], block_table: Any, kv_starts: Any) -> None:
    """Metadata that is wrong is left to the call's checks."""
    is_unpaged = block_table is None
    table = kv_starts[:, None] if is_unpaged and _has_axes(kv_starts, 1) else block_table
    inputs.update(variant.slot_values(table, is_unpaged))


def fill_dense(variant: Variant, inputs: dict[str, Any], k: Any) -> None:
    """A key's slot is its row in `k.transpose(1, 2).flatten(0, 1)`."""
    if not _has_axes(k, 4):
        return
    batch, _, kv_len, _ = k.shape
    fill(variant, inputs, None, _counted(batch, k) * kv_len)
    require_room(variant, inputs, batch * kv_len)


def fill_paged(
    variant: Variant, inputs: dict[str, Any], k_cache: Any, block_table: Any, kv_starts: Any
) -> None:
    fill(variant, inputs, block_table, kv_starts)
    if getattr(k_cache, "ndim", 0):
        require_room(variant, inputs, len(k_cache) * (1 if block_table is None else variant.page))


def require_room(variant: Variant, inputs: dict[str, Any], slots: int) -> None:
    for declared in variant.read_inputs:
        value: Any = inputs.get(declared.name)
        for axis in declared.by_slot if _has_axes(value, len(declared.dims)) else ():
            if value.shape[axis] < slots:
                expected = f"an element for each of the cache's {slots} slots along axis {axis}"
                raise wrong(declared.name, expected, f"shape {list(value.shape)}")


def reads_q_slot(variant: Variant) -> bool:
    reads = (node for node in walk(*variant.expressions) if isinstance(node, Read))
    indices = (i for read in reads if read.input in variant.slot_sources for i in read.indices)
    return any(mentions(index, "q") for index in indices)


def lengths_with_own_pages(
    checks: Checks, k_cache: Any, batch: tuple[Any, Any, Any], key_range: Any, check: object
) -> Any:
    """`kv_lens`, but -1, which gives NaN, for a request that has a new token in no page.

    Kernels only notice a missing page whose keys they read, and a range may leave those out.
    """
    cu_q_lens, kv_lens, table = batch
    if not getattr(k_cache, "ndim", 0):
        return kv_lens  # the call's checks refuse it
    pages = len(k_cache)
    arrays, page = arrays_of("cu_q_lens", cu_q_lens), checks.variant.page
    checks.table(table, checks.batch(cu_q_lens, kv_lens, key_range, arrays), arrays)
    q_lens, (start, stop) = cu_q_lens[1:] - cu_q_lens[:-1], key_range.T
    is_live = (q_lens > 0) & (start < stop) & (start < kv_lens) & (stop > 0)
    first, last = (kv_lens - q_lens) // page, (kv_lens - 1) // page
    column = _counted(table.shape[1], table)
    is_own = is_live[:, None] & (first[:, None] <= column) & (column <= last[:, None])
    absent = is_own & ((table < 0) | (table >= pages))
    if check is True and (found := arrays.read("block_table", absent)).any():
        r, at = (int(axis[0]) for axis in found.nonzero())
        expected = f"one of the cache's {pages} pages for each new token, as the spec reads q_slot"
        got = f"block_table[{r}, {at}] = {int(table[r, at])}"
        raise wrong("block_table", expected, got, "or pass the query's values in `[tokens]`")
    return spoiled_lengths(kv_lens, absent.any(1))


def _counted(count: int, like: Any) -> Any:
    if is_tensor(like):
        import torch

        return torch.arange(count, dtype=torch.int32, device=like.device)
    return like.__array_namespace__().arange(count, dtype="int32")


def _has_axes(value: Any, count: int) -> bool:
    return (is_tensor(value) or is_jax_array(value)) and value.ndim == count
