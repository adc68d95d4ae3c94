"""Derivatives of values, by a rule for each primitive.

They are carried forward from one variable, so a branch that is not taken adds nothing, even where
its own derivative is NaN. At a kink they are torch's.
"""

import math
from collections.abc import Callable
from functools import reduce

from attnc.codegen.ir import build as b
from attnc.codegen.ir.values import Prim, Value, ordered
from attnc.dsl.ir import Type

ONE, _ZERO = b.const(1.0), b.const(0.0)


def _of(prim: Prim, *args: b.Operand) -> Value:
    return b.real(prim, *map(b.const, args), exact=False)


def _share(x: Value, y: Value, prim: Prim) -> Value:
    """Of `x` in the least or the greatest of the two, which is never a NaN beside a number."""
    wins = b.either(b.lt(x, y) if prim is Prim.MIN else b.lt(y, x), b.ne(y, y))
    return b.select(wins, 1.0, b.select(b.eq(x, y), 0.5, 0.0))


def _by_base(x: Value, y: Value) -> Value:
    return b.select(b.eq(y, 0.0), 0.0, b.mul(y, _of(Prim.POW, x, b.sub(y, 1.0))))


def _by_exponent(z: Value, x: Value, y: Value) -> Value:
    return b.select(b.both(b.eq(x, 0.0), b.le(0.0, y)), 0.0, b.mul(z, _of(Prim.LOG, x)))


# From the result and the operands, the partial derivative by each operand.
_RULES: dict[Prim, Callable[..., tuple[b.Operand, ...]]] = {
    Prim.ADD: lambda z, x, y: (1.0, 1.0),
    Prim.SUB: lambda z, x, y: (1.0, -1.0),
    Prim.NEG: lambda z, x: (-1.0,),
    Prim.MUL: lambda z, x, y: (y, x),
    Prim.DIV: lambda z, x, y: (_of(Prim.DIV, 1.0, y), b.neg(_of(Prim.DIV, z, y))),
    Prim.MOD: lambda z, x, y: (1.0, b.neg(_of(Prim.FLOORDIV, x, y))),
    Prim.POW: lambda z, x, y: (_by_base(x, y), _by_exponent(z, x, y)),
    Prim.ABS: lambda z, x: (b.select(b.lt(0.0, x), 1.0, b.select(b.lt(x, 0.0), -1.0, 0.0)),),
    Prim.MIN: lambda z, x, y: (_share(x, y, Prim.MIN), _share(y, x, Prim.MIN)),
    Prim.MAX: lambda z, x, y: (_share(x, y, Prim.MAX), _share(y, x, Prim.MAX)),
    Prim.SQRT: lambda z, x: (_of(Prim.DIV, 0.5, z),),
    Prim.EXP: lambda z, x: (z,),
    Prim.EXP2: lambda z, x: (b.mul(z, math.log(2)),),
    Prim.LOG: lambda z, x: (_of(Prim.DIV, 1.0, x),),
    Prim.LOG2: lambda z, x: (_of(Prim.DIV, 1 / math.log(2), x),),
    Prim.TANH: lambda z, x: (b.sub(1.0, b.mul(z, z)),),
    Prim.SIGMOID: lambda z, x: (b.mul(z, b.sub(1.0, z)),),
    Prim.SIN: lambda z, x: (_of(Prim.COS, x),),
    Prim.COS: lambda z, x: (b.neg(_of(Prim.SIN, x)),),
    Prim.ERF: lambda z, x: (b.mul(_of(Prim.EXP, b.neg(b.mul(x, x))), 2 / math.sqrt(math.pi)),),
}
# Those whose derivative can be infinite where their result is finite.
_STEEP = frozenset({Prim.SQRT, Prim.POW})
_STEPS = frozenset({Prim.FLOOR, Prim.FLOORDIV, Prim.TO_FLOAT, Prim.LOAD})


def derivative(root: Value, variable: Value) -> Value | None:
    """None if it is always 0. `variable` is an f32 parameter, or a read."""
    slopes = {variable: ONE}
    for value in ordered(root):
        if (
            value.type is not Type.F32
            or value.prim in _STEPS
            or slopes.keys().isdisjoint(value.args)
        ):
            continue
        if value.prim is Prim.SELECT:
            test, *sides = value.args
            slopes[value] = b.select(test, *(slopes.get(side, _ZERO) for side in sides))
            continue
        partials = map(b.const, _RULES[value.prim](value, *value.args))
        pairs = zip(partials, value.args, strict=True)
        terms = [_chained(value.prim, by, slopes[arg]) for by, arg in pairs if arg in slopes]
        slopes[value] = reduce(b.add, terms)
    return slopes.get(root)


def _chained(prim: Prim, partial: Value, slope: Value) -> Value:
    product = b.mul(partial, slope)
    if prim in _STEEP and not slope.is_const:  # as in `sqrt(max(x, 0))`, where `x` lost
        return b.select(b.eq(slope, 0.0), 0.0, product)
    if prim in (Prim.MIN, Prim.MAX) and not slope.is_const:  # the loser is a branch not taken
        return b.select(b.eq(partial, 0.0), 0.0, product)
    return product
