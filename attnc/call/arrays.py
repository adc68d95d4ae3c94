"""What differs between a call on torch tensors and a call on JAX arrays.

Every other rule of a call is written once, against `Arrays`. A library's own module is imported at
the first call on its arrays, so neither needs the other installed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from attnc.call.wording import describe, is_jax_array, is_tensor, wrong
from attnc.dsl.ir import DType, Variant
from attnc.targets.base import Kernels, SharedKernels, Target

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from attnc.call.plan import Plan

# A torch tensor or a JAX array. A result is of its arguments' kind.
Array = TypeVar("Array", bound=Any)

# By the names that both libraries give them.
DTypes = tuple[str, ...]
DTYPE_NAMES = {
    DType.BF16: "bfloat16",
    DType.F16: "float16",
    DType.F32: "float32",
    DType.FP8_E4M3: "float8_e4m3fn",
    DType.FP8_DS_MLA: "uint8",
    DType.FP8_DS_INDEX: "uint8",
}
I32: DTypes = ("int32",)
F32: DTypes = ("float32",)
FLOATS: DTypes = ("float32", "bfloat16", "float16")


class Arrays(Protocol):
    """The arrays of one library on one device. There is one instance for each, named by `str`."""

    # A torch device; None for JAX, which places a computation itself.
    device: Any
    plan_type: type[Plan]
    # What an fp8 cache may be.
    fp8: DTypes

    def shape(self, name: str, value: object, dtypes: DTypes) -> tuple[int, ...]:
        """Check all but the shape, and return the shape."""

    def scalar(self, value: Any, dtype: str) -> Any:
        """An argument that may stand for one number of `dtype`, in the form that kernels take."""

    def channels(self, name: str, value: Any) -> None:
        """Kernels read a head's channels as one run of memory."""

    def rows(self, name: str, cache: Any) -> None:
        """Kernels step through the two axes before a fused cache's lanes with one stride."""

    def words(self, name: str, cache: Any, whole_pages: bool) -> None:
        """Kernels read f32 scales from a cache of bytes; with `whole_pages`, a page as one run."""

    def in_place(self, name: str) -> None:
        """Raises if a result cannot be written into an argument."""

    def replaceable(self, k_cache: Any, v_cache: Any) -> None:
        """Raises if `append` cannot change these caches."""

    def full(self, shape: tuple[int, ...], value: float, dtype: str) -> Any: ...

    def read(self, name: str, value: Any) -> NDArray[Any]:
        """The values, on the host. Waits for the device."""

    def for_reference(self, name: str, value: Any) -> Tensor:
        """An array, or what `read` gave, as the reference interpreter takes it."""

    def target(self, named: Target | None) -> Target:
        """The target that runs a call; None stands for `auto`."""

    def kernels(self, named: Target | None, variant: Variant) -> Kernels: ...

    def shared_kernels(self, named: Target | None) -> SharedKernels: ...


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
