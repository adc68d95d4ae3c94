"""The requests of a ragged batch, and their keys in a paged cache."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from attnc.dsl.ir import Format, Input, Variant
from attnc.dsl.overruns import overruns
from attnc.dsl.reference import formats
from attnc.dsl.reference.expressions import Operand, evaluate


@dataclass(frozen=True)
class Request:
    index: int
    first_row: int
    q_len: int
    kv_len: int
    start: int  # the candidates are [start, stop)
    stop: int
    has_sink: bool

    def is_spoiled(self, tokens: int, keys: "Cache", inputs: Mapping[str, Operand]) -> bool:
        """Whether its metadata cannot be right. Its pages are judged key by key."""
        if self.kv_len < 0 or self.first_row + self.q_len > tokens:
            return True
        if self.start >= self.stop:
            return False
        return self.stop > keys.capacity(self.index) or self.overruns(keys.variant, inputs)

    def overruns(
        self, variant: Variant, inputs: Mapping[str, Operand], only: Input | None = None
    ) -> bool:
        """Whether an input ends before this request, which has rows and candidates."""
        found = overruns(variant, only)
        if found is None:
            return False
        env: dict[str, Operand] = {"h": 0, "g": 0, "r": self.index, "q": self.kv_len - 1}
        env |= {"t": self.first_row + self.q_len - 1, "q_len": self.q_len, "kv_len": self.kv_len}
        for name, (input, axis) in found.sizes.items():
            env[name] = cast(Tensor, inputs[input.name]).shape[axis]
        keys = torch.stack([evaluate(key, env, inputs) for key in found.keys])
        env["k"] = keys.clamp(self.start, self.stop - 1)
        return bool(evaluate(found.condition, env, inputs).any())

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


def with_slots(
    variant: Variant,
    inputs: Mapping[str, Operand] | None,
    kv_lens: Tensor,
    block_table: Tensor | None,
    kv_starts: Tensor | None = None,
) -> Mapping[str, Operand]:
    """The inputs, and what `k_slot` and `q_slot` read. A dense call's keys lie end to end."""
    if not variant.slot_sources:
        return inputs or {}
    if variant.dense:
        block_table, kv_starts = None, kv_lens.cumsum(0).int() - kv_lens
    table = block_table if kv_starts is None else kv_starts[:, None]
    return {**(inputs or {}), **variant.slot_values(table, block_table is None)}


def is_misordered(cu_q_lens: Tensor) -> bool:
    """Then no row can be said to have a request."""
    return bool((cu_q_lens[0] != 0) | (cu_q_lens[1:] < cu_q_lens[:-1]).any())


def requests(
    rows: Tensor, cu_q_lens: Tensor, kv_lens: Tensor, key_range: Tensor | None
) -> Iterator[tuple[Request, Tensor]]:
    """Each request that owns some of `rows`, with their places in `rows`. Padding has no owner."""
    edges = cu_q_lens.cpu().long()
    owners = torch.searchsorted(edges.contiguous(), rows.contiguous(), right=True) - 1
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
    format: Format | None = None

    def capacity(self, r: int) -> int:
        """No position from this one on has a slot."""
        if self.block_table is not None:
            return self.block_table.shape[1] * self.stored.shape[1] if len(self.stored) else 0
        assert self.kv_starts is not None
        start = int(self.kv_starts[r])
        return len(self.stored) - start if start >= 0 else 0

    def pages(self, r: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's page, or unpaged its row, and whether the cache has that."""
        if self.block_table is None:
            assert self.kv_starts is not None
            pages = self.kv_starts[r] + positions
        else:
            pages = self.block_table[r, positions // self.stored.shape[1]].long()
        return pages, (pages >= 0) & (pages < len(self.stored))

    def gather(self, r: int, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Real values [kv_heads, keys, dim]; NaN for a position with no slot."""
        stored = self.stored.unsqueeze(1) if self.block_table is None else self.stored
        pages, inside = self.pages(r, positions)
        places = pages[inside], positions[inside] % stored.shape[1]
        if self.format:
            if self.block_table is None:
                stored = formats.as_pages(self.format, self.stored)
                places = places[0] // stored.shape[1], places[0] % stored.shape[1]
            real = formats.read(self.format, stored, *places).to(dtype)
        else:
            real = stored[places].to(dtype)
        if not inside.all():
            found, real = real, real.new_full((len(positions), *real.shape[1:]), math.nan)
            real[inside] = found
        return real.mul_(self.scales).transpose(0, 1)
