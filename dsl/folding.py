"""Operators on constants, with the meaning that they have at run time."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnc.dsl.ir import COMPARISONS, INT_MAX, INT_MIN, Apply, Const, Op, Type
from attnc.dsl.source import Span

_Table = dict[Op, Callable[..., Any]]
# These serve numbers, and arrays of int32, which wrap by themselves.
ARITHMETIC: _Table = {
    **{op: getattr(operator, op.name.lower()) for op in COMPARISONS},
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOORDIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.POW: operator.pow,
    Op.NEG: operator.neg,
    Op.ABS: abs,
    Op.MIN: np.fmin,
    Op.MAX: np.fmax,
}
_INTS: _Table = ARITHMETIC | {
    Op.BITAND: operator.and_,
    Op.BITOR: operator.or_,
    Op.BITXOR: operator.xor,
    Op.SHL: lambda a, b: a << (b % 32),
    Op.SHR: lambda a, b: a >> (b % 32),
}
# The functions of one float that hardware only approximates.
SMOOTH: _Table = {
    **{op: getattr(np, op.value) for op in (Op.EXP, Op.EXP2, Op.LOG, Op.LOG2)},
    **{op: getattr(np, op.value) for op in (Op.TANH, Op.SIN, Op.COS)},
    Op.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
}
# On numpy's floats, which give infinities and NaN where Python's raise.
_FLOATS: _Table = ARITHMETIC | {
    **SMOOTH,
    Op.SQRT: np.sqrt,
    Op.FLOORDIV: lambda a, b: np.floor(a / b),
    Op.MOD: lambda a, b: a - np.floor(a / b) * b,
    Op.DIV: operator.truediv,
    Op.FLOAT: float,
}


def constant(value: bool | int | float, span: Span) -> Const:
    if isinstance(value, float):
        return _float(value, value, span)
    return Const(Type.BOOL if isinstance(value, bool) else Type.I32, span, value, value)


def wrap(value: int) -> int:
    return (value - INT_MIN) % 2**32 + INT_MIN


def fold(op: Op, args: Sequence[Const], span: Span) -> Const:
    """Any operator but AND, OR and SELECT. An int divisor is not zero."""
    exact = [arg.exact for arg in args]
    if op is Op.NOT:
        return constant(not exact[0], span)
    if op in COMPARISONS:
        return constant(bool(ARITHMETIC[op](*exact)), span)
    if op is Op.FLOOR:
        clamped = 0 if math.isnan(exact[0]) else min(max(exact[0], INT_MIN), INT_MAX)
        return constant(math.floor(clamped), span)
    if args[0].type is Type.I32 and op is not Op.FLOAT:
        return constant(wrap(int(_INTS[op](*exact))), span)
    with np.errstate(all="ignore"):
        value = _FLOATS[op](*(np.float64(arg.value) for arg in args))
        return _float(float(value), float(_FLOATS[op](*map(np.float64, exact))), span)


def on_arrays(expr: Apply, args: Sequence[Any]) -> Any:
    """Ints are held in 64 bits and floats in float64, each within the range of its type."""
    op = expr.op
    with np.errstate(all="ignore"):
        if op is Op.SELECT:
            return np.where(*args)
        if op in (Op.AND, Op.OR):
            return (np.all if op is Op.AND else np.any)(args, 0)
        if expr.type is Type.BOOL:
            return ~args[0] if op is Op.NOT else ARITHMETIC[op](*args)
        if op is Op.FLOOR:
            return np.floor(np.nan_to_num(args[0])).clip(INT_MIN, INT_MAX).astype(np.int64)
        if expr.type is Type.I32:
            return _INTS[op](*args).astype(np.int32).astype(np.int64)
        result = args[0] if op is Op.FLOAT else _FLOATS[op](*args)
        return result.astype(np.float32).astype(np.float64)


def _float(value: float, unrounded: float, span: Span) -> Const:
    with np.errstate(over="ignore"):
        return Const(Type.F32, span, value, float(np.float32(unrounded)))
