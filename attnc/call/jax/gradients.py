"""A target's kernels under JAX's transformations: `grad` runs its backward pass, `vmap` loops."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero

from attnc.codegen import abi
from attnc.codegen.backward import lower_backward
from attnc.dsl.errors import InputError
from attnc.dsl.ir import DType, Variant

# They change how fast the forward pass is, and nothing else.
_HINTS = "plan", "max_q_len", "splits"


def _is_traced(given: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))


def _require_unchecked_axes(given: Any) -> None:
    tracers = (x for x in jax.tree.leaves(given) if isinstance(x, jax.core.Tracer))
    if any(jax.typeof(x).manual_axis_type.varying for x in tracers):
        raise InputError(
            "Pallas cannot tell `jax.shard_map` over which axes its results vary; "
            "pass `check_vma=False` to `jax.shard_map`"
        )


def _not_twice(*_: Any) -> NoReturn:
    raise InputError("attention has no second derivative; write this layer in plain JAX")


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what runs within a first derivative."""
    guarded = jax.custom_jvp(sequential_vmap(function))
    guarded.defjvp(_not_twice)
    return guarded


class Differentiable:
    """Has every entry point of the target's `jax_kernels`."""

    def __init__(self, target: Any, variant: Variant) -> None:
        self._target, self._variant = target, variant
        self._kernels = target.jax_kernels(variant)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    @cached_property
    def _backward(self) -> Any:
        return self._target.jax_backward_kernels(self._variant)

    def attention(self, /, *arrays: Any, **keywords: Any) -> Any:
        return self._call(self._kernels.attention, arrays, keywords)

    def dense(self, /, *arrays: Any, **keywords: Any) -> Any:
        return self._call(self._kernels.dense, arrays, keywords)

    def index(self, /, *arrays: Any, **keywords: Any) -> Any:
        """Picks are ints, so no gradient passes through them."""

        def held(x: Any) -> Any:
            return jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x

        arrays, keywords = jax.tree.map(held, (arrays, keywords))
        return self._kernels.index(*arrays, **keywords)

    def _call(self, forward: Callable[..., Any], arrays: Any, keywords: dict[str, Any]) -> Any:
        if not _is_traced((arrays, keywords)):
            return forward(*arrays, **keywords)
        _require_unchecked_axes((arrays, keywords))
        return_lse = keywords.pop("return_lse", False)
        traced = {name: x for name, x in keywords.items() if _is_traced(x)}
        fixed = {name: x for name, x in keywords.items() if name not in traced}

        def run(return_lse: bool, arrays: Any, traced: Any) -> Any:
            return forward(*arrays, **fixed | traced, return_lse=return_lse)

        def run_backward(wanted: tuple[str, ...], arrays: Any, traced: Any, *results: Any) -> Any:
            given = {name: x for name, x in (fixed | traced).items() if name not in _HINTS}
            if self._variant.dense:
                return self._backward.dense_backward(*arrays, *results, wanted, **given)
            return self._backward.backward(*arrays[:5], *results, wanted, **given)

        def keep(arrays: Any, traced: Any) -> Any:
            moving = [name for name, x in traced.items() if getattr(x, "perturbed", False)]
            self._require_backward(arrays, moving)
            known = {each.name for each in lower_backward(self._variant).inputs}
            arrays, traced = jax.custom_derivatives.custom_vjp_primal_tree_values((arrays, traced))
            results = _once(partial(run, True))(arrays, traced)
            # The inputs that need a gradient travel as keys, which JAX does not trace.
            wanted = dict.fromkeys(known.intersection(moving))
            return results if return_lse else results[0], (wanted, arrays, traced, results)

        def pull_back(kept: Any, d_results: Any) -> Any:
            wanted, arrays, traced, results = kept
            d_out, d_lse = d_results if return_lse else (d_results, None)
            d_out = jnp.zeros_like(results[0]) if isinstance(d_out, SymbolicZero) else d_out
            d_lse = None if isinstance(d_lse, SymbolicZero) else d_lse
            backward = _once(partial(run_backward, tuple(wanted)))
            *found, d_inputs = backward(arrays, traced, results, (d_out, d_lse))
            d_traced = dict.fromkeys(traced)
            d_traced |= {name: x.astype(traced[name].dtype) for name, x in d_inputs.items()}
            return (*found, *[None] * len(arrays[3:])), d_traced

        call = jax.custom_vjp(sequential_vmap(partial(run, return_lse)))
        call.defvjp(keep, pull_back, symbolic_zeros=True)
        return call(arrays, traced)

    def _require_backward(self, arrays: Any, moving: list[str]) -> None:
        variant, stop = self._variant, "wrap its arguments in `jax.lax.stop_gradient`"
        if not variant.dense and arrays[5] is not None:
            raise InputError(
                "a call on a paged cache has no gradient; use `op.dense`, or unpaged keys with "
                f"`kv_starts=`, or {stop}"
            )
        if variant.kv_dtype not in (DType.BF16, DType.F16, DType.F32):
            raise InputError(
                f"a call on a quantised cache ({variant.kv_dtype}) has no gradient; use "
                f"`op.dense`, or {stop}"
            )
        for scale in abi.SCALES:
            if scale.name in moving:
                raise InputError(
                    f"`{scale.name}` has no gradient; multiply the cache by it before the call, "
                    "or wrap it in `jax.lax.stop_gradient`"
                )
