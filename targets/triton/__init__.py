"""The Triton target: one Python module a variant, for NVIDIA and AMD GPUs and the interpreter."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from copy import copy
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING

from attnc.codegen.program import lower
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import (
    BackwardKernels,
    Binary,
    Kernels,
    SharedKernels,
    Target,
    TileShape,
    Tunable,
    required,
)
from attnc.targets.triton import backward, knobs, schedule, source

if TYPE_CHECKING:
    from torch import device


def _runtime() -> ModuleType:
    for package in "torch", "triton":
        required("the triton target", package, "triton")
    return importlib.import_module("attnc.targets.triton.runtime")


class TritonTarget(Tunable):
    """Generating source needs neither torch nor Triton, so `runtime` is imported on first use."""

    name = "triton"
    architectures: tuple[str, ...] = tuple(schedule.DEVICES)
    # Of a tuned target.
    _settings: Mapping[str, int] = MappingProxyType({})

    def sources(self, variant: Variant) -> Mapping[str, str]:
        return {f"{variant.name}.py": source.variant_source(variant, self._settings)}

    def backward_sources(self, variant: Variant) -> Mapping[str, str]:
        return {f"{variant.name}_backward.py": backward.backward_source(variant)}

    def shared_sources(self) -> Mapping[str, str]:
        return {f"{source.SHARED_MODULE}.py": source.shared_source()}

    def tile_shapes(self, variant: Variant, on: device) -> tuple[TileShape, ...]:
        return self.schedules(variant)[self.architecture(on)]

    def schedules(self, variant: Variant) -> Mapping[str, tuple[TileShape, ...]]:
        """What each device tries first. Its compiler may yet halve the rows or the keys."""
        program, by_class = lower(variant), knobs.schedules(variant, self._settings)
        return {
            name: tuple(
                TileShape(t.rows, t.keys, one_head_from=program.one_head_from(t.rows))
                for t in by_class[schedule.class_of(name)].tilings
            )
            for name in self.architectures
        }

    def architecture(self, on: device) -> str:
        """A device that has no class of its own goes by the one whose tiles it takes."""
        runtime = _runtime()
        available, own = source.INTERPRETER["shared_bytes"], schedule.HOPPER
        if on.type != "cpu":
            available, own = runtime.shared_bytes(on), runtime.architecture(on)
        sizes = {name: size for name, size in schedule.SHARED_BYTES.items() if size <= available}
        if not sizes:
            raise TargetError(
                f"the triton target needs {min(schedule.SHARED_BYTES.values())} bytes of shared "
                f'memory, and {on} has {available}; use another GPU, or target="reference"'
            )
        return max(sizes, key=lambda name: (sizes[name], name == own, name != schedule.HOPPER))

    def choices(self, variant: Variant, architecture: str) -> Mapping[str, tuple[int, ...]]:
        return knobs.choices(variant, schedule.class_of(architecture))

    def tuned(self, settings: Mapping[str, int]) -> Target:
        target = copy(self)
        target._settings = dict(settings)
        return target

    def kernels(self, variant: Variant, on: device) -> Kernels:
        runtime = _runtime()
        tuned = self._tuned_tilings(variant, self.architecture(on)) if self._settings else ()
        (text,) = self.sources(variant).values()
        if tuned and on.type != "cpu":
            runtime.require_fit(text, runtime.architecture(on), runtime.shared_bytes(on), tuned)
        kernels: Kernels = runtime.entry_points(text, on)
        return kernels

    def backward_kernels(self, variant: Variant, on: device) -> BackwardKernels:
        kernels: BackwardKernels = _runtime().entry_points(backward.backward_source(variant), on)
        return kernels

    def shared_kernels(self, on: device) -> SharedKernels:
        kernels: SharedKernels = _runtime().entry_points(source.shared_source(), on)
        return kernels

    def build(self, variant: Variant | None, architecture: str) -> tuple[Binary, ...]:
        runtime = _runtime()
        limit = schedule.shared_bytes_of(architecture)
        (text,) = (self.shared_sources() if variant is None else self.sources(variant)).values()
        if variant is not None and (tuned := self._tuned_tilings(variant, architecture)):
            runtime.require_fit(text, architecture, limit, tuned)
        return tuple(runtime.build(text, architecture, limit))

    def build_backward(self, variant: Variant, architecture: str) -> tuple[Binary, ...]:
        limit = schedule.shared_bytes_of(architecture)
        return tuple(_runtime().build(backward.backward_source(variant), architecture, limit))

    def toolchain(self) -> str:
        return str(_runtime().VERSIONS)

    def _tuned_tilings(self, variant: Variant, architecture: str) -> tuple[int, ...]:
        """These must fit as they are: smaller ones would not be what was asked for, and timed."""
        return knobs.changed(variant, self._settings, schedule.class_of(architecture))


TARGET: Tunable = TritonTarget()
