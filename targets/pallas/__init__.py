"""The Pallas target: one Python module a variant, for TPUs and Pallas's interpreter."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import (
    BackwardKernels,
    Binary,
    Kernels,
    SharedKernels,
    Target,
    TileShape,
    required,
)
from attnc.targets.pallas import backward, compiler, schedule, source

if TYPE_CHECKING:
    from torch import device


def _require_jax() -> str:
    return str(required("the pallas target", "jax", "pallas").__version__)


def _with_jax(module: str) -> Any:
    _require_jax()
    return importlib.import_module(f"{__name__}.{module}")


def _require_cpu(on: device) -> None:
    if on.type != "cpu":
        raise TargetError(
            f"the pallas target takes JAX arrays, or torch tensors on the CPU, not on `{on}`; "
            'move the tensors to the CPU, or use target="triton"'
        )


class PallasTarget:
    """Generating source needs neither JAX nor torch, so what uses them is imported on first use."""

    name = "pallas"
    architectures: tuple[str, ...] = tuple(compiler.TOPOLOGIES)

    def sources(self, variant: Variant) -> Mapping[str, str]:
        return {f"{variant.name}.py": source.variant_source(variant)}

    def backward_sources(self, variant: Variant) -> Mapping[str, str]:
        return {f"{variant.name}_backward.py": backward.backward_source(variant)}

    def shared_sources(self) -> Mapping[str, str]:
        return {"shared_ops.py": source.shared_source()}

    def plan_inputs(self, variant: Variant) -> tuple[str, ...]:
        return ()

    def tile_shapes(self, variant: Variant, on: device) -> tuple[TileShape, ...]:
        _require_cpu(on)
        tilings = schedule.for_interpreter(variant)
        return tuple(TileShape(t.tokens * variant.group, t.keys) for t in tilings)

    def jax_kernels(self, variant: Variant) -> Any:
        """The generated entry points, for JAX arrays. With no TPU they are interpreted."""
        return _with_jax("runtime").EntryPoints(source.variant_source(variant))

    def jax_backward_kernels(self, variant: Variant) -> Any:
        return _with_jax("runtime").EntryPoints(backward.backward_source(variant))

    def jax_shared_kernels(self) -> Any:
        return _with_jax("runtime").EntryPoints(source.shared_source())

    def schedules(self, variant: Variant) -> Mapping[str, tuple[TileShape, ...]]:
        tilings = schedule.for_device(variant)
        shapes = tuple(TileShape(t.tokens * variant.group, t.keys) for t in tilings)
        return dict.fromkeys(self.architectures, shapes)

    walked = staticmethod(source.walked)

    def kernels(self, variant: Variant, on: device) -> Kernels:
        _require_cpu(on)
        tensors = _with_jax("tensors")
        kind = tensors.TorchIndexKernels if variant.is_indexer else tensors.TorchKernels
        return cast(Kernels, kind(variant))

    def backward_kernels(self, variant: Variant, on: device) -> BackwardKernels:
        _require_cpu(on)
        return cast(BackwardKernels, _with_jax("tensors").TorchBackwardKernels(variant))

    def shared_kernels(self, on: device) -> SharedKernels:
        _require_cpu(on)
        return cast(SharedKernels, _with_jax("tensors").TorchSharedKernels())

    def build(self, variant: Variant | None, architecture: str) -> tuple[Binary, ...]:
        _require_jax()
        return compiler.build(variant, architecture)

    def toolchain(self) -> str:
        return f"JAX {_require_jax()}"


TARGET: Target = PallasTarget()
