"""Whether a tensor that a kernel writes shares memory with itself or with another argument."""

from __future__ import annotations

from functools import lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from attnc.call.wording import wrong

if TYPE_CHECKING:
    from torch import Tensor

# Shape, strides in elements, and bytes an element.
_Layout = tuple[tuple[int, ...], tuple[int, ...], int]


def writable(name: str, value: Tensor) -> None:
    """No two elements may have one address, as they do after `expand`."""
    if not value.is_contiguous() and _may_repeat(value.shape, value.stride()):
        raise wrong(
            name,
            "a tensor whose elements do not overlap",
            f"shape {list(value.shape)} with strides {list(value.stride())}",
        )


def apart(name: str, value: Tensor, *others: tuple[str, Any]) -> None:
    """Slices of one buffer may interleave, as the parts of a fused QKV do, but share no byte."""
    storage = value.untyped_storage()
    for other_name, other in others:
        if (
            hasattr(other, "untyped_storage")
            and other.untyped_storage() is storage
            and _share(other.data_ptr() - value.data_ptr(), _layout(value), _layout(other))
        ):
            raise wrong(name, "memory of its own", f"a tensor that overlaps `{other_name}`")


def same_view(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.data_ptr() == b.data_ptr() and _layout(a) == _layout(b))


def _layout(value: Tensor) -> _Layout:
    return value.shape, value.stride(), value.element_size()


@lru_cache(maxsize=256)
def _may_repeat(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    extent = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


@lru_cache(maxsize=256)
def _share(distance: int, a: _Layout, b: _Layout) -> bool:
    origin = 1 << 60
    return bool(np.shares_memory(_phantom(origin, a), _phantom(origin + distance, b)))


def _phantom(address: int, layout: _Layout) -> Any:
    """An array for NumPy's exact overlap solver. It has no memory, and must never be read."""
    shape, strides, size = layout
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": tuple(shape),
        "strides": tuple(stride * size for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
