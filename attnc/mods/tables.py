"""Captured tensors, and indexing. Any other value of a mod is a small array of terms."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from attnc.mods import terms as t
from attnc.mods.terms import Term, Untraceable

Terms = NDArray[np.object_]
# A vector is written out, an element at a time.
_MOST_ELEMENTS = 256


@dataclass(frozen=True)
class Table:
    """Part of a captured tensor. Each axis has its index, or the range of those still open."""

    read: Callable[..., Term]
    # Makes an index of an axis count from 0, as torch's negative ones do not.
    place: Callable[[int, Term], Term]
    axes: tuple[Term | range, ...]
    # While an axis is whole, its size need not be written into the spec.
    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.axes if isinstance(axis, range))

    def at(self, *indices: Term | slice) -> "Table":
        axes = list(self.axes)
        still_open = (n for n, axis in enumerate(axes) if isinstance(axis, range))
        for index, n in zip(indices, still_open, strict=False):
            span: Any = axes[n]
            if isinstance(index, slice):
                axes[n] = span[index]
            elif span == range(self.sizes[n]):
                axes[n] = self.place(n, index)
            else:
                axes[n] = t.add(t.mul(from_zero(index, len(span)), span.step), span.start)
        return replace(self, axes=tuple(axes))

    def element(self, *indices: Term | int) -> Term:
        return self.read(*self.at(*map(_index, indices)).axes)


def from_zero(index: Term, size: Term | int) -> Term:
    if index.lo >= 0:
        return index
    # torch refuses an index below minus the size, so the sum cannot overflow.
    behind = t.add(replace(index, lo=max(index.lo, -(2**30)), hi=-1), size)
    if index.is_wide:
        raise t.Overflow(index.sources)
    return behind if index.hi < 0 else t.where(t.compare("<", index, 0), behind, index)


def array(value: Any) -> Terms:
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, Table):
        return np.array(t.term(value), object)
    require_small(value.shape)
    places = np.indices(value.shape, sparse=True)
    return elementwise(value.element, *(place.astype(object) for place in places))


def require_small(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise Untraceable(
            f"it works on {math.prod(shape)} elements for each pair, and {_MOST_ELEMENTS} are the "
            "most; capture a tensor of the results"
        )


def elementwise(function: Callable[..., Term], *args: Any) -> Terms:
    arrays = [array(arg) for arg in args]
    if not any(each.ndim for each in arrays):
        return np.array(function(*(each.item() for each in arrays)), object)
    require_small(np.broadcast_shapes(*(each.shape for each in arrays)))
    with np.errstate(all="ignore"):  # ranges may be infinite
        result: Terms = np.frompyfunc(function, len(arrays), 1)(*arrays)
    return result


def getitem(value: Table | Terms, key: Any) -> Table | Terms:
    key = list(key) if isinstance(key, tuple) else [key]
    rest = len(value.shape) - sum(each is not None and each is not ... for each in key)
    if rest < 0:
        raise Untraceable(f"it has too many indices for a shape of {list(value.shape)}")
    for at in [n for n, each in enumerate(key) if each is ...]:
        key[at : at + 1] = [slice(None)] * rest
    if isinstance(value, Table) and not any(each is None for each in key):
        indices: list[Any] = [each if isinstance(each, slice) else array(each) for each in key]
        if all(isinstance(each, slice) or not each.ndim for each in indices):
            return value.at(*(x if isinstance(x, slice) else _index(x.item()) for x in indices))
        if not rest and not any(isinstance(each, slice) for each in indices):
            return elementwise(value.element, *indices)
    result, axis = array(value), 0
    for each in key:
        if each is None or isinstance(each, slice):
            result, axis = result[(*[slice(None)] * axis, each)], axis + 1
        elif isinstance(each, int) and not isinstance(each, bool):
            result = np.asarray(result.take(each, axis), object)
        elif (index := array(each)).ndim:
            raise Untraceable("a vector of indices must come with an index for every other axis")
        else:
            choices = (np.asarray(x, object) for x in np.moveaxis(result, axis, 0))
            result = elementwise(partial(_choose, _index(index.item())), *choices)
    return result


def _index(value: Term | int) -> Term:
    index = t.term(value)
    if index.is_float or index.dtype in (torch.bool, torch.uint8):
        raise Untraceable(f"an index must be a signed int, and this is {index.dtype}")
    return replace(index, dtype=torch.int64, is_weak=False)


def _choose(index: Term, *choices: Term) -> Term:
    place, result = from_zero(index, len(choices)), choices[-1]
    for n in reversed(range(len(choices) - 1)):
        result = t.where(t.compare("==", place, n), choices[n], result)
    return result
