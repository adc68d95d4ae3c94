"""A variant's entry points on torch tensors. templates/cuda/parts/host.j2 is the same in C++."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, lru_cache, reduce
from operator import itemgetter, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc.codegen.work.sharing import MOST_REQUESTS
from attnc.dsl.ir import Variant
from attnc.targets.cuda import records
from attnc.targets.cuda.appending import Appender
from attnc.targets.cuda.driver import Kernel, Module
from attnc.targets.cuda.formats import alignments
from attnc.targets.cuda.tensor_maps import TensorMaps
from attnc.targets.cuda.tiles import Limits, Tiles
from attnc.targets.cuda.workspace import Plan, Sizes
from attnc.targets.views import cache_views, dense_arguments, dense_layouts

Result = Tensor | tuple[Tensor, Tensor]
_CACHES = "k_cache", "v_cache"
# What `Call` adds to the arguments, by their places from its end.
_SCRATCH, _COUNTERS, _BLOCKS, _PARTS, _LEAN, _PLAIN, _IS_FRESH = range(-7, 0)


_Launches = tuple[tuple[Kernel, int], ...]
_Halves = tuple[Callable[..., tuple[list[Any], _Launches]], Callable[..., None]]
# A dense cache's strides, in the order of pages, slots and heads.
_by_slot = itemgetter(0, 2, 1)


class _Build(NamedTuple):
    """The launches of one build of the source."""

    planning: _Launches
    aligned: _Launches
    lean: _Launches
    unaligned: _Launches


def _build(variant: Variant, tiles: Tiles, module: Module) -> _Build:
    prefix, cores = records.prefix(variant), module.cores
    plan, plain, finish = (
        module.kernel(f"{prefix}_{name}_kernel", Limits.threads)
        for name in ("plan", "attend_plain", "finish")
    )
    aligned = unaligned = (plain, 4 * cores), (finish, 4 * cores)
    if tiles.shared_bytes:
        fast = module.kernel(f"{prefix}_attend_kernel", tiles.threads, tiles.shared_bytes)
        aligned = (fast, cores * module.resident(fast)), unaligned[1]
    return _Build(((plan, 1),), aligned, aligned[:1], unaligned)


class Kernels(Appender):
    finds_prefixes = True

    def __init__(
        self,
        variant: Variant,
        tiles: Tiles,
        module: Module,
        box: int,
        for_sharing: Callable[[], Module],
    ) -> None:
        """`box` is that of the Hopper kernel, whose source has one struct for every device.

        `for_sharing` builds the source again, once a plan is first given a table.
        """
        super().__init__(variant, module, Limits.threads)
        self._calling = self._packer("attention", "PPiiiii")
        self._summaries = self._summariser(self._calling)
        maps = TensorMaps(variant, box, module, self._calling.struct.size)
        # With no maps, the struct ends in four bytes of padding.
        self._no_maps = maps.absent if box else bytes(4)
        self._maps = maps.of if tiles.box else None

        self._own = _build(variant, tiles, module)
        self._tiles, self._for_sharing = tiles, for_sharing
        self._blocks = module.cores * module.resident(self._own.aligned[0][0])
        sizes = Sizes(variant, tiles, self._blocks)
        self._room = lru_cache(maxsize=256)(sizes.room)
        self._sharing_room = lru_cache(maxsize=256)(sizes.sharing_room)

    def plan(
        self,
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        /,
        *,
        tokens: int,
        max_q_len: int | None = None,
        splits: int | None = None,
        out: Plan | None = None,
        **keywords: Any,
    ) -> Plan:
        plan, requests = out, kv_lens.shape[0]
        table = keywords.get("block_table")
        has_table = table is not None and table.numel() > 0
        if plan is None:
            room = self._room(tokens, requests, splits or 0, max_q_len)
            if has_table and not splits:
                room = self._sharing_room(tokens, requests, max_q_len)
            plan = Plan(kv_lens, room, splits or 0, self._module.place())
        keywords.update(cu_q_lens=cu_q_lens, kv_lens=kv_lens)
        planning = self._own.planning
        if plan.room.shares:
            grouping, sharing = self._sharing
            finding = (grouping[(requests - 1) // Limits.threads],) if has_table else ()
            planning = finding + sharing.planning
        keywords.update(tokens=tokens, requests=requests, splits=plan.splits)
        held: list[Any] = []
        values = self._calling.values(keywords, held)
        values[0], room = plan.address, plan.room
        arguments = self._calling.struct.pack(*values, 0, 0, self._blocks, 0, room.lean, 0, 0)
        self._module.launch(arguments + self._no_maps, planning)
        return plan

    @cached_property
    def _sharing(self) -> tuple[_Launches, _Build]:
        """The launch that finds shared prefixes at each size of block, and those that use them."""
        module, name = self._for_sharing(), f"{records.prefix(self._variant)}_group_kernel"
        sizes = range(Limits.threads, MOST_REQUESTS + 1, Limits.threads)
        grouping = tuple((module.kernel(name, threads), 1) for threads in sizes)
        return grouping, _build(self._variant, self._tiles, module)

    def attention(self, /, *tensors: Any, **keywords: Any) -> Result:
        like: tuple[Any, ...] = *tensors, keywords.pop("out", None)
        prepare: Callable[..., Callable[..., Result]] = self.attention_like
        return prepare(*like, {})(*like, keywords.pop("plan", None), keywords)

    def attention_like(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor | None,
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        block_table: Tensor | None,
        out: Tensor | None,
        tables: Mapping[str, Tensor],
    ) -> Callable[..., Result]:
        """`attention` for tensors with the shapes and strides of these, none of which it keeps."""
        variant, tokens, requests = self._variant, q.shape[0], kv_lens.shape[0]
        out_shape = tokens, variant.heads, variant.value_dim
        # `empty_like` is the quickest way to allocate.
        out_is_like_q = variant.head_dim == variant.value_dim and q.is_contiguous()
        caches = cache_views(variant, k_cache, v_cache)
        fill, places, pack = self._calling.fill, self._calling.places, self._calling.struct.pack
        lengths = {"cu_q_lens": cu_q_lens, "kv_lens": kv_lens, "block_table": block_table}
        held: list[Any] = []
        like = self._calling.values(lengths, held)
        copies = any(x is not y for x, y in zip(held, lengths.values(), strict=False))
        fill(like, {"q": q, **caches, "tokens": tokens, "requests": requests}, held)
        table_places = self._calling.prefill(like, tables)
        out_strides = (out_shape[1] * out_shape[2], out_shape[2]) if out is None else out.stride()
        like[places["out_token_stride"]], like[places["out_head_stride"]] = out_strides[:2]

        k_strides, v_strides = (caches[x].stride()[:3] if x in caches else () for x in _CACHES)
        fused = (
            caches["v_cache"].storage_offset() - k_cache.storage_offset() if variant.fused else 0
        )
        fused = int(fused) * variant.kv_dtype.bytes
        pages, slots = like[places["pages"]], 0 if block_table is None else variant.page
        # The fast kernels need every row on 16 bytes: no address or stride may have a low bit.
        # A format's rows may need less.
        cache_bits = max(alignments(variant).values(), default=16) - 1
        bits = (q.stride(0) | q.stride(1) | out_strides[0] | out_strides[1]) * variant.dtype.bytes
        for x, type, strides in (
            ("k", variant.kv_dtype, k_strides),
            ("v", variant.v_dtype, v_strides),
        ):
            is_planar = x in variant.formats and variant.formats[x].is_planar
            for stride in strides[: 1 if is_planar else 3]:
                bits |= stride * type.bytes & cache_bits
        odd_strides = bits & 15 > 0
        # A latent variant has no place for values, so theirs is the keys'.
        q_place, out_place, k_place = places["q"], places["out"], places["k_cache"]
        v_place, lse_place = places.get("v_cache", k_place), places["lse"]
        offsets_place, lengths_place, table_place = map(places.__getitem__, lengths)
        splits_place, latent, summaries = places["splits"], variant.latent, self._summaries
        like += 0, 0, self._blocks, 0, 0, 0, 0
        place, launch, own = self._module.place, self._module.launch, self._own

        @lru_cache(maxsize=1024)
        def maps_of(k_at: int, v_at: int) -> bytes:
            """They hold only addresses and shapes, so they serve whatever cache has the same."""
            keys, values = (k_at, *k_strides), v_strides and (v_at, *v_strides)
            return self._maps(keys, values, pages, slots) if self._maps else self._no_maps

        def attend(
            q: Tensor,
            k_cache: Tensor,
            v_cache: Tensor | None,
            cu_q_lens: Tensor,
            kv_lens: Tensor,
            block_table: Tensor | None,
            out: Tensor | None,
            plan: Plan | None,
            keywords: dict[str, Any],
            /,
        ) -> Result:
            if out is None:
                out = torch.empty_like(q) if out_is_like_q else q.new_empty(out_shape)
            values = like.copy()
            q_at = values[q_place] = q.data_ptr()
            out_at = values[out_place] = out.data_ptr()
            k_at = values[k_place] = k_cache.data_ptr()
            v_at = values[v_place] = k_at + fused if v_cache is None else v_cache.data_ptr()
            values[offsets_place], values[lengths_place] = cu_q_lens.data_ptr(), kv_lens.data_ptr()
            if block_table is not None:
                values[table_place] = block_table.data_ptr()
            for name, at in table_places:
                values[at] = keywords.pop(name).data_ptr()
            if copies:
                keywords.update(cu_q_lens=cu_q_lens, kv_lens=kv_lens, block_table=block_table)
            held: list[Any] = []
            lse = splits = max_q_len = None
            if keywords:
                splits, max_q_len = keywords.pop("splits", None), keywords.pop("max_q_len", None)
                if keywords.pop("return_lse", False):
                    lse = q.new_empty(variant.heads, tokens, dtype=torch.float32)
                    values[lse_place] = lse.data_ptr()
                if latent and "k_scale" in keywords and keywords.get("v_scale") is None:
                    keywords["v_scale"] = keywords["k_scale"]
                fill(values, keywords, held)

            if plan is None:
                room = self._room(tokens, requests, splits or 0, max_q_len)
                plan_words, scratch_words, counters, values[_PARTS], lean, shares = room
                memory = kv_lens.new_empty(plan_words + scratch_words + counters)
                values[0], values[splits_place] = memory.data_ptr(), splits or 0
                values[_COUNTERS] = counters_at = values[0] + 4 * plan_words
                values[_SCRATCH], values[_IS_FRESH] = counters_at + 4 * counters, 1
                planning = own.planning
            else:
                _, _, _, values[_PARTS], lean, shares = plan.room
                values[_COUNTERS], values[_SCRATCH] = plan.written(place(), held)
                planning, values[0] = (), plan.address
            values[_LEAN], build = lean, self._sharing[1] if shares else own
            if summaries:
                planning = summaries.launches(values, q, held) + planning
            if odd_strides or (q_at | out_at | (k_at | v_at) & cache_bits) & 15:
                values[_PLAIN], maps, launches = True, self._no_maps, build.unaligned
            else:
                maps, launches = maps_of(k_at, v_at), build.lean if lean else build.aligned
            launch(pack(*values) + maps, planning + launches)
            return out if lse is None else (out, lse)

        return attend


class DenseKernels(Kernels):
    def dense(self, q: Tensor, k: Tensor, v: Tensor | None, /, **keywords: Any) -> Result:
        return self.dense_like(q, k, v)(q, k, v, **keywords)

    def dense_like(self, q: Tensor, k: Tensor, v: Tensor | None) -> Callable[..., Result]:
        """`dense` for tensors with the shapes and strides of these, none of which it keeps."""
        begin, launch = self._halves(q, k, v)(k, v)
        out_layout, lse_layout = dense_layouts(self._variant, q.shape[0], q.shape[2])
        lse_place = self._calling.places["lse"]

        def attend(
            q: Tensor, k: Tensor, v: Tensor | None, /, *, return_lse: bool = False, **inputs: Any
        ) -> Result:
            out = q.new_empty_strided(*out_layout)
            held: list[Any] = []
            values, planning = begin(q, inputs, held)
            if return_lse:
                lse = q.new_empty_strided(*lse_layout, dtype=torch.float32)
                values[lse_place] = lse.data_ptr()
            launch(values, planning, q, k, v, out)
            return (out, lse) if return_lse else out

        return attend

    def dense_series(self, q: Tensor, k: Tensor, v: Tensor) -> Callable[..., Callable[..., Tensor]]:
        """What starts a series on like tensors, given keys and values of any length, and inputs.

        Calls from one place run in order, so they share the first one's plan, summaries and memory.
        """
        halves, place = self._halves(q, k, v), self._module.place
        shape = q.shape[0], q.shape[2], self._variant.heads, self._variant.value_dim

        def start(k: Tensor, v: Tensor, inputs: Mapping[str, Any]) -> Callable[..., Tensor]:
            begin, launch = halves(k, v)
            begun: dict[Hashable, tuple[list[Any], list[Any]]] = {}

            def attend(q: Tensor, k: Tensor, v: Tensor, /) -> Tensor:
                out, at = q.new_empty(shape), place()
                if known := begun.get(at):
                    # Its plan still counts as fresh: a series' inputs may be read at any time.
                    launch(known[0].copy(), (), q, k, v, out)
                else:
                    held: list[Any] = []
                    values, planning = begin(q, inputs, held)
                    launch(values.copy(), planning, q, k, v, out)
                    begun[at] = values, held
                return out

            return attend

        return start

    def _halves(
        self, q: Tensor, k: Tensor, v: Tensor | None
    ) -> Callable[[Tensor, Tensor | None], _Halves]:
        """Given keys and values like these but of any length and strides, it gives a call in two
        parts: what follows from the sizes and inputs, and the rest.
        """
        variant, given = self._variant, dense_arguments(q, k, v)
        fill, places, pack = self._calling.fill, self._calling.places, self._calling.struct.pack
        requests, size = given["requests"], variant.dtype.bytes
        room = self._room(given["tokens"], requests, 0, given["cu_q_lens"])
        common = [*self._calling.values(given, []), 0, 0, self._blocks, room.parts, room.lean, 0, 1]
        common[places["out_head_stride"]] = variant.value_dim
        common[places["out_token_stride"]] = variant.heads * variant.value_dim
        bits = reduce(or_, q.stride()[:3], variant.value_dim)

        q_place, out_place, k_place = places["q"], places["out"], places["k_cache"]
        v_place, own = places.get("v_cache", k_place), self._own
        module, summaries, no_maps = self._module, self._summaries, self._no_maps
        words = room.plan + room.counters + room.scratch
        fast = own.lean if room.lean else own.aligned

        def sized(k: Tensor, v: Tensor | None) -> _Halves:
            like, kv_len = common.copy(), k.shape[2]
            like[places["kv_lens"]] = kv_len
            at, k_strides = places["k_page_stride"], _by_slot(k.stride())
            like[at : at + 3] = k_strides
            v_strides: tuple[int, ...] = ()
            if v is not None:
                at, v_strides = places["v_page_stride"], _by_slot(v.stride())
                like[at : at + 3] = v_strides
            odd_strides = reduce(or_, k_strides + v_strides, bits) * size & 15
            # Teams copy without maps, and a growing cache's would never recur.
            encode = self._maps if kv_len and not room.lean else None

            def begin(
                q: Tensor, inputs: Mapping[str, Any], held: list[Any]
            ) -> tuple[list[Any], _Launches]:
                values, memory = like.copy(), q.new_empty(words, dtype=torch.int32)
                held.append(memory)
                values[0] = memory.data_ptr()
                values[_COUNTERS] = counters_at = values[0] + 4 * room.plan
                values[_SCRATCH] = counters_at + 4 * room.counters
                if inputs:
                    fill(values, inputs, held)
                first = summaries.launches(values, q, held) if summaries else ()
                return values, first + own.planning

            def launch(
                values: list[Any], first: _Launches, q: Tensor, k: Tensor, v: Any, out: Tensor
            ) -> None:
                q_at = values[q_place] = q.data_ptr()
                k_at = values[k_place] = k.data_ptr()
                v_at = values[v_place] = k_at if v is None else v.data_ptr()
                values[out_place], maps, launches = out.data_ptr(), no_maps, fast
                if odd_strides or (q_at | k_at | v_at) & 15:
                    values[_PLAIN], launches = True, own.unaligned
                elif encode:
                    caches = (k_at, *k_strides), v_strides and (v_at, *v_strides)
                    maps = encode(*caches, requests, kv_len)
                module.launch(pack(*values) + maps, first + launches)

            return begin, launch

        return sized
