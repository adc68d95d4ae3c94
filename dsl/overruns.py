"""Whether an input that is read at a position ends before its request does.

A read outside an input gives 0, which is what an offset such as `bias[q - k]` wants. But an input
that is read at `q` or `k`, or at a block of them, has an element for every position, and one that
lacks some is wrong metadata. It counts only where the missing element could change a result, so a
read behind `k < n and ...` or an `if` that is not taken does not.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from attnc.dsl import ir
from attnc.dsl.ir import INT_MAX, Apply, Builtin, Const, Expr, Input, Op, Read, Type, Variant


@dataclass(frozen=True)
class Overruns:
    """A request overruns if `condition` holds for head 0 of its last row at one of `keys`, each
    first held within its candidates.
    """

    condition: Expr
    keys: tuple[Expr, ...]
    # The built-in names that these two add: each is the size of an input along an axis.
    sizes: Mapping[str, tuple[Input, int]]


@lru_cache(maxsize=64)
def overruns(variant: Variant, only: Input | None = None) -> Overruns | None:
    """None if no input, or not the `only` one, is read at a position."""
    finder = _Finder(variant.mask, only)
    for node in ir.walk(*variant.expressions):
        finder.sizes_of(node)
    if not finder.sizes:
        return None
    mask = finder.unknown(variant.mask)
    score = finder.all(variant.mask, finder.unknown(variant.score))
    condition = finder.any(mask, score, variant.sink and finder.unknown(variant.sink))
    if condition is None:
        return None
    ends = finder.number(0), *finder.first_missing.values(), finder.number(INT_MAX)
    return Overruns(condition, ends, finder.sizes)


def _position(index: Expr) -> tuple[str, int] | None:
    """The name and the block size, if `index` is `q` or `k`, or one of them over a constant."""
    if isinstance(index, Builtin):
        return (index.name, 1) if index.name in ("q", "k") else None
    if isinstance(index, Apply) and index.op in (Op.FLOORDIV, Op.SHR):
        inner, by = index.args
        if isinstance(inner, Builtin) and isinstance(by, Const) and _position(inner):
            block = int(by.value) if index.op is Op.FLOORDIV else 1 << int(by.value) % 32
            return (inner.name, block) if 0 < block <= INT_MAX else None
    return None


class _Finder:
    """Three-valued logic. A condition of None never holds."""

    def __init__(self, root: Expr, only: Input | None) -> None:
        self._span, self._only = root.span, only
        self._unknown: dict[Expr, Expr | None] = {}
        self.sizes: dict[str, tuple[Input, int]] = {}
        self.first_missing: dict[tuple[str, int], Expr] = {}

    def number(self, value: int) -> Expr:
        return Const(Type.I32, self._span, value, value)

    def _apply(self, op: Op, *args: Expr, type: Type = Type.BOOL) -> Expr:
        return Apply(type, self._span, op, args)

    def any(self, *terms: Expr | None) -> Expr | None:
        kept = [term for term in dict.fromkeys(terms) if term is not None]
        return self._apply(Op.OR, *kept) if len(kept) > 1 else next(iter(kept), None)

    def all(self, *terms: Expr | None) -> Expr | None:
        kept = [term for term in terms if term is not None]
        return self._apply(Op.AND, *kept) if len(kept) == len(terms) else None

    def sizes_of(self, node: Expr) -> list[tuple[Expr, Expr]]:
        """A read's indices that are positions, each with the size that bounds it."""
        if not isinstance(node, Read) or self._only not in (None, node.input):
            return []
        bounded: list[tuple[Expr, Expr]] = []
        for axis, index in enumerate(node.indices):
            if position := _position(index):
                name, dim = f"size {axis} of {node.input.name}", node.input.dims[axis]
                self.sizes[name] = node.input, axis
                size = Builtin(Type.I32, self._span, name)
                bounded.append((index, self.number(dim) if isinstance(dim, int) else size))
                if position[0] == "k":
                    first = self._apply(Op.MUL, size, self.number(position[1]), type=Type.I32)
                    self.first_missing[name, position[1]] = first
        return bounded

    def unknown(self, expr: Expr) -> Expr | None:
        """Whether the value of `expr` hangs on a missing element."""
        if expr not in self._unknown:
            self._unknown[expr] = self._find(expr)
        return self._unknown[expr]

    def _find(self, expr: Expr) -> Expr | None:
        args = ir.operands(expr)
        doubts = list(map(self.unknown, args))
        if isinstance(expr, Apply) and expr.op is Op.SELECT:
            skipped = self._apply(Op.NOT, args[0])
            return self.any(doubts[0], self.all(args[0], doubts[1]), self.all(skipped, doubts[2]))
        if isinstance(expr, Apply) and expr.op in (Op.AND, Op.OR):
            leaves = args if expr.op is Op.AND else [self._apply(Op.NOT, arg) for arg in args]
            return self.all(self.any(*doubts), *map(self.any, leaves, doubts))
        return self.any(*doubts, *(self._apply(Op.GE, *pair) for pair in self.sizes_of(expr)))
