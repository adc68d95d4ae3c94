"""What differs between a call on torch tensors and a call on JAX arrays.

Every other rule of a call is written once, against `Arrays`.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from attnc.dsl.ir import Format, Variant
from attnc.targets.base import Kernels, SharedKernels, Target

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

# A torch tensor or a JAX array. A result is of its arguments' kind.
Array = TypeVar("Array", bound=Any)

# By the names that both libraries give them.
DTypes = tuple[str, ...]
I32: DTypes = ("int32",)
F32: DTypes = ("float32",)
FLOATS: DTypes = ("float32", "bfloat16", "float16")


class Turns:
    """Lets threads share a plan: none refreshes it between the launches of another's call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.end = self._lock.release

    def begin(self, work: Any, writes: bool) -> None:
        self._lock.acquire()


class Arrays(Protocol):
    """The arrays of one library on one device. There is one instance for each, named by `str`."""

    # A torch device; None for JAX, which places a computation itself.
    device: Any
    # What an fp8 cache may be.
    fp8: DTypes

    def shape(self, name: str, value: object, dtypes: DTypes) -> tuple[int, ...]:
        """Check all but the shape, and return the shape."""

    def scalar(self, value: Any, dtype: str) -> Any:
        """An argument that may stand for one number of `dtype`, in the form that kernels take."""
        return value

    def channels(self, name: str, value: Any) -> None:
        """Kernels read a head's channels as one run of memory."""
        return

    def rows(self, name: str, cache: Any) -> None:
        """Kernels step through the two axes before a fused cache's lanes with one stride."""
        return

    def words(self, name: str, cache: Any, format: Format) -> None:
        """Kernels read whole elements from a cache of bytes, and a planar page as one run."""
        return

    def in_place(self, name: str) -> None:
        """Raises if a result cannot be written into an argument."""
        return

    def replaceable(self, k_cache: Any, v_cache: Any) -> None:
        """Raises if `append` cannot change these caches."""

    def turns(self) -> Turns:
        """For a new plan."""
        return Turns()

    def full(self, shape: tuple[int, ...], value: float, dtype: str) -> Any: ...

    def read(self, name: str, value: Any) -> NDArray[Any]:
        """The values, on the host. Waits for the device."""

    def for_reference(self, name: str, value: Any) -> Tensor:
        """An array, or what `read` gave, as the reference interpreter takes it."""

    def target(self, named: Target | None) -> Target:
        """The target that runs a call; None stands for `auto`."""

    def kernels(self, named: Target | None, variant: Variant) -> Kernels: ...

    def shared_kernels(self, named: Target | None) -> SharedKernels: ...
