"""The Triton target: one Python module a variant, for NVIDIA and AMD GPUs and the interpreter."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from attnc.codegen.lower import lower
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import Binary, Kernels, SharedKernels, Target, TileShape
from attnc.targets.triton import schedule, source

if TYPE_CHECKING:
    from torch import device


def _require_toolchain() -> None:
    for package in "torch", "triton":
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise TargetError(
                f"the triton target needs {package} ({error}); install attnc with its `triton` "
                "extra, or run `pip install torch triton`"
            ) from error


class TritonTarget:
    """Generating source needs neither torch nor Triton, so `runtime` is imported on first use."""

    name = "triton"
    architectures: tuple[str, ...] = tuple(schedule.SHARED_BYTES)

    def sources(self, variant: Variant) -> Mapping[str, str]:
        return {f"{variant.name}.py": source.variant_source(variant)}

    def shared_sources(self) -> Mapping[str, str]:
        return {f"{source.SHARED_MODULE}.py": source.shared_source()}

    def plan_inputs(self, variant: Variant) -> tuple[str, ...]:
        return tuple(input.name for input in lower(variant).plan_inputs)

    def tile_shapes(self, variant: Variant, on: device) -> tuple[TileShape, ...]:
        _require_toolchain()
        from attnc.targets.triton import runtime

        available = (
            source.Interpreter.shared_bytes if on.type == "cpu" else runtime.shared_bytes(on)
        )
        size = max(size for size in schedule.SHARED_BYTES.values() if size <= available)
        return tuple(TileShape(t.rows, t.keys) for t in schedule.schedule(variant, size).tilings)

    def schedules(self, variant: Variant) -> Mapping[str, tuple[TileShape, ...]]:
        return {
            name: tuple(TileShape(t.rows, t.keys) for t in schedule.schedule(variant, size).tilings)
            for name, size in schedule.SHARED_BYTES.items()
        }

    def kernels(self, variant: Variant, on: device) -> Kernels:
        _require_toolchain()
        from attnc.targets.triton import runtime

        (text,) = self.sources(variant).values()
        kernels: Kernels = runtime.entry_points(text, on)
        return kernels

    def shared_kernels(self, on: device) -> SharedKernels:
        _require_toolchain()
        from attnc.targets.triton import runtime

        (text,) = self.shared_sources().values()
        kernels: SharedKernels = runtime.entry_points(text, on)
        return kernels

    def build(self, variant: Variant | None, architecture: str) -> tuple[Binary, ...]:
        _require_toolchain()
        from attnc.targets.triton import runtime

        (text,) = (self.shared_sources() if variant is None else self.sources(variant)).values()
        return runtime.build(text, architecture)

    def toolchain(self) -> str:
        _require_toolchain()
        from attnc.targets.triton import runtime

        return runtime.VERSIONS


TARGET: Target = TritonTarget()
