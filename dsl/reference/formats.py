"""What a cache format means: reading rows from its bytes, and writing them."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from attnc.dsl.elements import Element
from attnc.dsl.ir import Expr, Extreme, Format, Input, Part, Read
from attnc.dsl.reference.expressions import Evaluator

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_WORDS = {16: torch.int16, 32: torch.int32}


def as_pages(format: Format | None, rows: Tensor) -> Tensor:
    """An unpaged cache with a page axis. A page is one token, unless the format is planar."""
    if format and format.is_planar:
        page = format.page_rows // rows.shape[1]
        return rows.view(len(rows) // page, page, *rows.shape[1:])
    return rows.unsqueeze(1)


def planes(format: Format, cache: Tensor) -> list[Tensor]:
    """Views of a cache's bytes, each [pages, page, kv_heads, a row's bytes in that plane]."""
    cache = cache.view(torch.uint8)
    if not format.is_planar:
        return [cache]
    rows = math.prod(cache.shape[1:3])
    pages = cache.view(len(cache), rows * format.row_bytes)
    shares = torch.split(pages, [rows * size for size in format.planes], 1)
    return [x.view(*cache.shape[:3], size) for x, size in zip(shares, format.planes, strict=True)]


def read(format: Format, cache: Tensor, pages: Tensor, offsets: Tensor) -> Tensor:
    """The rows at those places of a paged cache: float64 [tokens, kv_heads, dim]."""
    rows = [plane[pages, offsets] for plane in planes(format, cache)]
    parts: dict[Input, Tensor] = {
        part: widened(part.element, rows[part.plane][..., part.offset : part.offset + part.bytes])
        for part in format.parts
    }
    channels = torch.arange(format.dim, device=cache.device)
    value = _Rows("c", channels, parts.__getitem__).value(format.value, exact=False)
    return value.expand(*rows[0].shape[:2], format.dim).contiguous()


def read_all(format: Format, cache: Tensor) -> Tensor:
    """Of a paged or unpaged cache: float64, with `dim` channels in place of the bytes."""
    paged = cache if cache.dim() == 4 else as_pages(format, cache)
    slots = torch.ones(paged.shape[:2], dtype=torch.bool, device=cache.device).nonzero().T
    return read(format, paged, *slots).view(*cache.shape[:-1], format.dim)


def write(format: Format, cache: Tensor, pages: Tensor, offsets: Tensor, x: Tensor) -> None:
    """Stores `x`, f32 [tokens, kv_heads, dim], at those places. Each operator rounds to f32."""
    stored: dict[Input, Tensor] = {}
    views = planes(format, cache)

    def table(source: Input) -> Tensor:
        return stored[source] if isinstance(source, Part) else x

    for part, expr in format.stores.items():
        elements = torch.arange(part.count, device=x.device)
        wanted = _Rows("i", elements, table).value(expr, exact=True)
        wanted = wanted.float().expand(*x.shape[:2], part.count)
        data = narrowed(part.element, wanted, part.saturates)
        views[part.plane][pages, offsets, :, part.offset : part.offset + part.bytes] = data
        stored[part] = widened(part.element, data)


class _Rows(Evaluator):
    """Values are laid out [tokens, kv_heads, the variable]."""

    def __init__(self, name: str, places: Tensor, table: Callable[[Input], Tensor]) -> None:
        super().__init__({name: places}, {})
        self._table = table

    def _read(self, read: Read) -> Tensor:
        source, table = read.input, self._table(read.input)
        # A read outside its part lies on the other side of a condition.
        index = self._index(read.indices[0]).clamp(0, max(int(source.dims[0]) - 1, 0))
        if not isinstance(source, Extreme):
            return table[..., index]
        starts, back = torch.unique(index, return_inverse=True)
        channels = starts[:, None] + torch.arange(source.width, device=index.device)
        runs = table[..., channels.clamp(max=table.shape[-1] - 1)]
        runs = runs.abs() if source.name == "peak" else runs
        return (runs.amin(-1) if source.name == "low" else runs.amax(-1))[..., back] + 0.0

    def _index(self, expr: Expr) -> Tensor:
        return self.value(expr, exact=False).reshape(-1)


@cache
def _values(element: Element) -> Tensor:
    """Of every code of a type of 4 or 8 bits."""
    codes = torch.arange(2**element.bits, device="cpu")
    if element.is_int:
        return torch.where(codes > element.largest, codes - len(codes), codes).float()
    if element is Element.E2M1:
        return torch.tensor([*_E2M1, *(-x for x in _E2M1)], dtype=torch.float32, device="cpu")
    if element is Element.E8M0:
        return (2.0 ** (codes - 127).double()).masked_fill(codes == 255, math.nan).float()
    return codes.to(torch.uint8).view(getattr(torch, str(element.array_type))).float()


def widened(element: Element, data: Tensor) -> Tensor:
    """Bytes [..., n] as the f32 values of their elements."""
    if element.bits > 8:
        dense = data.flatten().clone().view(getattr(torch, str(element.array_type)))
        return dense.view(*data.shape[:-1], data.shape[-1] * 8 // element.bits).float()
    if element.bits == 4:
        data = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    return _values(element).to(data.device)[data.long()]


def narrowed(element: Element, x: Tensor, saturates: bool = True) -> Tensor:
    """f32 values [..., n] as bytes, to nearest even. A type with no NaN stores 0 for one."""
    size = x.clamp(element.least, element.largest) if saturates else x
    nan = 0 if element.is_int else element.fields.nan or 0
    codes: Tensor
    if element.is_int:
        codes = size.nan_to_num(0.0).round().int() & 2**element.bits - 1
    elif element is Element.E2M1:
        distances = (size.abs()[..., None] - _values(element)[:8].to(x.device)).abs()
        # Of two that are as near, `argmin` takes the first.
        evens_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7], device=x.device)
        codes = evens_first[distances[..., evens_first].argmin(-1)] + 8 * size.signbit()
    elif element is Element.E8M0:
        fraction, exponent = size.double().frexp()
        codes = exponent + 126 + (fraction >= 0.75)
    else:
        rounded = size.to(getattr(torch, str(element.array_type)))
        codes = rounded.view(_WORDS.get(element.bits, torch.uint8))
    codes = codes.masked_fill(x.isnan(), nan)
    if element.bits == 4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    if element.bits <= 8:
        return codes.to(torch.uint8)
    return codes.flatten().view(torch.uint8).view(*x.shape[:-1], x.shape[-1] * element.bits // 8)
