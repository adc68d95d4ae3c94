"""A call on JAX arrays or tracers. They have no strides, and are never written in place."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from attnc import targets
from attnc.call import dispatch
from attnc.call.arrays import Arrays, DTypes
from attnc.call.jax.gradients import Differentiable
from attnc.call.plan import STATIC_FIELDS, Plan
from attnc.call.wording import wrong, wrong_kind
from attnc.dsl.errors import InputError, TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import Kernels, SharedKernels, Target

if TYPE_CHECKING:
    from torch import Tensor


# So that a plan may enter and leave a jitted function.
jax.tree_util.register_dataclass(Plan, data_fields=["work"], meta_fields=STATIC_FIELDS)


class JaxArrays(Arrays):
    """They are dense, so no rule on strides can fail."""

    device = None
    # Not bytes: JAX has no view of them that is sure to spare a copy.
    fp8: DTypes = ("float8_e4m3fn",)

    def __str__(self) -> str:
        return "JAX arrays"

    def __reduce__(self) -> str:
        return "JAX_ARRAYS"

    def shape(self, name: str, value: object, dtypes: DTypes) -> tuple[int, ...]:
        if not isinstance(value, jax.Array):
            raise wrong_kind(name, "a JAX array", value)
        if value.dtype.name not in dtypes:
            raise wrong(name, "dtype " + " or ".join(dtypes), value.dtype.name)
        if not isinstance(value, jax.core.Tracer) and value.is_deleted():
            remedy = "`append` takes over its caches, so use those that it returns"
            raise wrong(name, "a live array", "one that was donated or deleted", remedy)
        return value.shape

    def scalar(self, value: Any, dtype: str) -> Any:
        if not isinstance(value, jax.Array) or value.shape not in ((), (1,)):
            return value
        # `jax.jit` makes a weakly typed array of a Python number, which converts as that would.
        kinds = {"float32": "if", "int32": "i"}.get(dtype, "")
        if value.weak_type and value.dtype.kind in kinds and value.dtype != dtype:
            value = value.astype(dtype)
        return value.reshape(()) if value.ndim else value

    def in_place(self, name: str) -> None:
        raise wrong(name, "None, as JAX arrays cannot be written to", "a value", "use the result")

    def replaceable(self, k_cache: jax.Array, v_cache: jax.Array | None) -> None:
        # A tracer is a value, and owns no memory that could be donated twice.
        if v_cache is k_cache and not isinstance(k_cache, jax.core.Tracer):
            raise wrong("v_cache", "memory of its own", "the array that is `k_cache` too")

    def full(self, shape: tuple[int, ...], value: float, dtype: str) -> jax.Array:
        return jnp.full(shape, value, dtype)

    def read(self, name: str, value: Any) -> NDArray[Any]:
        if isinstance(value, jax.core.Tracer):
            expected = "an array whose values `check=True` can read"
            raise wrong(name, expected, "a tracer", "check the call outside `jax.jit`")
        return np.array(value, np.float32 if jnp.issubdtype(value.dtype, jnp.floating) else None)

    def for_reference(self, name: str, value: Any) -> Tensor:
        if find_spec("torch") is None:
            raise TargetError(
                "a page lies outside the cache, or an input is shorter than a request, and "
                "`check=True` needs PyTorch to tell whether the mask hides it: pip install torch"
            )
        import torch

        return torch.from_numpy(self.read(name, value))

    def target(self, named: Target | None) -> Any:
        if named is None:
            return targets.get(dispatch.FOR_JAX)
        if not dispatch.takes_jax(named):
            raise InputError(
                f"the {named.name} target takes torch tensors, and got JAX arrays; "
                f'use target="{dispatch.FOR_JAX}" or "{dispatch.AUTO}"'
            )
        return named

    def kernels(self, named: Target | None, variant: Variant) -> Kernels:
        return cast(Kernels, Differentiable(self.target(named), variant))

    def shared_kernels(self, named: Target | None) -> SharedKernels:
        kernels: SharedKernels = self.target(named).jax_shared_kernels()
        return kernels


JAX_ARRAYS: Arrays = JaxArrays()
