"""Scanning a table that is indexed by `k`, to learn what it holds over one tile of keys."""

from collections.abc import Container

from attnc.codegen.ir import build as b
from attnc.codegen.ir import integers
from attnc.codegen.ir.expressions import POSITION, Scope, is_distance
from attnc.codegen.ir.values import Axis, Prim, Value, make
from attnc.dsl.ir import (
    COMPARISONS,
    INT_MAX,
    Apply,
    Builtin,
    Const,
    Expr,
    Op,
    Read,
    Type,
    operands,
    walk,
)

# At a finer step a summary is quicker, and a table that differs by row costs as much as masking.
_LEAST_STEP = 8


def looks_up(expr: Expr, scope: Scope) -> bool:
    """Whether it reads a table at an index that moves."""
    return any(isinstance(node, Read) and scope.moves(node) for node in walk(expr))


def step_for(expr: Expr, scope: Scope, summarised: Container[Expr]) -> int | None:
    """How far apart samples of `expr` may lie and miss none of its values.

    None unless it is a look-up, or a comparison of float look-ups, that is worth scanning.
    """
    compares_floats = (
        isinstance(expr, Apply) and expr.op in COMPARISONS and expr.args[0].type is Type.F32
    )
    if not compares_floats and not (isinstance(expr, Read) and expr.type is not Type.F32):
        return None

    runs: dict[Value, int] = {}
    seen, stack = {expr}, [expr]
    while stack:
        node = stack.pop()
        if length := _run_length(node, scope):
            runs[scope.lower(node)] = length
            continue
        moving = [arg for arg in operands(node) if scope.moves(arg) and arg not in seen]
        seen.update(moving)
        stack += moving
    # The runs of two different pieces may be offset, and overlap in a single key.
    step = next(iter(runs.values())) if len(runs) == 1 else 1
    has_summary = any(node in summarised for node in seen)
    worthwhile = step >= _LEAST_STEP or not (has_summary or scope.reads_row(expr))
    return step if worthwhile and looks_up(expr, scope) else None


def has_unscanned_blocks(read: Read, scope: Scope) -> bool:
    """Whether it is indexed by blocks that no scan can step through, as in `x[q // n, k // n]`."""

    def is_block(node: Expr) -> bool:
        if not (isinstance(node, Apply) and node.op is Op.FLOORDIV and scope.moves(node)):
            return False
        return not isinstance(size := node.args[1], Const) or size.value >= _LEAST_STEP

    blocks = filter(is_block, walk(*read.indices))
    return any(_run_length(block, scope) is None for block in blocks)


def _run_length(expr: Expr, scope: Scope) -> int | None:
    """n, if `expr` keeps each of its values for exactly n keys running."""
    if isinstance(expr, Builtin):
        return 1
    if not isinstance(expr, Apply) or expr.op not in (Op.FLOORDIV, Op.SHR):
        return None
    moving, divisor = expr.args
    if expr.type is not Type.I32 or not isinstance(divisor, Const):
        return None
    length = int(divisor.value) if expr.op is Op.FLOORDIV else 2 ** (int(divisor.value) % 32)
    if not 0 < length <= INT_MAX:
        return None
    if isinstance(moving, Builtin) or is_distance(moving):
        return length
    shifted = (
        isinstance(moving, Apply)
        and moving.op in (Op.ADD, Op.SUB)
        and [type(arg) for arg in moving.args if scope.moves(arg)] == [Builtin]
    )
    # Wrapping cuts a run short, unless its length divides 2**32.
    return length if shifted and length.bit_count() == 1 else None


def extremes(
    expr: Expr, scope: Scope, first: Value, last: Value, width: Value, step: int
) -> tuple[Value, Value]:
    """The least and the greatest value of `expr` over at most `width` keys, `first` to `last`."""
    count = b.add(integers.floor_div(b.sub(width, 2), step), 1)
    index = make(Prim.STEP, Type.I32, within=(1, count.hi), axes=Axis.STEP)
    offset = b.minimum(b.mul(index, step), b.sub(last, first))
    start = scope.at(first).lower(expr)
    body = scope.at(b.add(first, offset, POSITION)).lower(expr)
    if Axis.STEP not in body.axes:
        return start, start

    def scan(combine: Prim) -> Value:
        args = start, count, body
        return make(Prim.SCAN, expr.type, args, data=combine, axes=body.axes & ~Axis.STEP)

    if expr.type is Type.BOOL:
        return scan(Prim.AND), scan(Prim.OR)
    return scan(Prim.MIN), scan(Prim.MAX)
