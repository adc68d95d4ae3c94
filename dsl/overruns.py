"""Whether an input that is read at a position ends before its request does.

A read outside an input gives 0, which is what an offset such as `bias[q - k]` wants. But an input
that is read at `q` or `k`, or at a block of them, has an element for every position, and one that
lacks some is wrong metadata. It counts only where the missing element could change a result, so a
read behind `k < n and ...` or an `if` that is not taken does not.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from attnc.dsl import ir
from attnc.dsl.ir import INT_MAX, Apply, Builtin, Const, Expr, Input, Op, Read, Type, Variant

# Each is another copy of the condition in a kernel.
_MOST_EDGES = 8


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
    score = finder.all(finder.may_be(True, variant.mask), finder.unknown(variant.score))
    condition = finder.any(mask, score, variant.sink and finder.unknown(variant.sink))
    if condition is None:
        return None
    # The missing keys are the last ones, so a run of keys that has one also ends in one.
    own = set(ir.walk(*variant.expressions))
    edges = (key for node in ir.walk(condition) if node in own for key in finder.before_edges(node))
    inner = *finder.first_missing.values(), *islice(edges, _MOST_EDGES)
    return Overruns(condition, (finder.number(0), *inner, finder.number(INT_MAX)), finder.sizes)


def _terms(expr: Expr, sign: int) -> Iterator[tuple[Expr, int]]:
    """The parts of a sum that read `k`, each with its sign, and the largest parts that do not."""
    if isinstance(expr, Apply) and expr.op in (Op.ADD, Op.SUB, Op.NEG) and ir.mentions(expr, "k"):
        for arg in expr.args[:-1]:
            yield from _terms(arg, sign)
        yield from _terms(expr.args[-1], sign if expr.op is Op.ADD else -sign)
    else:
        yield expr, sign


def position_of(index: Expr) -> tuple[str, int] | None:
    """The name and the block size, if `index` is `q` or `k`, or one of them over a constant."""
    if isinstance(index, Builtin):
        return (index.name, 1) if index.name in ("q", "k") else None
    if isinstance(index, Apply) and index.op in (Op.FLOORDIV, Op.SHR):
        inner, by = index.args
        if isinstance(inner, Builtin) and isinstance(by, Const) and position_of(inner):
            block = int(by.value) if index.op is Op.FLOORDIV else 1 << int(by.value) % 32
            return (inner.name, block) if 0 < block <= INT_MAX else None
    return None


class _Finder:
    """Three-valued logic. A condition of None never holds."""

    def __init__(self, root: Expr, only: Input | None) -> None:
        self._span, self._only = root.span, only
        self._possible: dict[tuple[bool, Expr], Expr] = {}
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
            if position := position_of(index):
                name, dim = f"size {axis} of {node.input.name}", node.input.dims[axis]
                self.sizes[name] = node.input, axis
                size = Builtin(Type.I32, self._span, name)
                bounded.append((index, self.number(dim) if isinstance(dim, int) else size))
                if position[0] == "k":
                    first = self._apply(Op.MUL, size, self.number(position[1]), type=Type.I32)
                    self.first_missing[name, position[1]] = first
        return bounded

    def before_edges(self, node: Expr) -> list[Expr]:
        """The keys after which a comparison changes, if `k` is a term of it once."""
        if not isinstance(node, Apply) or node.op not in ir.COMPARISONS:
            return []
        terms = [*_terms(node.args[0], 1), *_terms(node.args[1], -1)]
        keyed = [term for term in terms if ir.mentions(term[0], "k")]
        if len(keyed) != 1 or not ir.is_builtin(keyed[0][0], "k"):
            return []
        sign, others = keyed[0][1], [term for term in terms if term not in keyed]
        offsets = [-1] if (node.op in (Op.LT, Op.GE)) == (sign > 0) else [0]
        if node.op in (Op.EQ, Op.NE):
            offsets = [-1, 0]
        elif offsets == [0] and len(others) == 1 and ir.is_builtin(others[0][0], "q"):
            return []  # the last key, which is tried anyway
        keys = list(map(self.number, offsets))
        for term, its_sign in others:
            op = Op.SUB if its_sign == sign else Op.ADD
            keys = [self._apply(op, key, term, type=Type.I32) for key in keys]
        return keys

    def may_be(self, value: bool, guard: Expr) -> Expr:
        """What asks about a score, or only about the head, may go either way."""
        if (value, guard) not in self._possible:
            self._possible[value, guard] = self._may_be(value, guard)
        return self._possible[value, guard]

    def _may_be(self, value: bool, guard: Expr) -> Expr:
        if isinstance(guard, Apply) and guard.op is Op.NOT:
            return self.may_be(not value, guard.args[0])
        if isinstance(guard, Apply) and guard.op in (Op.AND, Op.OR):
            op = Op.AND if (guard.op is Op.AND) == value else Op.OR
            return self._apply(op, *(self.may_be(value, arg) for arg in guard.args))
        names = {node.name for node in ir.walk(guard) if isinstance(node, Builtin)}
        if "s" in names or (names & {"h", "g"} and not names & {"q", "k"}):
            return Const(Type.BOOL, self._span, True, True)
        return guard if value else self._apply(Op.NOT, guard)

    def unknown(self, expr: Expr) -> Expr | None:
        """Whether the value of `expr` hangs on a missing element."""
        if expr not in self._unknown:
            self._unknown[expr] = self._find(expr)
        return self._unknown[expr]

    def _find(self, expr: Expr) -> Expr | None:
        args = ir.operands(expr)
        doubts = list(map(self.unknown, args))
        if isinstance(expr, Apply) and expr.op is Op.SELECT:
            taken, skipped = self.may_be(True, args[0]), self.may_be(False, args[0])
            return self.any(doubts[0], self.all(taken, doubts[1]), self.all(skipped, doubts[2]))
        if isinstance(expr, Apply) and expr.op in (Op.AND, Op.OR):
            leaves = [self.may_be(expr.op is Op.AND, arg) for arg in args]
            return self.all(self.any(*doubts), *map(self.any, leaves, doubts))
        return self.any(*doubts, *(self._apply(Op.GE, *pair) for pair in self.sizes_of(expr)))
