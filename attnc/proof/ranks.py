"""Floats that are only put in order, as ints in the same order. z3 is far quicker at those."""

import math
from collections.abc import Callable

import numpy as np
import z3

from attnc.codegen.ir.values import Prim
from attnc.dsl.ir import COMPARISONS, Apply, Expr, Op, Type, walk
from attnc.proof.terms import Term

INFINITY = 0x7F80_0000
NAN = INFINITY + 1

# None of these can tell 0.0 from -0.0, which share a rank.
_ORDERING = COMPARISONS | {Op.MIN, Op.MAX, Op.NEG, Op.ABS, Op.SELECT}

OPERATORS: dict[Prim, Callable[..., Term]] = {
    Prim.SELECT: z3.If,
    Prim.NEG: lambda x: z3.If(x == NAN, x, -x),
    Prim.ABS: lambda x: z3.If(x < 0, -x, x),
    Prim.MIN: lambda x, y: z3.If(x < y, x, y),
    Prim.MAX: lambda x, y: z3.If(z3.Or(x == NAN, z3.And(x < y, y < NAN)), y, x),
    Prim.LT: lambda x, y: z3.And(x < y, y < NAN),
    Prim.LE: lambda x, y: z3.And(x <= y, y < NAN),
    Prim.EQ: lambda x, y: z3.And(x == y, y < NAN),
    Prim.NE: lambda x, y: z3.Or(x != y, y == NAN),
}


def suit(mask: Expr) -> bool:
    applied = (node for node in walk(mask) if isinstance(node, Apply))
    return all(x.op in _ORDERING for x in applied if Type.F32 in (x.type, x.args[0].type))


def of(number: float) -> int:
    size = int(np.float32(abs(number)).view(np.int32))
    return NAN if math.isnan(number) else -size if number < 0 else size


def number(rank: int) -> float:
    return math.copysign(np.int32(abs(rank)).view(np.float32), rank)
