"""A case's tensors: random data, in pages of shuffled order."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnc.bench.suite import Batch, Prefix
from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.compat.rows import positions, request_of_row
from attnc.dsl.ir import Const, DType, Read, Type, Variant
from attnc.dsl.reference import to_slots, unfused
from attnc.verify.case import Case, Request
from attnc.verify.inputs import make_inputs
from attnc.verify.layouts import stored

# The columns of a `keys` input that may have any number.
FREE_PICKS = 2048


@dataclass(frozen=True)
class Problem:
    variant: Variant
    batch: Batch
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor | None
    cu_q_lens: Tensor
    kv_lens: Tensor
    block_table: Tensor
    inputs: dict[str, Any]

    @property
    def arguments(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor]:
        """The positional arguments of a call."""
        return self.q, self.k_cache, self.v_cache, self.cu_q_lens, self.kv_lens, self.block_table

    @property
    def split_caches(self) -> tuple[Tensor, Tensor | None]:
        """For rivals, which take a fused cache as two strided views."""
        return unfused(self.variant, self.k_cache, self.v_cache)

    def unpaged(self, cache: Tensor) -> Tensor:
        """A gathered copy, [request, key, head, channel]."""
        return cache[self.block_table.long()].flatten(1, 2)[:, : max(self.batch.kv_lens)]

    def scale(self) -> float:
        assert isinstance(self.variant.scale, Const)
        return float(self.variant.scale.value)

    def sinks(self) -> Tensor:
        assert isinstance(self.variant.sink, Read)
        sinks: Tensor = self.inputs[self.variant.sink.input.name]
        return sinks

    def picked_slots(self) -> Tensor:
        """The listed keys as slots of the cache, i32[tokens, N], with -1 for a hole."""
        assert self.variant.keys is not None
        request = request_of_row(self.cu_q_lens, len(self.q))
        picks = self.inputs[self.variant.keys.name]
        return to_slots(picks, request, self.block_table, self.variant.page)


def make_problem(variant: Variant, batch: Batch, device: torch.device, seed: int = 0) -> Problem:
    generator = torch.Generator(device).manual_seed(seed)

    def normal(dtype: torch.dtype, *shape: int) -> Tensor:
        # torch draws no 8-bit floats.
        drawn = torch.bfloat16 if dtype.itemsize == 1 else dtype
        return torch.randn(shape, generator=generator, dtype=drawn, device=device).to(dtype)

    cu_q_lens = torch.tensor([0, *accumulate(batch.q_lens)], dtype=torch.int32, device=device)
    kv_lens = torch.tensor(batch.kv_lens, dtype=torch.int32, device=device)
    block_table, pages = _table(batch, variant.page, generator)

    slots = (pages, variant.page, variant.kv_heads)
    q = normal(TORCH_DTYPES[variant.dtype], sum(batch.q_lens), variant.heads, variant.head_dim)
    if isinstance(variant.kv_dtype, DType):
        kv_dtype = TORCH_DTYPES[variant.kv_dtype]
        k_cache = normal(kv_dtype, pages, *variant.cache_shape)
        one_cache = variant.latent or variant.fused
        v_cache = None if one_cache else normal(kv_dtype, *slots, variant.value_dim)
    else:
        k = normal(torch.bfloat16, *slots, variant.head_dim)
        v = None if variant.latent else normal(torch.bfloat16, *slots, variant.value_dim)
        k_cache, v_cache = stored(variant, k, v)

    inputs = {}
    if variant.keys is not None:
        count = variant.keys.dims[-1]
        _, places = positions(cu_q_lens, kv_lens, len(q))
        count = count if isinstance(count, int) else FREE_PICKS
        lists = [
            _picks(places // variant.key_block, count, generator)
            for _ in range(variant.kv_heads if variant.keys_by_head else 1)
        ]
        inputs[variant.keys.name] = torch.stack(lists, 1) if variant.keys_by_head else lists[0]
    sinks = variant.sink.input if isinstance(variant.sink, Read) else None
    if sinks and (sinks.type, sinks.dims) == (Type.F32, (variant.heads,)):
        # Exact in bf16, which is how some rivals take them.
        inputs[sinks.name] = normal(torch.bfloat16, variant.heads).float()
    others = replace(variant, inputs=tuple(i for i in variant.inputs if i.name not in inputs))
    lengths = Case(tuple(map(Request, batch.q_lens, batch.kv_lens)))
    made = make_inputs(others, lengths, np.random.default_rng(seed), pages * variant.page)
    for name, values in made.items():
        inputs[name] = torch.from_numpy(values).to(device)
    return Problem(variant, batch, q, k_cache, v_cache, cu_q_lens, kv_lens, block_table, inputs)


def _table(batch: Batch, page: int, generator: torch.Generator) -> tuple[Tensor, int]:
    """Also returns the number of pages."""
    firsts: dict[Prefix, int] = {}
    # By request, the earlier one whose first pages it has, and how many.
    lent = {
        r: (first, prefix[depth][1] // page)
        for r, prefix in enumerate(batch.prefixes)
        for depth in range(len(prefix))
        if (first := firsts.setdefault(prefix[: depth + 1], r)) != r
    }
    device = generator.device
    starts = [lent[r][1] if r in lent else 0 for r in range(len(batch.kv_lens))]
    stops = [-(-length // page) for length in batch.kv_lens]
    columns, ends = torch.arange(max(stops), device=device), torch.tensor([starts, stops])
    is_own = (ends[0, :, None].to(device) <= columns) & (columns < ends[1, :, None].to(device))
    table, pages = torch.zeros_like(is_own, dtype=torch.int32), sum(stops) - sum(starts)
    table[is_own] = torch.randperm(pages, generator=generator, device=device).int()
    for r, (first, count) in lent.items():
        table[r, :count] = table[first, :count]
    return table, pages


def _picks(places: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """For each row, distinct random keys up to its own place, in random order and then holes."""
    keys = torch.arange(max(int(places.max()) + 1, count), device=places.device)
    parts = []
    for chunk in places.split(max(1, (1 << 25) // len(keys))):
        merit = torch.rand(len(chunk), len(keys), generator=generator, device=places.device)
        merit, chosen = merit.masked_fill_(keys > chunk[:, None], -1).topk(count)
        parts.append(chosen.masked_fill_(merit < 0, -1).int())
    return torch.cat(parts)
