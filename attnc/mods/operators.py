"""What each of torch's operators means. Parameters have torch's names, as they may be keywords."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from attnc.mods import terms as t
from attnc.mods.tables import Table, Terms, array, elementwise, getitem
from attnc.mods.terms import Operand, Term, Untraceable

Function = Callable[..., Any]
_exp, _log, _sqrt, _tanh, _sigmoid, _erf = (
    partial(t.smooth, name) for name in ("exp", "log", "sqrt", "tanh", "sigmoid", "erf")
)
_min, _max = partial(t.extreme, "min"), partial(t.extreme, "max")
_and, _or = partial(t.logic, "and"), partial(t.logic, "or")
_lt, _eq = partial(t.compare, "<"), partial(t.compare, "==")


def _div(x: Term, other: Term, rounding_mode: str | None = None) -> Term:
    return {None: t.div, "floor": t.floor_div, "trunc": t.trunc_div}[rounding_mode](x, other)


def _clamp(x: Term, min: Operand | None = None, max: Operand | None = None) -> Term:
    x = x if min is None else _max(x, min)
    return x if max is None else _min(x, max)


def _floor(x: Term) -> Term:
    return t.floor_div(x, 1) if x.is_float else x


def _round(x: Term) -> Term:
    """Halves go to the even side."""
    below = _floor(x)
    past = t.sub(x, below)
    is_up = _or(_lt(0.5, past), _and(_eq(past, 0.5), _eq(t.remainder(below, 2), 1)))
    return t.add(below, is_up) if x.is_float else x


def _small_or(x: Term, sign: int, far: Term) -> Term:
    """Near 0, where `far` cancels, the series of `exp(x) - 1`, or with -1 that of `log(1 + x)`."""
    tail = t.add(sign / 2, t.mul(x, 1 / 6 if sign > 0 else 1 / 3))
    return t.where(_lt(t.absolute(x), 0.01), t.mul(x, t.add(1, t.mul(x, tail))), far)


def _log1p(x: Term) -> Term:
    return _small_or(x, -1, _log(t.add(x, 1)))


def _expm1(x: Term) -> Term:
    return _small_or(x, 1, t.sub(_exp(x), 1))


def _softplus(x: Term, beta: Operand = 1, threshold: Operand = 20) -> Term:
    scaled = t.mul(x, beta)
    return t.where(_lt(threshold, scaled), x, t.div(_log1p(_exp(scaled)), beta))


def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        curve = _tanh(t.mul(t.add(x, t.mul(t.power(x, 3), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        curve = _erf(t.mul(x, math.sqrt(0.5)))
    return t.mul(t.mul(x, 0.5), t.add(curve, 1))


def _square(x: Term) -> Term:
    return t.power(x, 2)


_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SMOOTH = "sqrt exp exp2 log log2 tanh sigmoid sin cos erf"
_ELEMENTWISE: dict[str, Function] = {
    **{name: partial(t.compare, symbol) for name, symbol in _COMPARISONS.items()},
    **{name: partial(t.smooth, name) for name in _SMOOTH.split()},
    "add": lambda x, other, alpha=1: t.add(x, other if alpha == 1 else t.mul(other, alpha)),
    "sub": lambda x, other, alpha=1: t.sub(x, other if alpha == 1 else t.mul(other, alpha)),
    "mul": t.mul,
    "div": _div,
    "floor_divide": t.floor_div,
    "remainder": t.remainder,
    "fmod": t.fmod,
    "pow": t.power,
    "neg": t.neg,
    "abs": t.absolute,
    "minimum": _min,
    "maximum": _max,
    "clamp": _clamp,
    "clamp_min": _max,
    "clamp_max": _min,
    "bitwise_and": partial(t.bitwise, "&"),
    "bitwise_or": partial(t.bitwise, "|"),
    "bitwise_xor": partial(t.bitwise, "^"),
    "bitwise_not": t.invert,
    "bitwise_left_shift": t.shift_left,
    "bitwise_right_shift": t.shift_right,
    "logical_and": _and,
    "logical_or": _or,
    "logical_xor": lambda x, y: t.compare("!=", t.negate(x), t.negate(y)),
    "logical_not": t.negate,
    "where": lambda condition, input, other: t.where(condition, input, other),
    "masked_fill": lambda x, mask, value: t.where(mask, t.cast(value, x.dtype), x),
    "floor": _floor,
    "ceil": lambda x: t.neg(_floor(t.neg(x))),
    "trunc": lambda x: t.trunc_div(x, 1),
    "round": _round,
    "sign": lambda x: t.cast(t.sub(_lt(0, x), _lt(x, 0)), x.dtype),
    "square": _square,
    "reciprocal": partial(t.div, 1),
    "rsqrt": lambda x: t.div(1, _sqrt(x)),
    "log10": lambda x: t.div(_log(x), math.log(10)),
    "log1p": _log1p,
    "expm1": _expm1,
    "isnan": lambda x: t.compare("!=", x, x),
    "isinf": lambda x: _eq(t.absolute(x), math.inf),
    "isfinite": lambda x: _lt(t.absolute(x), math.inf),
    "relu": lambda x, inplace=False: _max(x, 0),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: t.where(
        _lt(x, 0), t.mul(x, negative_slope), x
    ),
    "elu": lambda x, alpha=1, inplace=False: t.where(_lt(0, x), x, t.mul(_expm1(x), alpha)),
    "silu": lambda x, inplace=False: t.mul(x, _sigmoid(x)),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid": lambda x: t.neg(_softplus(t.neg(x))),
}


def _is_value(x: Any) -> bool:
    return isinstance(x, np.ndarray | Table)


def _broadcasting(function: Function, /, *args: Any, **keywords: Any) -> Terms:
    given: dict[Any, Any] = dict(enumerate(args)) | keywords
    places = [place for place, x in given.items() if _is_value(x)]

    def one(*elements: Term) -> Term:
        own = given | dict(zip(places, elements, strict=True))
        positional = [own.pop(n) for n in range(len(args))]
        made: Term = function(*positional, **own)
        return made

    return elementwise(one, *(given[place] for place in places))


def _fold(function: Function, x: Any, dim: Any = None, keepdim: bool = False) -> Terms:
    """As a balanced tree, which stays within the language's limit on nesting."""

    def tree(parts: Sequence[Term]) -> Term:
        half = len(parts) // 2
        return function(tree(parts[:half]), tree(parts[half:])) if half else parts[0]

    lists = elementwise(lambda each: (each,), x)  # type: ignore[arg-type, return-value]
    axis = None if dim is None or not lists.ndim else tuple(np.atleast_1d(dim))
    joined = np.add.reduce(lists, axis, keepdims=True) if lists.ndim else lists
    result = elementwise(tree, joined)
    return result if keepdim else result.squeeze(axis)


