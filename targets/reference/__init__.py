"""The reference interpreter as a target: float64 on any device, and no source to generate."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING

from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import BackwardKernels, Binary, Kernels, SharedKernels, Target, TileShape

if TYPE_CHECKING:
    from torch import device


class ReferenceTarget:
    name = "reference"
    architectures: tuple[str, ...] = ()

    def sources(self, variant: Variant) -> Mapping[str, str]:
        return {}

    def backward_sources(self, variant: Variant) -> Mapping[str, str]:
        return {}

    def shared_sources(self) -> Mapping[str, str]:
        return {}

    def plan_inputs(self, variant: Variant) -> tuple[str, ...]:
        return ()

    def tile_shapes(self, variant: Variant, on: device) -> tuple[TileShape, ...]:
        return ()

    def schedules(self, variant: Variant) -> Mapping[str, tuple[TileShape, ...]]:
        return {}

    def kernels(self, variant: Variant, on: device) -> Kernels:
        from attnc.targets.reference.kernels import ReferenceKernels

        _require_support(on)
        return ReferenceKernels(variant)

    def backward_kernels(self, variant: Variant, on: device) -> BackwardKernels:
        from attnc.targets.reference.kernels import ReferenceKernels

        _require_support(on)
        return ReferenceKernels(variant)

    def shared_kernels(self, on: device) -> SharedKernels:
        from attnc.targets.reference.kernels import ReferenceSharedKernels

        _require_support(on)
        return ReferenceSharedKernels()

    def build(self, variant: Variant | None, architecture: str) -> tuple[Binary, ...]:
        raise TargetError(f"the reference is an interpreter and builds nothing for {architecture}")

    def toolchain(self) -> str:
        try:
            return f"torch {metadata.version('torch')}"
        except metadata.PackageNotFoundError:
            raise TargetError("the reference needs PyTorch: pip install torch") from None


def _require_support(on: device) -> None:
    if on.type not in ("cpu", "cuda"):
        raise TargetError(f"the reference runs on cpu and cuda tensors, not on {on.type}")


TARGET: Target = ReferenceTarget()
