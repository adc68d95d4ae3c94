"""Which library a call's arrays are of. Each one's module is imported at its first call, so neither
needs the other installed.
"""

from collections.abc import Callable
from typing import Any

from attnc.call.arrays import Arrays
from attnc.call.wording import describe, is_jax_array, is_tensor, wrong

_by_type: dict[type, Callable[[Any], Arrays]] = {}


def arrays_of(name: str, value: object) -> Arrays:
    """The library and the device of a call are those of its first array."""
    find = _by_type.get(type(value))
    if find is not None:
        return find(value)
    if is_tensor(value):
        from attnc.call.torch.tensors import tensors_like

        _by_type[type(value)] = tensors_like
        return tensors_like(value)
    # Not kept by type: a tracer's class does not tell whether it stands for an array.
    if is_jax_array(value):
        from attnc.call.jax.arrays import JAX_ARRAYS

        return JAX_ARRAYS
    raise wrong(name, "a torch tensor", describe(value), "the pallas target takes JAX arrays too")
