"""The tensors of one case."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.call.visibility import shown
from attnc.dsl.ir import Variant
from attnc.dsl.reference import listed_keys
from attnc.dsl.reference.batch import with_slots
from attnc.verify.analysis import closed_form
from attnc.verify.case import Case
from attnc.verify.inputs import Array, make_inputs
from attnc.verify.layouts import after_gap, place, place_caches, poison, poison_slots, stored

# Rows times keys times heads of a mask that are evaluated at once.
_RUN = 32  # channels that share a size, in a cache that has a format
_CHUNK = 1 << 24
# Rows of a request whose edges are probed. More would mark every key of a long prefill.
_PROBED_ROWS = 8
_TIED_KEYS = 5
# Unused rows before and after each request of an unpaged cache.
SPACING = 3


@dataclass
class Arguments:
    """Of one call, as the reference and an Op both take them."""

    positional: tuple[Tensor | None, ...]
    keywords: dict[str, Any]
    inputs: dict[str, Any]

    def on_cpu(self) -> "Arguments":
        parts = self.positional, self.keywords, self.inputs
        return Arguments(*tree_map_only(Tensor, Tensor.cpu, parts))


class Batch:
    """`clean` is for the reference. `hostile()` means the same, but has the case's layout, and
    poison in every slot and table entry that must have no effect.
    """

    def __init__(self, variant: Variant, case: Case, seed: int, device: torch.device) -> None:
        if case.dense:
            variant, case = variant.for_dense(), replace(case, unpaged=True)
        elif case.gradients:
            case = replace(case, unpaged=True)
        if variant.slot_sources:
            case = replace(case, gap=0)  # which would move every slot
        self.variant, self.case, self.device = variant, case, device
        self.rng = np.random.default_rng(seed)
        self.generator = torch.Generator(device).manual_seed(seed)
        self.ends = [0, *accumulate(request.q_len for request in case.requests)]
        # Inputs that live in pages need the cache's size.
        allocated = self._allocate() if variant.slot_sources else None
        made = make_inputs(variant, case, self.rng, math.prod(allocated[2]) if allocated else 0)
        self.inputs = {name: self._input(value) for name, value in made.items()}
        if allocated:
            places, lengths = self._ints(allocated[0]), self._ints([n for _, n in case.requests])
            where = (None, places) if case.unpaged else (places, None)
            self.inputs = dict(with_slots(variant, self.inputs, lengths, *where))
        self.ranges = [(0, request.kv_len) for request in case.requests]
        if case.key_range or case.span:
            self.ranges = [self._range(r) for r in range(len(case.requests))]
        self.places, self.slots, cache_shape = allocated or self._allocate()

        q = self._normal(case.tokens, variant.heads, variant.head_dim)
        k = self._normal(*cache_shape, variant.kv_heads, variant.head_dim)
        v = None if variant.latent else self._normal(*k.shape[:-1], variant.value_dim)
        if variant.formats:
            k *= self._run_sizes(k)
            v = v if v is None else v * self._run_sizes(v)
        if case.data == "sharp":
            q *= 6
        elif case.data == "rising":
            for slots in self.slots:
                sizes = torch.linspace(0.5, 2, len(slots), device=device)
                k.flatten(0, -3)[slots] *= sizes[:, None, None]
        elif case.data == "edges" and variant.is_indexer:
            q, k = q.round(), self._few_keys(k)
        elif case.data == "edges":
            q *= 0
            self._mark_edges(k if v is None else v)
        places = self._ints(self.places)
        self.clean = Arguments(
            (
                q.to(TORCH_DTYPES[variant.dtype]),
                *stored(variant, k, v),
                self._ints(self.ends),
                self._ints([request.kv_len for request in case.requests]),
                None if case.unpaged else places,
            ),
            {
                "kv_starts": places if case.unpaged else None,
                "key_range": self._ints(self.ranges) if case.key_range or case.span else None,
                "k_scale": self._scale(),
                "v_scale": None if variant.latent and self.rng.random() < 0.5 else self._scale(),
            },
            self.inputs,
        )

    def hostile(self) -> Arguments:
        layout, page = self.case.layout, self.variant.page
        q, *others = self.clean.positional
        k, v = place_caches(self.variant, others[:2], layout)
        cu_q_lens, kv_lens, table = (
            x if x is None else place(x, layout, channels=False) for x in others[2:]
        )
        assert q is not None and k is not None
        q = place(q, layout)
        poison(q[self.ends[-1] :])
        unused = k.new_ones(k.shape[: 1 if table is None else 2], dtype=torch.bool)
        wide = closed_form(self.variant)
        for r, slots in enumerate(self.slots):
            needed = self._needed(wide, r)
            unused.view(-1)[slots[needed]] = False
            if table is not None:
                freed = torch.ones_like(table[r], dtype=torch.bool)
                freed[needed // page] = False
                if self.variant.slot_sources:  # `q_slot` needs the new tokens' pages
                    q_len, kv_len = self.case.requests[r]
                    freed[max(kv_len - q_len, 0) // page : -(-kv_len // page)] = False
                table[r].masked_fill_(freed, -1)
        for which, cache in ("k", k), ("v", v):
            if cache is not None:
                poison_slots(self.variant, cache, which, unused)

        keywords = dict(self.clean.keywords)
        if self.case.gap:
            whole = page if table is None and self.variant.is_planar else 1
            skipped, (k, v) = after_gap((k, v), self.case.gap, whole)
            if table is None:
                keywords["kv_starts"] = keywords["kv_starts"] + skipped
            else:
                table[table >= 0] += skipped

        placed = partial(place, layout=layout, channels=False)
        named = tree_map_only(Tensor, placed, (keywords, self.inputs))
        return Arguments((q, k, v, cu_q_lens, kv_lens, table), *named)

    def _allocate(self) -> tuple[Any, list[Tensor], tuple[int, ...]]:
        """The block table or `kv_starts`, each request's slots, and the cache's first sizes."""
        lengths = np.array([request.kv_len for request in self.case.requests])
        positions = [np.arange(length) for length in lengths]
        if self.case.unpaged:
            order = (np.arange if self.case.dense else self.rng.permutation)(len(lengths))
            starts = np.empty_like(lengths)
            starts[order] = np.cumsum(lengths[order] + SPACING) - lengths[order]
            slots = [self._ints(s + k).long() for s, k in zip(starts, positions, strict=True)]
            rows = int((lengths + SPACING).sum()) + SPACING
            return starts, slots, (rows + -rows % self.variant.page * self.variant.is_planar,)
        page = self.variant.page
        counts = -(-lengths // page)
        # Page 0 stays unused: a kernel that clamps a freed page to it must still ignore it.
        pages = self.rng.permutation(int(counts.sum()) + 1) + 1
        if self.case.pages:
            pages = pages % self.case.pages + 1
        width = max(int(counts.max() + self.rng.integers(2)), 1)
        table = np.zeros((len(lengths), width), np.int64)
        for row, own in zip(table, np.split(pages, np.cumsum(counts)), strict=False):
            row[: len(own)] = own
        if self.case.prefix:
            table = self._with_prefixes(table)
            pages = np.append(table, 0)
        slots = [
            self._ints(row[k // page] * page + k % page).long()
            for row, k in zip(table, positions, strict=True)
        ]
        return table, slots, (int(pages.max()) + 1, page)

    def _with_prefixes(self, table: Any) -> Any:
        """Each request follows an earlier one, never into its new tokens. Ids are then compact."""
        old = [max(kv_len - q_len, 0) for q_len, kv_len in self.case.requests]
        order = self.rng.permutation(len(old))
        shares = self.rng.choice([1, 0.75, 0.4, 0], len(old), p=[0.7, 0.2, 0.07, 0.03])
        for earlier, r in enumerate(order[1:], 1):
            other = order[self.rng.integers(earlier)]
            count = min(int(self.case.prefix * shares[r]), old[r], old[other]) // self.variant.page
            table[r, :count] = table[other, :count]
        return np.searchsorted(np.union1d(table, 0), table)

    def _range(self, r: int) -> tuple[int, int]:
        q_len, kv_len = self.case.requests[r]
        if span := self.case.span:
            if not (q_len and kv_len):
                return 0, span
            rows = self._ints([self.ends[r], self.ends[r + 1] - 1]).long()
            first, last = self._seen(self.variant, r, rows).any(1).byte()
            edge = int(last.argmax())
            # The first row's last keys, unless the last row's begin after those.
            start = max(kv_len - int(first.flip(0).argmax()) - span, edge)
            if r % 2 and edge > kv_len // 2:
                start = edge - span // 2  # across the far end of a window
            return start, start + span
        # Toward the end, where a short window has its keys.
        back = kv_len * self.rng.random(2) ** 2
        start, stop = sorted(kv_len - back.astype(int))
        choices = [(start, stop), (0, stop), (start, kv_len + 9), (-3, start), (stop, start)]
        return choices[self.rng.choice(5, p=[0.3, 0.25, 0.25, 0.1, 0.1])]

    def _seen(self, variant: Variant, r: int, t: Tensor, k: Tensor | None = None) -> Tensor:
        """bool[rows, heads or 1, keys]: what rows `t` of request `r` see of keys `k`, or all."""
        kv_len, (start, stop) = self.case.requests[r].kv_len, self.ranges[r]
        k = torch.arange(kv_len, device=self.device) if k is None else k
        rows = range(self.ends[r], self.ends[r + 1])
        return shown(variant, r, rows, kv_len, t, k, self.inputs) & ((start <= k) & (k < stop))

    def _needed(self, wide: Variant, r: int) -> Tensor:
        """The keys that have to be there for request `r`."""
        (q_len, kv_len), (start, stop) = self.case.requests[r], self.ranges[r]
        k = torch.arange(kv_len if q_len else 0, device=self.device)[max(start, 0) : stop]
        if not len(k):
            return k
        rows = torch.arange(self.ends[r], self.ends[r + 1], device=self.device)
        if wide.keys is not None:
            k = k[torch.isin(k, listed_keys(wide, self.inputs[wide.keys.name][rows]))]
        needed = torch.zeros_like(k, dtype=torch.bool)
        for t in torch.split(rows, max(1, _CHUNK // max(1, len(k) * wide.heads))):
            needed |= self._seen(wide, r, t, k).flatten(0, 1).any(0)
        return k[needed]

    def _run_sizes(self, k: Tensor) -> Tensor:
        """Each run of channels gets a size of its own, so that reading a wrong scale shows."""
        sizes = 2 ** (2 * self._uniform(*k.shape[:-1], -(-k.shape[-1] // _RUN)) - 1.5)
        return sizes.repeat_interleave(_RUN, -1)[..., : k.shape[-1]]

    def _few_keys(self, k: Tensor) -> Tensor:
        """Every slot holds one of a few keys of whole numbers, so that an indexer's sums tie."""
        few = (2 * self._normal(_TIED_KEYS, *k.shape[-2:])).round()
        return few[(self._uniform(*k.shape[:-2]) * _TIED_KEYS).long() % _TIED_KEYS]

    def _mark_edges(self, values: Tensor) -> None:
        """One key too many among thousands hides in random values, but not among a few one-hots."""
        by_slot = values.zero_().flatten(0, -3)
        for r, slots in enumerate(self.slots):
            if not len(slots) or self.ends[r] == self.ends[r + 1]:
                continue
            rows = np.linspace(self.ends[r], self.ends[r + 1] - 1, _PROBED_ROWS).round()
            seen = self._seen(self.variant, r, self._ints(np.unique(rows)).long()).flatten(0, 1)
            changes = (seen[:, 1:] != seen[:, :-1]).any(0)
            marked = torch.zeros(len(slots), dtype=torch.bool, device=self.device)
            marked[1:] |= changes
            marked[:-1] |= changes
            marked[0] = marked[-1] = True
            if self.variant.keys is not None:
                marked[:] = True
            chosen = slots[marked]
            channel = torch.arange(len(chosen), device=self.device) % self.variant.value_dim
            by_slot[chosen, :, channel] = 1 + self._uniform(len(chosen), self.variant.kv_heads)

    def _input(self, value: Array) -> Any:
        """The unusual layouts also pass scalars as tensors, and float tables in 16 bits."""
        if not value.ndim and self.case.layout == "dense":
            return value.item()
        tensor = torch.from_numpy(value).to(self.device)
        narrow = value.ndim and tensor.is_floating_point() and self.case.layout == "unaligned"
        return tensor.bfloat16() if narrow else tensor

    def _scale(self) -> Tensor | float | None:
        if self.case.scales == "none":
            return None
        if self.case.scales == "heads":
            # Spread out, so that no head's can pass for another's.
            heads = self.variant.kv_heads
            ranks = self._uniform(heads).argsort()
            return 0.5 + (ranks + self._uniform(1)) / heads
        return float(np.float32(self.rng.uniform(0.5, 1.5)))

    def _ints(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(self.device)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)
