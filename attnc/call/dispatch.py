"""Which target runs a call."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from attnc import targets
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import Target

if TYPE_CHECKING:
    from torch import device

AUTO = "auto"

# By the type of a torch device. On the CPU the reference beats any target's interpreter.
_FASTEST = {"cpu": "reference", "cuda": "triton", "xpu": "sycl"}
FOR_JAX = "pallas"


def named(target: str | Target) -> Target | None:
    """None stands for `auto`, which waits for the tensors."""
    if isinstance(target, str):
        return None if target == AUTO else targets.get(target)
    if not hasattr(target, "kernels"):
        choices = ", ".join((AUTO, *targets.names()))
        raise TargetError(f"there is no target {target!r}; use one of: {choices}")
    return target


def takes_jax(target: Target) -> bool:
    """Such a target also has `jax_kernels(variant)` and `jax_shared_kernels()`."""
    return hasattr(target, "jax_kernels")


def takes_gpu_tensors(target: Target) -> bool:
    """CUDA tensors. A target on JAX reaches its device through JAX, and SYCL's is an XPU."""
    return not takes_jax(target) and "cuda" in getattr(target, "device_types", ("cuda",))


def built_instead(target: Target) -> tuple[str, ...]:
    """For a target that cannot run on the CPU, what to build for in place of a run."""
    return tuple(getattr(target, "built_instead", ()))


def fastest(on: device, variant: Variant | None = None) -> Target:
    if on.type not in _FASTEST:
        devices = " or ".join(_FASTEST)
        raise TargetError(f"no target of this release runs on {on.type}; use {devices} tensors")
    if on.type == "cuda" and _prefers_cuda(on, variant):
        return targets.get("cuda")
    return targets.get(_FASTEST[on.type])


def has_backward(target: Target) -> bool:
    """Such a target has `backward_sources(variant)` and `backward_kernels(variant, on)`."""
    return hasattr(target, "backward_kernels")


def with_backward(named: Target | None, on: device, variant: Variant) -> list[Target]:
    """Those that may run a call's backward pass, the best first."""
    choices = [named] if named else [fastest(on, variant), targets.get(_FASTEST[on.type])]
    if choices[0].name == "cuda" and not named and find_spec("triton"):
        from attnc.targets.cuda import TARGET as cuda

        # Without tiles it is far the slower.
        choices = choices if cuda.backward_tilings(variant) else choices[::-1]
    if found := list(filter(has_backward, dict.fromkeys(choices))):
        return found
    others = ", ".join(name for name in targets.names() if has_backward(targets.get(name)))
    remedy = f"use one that has ({others}), or call under torch.no_grad()"
    raise TargetError(
        f"the {choices[-1].name} target has no backward pass on torch tensors; {remedy}"
    )


def _prefers_cuda(on: device, variant: Variant | None) -> bool:
    """Where it is known to beat Triton, or is the only one of the two that can run."""
    from attnc.targets.cuda import TARGET as cuda

    try:
        cuda.toolchain()
        architecture = cuda.architecture(on)
    except TargetError:
        return False
    if find_spec("triton") is None:
        return True
    return variant is not None and cuda.outruns_triton(variant, architecture)
