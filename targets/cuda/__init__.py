"""The CUDA target: one C++ file and one header a variant, for NVIDIA GPUs from sm_80."""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, cast

from attnc.codegen.backward import lower_backward
from attnc.codegen.program import lower
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import DType, Variant
from attnc.targets.base import (
    BackwardKernels,
    Binary,
    Kernels,
    SharedKernels,
    TileShape,
    Tunable,
    require_known,
)
from attnc.targets.cuda import ampere, compiler, hopper, machine_code, prefixes, records, source
from attnc.targets.cuda.backward import source as backward_source
from attnc.targets.cuda.backward.schedule import Tiling, Tilings, tilings
from attnc.targets.cuda.index_schedule import IndexLimits, index_tiles
from attnc.targets.cuda.schedule import Schedule
from attnc.targets.cuda.tiles import LEAST_SHARED

if TYPE_CHECKING:
    from torch import device

    from attnc.targets.cuda.driver import Module

# Set to "sm_80", this makes an H100 take the kernel that an A100 would.
PATH_VARIABLE = "ATTNC_CUDA_PATH"


class CudaTarget(Tunable):
    """Generating source needs neither torch nor NVRTC, so they are imported on first use."""

    name = "cuda"
    architectures: tuple[str, ...] = ("sm_90a", "sm_80", "sm_89", "sm_100", "sm_120")
    # It has no interpreter. With no GPU, `attnc verify` builds each of its kernels instead.
    built_instead: tuple[str, ...] = architectures[:2]

    def __init__(self, path: str | None = None) -> None:
        """`path` takes the place of PATH_VARIABLE."""
        self._path = path
        self._settings: Mapping[str, int] = {}

    def sources(self, variant: Variant) -> Mapping[str, str]:
        if variant.is_indexer:
            return source.indexer_sources(variant, index_tiles(variant))
        return source.variant_sources(variant, self.schedule(variant))

    def backward_sources(self, variant: Variant) -> Mapping[str, str]:
        return backward_source.sources(lower_backward(variant), self.backward_tilings(variant))

    def shared_sources(self) -> Mapping[str, str]:
        return source.shared_sources()

    def tile_shapes(self, variant: Variant, on: device) -> tuple[TileShape, ...]:
        return self._shapes(variant, self.architecture(on))

    def schedules(self, variant: Variant) -> Mapping[str, tuple[TileShape, ...]]:
        return {name: self._shapes(variant, name) for name in self.architectures}

    def kernels(self, variant: Variant, on: device) -> Kernels:
        sources = self.sources(variant)
        module = self.module(sources, on)
        from attnc.targets.cuda import index_kernels, kernels

        if variant.is_indexer:
            return cast(Kernels, index_kernels.IndexKernels(variant, index_tiles(variant), module))
        chosen = self.schedule(variant)
        kind = kernels.DenseKernels if variant.dense else kernels.Kernels
        tiles, sharing = chosen.on(self.architecture(on)), prefixes.switched_on(sources)
        return kind(variant, tiles, module, chosen.box, partial(self.module, sharing, on))

    def backward_kernels(self, variant: Variant, on: device) -> BackwardKernels:
        tiling = self._backward_tiling(variant, self.architecture(on))
        module = self.module(self.backward_sources(variant), on)
        from attnc.targets.cuda.backward.kernels import Kernels

        return Kernels(lower_backward(variant), tiling, module)

    def shared_kernels(self, on: device) -> SharedKernels:
        module = self.module(self.shared_sources(), on)
        from attnc.targets.cuda import shared_kernels

        return shared_kernels.SharedKernels(module)

    def build(self, variant: Variant | None, architecture: str) -> tuple[Binary, ...]:
        require_known("cuda", architecture, self.architectures)
        sources = self.shared_sources() if variant is None else self.sources(variant)
        shared_bytes = self._shared_bytes(variant, architecture) if variant else {}
        return _binaries(sources, architecture, shared_bytes)

    def build_backward(self, variant: Variant, architecture: str) -> tuple[Binary, ...]:
        require_known("cuda", architecture, self.architectures)
        tiling = self._backward_tiling(variant, architecture)
        name = f"{records.prefix(variant)}_backward_tiles_kernel"
        shared_bytes = {name: tiling.shared_bytes} if tiling else {}
        return _binaries(self.backward_sources(variant), architecture, shared_bytes)

    def toolchain(self) -> str:
        return compiler.version()

    def schedule(self, variant: Variant) -> Schedule:
        families = hopper.tiles(variant, self._settings), ampere.tiles(variant)
        return Schedule(tuple(filter(None, families)))

    def backward_tilings(self, variant: Variant) -> Tilings | None:
        return tilings(lower_backward(variant))

    def choices(self, variant: Variant, architecture: str) -> Mapping[str, tuple[int, ...]]:
        has_knobs = architecture == hopper.ARCHITECTURE and not variant.is_indexer
        return hopper.choices(variant) if has_knobs else {}

    def tuned(self, settings: Mapping[str, int]) -> CudaTarget:
        other = copy(self)
        other._settings = dict(settings)
        return other

    def outruns_triton(self, variant: Variant, architecture: str) -> bool:
        """What has not been timed stays with Triton: other devices, and other mixes of types.

        One format was timed, and the others take the same path.
        """
        if architecture != hopper.ARCHITECTURE:
            return False
        if variant.is_indexer:
            return index_tiles(variant).stages > 0
        timed = variant.formats or variant.kv_dtype in (variant.dtype, DType.E4M3)
        return bool(timed) and hopper.default_knobs(variant) is not None

    def architecture(self, on: device) -> str:
        """What to build for a device."""
        import torch

        if on.type != "cuda" or torch.version.hip is not None:
            raise TargetError(
                f"the cuda target runs on NVIDIA GPUs, not on `{on}`; use another target, or "
                "`attnc verify --arch sm_90a` to build without one"
            )
        major, minor = torch.cuda.get_device_capability(on)
        if major < 8:
            raise TargetError(
                f"the cuda target needs compute capability 8.0 or later, and {on} has "
                f'{major}.{minor}; use a newer GPU, or target="reference"'
            )
        path = self._path or os.environ.get(PATH_VARIABLE, "")
        if path not in ("", "sm_80"):
            raise TargetError(f"{PATH_VARIABLE} is `{path}`; set it to sm_80, or leave it unset")
        return "sm_90a" if (major, minor) == (9, 0) and not path else f"sm_{major}{minor}"

    def module(self, sources: Mapping[str, str], on: device) -> Module:
        architecture = self.architecture(on)
        self.toolchain()
        from attnc.targets.cuda.driver import Module

        return Module(compiler.keep(sources), architecture, on)

    def _backward_tiling(self, variant: Variant, architecture: str) -> Tiling | None:
        found = self.backward_tilings(variant)
        if (
            found
            and found.on(architecture) is found.least
            and found.least.shared_bytes > LEAST_SHARED
        ):
            raise TargetError(
                f"the cuda target's backward pass for `{variant.name}` needs more shared memory "
                f'than {architecture} has; use target="triton"'
            )
        return found.on(architecture) if found else None

    def _shapes(self, variant: Variant, architecture: str) -> tuple[TileShape, ...]:
        if variant.is_indexer:
            return (TileShape(IndexLimits.rows * variant.heads, index_tiles(variant).keys),)
        tiles = self.schedule(variant).on(architecture)
        program = lower(variant)

        def shape(rows: int, keys: int, align: int, one_head_from: int = 0) -> TileShape:
            moves = program.walks_one_interval and not variant.keys and align < keys
            by_blocks = program.block_test is not None
            return TileShape(rows, keys, align if moves else 0, one_head_from, by_blocks)

        team = [shape(tiles.short_rows, tiles.team_keys, 1)] if tiles.team_keys else []
        # A request of few rows fills only 64 of a tile's.
        few = [shape(64, tiles.keys, tiles.align)] if tiles.rows > 64 else []
        one_head_from = program.one_head_from(tiles.rows)
        return *team, *few, shape(tiles.rows, tiles.keys, tiles.align, one_head_from)

    def _shared_bytes(self, variant: Variant, architecture: str) -> dict[str, int]:
        """Of the kernel that is given shared memory at its launch."""
        prefix = records.prefix(variant)
        if variant.is_indexer:
            return {f"{prefix}_score_kernel": index_tiles(variant).shared_bytes}
        return {f"{prefix}_attend_kernel": self.schedule(variant).on(architecture).shared_bytes}


def _binaries(
    sources: Mapping[str, str], architecture: str, shared_bytes: Mapping[str, int]
) -> tuple[Binary, ...]:
    built = machine_code.kernels(compiler.build(compiler.keep(sources), architecture))
    return tuple(Binary(name, shared_bytes.get(name, 0), code) for name, code in built.items())


TARGET = CudaTarget()
