"""The backward pass on torch tensors. templates/cuda/backward/host.j2 is the same in C++."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc.codegen import abi
from attnc.codegen.backward import Backward
from attnc.codegen.work.machine import MOST
from attnc.dsl.errors import InputError
from attnc.targets.cuda.backward import layout
from attnc.targets.cuda.backward.schedule import Tiling
from attnc.targets.cuda.backward.source import summarised
from attnc.targets.cuda.driver import Kernel, Module
from attnc.targets.cuda.packing import Packer
from attnc.targets.cuda.summaries import Summaries
from attnc.targets.cuda.tensor_maps import MapFields
from attnc.targets.cuda.tiles import Limits, round_up


def _aligned(x: Tensor) -> Tensor:
    """Tiles are copied in rows that start on 16 bytes."""
    *outer, inner = x.stride()
    if inner == 1 and not (x.data_ptr() | x.itemsize * math.gcd(*outer)) % 16:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _by_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


class _Step(NamedTuple):
    """What follows from a call's sizes. The workspace's are in bytes."""

    key_tiles: int
    starts: list[int]
    cleared: int
    size: int
    passes: list[tuple[int, tuple[tuple[Kernel, int], ...]]]


class Kernels:
    def __init__(self, backward: Backward, tiling: Tiling | None, module: Module) -> None:
        self._backward, self._tiling, self._module = backward, tiling, module
        self._box = tiling.box if tiling else 0
        self._variant, is_tiled = backward.forward.variant, tiling is not None
        self._regions = layout.regions(backward, is_tiled)
        self._launches = layout.launches(backward, is_tiled)
        program, prefix = summarised(backward, is_tiled), layout.prefix(backward)

        def packer(of_inputs: bool) -> Packer:
            """An input may have the name of another argument."""
            own = (x for x in layout.operation(backward) if bool(x.input) == of_inputs)
            addresses = len(program.summaries) + len(self._regions)
            return Packer(layout.record(backward), abi.Operation("", (*own,)), addresses, "ii")

        self._packer, self._inputs = packer(False), packer(True)
        self._maps = MapFields(2, self._packer.struct.size) if is_tiled else None
        self._summaries = None
        if program.summaries:
            places = self._packer.places
            self._summaries = Summaries(program, prefix, module, places, Limits.threads)
        self._names = [each.name for each in self._variant.read_inputs]
        self._kernels = {}
        for name in {each.kernel for each in self._launches}:
            threads, shared_bytes = Limits.threads, 0
            if tiling and name == "tiles":
                threads, shared_bytes = tiling.threads, tiling.shared_bytes
            self._kernels[name] = module.kernel(f"{prefix}_{name}_kernel", threads, shared_bytes)
        # A trainer's steps repeat their shapes, and mostly their addresses too.
        self._steps = lru_cache(maxsize=64)(self._lay_out)
        self._map = lru_cache(maxsize=1024)(self._encode)

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        results: tuple[Tensor, Tensor],
        d_results: tuple[Tensor, Tensor | None],
        wanted: tuple[str, ...],
        deterministic: bool,
        /,
        **keywords: Any,
    ) -> tuple[Tensor, Tensor, Tensor | None, dict[str, Tensor]]:
        variant, laid = self._variant, _aligned if self._tiling else _by_rows
        inputs = {name: keywords.pop(name) for name in self._names}
        d_q, d_k = laid(torch.empty_like(q)), laid(torch.empty_like(k))
        d_v = None if v is None else laid(torch.empty_like(v))
        shapes = {name: getattr(inputs[name], "shape", ()) for name in wanted}
        found = {name: q.new_zeros(shape, dtype=torch.float32) for name, shape in shapes.items()}
        rows = {"q": q, "k_cache": k, "v_cache": v, "out": results[0], "d_out": d_results[0]}
        given: dict[str, Any] = {name: laid(x) for name, x in rows.items() if x is not None}
        if variant.dense:
            (requests, _, q_len, _), keys = q.shape, k.shape[2]
            tokens, lanes = requests * q_len, requests * variant.kv_heads
            given.update(cu_q_lens=q_len, kv_lens=keys)
        else:
            requests, keys = len(keywords["kv_lens"]), len(k)
            tokens, lanes = len(q), variant.kv_heads
        if variant.latent and keywords.get("v_scale") is None:
            keywords["v_scale"] = keywords.get("k_scale")
        entries = tuple((name, x.numel()) for name, x in found.items())
        step = self._steps(tokens, lanes, keys, deterministic, entries)

        given.update(keywords, lse=results[1], d_lse=d_results[1], d_q=d_q, d_k=d_k, d_v=d_v)
        given.update(requests=requests, tokens=tokens, deterministic=deterministic)
        held: list[Any] = []
        values = self._packer.values(given, held)
        self._inputs.fill(values, inputs, held)
        for name, gradient in found.items():
            values[self._packer.places[f"grad_{name}"]] = gradient.data_ptr()
        # In deterministic mode `empty` would fill it all, which takes a tenth of a short call.
        storage = torch.UntypedStorage(step.size, device=q.device)
        q.new_empty(0, dtype=torch.uint8).set_(storage, 0, (step.cleared,), (1,)).zero_()
        address = storage.data_ptr()
        values[-len(step.starts) :] = [address + start for start in step.starts]

        first = self._summaries.launches(values, q, held) if self._summaries else ()
        ending = self._maps.absent if self._maps else b""
        if self._maps and self._box:
            tensors = given["q"], given["d_out"]
            ending = self._maps.holding(
                [self._map(x.data_ptr(), x.shape, x.stride()) for x in tensors]
            )
        for stage, launches in step.passes:
            arguments = self._packer.struct.pack(*values, step.key_tiles, stage) + ending
            self._module.launch(arguments, first + launches)
            first = ()
        return d_q, d_k, d_v, found

    def _lay_out(
        self,
        tokens: int,
        lanes: int,
        keys: int,
        is_fixed: bool,
        entries: tuple[tuple[str, int], ...],
    ) -> _Step:
        """`entries` has the size of each input's gradient that is wanted."""
        variant, tiling, cores = self._variant, self._tiling, self._module.cores
        key_tiles = -(-keys // (tiling.held if tiling else 1))
        if max(keys, lanes * key_tiles * variant.group, tokens * variant.heads) > MOST:
            raise InputError(f"`k`: expected fewer keys for a backward pass, got {keys} a head")
        counts = {f"entries_{x.name}": dict(entries).get(x.name, 0) for x in self._backward.inputs}
        counts.update(
            tokens=tokens, token_pairs=(tokens + 1) // 2, lanes=lanes, key_tiles=key_tiles
        )
        counts.update(deterministic=is_fixed, handed=tiling.handed if tiling else 0)
        starts, cleared = [0], 0
        for region in self._regions:
            length = math.prod(counts[x] if isinstance(x, str) else x for x in region.factors)
            starts.append(starts[-1] + round_up(length * region.element_bytes, layout.ALIGNMENT))
            cleared = starts[-1] if region.is_cleared else cleared

        heads, rows = (variant.heads, tokens) if tiling else (1, tokens * variant.heads)
        blocks = {"rows": heads * -(-rows // layout.block_rows(tiling is not None))}
        blocks.update(cores=cores, spread=4 * cores)
        has_fixed_sums = is_fixed and (entries or not tiling)
        made = (each for each in self._launches if has_fixed_sums or not each.only_fixed)
        passes = [
            (int(stage), tuple((self._kernels[each.kernel], blocks[each.blocks]) for each in its))
            for stage, its in groupby(made, lambda each: each.stage)
        ]
        return _Step(key_tiles, starts[:-1], cleared, starts[-1], passes)

    def _encode(self, address: int, shape: Sequence[int], strides: Sequence[int]) -> bytes:
        if not self._variant.dense:
            (tokens, heads, width), (by_token, by_head, _) = shape, strides
            shape, strides = (1, heads, tokens, width), (by_token, by_head, by_token)
        in_bytes = [2 * step for step in strides[2::-1]]
        return self._module.tensor_map(address, shape[::-1], in_bytes, (64, self._box, 1, 1))
