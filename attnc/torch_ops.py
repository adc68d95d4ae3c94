"""The operations as `torch.ops.attnc.*`. Importing this module registers them.

Each makes the eager call, checks and all, when its graph runs. An op is named by its spec's text
and its target, so a graph that was cached or exported means the same in another process.

Autograd's own kernel costs an operator time at every call, so those that have one stand apart.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from attnc.call import shared
from attnc.call.attention import Attention
from attnc.call.index import Index
from attnc.call.torch.backward import Backward, conformed, no_second_derivative, no_transforms
from attnc.call.torch.merging import merge_gradients
from attnc.call.torch.tensors import TORCH_DTYPES, no_gradient
from attnc.call.tracing import PLANS, is_traced, keyed_target
from attnc.call.wording import wrong_shape
from attnc.dsl import parse
from attnc.targets.views import dense_results

_library = torch.library.Library("attnc", "DEF")
_Function = TypeVar("_Function", bound=Callable[..., Any])

_OP = "str spec, str target"
# `names` lists a call's keywords with spaces between: those in `tensors`, then those in `numbers`.
# In an exported graph, a name that ends in `:int` or `:bool` has its number stored as a float.
_KEYWORDS = "str names, Tensor[] tensors, Scalar[] numbers"
_BATCH = "Tensor cu_q_lens, Tensor kv_lens, Tensor? block_table"
_ATTENTION = f"{_OP}, Tensor q, Tensor k_cache, Tensor? v_cache, {_BATCH}, {_KEYWORDS}"
_INDEX = f"{_OP}, Tensor q, Tensor k_cache, {_BATCH}, {_KEYWORDS}"
# Without `cu_q_lens` and `kv_lens`, it is the dense call.
_UNPAGED = f"{_OP}, Tensor q, Tensor k, Tensor? v, Tensor? cu_q_lens, Tensor? kv_lens, {_KEYWORDS}"
_STATES = "str target, Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b"


def _operator(schema: str, results: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """`results` takes the arguments by name, and gives empty tensors like the operator's."""
    name = schema.partition("(")[0]

    def register(run: _Function) -> _Function:
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
        _library.impl(name, run, "CompositeExplicitAutograd")
        parameters = [
            each.name for each in getattr(torch.ops.attnc, name).default._schema.arguments
        ]

        def fake(*arguments: Any) -> Any:
            given = dict(zip(parameters, arguments, strict=True))
            inputs = _keywords(given.get("names", ""), given.get("tensors", ()), ())
            for parameter, value in (*given.items(), *inputs.items()):
                if isinstance(value, Tensor):
                    no_gradient(parameter, value)
            return results(given)

        torch.library.register_fake(f"attnc::{name}", fake, lib=_library)
        return run

    return register


