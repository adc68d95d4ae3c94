"""Evaluates IR expressions on tensors that broadcast against each other."""

from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from attnc.dsl import ir
from attnc.dsl.ir import Apply, Builtin, Const, Expr, Op, Read, Type, Variant

Operand = Tensor | bool | int | float

# Ints are held in 64 bits, where no operator overflows or traps, and wrapped after each one.
_WORKING = {Type.BOOL: torch.bool, Type.I32: torch.int64, Type.F32: torch.float64}
_DECLARED = {Type.BOOL: torch.bool, Type.I32: torch.int32, Type.F32: torch.float32}


def _int_power(base: Tensor, exponent: Tensor) -> Tensor:
    result = torch.ones_like(base)
    for _ in range(int(exponent)):
        result = (result * base).int().long()
    return result


def _or_zero(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: torch.where(b == 0, 0, divide(a, torch.where(b == 0, 1, b)))


_NAMED_AS_IN_TORCH = (
    "add sub mul div pow neg abs sqrt exp exp2 log log2 tanh sigmoid sin cos erf lt le gt ge eq ne"
)
_OPERATORS: dict[Op, Callable[..., Tensor]] = {
    **{Op[name.upper()]: getattr(torch, name) for name in _NAMED_AS_IN_TORCH.split()},
    Op.FLOORDIV: lambda a, b: torch.floor(a / b),
    Op.MOD: lambda a, b: a - torch.floor(a / b) * b,
    Op.MIN: torch.fmin,
    Op.MAX: torch.fmax,
    Op.BITAND: torch.bitwise_and,
    Op.BITOR: torch.bitwise_or,
    Op.BITXOR: torch.bitwise_xor,
    Op.SHL: lambda a, b: a << (b & 31),
    Op.SHR: lambda a, b: a >> (b & 31),
    Op.AND: lambda *terms: reduce(torch.logical_and, terms),
    Op.OR: lambda *terms: reduce(torch.logical_or, terms),
    Op.NOT: torch.logical_not,
    Op.SELECT: torch.where,
    Op.FLOOR: lambda x: x.nan_to_num(0.0).floor().clamp(ir.INT_MIN, ir.INT_MAX).long(),
    Op.FLOAT: Tensor.double,
}
_INT_OPERATORS: dict[Op, Callable[..., Tensor]] = {
    **_OPERATORS,
    Op.FLOORDIV: _or_zero(torch.floor_divide),
    Op.MOD: _or_zero(torch.remainder),
    Op.POW: _int_power,
}


def evaluate(expr: Expr, env: Mapping[str, Operand], inputs: Mapping[str, Operand]) -> Tensor:
    """`env` gives the built-ins that `expr` reads. The result is bool, int64 or float64.

    Its shape is the broadcast of only those values that it reads.
    """
    return Evaluator(env, inputs).value(expr, exact=False)


def visible(variant: Variant, *, inputs: Mapping[str, Operand], **env: Tensor | int) -> Tensor:
    """The mask alone, in the broadcast shape of `r t q h k q_len kv_len`. It does not bound `k`."""
    mask = evaluate(variant.mask, {**env, "g": env["h"] // variant.group}, inputs)
    shapes = [x.shape for x in env.values() if isinstance(x, Tensor)]
    return mask.expand(np.broadcast_shapes(*shapes))


class Evaluator:
    def __init__(self, env: Mapping[str, Operand], inputs: Mapping[str, Operand]) -> None:
        self._env = env
        self._inputs = inputs
        self._memo: dict[tuple[Expr, bool], Tensor] = {}
        devices = [x.device for x in (*env.values(), *inputs.values()) if isinstance(x, Tensor)]
        self._device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))

    def value(self, expr: Expr, exact: bool) -> Tensor:
        """`exact` is true beneath a decision, where each float is rounded to f32."""
        exact = exact and expr.type is Type.F32
        if (expr, exact) not in self._memo:
            result = self._compute(expr, exact)
            if exact or expr.type is Type.I32:
                result = result.to(_DECLARED[expr.type])
            self._memo[expr, exact] = result.to(_WORKING[expr.type])
        return self._memo[expr, exact]

    def _compute(self, expr: Expr, exact: bool) -> Tensor:
        match expr:
            case Const():
                return self._tensor(expr.exact if exact else expr.value, expr.type)
            case Builtin():
                return self._tensor(self._env[expr.name], expr.type)
            case Read():
                return self._read(expr).to(_DECLARED[expr.type])
            case Apply():
                args = [self.value(arg, exact or expr.op in ir.DECISIONS) for arg in expr.args]
                return (_INT_OPERATORS if expr.type is Type.I32 else _OPERATORS)[expr.op](*args)
        raise TypeError(f"not an expression: {expr}")

    def _tensor(self, value: Operand, kind: Type) -> Tensor:
        return torch.as_tensor(value, dtype=_WORKING[kind], device=self._device)

    def _read(self, read: Read) -> Tensor:
        table = self._inputs[read.input.name]
        if not read.indices:
            return self._tensor(table, read.type).reshape(())
        table = torch.as_tensor(table, device=self._device)
        indices = [self.value(index, exact=False) for index in read.indices]
        bounded = list(zip(indices, table.shape, strict=True))
        inside = reduce(torch.logical_and, [(i >= 0) & (i < size) for i, size in bounded])
        if table.numel() == 0:
            return inside
        elements = table[tuple(i.clamp(0, size - 1) for i, size in bounded)]
        return torch.where(inside, elements, table.new_zeros(()))
