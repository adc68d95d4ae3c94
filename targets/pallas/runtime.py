"""Importing generated source from the build cache, and calling it."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from attnc.dsl.errors import TargetError
from attnc.dsl.ir import INT_MAX
from attnc.targets.cache import import_source
from attnc.targets.pallas import dense

_first_caller = cache(os.getpid)


@cache
def load(source: str, interpreted: bool = False) -> Any:
    """With `interpreted`, a copy of the module that leaves a TPU alone even if there is one."""
    module: Any = import_source(["pallas"], source)
    if interpreted:
        module.SETTINGS = module.INTERPRETED
    return module


def call(module: Any, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Traced with JAX's 32-bit defaults, whatever the program has set."""
    if _first_caller() != os.getpid():
        # The child has none of JAX's threads, and would wait for them for ever.
        raise TargetError("JAX does not survive a fork; start processes with `spawn`")
    try:
        with jax.enable_x64(False):
            return function(*arguments, **keywords)
    except getattr(module, "LimitError", ()) as error:
        raise TargetError(str(error)) from None


class EntryPoints:
    """A module's functions, for JAX arrays."""

    def __init__(self, source: str) -> None:
        self._module = load(source)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(call, self._module, getattr(self._module, name))

    def dense(self, /, *arrays: Any, **keywords: Any) -> Any:
        return dense.attend(self.attention, partial(jnp.array, dtype="int32"), *arrays, **keywords)

    def dense_backward(self, /, *arrays: Any, **keywords: Any) -> Any:
        return dense.backward(self.backward, partial(jnp.array, dtype="int32"), *arrays, **keywords)

    def append(self, k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, *scales: Any) -> Any:
        if slots.dtype == "int64":
            # JAX cuts an index to 32 bits, and a wider slot must not wrap into the cache.
            slots = slots.clip(-1, INT_MAX).astype("int32")
        return call(self._module, self._module.append, k, v, k_cache, v_cache, slots, *scales)