def _keywords(names: str, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> dict[str, Any]:
    keywords = dict(zip(names.split(), [*tensors, *numbers], strict=False))
    if ":" in names:
        for marked in [name for name in keywords if ":" in name]:
            name, _, kind = marked.partition(":")
            keywords[name] = {"int": int, "bool": bool}[kind](keywords.pop(marked))
    return keywords


@cache
def _op(spec: str, target: str) -> Any:
    """A stored spec must open whatever has been learned about slips since."""
    variant = parse(spec).variant(lenient=True)
    return (Index if variant.is_indexer else Attention)(variant, keyed_target(target))


def _attend(
    spec: str, target: str, *arguments: Any, return_lse: bool, **more: Any
) -> tuple[Tensor, Tensor]:
    *positional, names, tensors, numbers = arguments
    op, keywords = _op(spec, target), _keywords(names, tensors, numbers)
    if "plan" in keywords:
        # An exported number finds no plan, or a stranger's. The call then plans for itself.
        plan = PLANS.get(keywords.pop("plan"))
        if plan is not None and plan.maker.identity == (spec, target):
            op, keywords["plan"] = plan.maker, plan
    result = op.attend(*positional, {**keywords, **more, "return_lse": return_lse})
    return result if return_lse else (result, result.new_empty(0, dtype=torch.float32))


def _new(result: str, given: dict[str, Any]) -> Tensor:
    variant, q = _op(given["spec"], given["target"]).variant, given["q"]
    tokens, heads = q.shape[0], variant.heads
    shape, dtype = {
        "out": ((tokens, heads, variant.value_dim), TORCH_DTYPES[variant.dtype]),
        "lse": ((heads, tokens) if given.get("return_lse") else (0,), torch.float32),
        "picks": ((tokens, variant.top), torch.int32),
    }[result]
    empty: Tensor = q.new_empty(shape, dtype=dtype)
    return empty


def _dense_like(value: Tensor) -> Tensor:
    return value.new_empty(value.shape)


@_operator(
    f"attention({_ATTENTION}, bool return_lse) -> (Tensor, Tensor)",
    lambda given: (_new("out", given), _new("lse", given)),
)
def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Without `return_lse`, the lse has no elements."""
    out, lse = _attend(*arguments[:-1], return_lse=arguments[-1])
    return out.contiguous(), lse.contiguous()


@_operator(
    f"attention_into({_ATTENTION}, bool return_lse, Tensor(a!) out) -> Tensor", partial(_new, "lse")
)
def _attention_into(*arguments: Any) -> Tensor:
    _, lse = _attend(*arguments[:-2], return_lse=arguments[-2], out=arguments[-1])
    return lse.contiguous()


def _new_dense(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    variant, q = _op(given["spec"], given["target"]).variant, given["q"]
    if q.ndim != 4:
        raise wrong_shape("q", q.shape, "batch", "heads", "q_len", "head_dim")
    out, lse = dense_results(variant, q)
    return out, lse if given["return_lse"] else lse.new_empty(0)


@_operator(
    f"dense({_OP}, Tensor q, Tensor k, Tensor? v, {_KEYWORDS}, bool return_lse) "
    "-> (Tensor, Tensor)",
    _new_dense,
)
def _dense(spec: str, target: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Without `return_lse`, the lse has no elements."""
    q, k, v, *keywords, return_lse = arguments
    result = _op(spec, target).dense(q, k, v, return_lse=return_lse, **_keywords(*keywords))
    return result if return_lse else (result, result.new_empty(0, dtype=torch.float32))


def _new_differentiable(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    given["return_lse"] = True
    if given["kv_lens"] is None:
        return _new_dense(given)
    return _new("out", given), _new("lse", given)


@_operator(f"differentiable({_UNPAGED}) -> (Tensor, Tensor)", _new_differentiable)
def _differentiable(*arguments: Any) -> tuple[Tensor, Tensor]:
    *call, cu_q_lens, kv_lens = arguments[:-3]
    if kv_lens is None:
        return _dense(*call, *arguments[-3:], True)
    return _attention(*call, cu_q_lens, kv_lens, None, *arguments[-3:], True)


@cache
def backward_of(spec: str, target: str, is_dense: bool) -> Backward:
    op = _op(spec, target)
    return Backward(op.variant.for_dense() if is_dense else op.variant, op.named)


def _new_gradients(given: dict[str, Any]) -> list[Tensor]:
    inputs = _keywords(given["names"], given["tensors"], ())
    sources = given["q"], given["k"], given["v"], *map(inputs.get, given["wanted"].split())
    return [torch.empty_like(x) for x in sources if x is not None]


@_operator(
    f"backward({_UNPAGED}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, str wanted, "
    "bool exact_strides) -> Tensor[]",
    _new_gradients,
)
def _backward(spec: str, target: str, *arguments: Any) -> list[Tensor]:
    """Of `q`, `k`, any `v`, and the inputs in `wanted`. A compiler counts on `exact_strides`."""
    q, k, v, cu_q_lens, kv_lens, *keywords, out, lse, d_out, d_lse, names, exact_strides = arguments
    given = _keywords(*keywords)
    if kv_lens is not None:
        given |= {"cu_q_lens": cu_q_lens, "kv_lens": kv_lens}
    backward, wanted = backward_of(spec, target, kv_lens is None), tuple(names.split())
    found = backward.gradients((q, k, v), (out, lse), (d_out, d_lse), wanted, given)
    if not exact_strides:
        return found
    sources = [x for x in (q, k, v, *map(given.get, wanted)) if x is not None]
    return list(map(conformed, found, map(torch.empty_like, sources)))


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    spec, target, q, k, v, cu_q_lens, kv_lens, names, tensors, numbers = inputs
    backward, named = backward_of(spec, target, kv_lens is None), _keywords(names, tensors, ())
    ctx.wanted = backward.wanted(name for name, x in named.items() if x.requires_grad)
    # A target that cannot go back says so now, and not after the whole forward pass.
    (backward.targets if is_traced(q) else backward.kernels)(q.device)
    ctx.op, ctx.names, ctx.numbers = (spec, target), names, numbers
    ctx.save_for_backward(q, k, v, cu_q_lens, kv_lens, *tensors, *output)
    ctx.set_materialize_grads(False)


def _go_back(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    no_transforms(d_out, d_lse)
    q, k, v, cu_q_lens, kv_lens, *tensors, out, lse = ctx.saved_tensors
    call = *ctx.op, q, k, v, cu_q_lens, kv_lens, ctx.names, tensors, ctx.numbers
    d_results = torch.zeros_like(out) if d_out is None else d_out, d_lse
    # It is the operator that refuses a second derivative.
    is_watched = _needs_operators(q) or torch.is_grad_enabled()
    d_q, d_k, *rest = (torch.ops.attnc.backward if is_watched else _backward)(
        *call, out, lse, *d_results, " ".join(ctx.wanted), is_traced(q)
    )
    d_v = None if v is None else rest.pop(0)
    by_name = dict(zip(ctx.wanted, rest, strict=True))
    d_tensors = [by_name.get(name) for name in ctx.names.split()[: len(tensors)]]
    # torch takes an empty list for one of tensors.
    return None, None, d_q, d_k, d_v, None, None, None, d_tensors, None if ctx.numbers else []


torch.library.register_autograd(
    "attnc::differentiable", _go_back, setup_context=_keep_for_backward, lib=_library
)
torch.library.register_autograd("attnc::backward", no_second_derivative, lib=_library)


def _needs_operators(q: Any) -> bool:
    """Whether something watches them, as a compiler or selective checkpointing does."""
    return is_traced(q) or is_in_torch_dispatch_mode()


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fixed: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, Tensor]:
        spec, target, names, numbers = fixed
        inputs = spec, target, *tensors[:5], names, list(tensors[5:]), numbers
        output = _differentiable(*inputs)
        _keep_for_backward(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> tuple[Any, ...]:
        _, _, *positional, _, d_tensors, _ = _go_back(ctx, *d_results)
        return None, *positional, *d_tensors


def differentiable(spec: str, target: str, *arguments: Any) -> Any:
    """The operator or, where nothing needs that, its like at a third of the host's time."""
    *positional, names, tensors, numbers = arguments
    if _needs_operators(arguments[0]):
        return torch.ops.attnc.differentiable(spec, target, *arguments)
    fixed = spec, target, names, numbers
    return _Eager.apply(fixed, *positional, *tensors)  # type: ignore[no-untyped-call]


@_operator(
    f"append({_OP}, Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor slots, "
    f"{_KEYWORDS}) -> ()",
    lambda given: None,
)
def _append(spec: str, target: str, *arguments: Any) -> None:
    _op(spec, target).append(*arguments[:-3], **_keywords(*arguments[-3:]))


@_operator(f"index({_INDEX}) -> Tensor", partial(_new, "picks"))
def _index(spec: str, target: str, *arguments: Any) -> Tensor:
    picks: Tensor = _op(spec, target).index(*arguments[:-3], **_keywords(*arguments[-3:]))
    return picks.contiguous()


@_operator(f"index_into({_INDEX}, Tensor(a!) out) -> ()", lambda given: None)
def _index_into(spec: str, target: str, *arguments: Any) -> None:
    _op(spec, target).index(*arguments[:-4], **_keywords(*arguments[-4:-1]), out=arguments[-1])


def _new_merged(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    return _dense_like(given["out_a"]), _dense_like(given["lse_a"])


@_operator(f"differentiable_merge({_STATES}) -> (Tensor, Tensor)", _new_merged)
@_operator(f"merge_states({_STATES}) -> (Tensor, Tensor)", _new_merged)
def _merge_states(target: str, *states: Any) -> tuple[Tensor, Tensor]:
    out_a, lse_a, out_b, lse_b = states
    out, lse = shared.merge_states(out_a, lse_a, out_b, lse_b, keyed_target(target))
    return out.contiguous(), lse.contiguous()


torch.library.register_autograd(
    "attnc::differentiable_merge",
    lambda ctx, *d_results: (None, *merge_gradients(*ctx.saved_tensors, *d_results)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:]),
    lib=_library,
)


@_operator(
    f"merge_states_into({_STATES}, Tensor(a!) out, Tensor(b!) lse_out) -> ()", lambda given: None
)
def _merge_states_into(target: str, *states: Any) -> None:
    out_a, lse_a, out_b, lse_b, out, lse_out = states
    shared.merge_states(out_a, lse_a, out_b, lse_b, keyed_target(target), out, lse_out)


@_operator(
    "to_slots(str target, Tensor picks, Tensor request_of_row, Tensor block_table, SymInt page) "
    "-> Tensor",
    lambda given: _dense_like(given["picks"]),
)
def _to_slots(target: str, picks: Tensor, rows: Tensor, block_table: Tensor, page: int) -> Tensor:
    return shared.to_slots(picks, rows, block_table, page, keyed_target(target)).contiguous()
