"""`k_slot` and `q_slot`: a call fills the two inputs that they read, from its own metadata."""

from typing import Any

from attnc.call.wording import is_jax_array, is_tensor, wrong
from attnc.dsl.ir import Variant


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
    fill(variant, inputs, None, counted(batch, k) * kv_len)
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


def counted(count: int, like: Any) -> Any:
    if is_tensor(like):
        import torch

        return torch.arange(count, dtype=torch.int32, device=like.device)
    return like.__array_namespace__().arange(count, dtype="int32")


def _has_axes(value: Any, count: int) -> bool:
    return (is_tensor(value) or is_jax_array(value)) and value.ndim == count
