"""The statement IR's primitives as z3 terms. Its ints are unbounded, so wraps are spelled out."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import z3

from attnc.codegen.ir.values import Prim
from attnc.dsl.ir import INT_MAX, INT_MIN, Type

Term = Any

_WORD = 2**32
_NEAREST = z3.RNE()
SORTS = {Type.BOOL: z3.BoolSort(), Type.I32: z3.IntSort(), Type.F32: z3.Float32()}
_f32 = partial(z3.FPVal, fps=z3.Float32())
CONSTANT = {Type.BOOL: z3.BoolVal, Type.I32: z3.IntVal, Type.F32: _f32}


def _wrapped_once(x: Term) -> Term:
    return z3.If(x > INT_MAX, x - _WORD, z3.If(x < INT_MIN, x + _WORD, x))


def _wrapped(x: Term) -> Term:
    return z3.If(z3.And(x >= INT_MIN, x <= INT_MAX), x, (x - INT_MIN) % _WORD + INT_MIN)


def _quotient(x: Term, y: Term) -> Term:
    """z3 keeps a remainder from being negative, and the IR truncates."""
    return z3.If(x >= 0, x / y, -(-x / y))


def _on_bits(apply: Callable[..., Term]) -> Callable[..., Term]:
    return lambda *args: z3.BV2Int(apply(*(z3.Int2BV(x, 32) for x in args)), is_signed=True)


def _low(x: Term, ones: int) -> Term | None:
    """`x & ones`, if those are the lowest bits."""
    return x % (ones + 1) if ones >= 0 and ones & (ones + 1) == 0 else None


def _without_low(x: Term, ones: int, instead: int) -> Term | None:
    low = _low(x, ones)
    return None if low is None else x - low + instead


_ON_INTS_AND_BOOLS: dict[Prim, Callable[..., Term]] = {
    Prim.AND: z3.And,
    Prim.OR: z3.Or,
    Prim.NOT: z3.Not,
    Prim.ADD: lambda x, y: _wrapped_once(x + y),
    Prim.SUB: lambda x, y: _wrapped_once(x - y),
    Prim.MUL: lambda x, y: _wrapped(x * y),
    Prim.NEG: lambda x: _wrapped_once(-x),
    Prim.ABS: lambda x: _wrapped_once(z3.If(x < 0, -x, x)),
    Prim.MIN: lambda x, y: z3.If(x < y, x, y),
    Prim.MAX: lambda x, y: z3.If(x < y, y, x),
    Prim.QUOT: _quotient,
    Prim.REM: lambda x, y: x - _quotient(x, y) * y,
    Prim.BITAND: _on_bits(operator.and_),
    Prim.BITOR: _on_bits(operator.or_),
    Prim.BITXOR: _on_bits(operator.xor),
    Prim.SHL: _on_bits(operator.lshift),
    Prim.SHR: _on_bits(operator.rshift),
    Prim.TO_FLOAT: lambda x: z3.fpSignedToFP(_NEAREST, z3.Int2BV(x, 32), z3.Float32()),
    Prim.LT: operator.lt,
    Prim.LE: operator.le,
    Prim.EQ: operator.eq,
    Prim.NE: operator.ne,
}

# These are faster in plain arithmetic than on bits, when the second operand is a constant.
_BY_A_CONSTANT: dict[Prim, Callable[[Term, int], Term | None]] = {
    Prim.SHL: lambda x, n: _wrapped(x * 2**n),
    Prim.SHR: lambda x, n: x / 2**n,
    Prim.BITAND: lambda x, n: _low(x, n) if n >= 0 else _without_low(x, ~n, 0),
    Prim.BITOR: lambda x, n: _without_low(x, n, n),
}

_ON_FLOATS: dict[Prim, Callable[..., Term]] = {
    Prim.ADD: lambda x, y: z3.fpAdd(_NEAREST, x, y),
    Prim.SUB: lambda x, y: z3.fpSub(_NEAREST, x, y),
    Prim.MUL: lambda x, y: z3.fpMul(_NEAREST, x, y),
    Prim.DIV: lambda x, y: z3.fpDiv(_NEAREST, x, y),
    Prim.SQRT: lambda x: z3.fpSqrt(_NEAREST, x),
    Prim.NEG: z3.fpNeg,
    Prim.ABS: z3.fpAbs,
    Prim.MIN: z3.fpMin,
    Prim.MAX: z3.fpMax,
    Prim.FLOOR: lambda x: z3.fpRoundToIntegral(z3.RTN(), x),
    Prim.TO_INT: lambda x: z3.BV2Int(z3.fpToSBV(z3.RTZ(), x, z3.BitVecSort(32)), is_signed=True),
    Prim.LT: z3.fpLT,
    Prim.LE: z3.fpLEQ,
    Prim.EQ: z3.fpEQ,
    Prim.NE: z3.fpNEQ,
}

_ON_BITS = frozenset({Prim.BITAND, Prim.BITOR, Prim.BITXOR, Prim.SHL, Prim.SHR})
_SLOW = _ON_BITS | {Prim.MUL, Prim.QUOT, Prim.REM}


def combine(prim: Prim, type: Type, args: list[Term]) -> Term | None:
    """`type` is that of the operands. None for a function that z3 lacks, such as `exp`."""
    if prim is Prim.SELECT:
        return z3.If(*args)
    if type is Type.I32 and prim in _BY_A_CONSTANT and z3.is_int_value(args[1]):
        term = _BY_A_CONSTANT[prim](args[0], args[1].as_long())
        if term is not None:
            return term
    apply = (_ON_FLOATS if type is Type.F32 else _ON_INTS_AND_BOOLS).get(prim)
    return None if apply is None else apply(*args)


def sketch(prim: Prim, type: Type, args: list[Term]) -> tuple[Term, Term] | None:
    """For an operator that z3 is slow at on two unknowns: a function of the same operands, and the
    little that is known of it. Most claims need no more.
    """
    if type is not Type.I32 or prim not in _SLOW or z3.is_int_value(args[1]):
        return None
    x, y = args
    if prim not in _ON_BITS and z3.is_int_value(x):
        return None
    result = z3.Function(prim.name, *[z3.IntSort()] * 3)(x, y)
    known = [is_an_i32(result)]
    if prim is Prim.BITAND:
        known += (z3.Implies(each >= 0, z3.And(result >= 0, result <= each)) for each in args)
    elif prim in (Prim.QUOT, Prim.REM):
        most = x if prim is Prim.QUOT else y - 1
        known.append(z3.Implies(z3.And(x >= 0, y > 0), z3.And(result >= 0, result <= most)))
    elif prim not in (Prim.SHL, Prim.MUL):
        most = x if prim is Prim.SHR else x + y
        known.append(z3.Implies(z3.And(x >= 0, y >= 0), z3.And(result >= 0, result <= most)))
    return result, z3.And(*known)


def is_an_i32(term: Term) -> Term:
    return z3.And(term >= INT_MIN, term <= INT_MAX)
