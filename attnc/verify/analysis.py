"""What a variant's IR says about how to test it. It shares nothing with the code generator."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache

from attnc.dsl import ir
from attnc.dsl.ir import Apply, Builtin, Const, Expr, Input, Op, Read, Type, Variant, walk

_SUMS = (Op.ADD, Op.SUB)
LABELS = 4
# Bounds on `k` that give more ends than this can make more than four intervals.
_FEW_ENDS = 7


def constants(variant: Variant) -> list[int]:
    """Lengths at which the variant's behaviour may change, largest first."""
    found: set[float] = set()
    decisions = [e for e in _applied(variant.score) if e.type is not Type.F32]

    @cache
    def unit(expr: Expr) -> int:
        """Keys to a step of a value: 256 for `q // 256 - k // 256`."""
        if not isinstance(expr, Apply) or expr.type is not Type.I32:
            return 1
        if expr.op in (Op.FLOORDIV, Op.SHR) and isinstance(by := expr.args[1], Const):
            size = abs(int(by.value)) if expr.op is Op.FLOORDIV else 2 ** (int(by.value) % 32)
            return min(unit(expr.args[0]) * size, ir.INT_MAX)
        return max(map(unit, expr.args))

    for expr in walk(variant.mask, *decisions):
        if isinstance(expr, Apply) and expr.op in {*ir.COMPARISONS, Op.MOD, Op.BITAND}:
            counts = (
                int(a.value) for a in expr.args if isinstance(a, Const) and a.type is Type.I32
            )
            found |= {abs(count) * max(map(unit, expr.args)) for count in counts}
        if isinstance(expr, Const) and math.isfinite(expr.value):
            found.add(abs(expr.value))
        elif isinstance(expr, Apply) and expr.op is Op.SHR and isinstance(expr.args[1], Const):
            found.add(2 ** (int(expr.args[1].value) % 32))
    for read in _reads(*variant.expressions):
        sizes = zip(read.input.dims, read.indices, strict=True)
        found |= {n for n, i in sizes if isinstance(n, int) and ir.mentions(i, "q", "k")}
    return sorted({int(value) for value in found if value >= 2}, reverse=True)


def periods(variant: Variant) -> list[int]:
    """The periods of the mask's remainders, least first: 768 for `q // 48 % 16`."""
    found = set()
    for expr in _applied(variant.mask):
        x, by = expr.args[0], expr.args[-1]
        is_remainder = expr.op in (Op.MOD, Op.BITAND) and expr.type is Type.I32
        if is_remainder and isinstance(by, Const) and ir.mentions(x, "k"):
            unit = x.args[1] if isinstance(x, Apply) and x.op is Op.FLOORDIV else None
            size = abs(int(unit.value)) if isinstance(unit, Const) else 1
            found.add((int(by.value) + (expr.op is Op.BITAND)) * size)
    return sorted(period for period in found if period > 1)


def moving_axis(variant: Variant, declared: Input) -> int | None:
    """The last axis along which the mask reads this input at a key, or else at a query."""
    indices = [read.indices for read in _reads(variant.mask) if read.input is declared]
    for name in "k", "q":
        if axes := [n for own in indices for n, at in enumerate(own) if ir.mentions(at, name)]:
            return max(axes)
    return None


def is_searched(variant: Variant) -> bool:
    """Whether a kernel may have to look for a row's keys, as they form no few plain intervals."""
    reads_keys = cache(lambda x: ir.is_builtin(x, "k") or any(map(reads_keys, ir.operands(x))))
    logic = [e for e in _applied(variant.mask) if e.op in (Op.AND, Op.OR, Op.NOT)]
    terms = {variant.mask, *(arg for expr in logic for arg in expr.args)}.difference(logic)
    on_keys = list(filter(reads_keys, terms))
    ends = len(on_keys) + sum(e.op in (Op.EQ, Op.ABS) for e in _applied(*on_keys))
    return variant.keys is None and (ends > _FEW_ENDS or not all(map(_bounds_k, on_keys)))


def treats_heads_alike(variant: Variant) -> bool:
    """Whether `h` and `g` only index inputs, so that a few heads can stand for all."""
    return not any(
        ir.is_builtin(arg, "h", "g") for e in _applied(*variant.expressions) for arg in e.args
    )


def closed_form(variant: Variant) -> Variant:
    """The variant with a wider mask, in which every term without plain bounds on `k` is true.

    A key that this mask hides from all of a request's queries may hold anything.
    """

    @cache
    def widen(expr: Expr, positive: bool) -> Expr:
        if isinstance(expr, Apply) and expr.op in (Op.AND, Op.OR, Op.NOT):
            sense = positive != (expr.op is Op.NOT)
            return replace(expr, args=tuple(widen(arg, sense) for arg in expr.args))
        if _bounds_k(expr):
            return expr
        return Const(Type.BOOL, expr.span, positive, positive)

    return replace(variant, mask=widen(variant.mask, True))


