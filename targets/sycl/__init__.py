"""The SYCL target: a C header and a source file a variant, for Intel GPUs and the CPU device."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from attnc.codegen.program import lower
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import Binary, Kernels, SharedKernels, Target, TileShape
from attnc.targets.sycl import abi, ahead_of_time, schedule, source, toolchain
from attnc.targets.sycl.schedule import Body

if TYPE_CHECKING:
    from torch import device

    from attnc.targets.sycl.runtime import Module


def _setting(variable: str, *choices: str) -> str:
    """The first choice is the default."""
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise TargetError(f"{variable} is `{value}`; use one of: {', '.join(choices)}")
    return value


def _shapes(variant: Variant, body: Body) -> tuple[TileShape, ...]:
    apart, tilings = lower(variant).one_head_from, schedule.tilings(variant, body)
    return tuple(TileShape(t.rows, t.keys, one_head_from=apart(t.rows)) for t in tilings)


@dataclass(unsafe_hash=True)
class SyclTarget(Target):
    """Generating source needs neither torch nor icpx, so `runtime` is imported on first use."""

    body: Body | None = None  # None: as ATTNC_SYCL_BODY says, or else the best for the device
    flags: tuple[str, ...] = ()  # more for icpx
    name: str = "sycl"
    architectures: tuple[str, ...] = tuple(ahead_of_time.DEVICES)
    device_types: tuple[str, ...] = ("cpu", "xpu")

    def sources(self, variant: Variant) -> Mapping[str, str]:
        return source.variant_sources(variant)

    def shared_sources(self) -> Mapping[str, str]:
        return source.shared_sources()

    def tile_shapes(self, variant: Variant, on: device) -> tuple[TileShape, ...]:
        shapes = (shape for body in self._bodies(variant, on) for shape in _shapes(variant, body))
        return tuple(dict.fromkeys(shapes))

    def schedules(self, variant: Variant) -> Mapping[str, tuple[TileShape, ...]]:
        return {f"the {body} body": _shapes(variant, body) for body in schedule.bodies(variant)}

    def kernels(self, variant: Variant, on: device) -> Kernels:
        from attnc.targets.sycl import kernels, self_check

        def of(body: Body) -> Kernels:
            return kernels.Kernels(variant, self._load(self.sources(variant), body, on))

        first, *faster = self._bodies(variant, on)
        if not faster:
            return of(first)
        return self_check.trusted(variant, of(first), lambda: of(*faster), on)

    def shared_kernels(self, on: device) -> SharedKernels:
        from attnc.targets.sycl import kernels

        body = Body.CPU if self._chosen(on) is Body.CPU else Body.PORTABLE
        return kernels.SharedKernels(self._load(self.shared_sources(), body, on))

    def build(self, variant: Variant | None, architecture: str) -> tuple[Binary, ...]:
        if variant is None:
            kernels = [*(["Merge"] * len(abi.MERGE_DTYPES)), "ToSlots"]
            return ahead_of_time.build(self.shared_sources(), kernels, Body.PORTABLE, architecture)
        binaries: tuple[Binary, ...] = ()
        for body in schedule.bodies(variant):
            if body is not Body.CPU and self.body in (None, body):
                attends = ["Attend"] * len(schedule.tilings(variant, body))
                own = ["Score", "Select"] if variant.is_indexer else [*attends, "Finish"]
                kernels = ["Plan", *own, "Append"]
                kernels += ["Summarise"] if lower(variant).summaries else []
                binaries += ahead_of_time.build(self.sources(variant), kernels, body, architecture)
        return binaries

    def toolchain(self) -> str:
        return toolchain.find().version

    def _chosen(self, on: device) -> Body | None:
        """None if a self-check is to choose."""
        if on.type not in self.device_types:
            raise TargetError(f"the sycl target runs on an Intel GPU or the CPU, not on `{on}`")
        chosen = self.body or _setting("ATTNC_SYCL_BODY", "auto", *Body)
        if chosen == "auto":
            return Body.CPU if on.type == "cpu" else None
        if chosen == Body.XMX and on.type == "cpu" and self.body is None:
            raise TargetError("ATTNC_SYCL_BODY is `xmx`, and the CPU has no XMX units; unset it")
        return Body(chosen)

    def _bodies(self, variant: Variant, on: device) -> tuple[Body, ...]:
        """One, or the portable body and then one that must match it."""
        chosen, possible = self._chosen(on), schedule.bodies(variant)
        if chosen is None:
            return tuple(body for body in possible if body is not Body.CPU)
        if chosen not in possible:
            raise TargetError(f"XMX multiplies 16-bit operands, and `{variant.name}` has f32 ones")
        return (chosen,)

    def _load(self, sources: Mapping[str, str], body: Body, on: device) -> Module:
        from attnc.targets.sycl import runtime

        whole = _setting("ATTNC_SYCL_BUILD", "split", "whole") == "whole"
        return runtime.load(toolchain.find(), sources, (*body.flags, *self.flags), on, whole)


TARGET: Target = SyclTarget()
