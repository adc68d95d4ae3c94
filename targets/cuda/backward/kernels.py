"""The backward pass on torch tensors. templates/cuda/backward/host.j2 is the same in C++."""

import math
from typing import Any

import torch
from torch import Tensor

from attnc.codegen import abi
from attnc.codegen.backward import Backward
from attnc.codegen.work.machine import MOST
from attnc.dsl.errors import InputError
from attnc.targets.cuda.backward import layout
from attnc.targets.cuda.backward.schedule import Tiling
from attnc.targets.cuda.backward.source import summarised
from attnc.targets.cuda.driver import Module
from attnc.targets.cuda.packing import Packer
from attnc.targets.cuda.summaries import Summaries
from attnc.targets.cuda.tensor_maps import MapFields
from attnc.targets.cuda.tiles import Limits, round_up


def _aligned(x: Tensor) -> Tensor:
    """Tiles are copied in rows that start on 16 bytes."""
    *outer, inner = x.stride()
    if inner == 1 and not (x.data_ptr() % 16 or any(step * x.itemsize % 16 for step in outer)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _by_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


class Kernels:
    def __init__(self, backward: Backward, tiling: Tiling | None, module: Module) -> None:
        self._backward, self._tiling, self._module = backward, tiling, module
        self._box = tiling.box if tiling else 0
        self._variant, is_tiled = backward.forward.variant, tiling is not None
        self._regions = layout.regions(backward, is_tiled)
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
        self._launches = []
        for each in layout.launches(backward, is_tiled):
            size = (
                (tiling.threads, tiling.shared_bytes)
                if tiling and each.kernel == "tiles"
                else (Limits.threads, 0)
            )
            self._launches.append((each, module.kernel(f"{prefix}_{each.kernel}_kernel", *size)))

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
        variant, tiling = self._variant, self._tiling
        inputs = {each.name: keywords.pop(each.name) for each in variant.read_inputs}
        rows = {"q": q, "k_cache": k, "v_cache": v, "out": results[0], "d_out": d_results[0]}
        laid = _aligned if tiling else _by_rows
        given: dict[str, Any] = {name: laid(x) for name, x in rows.items() if x is not None}
        d_q, d_k, d_v = (x if x is None else laid(torch.empty_like(x)) for x in (q, k, v))
        shapes = {name: getattr(inputs[name], "shape", ()) for name in wanted}
        found = {name: q.new_zeros(shape, dtype=torch.float32) for name, shape in shapes.items()}
        if variant.dense:
            requests, _, q_len, _ = q.shape
            tokens, keys, lanes = requests * q_len, k.shape[2], requests * variant.kv_heads
            given.update(cu_q_lens=q_len, kv_lens=keys)
        else:
            requests, tokens = len(keywords["kv_lens"]), len(q)
            keys, lanes = len(k), variant.kv_heads
        key_tiles = -(-keys // (tiling.held if tiling else 1))
        if max(keys, lanes * key_tiles * variant.group, tokens * variant.heads) > MOST:
            raise InputError(f"`k`: expected fewer keys for a backward pass, got {list(k.shape)}")
        if variant.latent and keywords.get("v_scale") is None:
            keywords["v_scale"] = keywords.get("k_scale")
        deterministic = deterministic or variant.batch_invariant
        given.update(keywords, lse=results[1], d_lse=d_results[1], d_q=d_q, d_k=d_k, d_v=d_v)
        given.update(requests=requests, tokens=tokens, deterministic=deterministic)
        held: list[Any] = []
        values = self._packer.values(given, held)
        self._inputs.fill(values, inputs, held)
        for name, gradient in found.items():
            values[self._packer.places[f"grad_{name}"]] = gradient.data_ptr()

        counts = {f"entries_{x.name}": 0 for x in self._backward.inputs}
        counts |= {f"entries_{name}": x.numel() for name, x in found.items()}
        counts.update(
            tokens=tokens, token_pairs=(tokens + 1) // 2, lanes=lanes, key_tiles=key_tiles
        )
        counts.update(deterministic=deterministic, handed=tiling.handed if tiling else 0)
        held.append(self._workspace(q, counts, values))
        first = self._summaries.launches(values, q, held) if self._summaries else ()
        each_block = layout.block_rows(tiling is not None)
        heads, rows_of_one = (variant.heads, tokens) if tiling else (1, tokens * variant.heads)
        blocks = {"rows": heads * -(-rows_of_one // each_block), "cores": self._module.cores}
        blocks["spread"] = 4 * self._module.cores
        is_fixed, ending = deterministic and (wanted or not tiling), self._ending(given)
        for launch, kernel in self._launches:
            if is_fixed or not launch.only_fixed:
                arguments = self._packer.struct.pack(*values, key_tiles, launch.stage) + ending
                self._module.launch(arguments, (*first, (kernel, blocks[launch.blocks])))
                first = ()
        assert d_q is not None and d_k is not None
        return d_q, d_k, d_v, found

    def _workspace(self, like: Tensor, counts: dict[str, int], values: list[Any]) -> Tensor:
        """Puts each region's address at the end of `values`."""
        starts, cleared = [0], 0
        for region in self._regions:
            length = math.prod(counts[x] if isinstance(x, str) else x for x in region.factors)
            starts.append(starts[-1] + round_up(length * region.element_bytes, layout.ALIGNMENT))
            cleared = starts[-1] if region.is_cleared else cleared
        # In deterministic mode `empty` would fill it all, which takes a tenth of a short call.
        storage = torch.UntypedStorage(starts.pop(), device=like.device)
        memory = like.new_empty(0, dtype=torch.uint8).set_(storage)
        memory[:cleared].zero_()
        values[-len(starts) :] = (memory.data_ptr() + start for start in starts)
        return memory

    def _ending(self, given: dict[str, Any]) -> bytes:
        if self._maps is None or not self._box:
            return self._maps.absent if self._maps else b""
        maps = []
        for x in given["q"], given["d_out"]:
            x = x if self._variant.dense else x.transpose(0, 1)[None]
            strides = [2 * step for step in x.stride()[2::-1]]
            box = 64, self._box, 1, 1
            maps.append(self._module.tensor_map(x.data_ptr(), x.shape[::-1], strides, box))
        return self._maps.holding(maps)
