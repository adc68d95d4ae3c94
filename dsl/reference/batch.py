"""The requests of a ragged batch, and their keys in a paged cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attnc.dsl.ir import Variant
from attnc.dsl.reference import records
from attnc.dsl.reference.expressions import Operand


@dataclass(frozen=True)
class Request:
    index: int
    first_row: int
    q_len: int
    kv_len: int
    start: int  # the candidates are [start, stop)
    stop: int
    has_sink: bool

    def builtins(self, variant: Variant, rows: Tensor) -> dict[str, Operand]:
        """Every one but `k` and `s`, laid out [kv_heads, group, rows, 1]."""
        h = torch.arange(variant.heads, device=rows.device).view(variant.kv_heads, -1, 1, 1)
        t = rows.view(-1, 1)
        return {
            "h": h,
            "g": h[:, :1] // variant.group,
            "r": self.index,
            "t": t,
            "q": self.kv_len - self.q_len + (t - self.first_row),
            "q_len": self.q_len,
            "kv_len": self.kv_len,
        }


def requests(
    rows: Tensor, cu_q_lens: Tensor, kv_lens: Tensor, key_range: Tensor | None
) -> Iterator[tuple[Request, Tensor]]:
    """Each request that owns some of `rows`, with their places in `rows`. Padding has no owner."""
    edges = cu_q_lens.cpu().long()
    # The running maximum changes nothing in a sound batch, and makes a wrong one searchable.
    owners = torch.searchsorted(edges.cummax(0).values, rows.contiguous(), right=True) - 1
    owners, places = owners.sort(stable=True)
    present, counts = torch.unique_consecutive(owners, return_counts=True)
    for r, owned in zip(present.tolist(), torch.split(places, counts.tolist()), strict=True):
        if 0 <= r < min(len(kv_lens), len(edges) - 1):
            first, last = edges[r : r + 2].tolist()
            kv_len = int(kv_lens[r])
            start, stop = (0, kv_len) if key_range is None else key_range[r].tolist()
            has_sink = key_range is None or start <= 0 < stop
            span = max(start, 0), min(stop, kv_len)
            yield Request(r, first, last - first, kv_len, *span, has_sink), owned


@dataclass(frozen=True)
class Cache:
    variant: Variant
    stored: Tensor
    scales: Tensor
    block_table: Tensor | None
    kv_starts: Tensor | None

    @property
    def capacity(self) -> int:
        """No position from this one on has a slot."""
        if self.block_table is None:
            return len(self.stored)
        return self.block_table.shape[1] * self.stored.shape[1]

    def gather(self, r: int, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Real values [kv_heads, keys, dim]; NaN for a position with no slot."""
        if self.block_table is None:
            assert self.kv_starts is not None
            stored, pages = self.stored.unsqueeze(1), self.kv_starts[r] + positions
        else:
            stored, pages = self.stored, torch.full_like(positions, -1)
            listed = positions < self.capacity
            pages[listed] = self.block_table[r, positions[listed] // stored.shape[1]].long()
        inside = (pages >= 0) & (pages < len(stored))
        places = pages[inside], positions[inside] % stored.shape[1]
        if self.variant.kv_dtype.holds_scales:
            real = records.read(self.variant, stored, *places).to(dtype)
        else:
            real = stored[places].to(dtype)
        if not inside.all():
            found, real = real, real.new_full((len(positions), *real.shape[1:]), math.nan)
            real[inside] = found
        return real.mul_(self.scales).transpose(0, 1)
