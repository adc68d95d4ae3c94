"""A format's expression for some values of its variable: what it reads, and the rest."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import apply
from attnc.codegen.ir.values import Value
from attnc.dsl.indices import Ints, known_values
from attnc.dsl.ir import DECISIONS, Apply, Builtin, Const, Expr, Input, Op, Read, Type


@dataclass(frozen=True, eq=False)
class Access:
    """One element of a part, or of the new row, for each place. A function takes it as an f32."""

    name: str  # of that parameter
    source: Input
    index: Value  # of the variable; inside `source` at each place
    table: Ints  # the same, worked out

    @property
    def first(self) -> int:
        return int(self.table.flat[0])

    @property
    def is_steady(self) -> bool:
        return bool((self.table == self.first).all())

    @cached_property
    def step(self) -> int | None:
        """n, if each place's element lies n after the last one's."""
        steps = np.unique(np.diff(self.table.reshape(-1)))
        return int(steps[0]) if len(steps) == 1 and steps[0] > 0 else None

    @cached_property
    def repeat(self) -> int | None:
        """n, if each n places in turn share an element, and the elements follow one another."""
        table = self.table.reshape(-1)
        share = int((table == self.first).sum())
        is_regular = np.array_equal(table, self.first + np.arange(len(table)) // share)
        return share if is_regular else None


class Lowering:
    """Conditions that are the same at every place are decided, and their other sides dropped."""

    def __init__(self, root: Expr, variable: Value, places: Ints, stem: str = "a") -> None:
        """`variable` is what `i` or `c` stands for, and takes the values `places`."""
        self._variable, self._stem = variable, stem
        self._known = known_values(root, places)
        self._lowered: dict[tuple[Expr, bool], Value] = {}
        self._accesses: dict[tuple[Input, bytes], Access] = {}

    @property
    def accesses(self) -> tuple[Access, ...]:
        return tuple(self._accesses.values())

    def lower(self, expr: Expr, exact: bool) -> Value:
        exact = exact and expr.type is Type.F32
        if (expr, exact) not in self._lowered:
            self._lowered[expr, exact] = self._lower(expr, exact)
        return self._lowered[expr, exact]

    def _lower(self, expr: Expr, exact: bool) -> Value:
        known = self._known.get(expr)
        if known is not None and expr.type is not Type.F32 and (known == known.flat[0]).all():
            return b.const(known.flat[0].item())
        match expr:
            case Const():
                return b.const(expr.exact if exact else expr.value)
            case Builtin():
                return self._variable
            case Read():
                return b.param(self._access(expr).name, type=Type.F32)
            case Apply(op=Op.SELECT) if (condition := self.lower(expr.args[0], False)).is_const:
                return self.lower(expr.args[1 if condition is b.TRUE else 2], exact)
            case Apply():
                beneath = exact or expr.op in DECISIONS
                return apply(expr, [self.lower(arg, beneath) for arg in expr.args], exact)
        raise AssertionError(expr)

    def _access(self, read: Read) -> Access:
        wanted, index = self._known[read.indices[0]], self.lower(read.indices[0], False)
        last = max(int(read.input.dims[0]) - 1, 0)
        table = wanted.clip(0, last)
        if not np.array_equal(table, wanted):
            index = b.minimum(b.maximum(index, 0), last)
        made = Access(f"{self._stem}{len(self._accesses)}", read.input, index, table)
        return self._accesses.setdefault((read.input, table.tobytes()), made)
