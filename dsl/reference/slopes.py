"""The derivatives of an expression, carried back from its result to the values that it reads."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from attnc.dsl.ir import Apply, Builtin, Expr, Input, Op, Read, Type
from attnc.dsl.reference.expressions import Evaluator, Operand


def _shares(z: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Of `min` and `max`. Equal operands have half each."""
    each = torch.where(x == y, 0.5, 1.0)
    return each * (z == x), each * (z == y)


def _of_power(z: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    by_base = torch.where(y == 0, 0.0, y * x ** (y - 1))
    return by_base, torch.where((x == 0) & (y >= 0), 0.0, z * x.log())


# From the result and the operands, the partial derivative by each operand.
_PARTIALS: dict[Op, Callable[..., tuple[Tensor | float, ...]]] = {
    Op.ADD: lambda z, x, y: (1, 1),
    Op.SUB: lambda z, x, y: (1, -1),
    Op.MUL: lambda z, x, y: (y, x),
    Op.DIV: lambda z, x, y: (1 / y, -x / y**2),
    Op.MOD: lambda z, x, y: (1, -(x / y).floor()),
    Op.POW: _of_power,
    Op.MIN: _shares,
    Op.MAX: _shares,
    Op.NEG: lambda z, x: (-1,),
    Op.ABS: lambda z, x: (x.sign(),),
    Op.SQRT: lambda z, x: (1 / (2 * z),),
    Op.EXP: lambda z, x: (z,),
    Op.EXP2: lambda z, x: (z * math.log(2),),
    Op.LOG: lambda z, x: (1 / x,),
    Op.LOG2: lambda z, x: (1 / (x * math.log(2)),),
    Op.TANH: lambda z, x: (x.cosh() ** -2,),
    Op.SIGMOID: lambda z, x: (z * (-x).sigmoid(),),
    Op.SIN: lambda z, x: (x.cos(),),
    Op.COS: lambda z, x: (-x.sin(),),
    Op.ERF: lambda z, x: ((-x * x).exp() * 2 / math.sqrt(math.pi),),
    Op.SELECT: lambda z, test, x, y: (0, test.double(), (~test).double()),
}
_CHOICES = Op.SELECT, Op.MIN, Op.MAX


@dataclass(frozen=True)
class Slope:
    """By one read of an input."""

    input: Input
    indices: tuple[Tensor, ...]
    value: Tensor


def slopes(
    root: Expr, env: Mapping[str, Operand], inputs: Mapping[str, Operand]
) -> tuple[Tensor, list[Slope]]:
    """By `s`, and by each read that moves `root`. All are float64, and broadcast as in `evaluate`.

    A branch that is not taken adds nothing, even where its own derivative is NaN.
    """
    evaluator = Evaluator(env, inputs)

    def value(expr: Expr) -> Tensor:
        return evaluator.value(expr, exact=False)

    one = value(root).new_ones(())
    by, by_s, reads = {root: one}, 0 * one, []
    for expr in reversed(_operands_first(root, {})):
        slope = by.pop(expr)
        if isinstance(expr, Builtin):
            by_s = by_s + slope
        elif isinstance(expr, Read):
            reads.append(Slope(expr.input, tuple(map(value, expr.indices)), slope))
        elif isinstance(expr, Apply) and expr.op in _PARTIALS:
            partials = _PARTIALS[expr.op](value(expr), *map(value, expr.args))
            for operand, partial in zip(expr.args, partials, strict=True):
                unused = (slope == 0) | (expr.op in _CHOICES and partial == 0)
                by[operand] = by.get(operand, 0) + torch.where(unused, 0.0, slope * partial)
    return by_s, reads


def _operands_first(expr: Expr, order: dict[Expr, None]) -> dict[Expr, None]:
    """The floats that `expr` is a smooth function of. Steps and decisions have no slope."""
    if expr.type is Type.F32 and expr not in order:
        if isinstance(expr, Apply) and expr.op in _PARTIALS:
            for operand in expr.args:
                _operands_first(operand, order)
        order[expr] = None
    return order
