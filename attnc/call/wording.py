"""The wording of an InputError, and the checks of plain Python values.

These run on every call, so a message is built only after a check has failed.
"""

import math
import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from attnc.dsl.errors import InputError
from attnc.dsl.ir import INT_MAX


def is_tensor(value: object) -> bool:
    """A library that was never imported has made no value, so asking imports nothing."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax_array(value: object) -> bool:
    """True of a tracer too."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


class NeedsGradient(InputError):
    """The checks met a tensor that needs one. A call that has a backward pass starts again, through
    autograd; so no other call spends time asking.
    """


def wrong(name: str, expected: str, got: str, remedy: str = "") -> InputError:
    return InputError(f"`{name}`: expected {expected}, got {got}" + (remedy and f"; {remedy}"))


def describe(value: Any) -> str:
    if is_tensor(value):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if is_jax_array(value):
        return f"a JAX array of {value.dtype} and shape {list(value.shape)}"
    if value is None or isinstance(value, Real):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def wrong_kind(name: str, expected: str, value: object) -> InputError:
    """`value` is not an array of the call's library."""
    mixed = is_tensor(value) or is_jax_array(value)
    remedy = "a call takes torch tensors or JAX arrays, and never both" if mixed else ""
    return wrong(name, expected, describe(value), remedy)


def wrong_shape(
    name: str, shape: Sequence[int], *dims: str | int | tuple[str, int], remedy: str = ""
) -> InputError:
    """A dimension is a free name, a size, or a name with the size that it must have."""
    words = (f"{dim[0]}={dim[1]}" if isinstance(dim, tuple) else str(dim) for dim in dims)
    return wrong(name, f"shape [{', '.join(words)}]", str(list(shape)), remedy)


def integer(name: str, value: object, least: int) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise wrong(name, "a Python int", describe(value))
        value = int(value)
    if not least <= value <= INT_MAX:
        raise wrong(name, f"an int from {least} to {INT_MAX}", str(value))
    return value


def row_bound(name: str, value: Any) -> int | None:
    """A hint, so one that lies on a device is dropped rather than waited for.

    0 is a true bound for a batch with no rows, but no launch is that lean.
    """
    if type(value) is not int and (is_tensor(value) or is_jax_array(value)):
        if math.prod(value.shape) != 1 or "int" not in str(value.dtype):
            raise wrong(name, "an int, or an integer tensor of one element", describe(value))
        if not (is_tensor(value) and type(value) is sys.modules["torch"].Tensor and value.is_cpu):
            return None
        value = value.item()
    return integer(name, value, 0) or 1


def number(name: str, value: Any, expected: str = "a number") -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise wrong(name, expected, describe(value))
    try:
        return float(value)
    except OverflowError:
        raise wrong(name, "a number that fits a float", "a larger one") from None


def flag(name: str, value: object) -> None:
    if value is not True and value is not False:
        raise wrong(name, "True or False", describe(value))
