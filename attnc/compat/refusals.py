"""An adapter's errors, which name arguments as the original does."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from attnc.call.wording import describe, is_jax_array, is_tensor, number, wrong, wrong_shape
from attnc.dsl.errors import InputError
from attnc.dsl.ir import DType

# From the libraries' names to a spec's.
STORED = {dtype.element: dtype.value for dtype in DType}
FP8 = DType.FP8_E4M3.value
FLOATS = {name: word for name, word in STORED.items() if word != FP8}


def unsupported(name: str, what: str, remedy: str = "") -> InputError:
    return InputError(f"`{name}`: {what} is not supported" + (remedy and f"; {remedy}"))


def refuse_any(what: str, remedy: str, **given: Any) -> None:
    for name, value in given.items():
        if value is not None:
            raise unsupported(name, what, remedy)


def renamed(error: InputError, names: Mapping[str, str]) -> InputError:
    """An op's error, with our names for its arguments replaced by the original's."""
    return InputError(
        re.sub(r"`(\w+)`", lambda ours: f"`{names.get(ours[1], ours[1])}`", str(error))
    )


def shape_of(name: str, value: Any, *dims: str | int | tuple[str, int]) -> Sequence[int]:
    """Dimensions are as for `wrong_shape`: one that is only a name may have any size."""
    if not is_tensor(value) and not is_jax_array(value):
        raise wrong(name, "an array", describe(value))
    shape: Sequence[int] = value.shape
    if len(shape) != len(dims):
        raise wrong_shape(name, shape, *dims)
    for dim, size in zip(dims, shape, strict=True):
        if not isinstance(dim, str) and size != (dim[1] if isinstance(dim, tuple) else dim):
            raise wrong_shape(name, shape, *dims)
    return shape


def dtype_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def dtype_of(name: str, value: Any, choices: Mapping[str, str]) -> str:
    """As a spec spells it."""
    if (got := dtype_name(value)) not in choices:
        raise wrong(name, f"dtype {' or '.join(choices)}", got)
    return choices[got]


def ints(name: str, value: Any, *dims: str | int | tuple[str, int]) -> Sequence[int]:
    shape = shape_of(name, value, *dims)
    dtype_of(name, value, {"int32": "i32"})
    return shape


def positive(name: str, value: Any) -> float:
    if not 0 < (result := number(name, value)) < math.inf:
        raise wrong(name, "a finite number above 0", describe(value))
    return result
