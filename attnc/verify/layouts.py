"""Tensors laid out as engines lay them out, with poison wherever a kernel must not go."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import DType, Variant
from attnc.dsl.reference import append, formats, unfused

_POISON = {torch.bool: True, torch.uint8: 0xFF, torch.int32: 1 << 30, torch.int64: 1 << 30}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORDS = {1: torch.uint8, 2: torch.float16, 4: torch.float32}
# Elements on both sides of every view; a multiple of 16, which keeps the view aligned.
_GUARD = 64


def bits(x: Tensor) -> Tensor:
    """For exact comparison, and for the indexing that fp8 tensors lack."""
    return x.view(_BITS[x.element_size()])


def poison(x: Tensor, where: Tensor | None = None) -> Tensor:
    """Fill with NaN, or with an int that is out of every range; `where` indexes from the left."""
    value = bits(torch.tensor([_POISON.get(x.dtype, math.nan)]).to(x.dtype)).item()
    if where is None:
        bits(x).fill_(value)
    else:
        bits(x).masked_fill_(where.reshape(where.shape + (1,) * (x.dim() - where.dim())), value)
    return x


def place(x: Tensor, layout: str, *, channels: bool = True) -> Tensor:
    """A copy of `x` as a view into a poisoned buffer. With `channels` the last stride stays 1.

    strided: the two dimensions before the channels change places in memory, and rows have gaps.
    unaligned: the start and the rows are off by one element.
    """
    order = list(range(x.dim()))
    if layout == "strided" and x.dim() >= 2 + channels:
        last = x.dim() - 1 - channels
        order[last - 1], order[last] = order[last], order[last - 1]
    strides = [0] * x.dim()
    extent = 2 if layout == "strided" and not channels else 1
    for depth, axis in enumerate(reversed(order)):
        strides[axis] = extent
        extent *= max(x.shape[axis], 1)
        if depth == 0:
            extent += {"dense": 0, "strided": 16, "unaligned": 1}[layout]
    buffer = poison(torch.empty(extent + 2 * _GUARD, dtype=x.dtype, device=x.device))
    view = buffer.as_strided(x.shape, strides, _GUARD + (layout == "unaligned"))
    bits(view).copy_(bits(x))
    return view


def place_cache(variant: Variant, cache: Tensor, layout: str, which: str = "k") -> Tensor:
    """As `place`. The two axes that number a fused cache's rows move as one.

    A cache of bytes moves by as many as its format's elements need, and planar pages stay whole.
    """
    if (format := variant.formats.get(which)) and not format.plain:
        rows = cache.flatten(cache.dim() - 3) if format.is_planar else cache
        words = place(rows.view(_WORDS[format.alignment]), layout)
        return words.view(torch.uint8).view(cache.shape)
    if not variant.fused:
        return place(cache, layout)
    return place(cache.flatten(-3, -2), layout).view(cache.shape)


def place_caches(variant: Variant, caches: Sequence[Tensor | None], layout: str) -> list[Any]:
    pairs = zip(caches, "kv", strict=True)
    return [x if x is None else place_cache(variant, x, layout, which) for x, which in pairs]


def poison_slots(variant: Variant, cache: Tensor, which: str, slots: Tensor) -> None:
    """`slots` is a mask of the cache's first axes."""
    format = variant.formats.get(which)
    if not (format and format.is_planar):
        poison(cache, slots)
        return
    pages = cache if cache.dim() == 4 else formats.as_pages(format, cache)
    for plane in formats.planes(format, pages):
        poison(plane, slots.view(pages.shape[:2]))


def after_gap(
    caches: Sequence[Tensor | None], mebibytes: int, multiple: int = 1
) -> tuple[int, list[Tensor | None]]:
    """How many pages fill that memory, and copies of placed caches with those ahead of their own.

    Nothing touches the gap, so on the CPU it takes addresses and no memory.
    """
    pages = -(-(mebibytes << 20) // max(x.stride(0) * x.itemsize for x in caches if x is not None))
    pages += -pages % multiple

    def moved(cache: Tensor) -> Tensor:
        own, start = whole(cache), pages * cache.stride(0)
        try:
            # In torch's deterministic mode, `empty` would fill it.
            memory = torch.UntypedStorage((start + len(own)) * own.itemsize, device=own.device)
        except RuntimeError:
            raise TargetError(f"there is no room for a cache of {mebibytes} MiB") from None
        buffer = own.new_empty(0).set_(memory)
        bits(buffer[start:]).copy_(bits(own))
        shape = pages + len(cache), *cache.shape[1:]
        return buffer.as_strided(shape, cache.stride(), cache.storage_offset())

    return pages, [x if x is None else moved(x) for x in caches]


def stored(variant: Variant, k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Real keys and values, f32[..., kv_heads, dim], as the variant's caches."""
    if isinstance(variant.kv_dtype, DType):
        dtype = TORCH_DTYPES[variant.kv_dtype]
        return pack(variant, k.to(dtype), None if v is None else v.to(dtype))
    caches: list[Any] = [None, None]
    for at, (which, format) in enumerate(variant.formats.items()):
        shape = *k.shape[:-1], variant.shape_of(which)[-1]
        caches[at] = k.new_empty(shape, dtype=getattr(torch, format.element))
    slots = torch.arange(math.prod(k.shape[:-2]), device=k.device)
    append(
        variant, k.flatten(0, -3), v if v is None else v.flatten(0, -3), caches[0], caches[1], slots
    )
    return caches[0], caches[1]


def pack(variant: Variant, k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Keys and values [..., kv_heads, dim] as the variant's caches, with poison for padding."""
    if not variant.fused:
        return k, v
    cache = poison(k.new_empty((*k.shape[:-2], *variant.cache_shape[1:])))
    for view, x in zip(unfused(variant, cache, None), (k, v), strict=True):
        assert view is not None and x is not None
        bits(view).copy_(bits(x))
    return cache, None


def whole(view: Tensor) -> Tensor:
    """The buffer behind a placed view."""
    return view.as_strided((view.untyped_storage().nbytes() // view.element_size(),), (1,), 0)


def wrote_outside(view: Tensor) -> bool:
    """Whether anything but the view's own elements has changed since `place`."""
    rest = whole(view).clone()
    poison(rest.as_strided(view.shape, view.stride(), view.storage_offset()))
    return not torch.equal(bits(rest), bits(poison(torch.empty_like(rest))))
