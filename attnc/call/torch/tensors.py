"""A call on torch tensors: the checks of one tensor."""

import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad

from attnc.call import dispatch
from attnc.call.arrays import Arrays, DTypes, Turns
from attnc.call.torch.overlap import apart, writable
from attnc.call.torch.streams import StreamTurns
from attnc.call.wording import NeedsGradient, wrong, wrong_kind
from attnc.dsl.ir import DType, Format, Variant
from attnc.targets.base import Kernels, SharedKernels, Target
from attnc.tuned import stored

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.element) for dtype in DType}

_NAMES = {
    dtype: sys.intern(str(dtype).removeprefix("torch."))
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
NO_GRADIENTS = "call under torch.inference_mode() or torch.no_grad(), or detach it"
_STRIDED = torch.strided
_is_grad_enabled = torch.is_grad_enabled
_is_transformed = torch._C._are_functorch_transforms_active


class Tensors(Arrays):
    """`Arrays` for the tensors of one device."""

    # Engines often hold it as bytes.
    fp8: DTypes = ("float8_e4m3fn", "uint8")

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __str__(self) -> str:
        return str(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return _tensors_on, (self.device,)

    def shape(self, name: str, value: object, dtypes: DTypes) -> tuple[int, ...]:
        if not isinstance(value, Tensor):
            raise wrong_kind(name, "a torch tensor", value)
        if _NAMES.get(value.dtype) not in dtypes:
            expected = " or ".join(f"torch.{dtype}" for dtype in dtypes)
            raise wrong(name, f"dtype {expected}", str(value.dtype))
        if value.device != self.device:
            expected = f"a tensor on {self.device}, the call's device"
            raise wrong(name, expected, f"one on {value.device}")
        if value.layout is not _STRIDED or value.is_nested:
            raise wrong(name, "a dense tensor", "a sparse or nested one")
        if forward_ad._current_level >= 0 or _is_transformed():
            no_transform(name, value)
        if value.requires_grad:
            no_gradient(name, value)
        return value.shape

    def channels(self, name: str, value: Tensor) -> None:
        if value.stride()[-1] != 1 and value.shape[-1] > 1 and value.numel():
            raise wrong(name, "a last stride of 1", f"strides {list(value.stride())}")

    def rows(self, name: str, cache: Tensor) -> None:
        (words, packing), (outer, inner) = cache.shape[-3:-1], cache.stride()[-3:-1]
        if outer != packing * inner and words > 1 and packing > 1 and cache.numel():
            expected = "strides that let the two axes before the last be viewed as one"
            raise wrong(name, expected, f"strides {list(cache.stride())}")

    def words(self, name: str, cache: Tensor, format: Format) -> None:
        shape, strides, unit = cache.shape, cache.stride(), format.alignment
        if not cache.numel() or format.plain:
            return
        steps = [stride for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
        if format.is_planar:
            if not (cache[0] if cache.ndim == 4 else cache).is_contiguous():
                raise wrong(name, "each page as one run of bytes", f"strides {list(strides)}")
            steps = [strides[0]] if cache.ndim == 4 and shape[0] > 1 else []
        if cache.data_ptr() % unit or any(step % unit for step in steps):
            expected = f"an address and strides that are multiples of {unit}, for its scales"
            raise wrong(name, expected, f"strides {list(strides)} from {cache.data_ptr():#x}")

    def replaceable(self, k_cache: Tensor, v_cache: Tensor | None) -> None:
        writable("k_cache", k_cache)
        if v_cache is not None:
            writable("v_cache", v_cache)
            apart("v_cache", v_cache, ("k_cache", k_cache))

    def turns(self) -> Turns:
        return StreamTurns(self.device) if self.device.type == "cuda" else Turns()

    def full(self, shape: tuple[int, ...], value: float, dtype: str) -> Tensor:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=self.device)

    def read(self, name: str, value: Tensor) -> NDArray[Any]:
        return (value.float() if value.is_floating_point() else value).numpy(force=True)

    def for_reference(self, name: str, value: Tensor | NDArray[np.int64]) -> Tensor:
        return torch.as_tensor(value, device=self.device)

    def target(self, named: Target | None) -> Target:
        return named or dispatch.fastest(self.device)

    def kernels(self, named: Target | None, variant: Variant) -> Kernels:
        target = named or dispatch.fastest(self.device, variant)
        return stored.kernels(target, variant, self.device)

    def shared_kernels(self, named: Target | None) -> SharedKernels:
        return self.target(named).shared_kernels(self.device)


def no_gradient(name: str, value: Tensor) -> None:
    if value.requires_grad and _is_grad_enabled():
        expected = "a tensor that needs no gradient (this operation has no backward pass)"
        raise NeedsGradient(str(wrong(name, expected, "one with requires_grad=True", NO_GRADIENTS)))


def no_transform(name: str, value: Tensor) -> None:
    """A kernel reads a tensor's memory, and so would drop its tangent or its batch."""
    if _is_transformed():
        remedy = "call outside it: use torch.autograd.grad for gradients, and one call for a batch"
        got = "one under torch.func or torch.vmap, which attnc has no rules for"
        raise wrong(name, "a plain tensor", got, remedy)
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
        expected = "a tensor with no tangent (there is no forward-mode derivative)"
        raise wrong(name, expected, "a dual tensor", "use backward(), or detach it")


_by_device: dict[torch.device, Arrays] = {}


def tensors_like(value: Any) -> Arrays:
    return _by_device.get(value.device) or _tensors_on(value.device)


def _tensors_on(device: torch.device) -> Arrays:
    return _by_device.setdefault(device, Tensors(device))