def _sum(x: Any, dim: Any = None, keepdim: bool = False) -> Terms:
    counted = elementwise(lambda each: each if each.is_float else t.cast(each, torch.int64), x)
    return _fold(t.add, counted, dim, keepdim)


def _mean(x: Any, dim: Any = None, keepdim: bool = False) -> Terms:
    total = _sum(x, dim, keepdim)
    return elementwise(t.div, total, array(x).size // total.size)


def _truths(function: Function, x: Any, dim: Any = None, keepdim: bool = False) -> Terms:
    return _fold(function, _to(x, torch.bool), dim, keepdim)


def _extreme(function: Function, x: Any, other: Any = None) -> Terms:
    if other is not None and not _is_value(other):
        raise Untraceable("along a dimension it gives indices too; use `amin` or `amax`")
    return _fold(function, x) if other is None else elementwise(function, x, other)


def _dot(x: Any, y: Any) -> Terms:
    if len(x.shape) != 1 or x.shape != y.shape:
        raise Untraceable("it takes two vectors of one length")
    return _fold(t.add, elementwise(t.mul, x, y))


def _joined(join: Function, tensors: Sequence[Any], dim: int = 0) -> Terms:
    result: Terms = join([array(x) for x in tensors], dim)
    return np.array(t.promoted(*result.ravel().tolist()), object).reshape(result.shape)


def dtype_of(x: Any) -> torch.dtype:
    first: Term = x.element(*[0] * len(x.shape)) if isinstance(x, Table) else array(x).item(0)
    return first.dtype


def _to(x: Any, *args: Any, **keywords: Any) -> Any:
    """A device means nothing here."""
    for each in *args, *keywords.values():
        if isinstance(each, torch.dtype) or _is_value(each):
            dtype = each if isinstance(each, torch.dtype) else dtype_of(each)
            return x if dtype is dtype_of(x) else elementwise(partial(t.cast, dtype=dtype), x)
    return x


def _new_full(x: Any, size: Any, fill_value: Any, dtype: Any = None, **placing: Any) -> Terms:
    return np.broadcast_to(_to(array(fill_value), dtype or x), size)


def _new(value: int, x: Any, *sizes: Any, size: Any = (), **keywords: Any) -> Terms:
    return _new_full(x, _sizes(sizes) or size, value, **keywords)


def _like(x: Any, fill_value: Any, **keywords: Any) -> Terms:
    return _new_full(x, x.shape, fill_value, **keywords)


def _sizes(given: tuple[Any, ...]) -> Any:
    return given[0] if len(given) == 1 and isinstance(given[0], tuple) else given


def _squeeze(x: Any, dim: int | None = None) -> Any:
    return array(x).squeeze(dim) if dim is None or (x.shape and x.shape[dim] == 1) else x


_CASTS = {"bool": "bool", "int": "int32", "long": "int64", "float": "float32"}
_CASTS |= {"double": "float64", "half": "float16", "bfloat16": "bfloat16", "short": "int16"}
OPERATORS: dict[str, Function] = {
    **{name: partial(_broadcasting, function) for name, function in _ELEMENTWISE.items()},
    **{name: partial(_to, dtype=getattr(torch, dtype)) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("to", "type", "type_as", "clone", "contiguous", "detach"), _to),
    "getitem": getitem,
    "sum": _sum,
    "mean": _mean,
    "any": partial(_truths, _or),
    "all": partial(_truths, _and),
    "amin": partial(_fold, _min),
    "amax": partial(_fold, _max),
    "min": partial(_extreme, _min),
    "max": partial(_extreme, _max),
    "dot": _dot,
    "isin": lambda x, y: _fold(_or, elementwise(_eq, array(x)[..., None], array(y).ravel()), -1),
    "stack": partial(_joined, np.stack),
    "cat": partial(_joined, np.concatenate),
    "unsqueeze": lambda x, dim: np.expand_dims(array(x), dim),
    "squeeze": _squeeze,
    "reshape": lambda x, *sizes: array(x).reshape(_sizes(sizes)),
    "new_full": _new_full,
    "new_tensor": lambda x, data, **keywords: _new_full(x, (), data, **keywords),
    "new_zeros": partial(_new, 0),
    "new_ones": partial(_new, 1),
    "full_like": _like,
    "zeros_like": partial(_like, fill_value=0),
    "ones_like": partial(_like, fill_value=1),
}

# Python's operators, without their underscores, and torch's other names.
_ALSO = {
    "abs": "absolute",
    "bitwise_and": "and",
    "bitwise_left_shift": "lshift",
    "bitwise_not": "invert",
    "bitwise_or": "or",
    "bitwise_right_shift": "rshift",
    "bitwise_xor": "xor",
    "cat": "concat",
    "clamp": "clip",
    "clone": "pos",
    "div": "truediv divide true_divide",
    "dot": "matmul inner",
    "floor_divide": "floordiv",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "maximum": "fmax",
    "minimum": "fmin",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "remainder": "mod",
    "reshape": "view",
    "sub": "subtract",
}
OPERATORS |= {other: OPERATORS[name] for name, others in _ALSO.items() for other in others.split()}
