"""Checks of one argument, and the wording of their errors.

These run on every call, so a message is built only after a check has failed.
"""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from attnc.dsl.errors import InputError
from attnc.dsl.ir import INT_MAX, DType

DTypes = tuple[torch.dtype, ...]

TORCH_DTYPES = {
    DType.BF16: torch.bfloat16,
    DType.F16: torch.float16,
    DType.F32: torch.float32,
    DType.FP8_E4M3: torch.float8_e4m3fn,
}
I32: DTypes = (torch.int32,)
F32: DTypes = (torch.float32,)
FLOATS: DTypes = (torch.float32, torch.bfloat16, torch.float16)

_STRIDED = torch.strided
_is_grad_enabled = torch.is_grad_enabled


def wrong(name: str, expected: str, got: str, remedy: str = "") -> InputError:
    return InputError(f"`{name}`: expected {expected}, got {got}" + (remedy and f"; {remedy}"))


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if value is None or isinstance(value, Real):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def wrong_shape(
    name: str, shape: Sequence[int], *dims: str | int | tuple[str, int], remedy: str = ""
) -> InputError:
    """A dimension is a free name, a size, or a name with the size that it must have."""
    words = (f"{dim[0]}={dim[1]}" if isinstance(dim, tuple) else str(dim) for dim in dims)
    return wrong(name, f"shape [{', '.join(words)}]", str(list(shape)), remedy)


def device_of(name: str, value: object) -> torch.device:
    """The device of a call is that of its first tensor."""
    if not isinstance(value, Tensor):
        raise wrong(name, "a torch tensor", describe(value))
    return value.device


def tensor(name: str, value: object, dtypes: DTypes, device: torch.device) -> torch.Size:
    """Check all but the shape, and return the shape."""
    if not isinstance(value, Tensor):
        raise wrong(name, "a torch tensor", describe(value))
    if value.dtype not in dtypes:
        raise wrong(name, "dtype " + " or ".join(map(str, dtypes)), str(value.dtype))
    if value.device != device:
        raise wrong(name, f"a tensor on {device}, the call's device", f"one on {value.device}")
    if value.layout is not _STRIDED or value.is_nested:
        raise wrong(name, "a dense tensor", "a sparse or nested one")
    if value.requires_grad and _is_grad_enabled():
        raise wrong(
            name,
            "a tensor that needs no gradient (there is no backward pass)",
            "one with requires_grad=True",
            "call under torch.inference_mode() or torch.no_grad(), or detach it",
        )
    return value.shape


def channels(name: str, value: Tensor) -> None:
    """Kernels read a head's channels as one run of memory."""
    if value.stride()[-1] != 1 and value.shape[-1] > 1 and value.numel():
        raise wrong(name, "a last stride of 1", f"strides {list(value.stride())}")


def rows(name: str, cache: Tensor) -> None:
    """Kernels step through the two axes before a fused cache's lanes with one stride."""
    (words, packing), (outer, inner) = cache.shape[-3:-1], cache.stride()[-3:-1]
    if outer != packing * inner and words > 1 and packing > 1 and cache.numel():
        expected = "strides that let the two axes before the last be viewed as one"
        raise wrong(name, expected, f"strides {list(cache.stride())}")


def integer(name: str, value: object, least: int) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise wrong(name, "a Python int", describe(value))
        value = int(value)
    if not least <= value <= INT_MAX:
        raise wrong(name, f"an int from {least} to {INT_MAX}", str(value))
    return value


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise wrong(name, "a number or a tensor", describe(value))
    try:
        return float(value)
    except OverflowError:
        raise wrong(name, "a number that fits a float", "a larger one") from None


def flag(name: str, value: object) -> None:
    if value is not True and value is not False:
        raise wrong(name, "True or False", describe(value))