def _bounds_k(expr: Expr) -> bool:
    if not isinstance(expr, Apply) or expr.op not in ir.COMPARISONS - {Op.NE}:
        return False
    side = _side_with_k(expr)
    if side is None or side.type is not Type.I32:
        return False
    if isinstance(side, Apply) and side.op is Op.ABS:
        return expr.op is not Op.EQ and _is_shifted_k(side.args[0])
    if isinstance(side, Apply) and side.op is Op.FLOORDIV:
        dividend, divisor = side.args
        return isinstance(divisor, Const) and divisor.value > 0 and ir.is_builtin(dividend, "k")
    return _is_shifted_k(side)


def _is_shifted_k(expr: Expr | None) -> bool:
    while isinstance(expr, Apply) and expr.op in _SUMS:
        expr = _side_with_k(expr)
    return ir.is_builtin(expr, "k")


def _side_with_k(expr: Apply) -> Expr | None:
    sides = [arg for arg in expr.args if ir.mentions(arg, "k")]
    return sides[0] if len(sides) == 1 else None


class Role(Enum):
    PICKS = auto()  # `keys`
    POSITION = auto()  # compared with `k` or `q`
    DISTANCE = auto()  # compared with `q - k`, or a divisor
    LABEL = auto()  # any other int, such as a document's number
    FLAG = auto()
    SCALE = auto()
    SINK = auto()
    SLOPE = auto()  # multiplies a position
    THRESHOLD = auto()  # a float that the mask reads
    WEIGHT = auto()  # any other float


@dataclass(frozen=True)
class Use:
    role: Role
    # Keys to a unit of a position or a distance: 64 in `k // 64 == block[t]`.
    unit: int = 1
    # How many values a label takes: more if it picks an entry of a table, as a bucket does.
    labels: int = LABELS


def use_of(variant: Variant, declared: Input) -> Use:
    if declared is variant.keys:
        return Use(Role.PICKS)
    if declared.type is Type.BOOL:
        return Use(Role.FLAG)
    operators = _applied(*variant.expressions)
    if declared.type is Type.I32:
        sizes = [
            dim
            for read in _reads(*variant.expressions)
            for dim, index in zip(read.input.dims, read.indices, strict=True)
            if isinstance(dim, int) and isinstance(index, Read) and index.input is declared
        ]
        return replace(_int_use(declared, operators), labels=max([LABELS, *sizes]))
    fields = {Role.SCALE: variant.scale, Role.SINK: variant.sink, Role.THRESHOLD: variant.mask}
    for role, expr in fields.items():
        if expr is not None and any(read.input is declared for read in _reads(expr)):
            return Use(role)
    products = (_terms(e) for e in operators if e.op is Op.MUL)
    if any(declared in terms and {"q", "k"} & terms and "s" not in terms for terms in products):
        return Use(Role.SLOPE)
    return Use(Role.WEIGHT)


def _int_use(declared: Input, operators: list[Apply]) -> Use:
    for expr in operators:
        if expr.op in (Op.FLOORDIV, Op.MOD) and declared in _terms(expr.args[1]):
            return Use(Role.DISTANCE)
    for expr in operators:
        terms = _terms(expr) if expr.op in ir.COMPARISONS else set()
        if declared in terms and terms & {"q", "k"}:
            by = (e.args[1] for e in _applied(expr) if e.op is Op.FLOORDIV)
            units = [int(c.value) for c in by if isinstance(c, Const) and 1 <= c.value < math.inf]
            relative = "k" in terms and terms & {"q", "kv_len"}
            return Use(Role.DISTANCE if relative else Role.POSITION, max(units, default=1))
    return Use(Role.LABEL)


def extents(variant: Variant, declared: Input, largest: dict[str, int]) -> list[int]:
    """Roughly how far each dimension is indexed, given the largest value of each built-in."""

    @cache
    def reach(expr: Expr) -> float:
        if isinstance(expr, Const):
            return abs(expr.value)
        if isinstance(expr, Builtin):
            return largest.get(expr.name, 1)
        if not isinstance(expr, Apply):
            return LABELS
        first, last = reach(expr.args[0]), reach(expr.args[-1])
        constant = isinstance(expr.args[-1], Const)
        match expr.op:
            case Op.ADD:
                return first + last
            case Op.MUL:
                return first * last
            case Op.FLOORDIV | Op.DIV if constant and last:
                return first / last
            case Op.SHR if constant:
                return first / 2 ** (last % 32)
            case Op.MOD | Op.MIN | Op.BITAND:
                return min(first, last)
        return max(map(reach, expr.args))

    own = [read.indices for read in _reads(*variant.expressions) if read.input is declared]
    return [
        max((int(min(2**24, reach(indices[axis]))) + 1 for indices in own), default=1)
        for axis in range(len(declared.dims))
    ]


def _applied(*roots: Expr) -> list[Apply]:
    return [expr for expr in walk(*roots) if isinstance(expr, Apply)]


def _reads(*roots: Expr) -> list[Read]:
    return [expr for expr in walk(*roots) if isinstance(expr, Read)]


def _terms(expr: Expr) -> set[str | Input]:
    """The built-ins and inputs whose values feed `expr`; an index is not such a value."""
    terms: set[str | Input] = set()
    seen, stack = {expr}, [expr]
    while stack:
        node = stack.pop()
        if isinstance(node, Builtin | Read):
            terms.add(node.name if isinstance(node, Builtin) else node.input)
        else:
            stack.extend(set(ir.operands(node)) - seen)
            seen.update(ir.operands(node))
    return terms
