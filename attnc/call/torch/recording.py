"""What a call does while torch traces it, or if it needs a gradient: it records one of
`torch.ops.attnc`, and checks nothing that the operator will check when it runs.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from attnc.call.arrays import Array
from attnc.call.plan import Plan
from attnc.call.torch.tensors import NO_GRADIENTS, no_transform
from attnc.call.tracing import is_traced, target_key
from attnc.call.wording import describe, flag, wrong
from attnc.targets.base import Target
from attnc.torch_ops import differentiable

_ops = torch.ops.attnc
_Result = TypeVar("_Result")
_KINDS = {int: ":int", bool: ":bool"}
_PLAN_OUTSIDE = "a graph cannot make a plan: call op.plan outside it, or pass no plan"


class TracedOp:
    """An op of which only `Op.identity` is known."""

    def __init__(self, identity: tuple[str, str]) -> None:
        self.identity = identity

    def __call__(
        self,
        /,
        *positional: Array | None,
        out: Array | None = None,
        plan: Plan | None = None,
        return_lse: bool = False,
        **keywords: Any,
    ) -> Array | tuple[Array, Array]:
        flag("return_lse", return_lse)
        if plan is not None:
            if not isinstance(plan, Plan):
                raise wrong("plan", "a plan from op.plan(...)", describe(plan))
            keywords["plan"] = plan.number
        q, k_cache, v_cache, _, _, block_table = positional
        given = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "out": out, **keywords}
        if needy := _first_with_gradient(given):
            if block_table is not None:
                remedy = f"train on unpaged keys (`kv_starts=`) or with op.dense; or {NO_GRADIENTS}"
                expected = "a tensor that needs no gradient (a paged cache has no backward pass)"
                raise wrong(needy, expected, "one with requires_grad=True", remedy)
            _none_written(needy, out=out)
        both: tuple[Array, Array]
        if block_table is None and out is None and (needy or _may_train_later()):
            both = differentiable(*self.identity, *positional[:5], *_flat(keywords))
        else:
            call = *self.identity, *positional, *_flat(keywords), return_lse
            both = _ops.attention(*call) if out is None else (out, _ops.attention_into(*call, out))
        return both if return_lse else both[0]

    def dense(
        self, q: Array, k: Array, v: Array | None, /, *, return_lse: bool = False, **inputs: Any
    ) -> Array | tuple[Array, Array]:
        flag("return_lse", return_lse)
        needy = _first_with_gradient({"q": q, "k": k, "v": v}), _first_with_gradient(inputs)
        if any(needy) or _may_train_later():
            both = differentiable(*self.identity, q, k, v, None, None, *_flat(inputs))
        else:
            both = _ops.dense(*self.identity, q, k, v, *_flat(inputs), return_lse)
        result: Array | tuple[Array, Array] = both if return_lse else both[0]
        return result

    def append(
        self,
        k: Array,
        v: Array | None,
        k_cache: Array,
        v_cache: Array | None,
        slots: Array,
        k_scale: Array | float | None = None,
        v_scale: Array | float | None = None,
        check: bool = False,
    ) -> tuple[Array, Array | None]:
        scales = _flat({"k_scale": k_scale, "v_scale": v_scale, "check": check or None})
        _ops.append(*self.identity, k, v, k_cache, v_cache, slots, *scales)
        return k_cache, v_cache


def index(
    identity: tuple[str, str], /, *positional: Array, out: Array | None = None, **keywords: Any
) -> Array:
    call = *identity, *positional, *_flat(keywords)
    if out is None:
        picks: Array = _ops.index(*call)
        return picks
    _ops.index_into(*call, out)
    return out


def merge_states(
    states: tuple[Any, Any, Any, Any], target: str | Target, out: Any, lse_out: Any
) -> tuple[Any, Any]:
    key = constant(target_key, target)
    names = "out_a", "lse_a", "out_b", "lse_b", "out", "lse_out"
    if needy := _first_with_gradient(dict(zip(names, (*states, out, lse_out), strict=True))):
        _none_written(needy, out=out, lse_out=lse_out)
    if out is None and lse_out is None:
        merge = _ops.differentiable_merge if needy or _may_train_later() else _ops.merge_states
        out, lse_out = merge(key, *states)
        return out, lse_out
    out = states[0].new_empty(states[0].shape) if out is None else out
    lse_out = states[1].new_empty(states[1].shape) if lse_out is None else lse_out
    _ops.merge_states_into(key, *states, out, lse_out)
    return out, lse_out


def to_slots(positional: tuple[Array, Array, Array, int], target: str | Target) -> Array:
    slots: Array = _ops.to_slots(constant(target_key, target), *positional)
    return slots


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def constant(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls `function` now, untraced. Its result must follow from its arguments."""
    return function(*arguments)


def static(*values: Any) -> tuple[Any, ...]:
    """Symbolic numbers as constants, for which alone the graph then holds."""
    return tuple(value if isinstance(value, str) else guard_scalar(value) for value in values)


def plan(op: Any, cu_q_lens: Any, kv_lens: Any, /, **keywords: Any) -> Plan:
    """Breaks the graph, as a plan is an object that owns memory."""
    made: Plan = _eager_plan(op, cu_q_lens, kv_lens, keywords)
    return made


@torch.compiler.disable(reason=_PLAN_OUTSIDE)  # type: ignore[untyped-decorator]
def _eager_plan(op: Any, cu_q_lens: Any, kv_lens: Any, keywords: dict[str, Any]) -> Any:
    if is_traced(cu_q_lens):
        raise wrong("cu_q_lens", "a real tensor", "a traced one", _PLAN_OUTSIDE)
    return op.plan(cu_q_lens, kv_lens, **keywords)


def _first_with_gradient(given: dict[str, Any]) -> str | None:
    """Also refuses any other kind of derivative, which the operator would not see."""
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    for name, value in tensors.items():
        no_transform(name, value)
    if torch.is_grad_enabled():
        for name, value in tensors.items():
            if value.requires_grad:
                return name
    return None


def _may_train_later() -> bool:
    """A compiled graph is traced again for tensors that need a gradient. An exported one is not."""
    # Traced, torch 2.11 would answer yes for any graph.
    return bool(constant(_is_exporting))


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _none_written(needy: str, **results: Any) -> None:
    for name, value in results.items():
        if value is not None:
            expected = f"None, as `{needy}` needs a gradient"
            raise wrong(name, expected, describe(value), f"use the result, or {NO_GRADIENTS}")


def _flat(keywords: dict[str, Any]) -> tuple[str, list[Tensor], list[Any]]:
    for name in keywords:
        # Names go into the graph, and from there into Inductor's source.
        if not name.isidentifier():
            raise wrong(ascii(name), "a keyword of the call or an input", "an unknown name")
    tensors = {name: value for name, value in keywords.items() if isinstance(value, Tensor)}
    numbers = {n: value for n, value in keywords.items() if value is not None and n not in tensors}
    if torch.compiler.is_exporting() and len({type(value) for value in numbers.values()}) > 1:
        # torch saves only lists of one type. A float holds any int that a call takes.
        numbers = {
            name + _KINDS.get(type(value), ""): float(value) if type(value) in _KINDS else value
            for name, value in numbers.items()
        }
    # torch 2.13 cannot save a graph with an empty list of numbers. A spare one has no name.
    return " ".join([*tensors, *numbers]), list(tensors.values()), list(numbers.values()) or [0]
