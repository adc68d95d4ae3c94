"""The expressions of the statement IR: a DAG of primitives that every dialect has.

There is no 64-bit integer, because a TPU's scalar core has none. Equal expressions are one object,
and each int carries the range that it is known to lie in, which is what lets the constructors in
`build` drop overflow guards and bounds checks.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, Flag, auto
from weakref import WeakValueDictionary

from attnc.dsl import folding
from attnc.dsl.ir import INT_MAX, INT_MIN, Type


class Prim(Enum):
    CONST = auto()  # data: the number
    PARAM = auto()  # data: the name
    LOAD = auto()  # data: the Input; args: whether the indices are in bounds, then the indices

    # Ints wrap. Floats are IEEE, but may fuse unless the function is `exact`.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    NEG = auto()
    ABS = auto()
    MIN = auto()
    MAX = auto()

    # Ints. QUOT and REM truncate, and are never given a zero divisor or INT_MIN over -1.
    QUOT = auto()
    REM = auto()
    BITAND = auto()
    BITOR = auto()
    BITXOR = auto()
    SHL = auto()  # the count is within 0..31
    SHR = auto()

    # Floats. data: True if the result must be correctly rounded, False if it may be approximate.
    DIV = auto()
    POW = auto()
    SQRT = auto()
    EXP = auto()
    EXP2 = auto()
    LOG = auto()
    LOG2 = auto()
    TANH = auto()
    SIGMOID = auto()
    SIN = auto()
    COS = auto()
    ERF = auto()

    # Floats, toward minus infinity. The quotient is floored before it is rounded to f32.
    FLOORDIV = auto()
    MOD = auto()

    FLOOR = auto()  # float to float
    TO_INT = auto()  # of a whole number within the range of i32
    TO_FLOAT = auto()
    AS_FLOAT = auto()  # the float that has an int's bits
    AS_BITS = auto()

    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    AND = auto()
    OR = auto()
    NOT = auto()
    SELECT = auto()

    # Across the rows of a tile.
    ROW_MIN = auto()
    ROW_MAX = auto()
    ROW_ANY = auto()
    ROW_ALL = auto()

    # data: the combining Prim; args: first, count, body. Folds `body` at STEP = 1..count into
    # `first`. A body holds no other SCAN.
    SCAN = auto()
    STEP = auto()


# The functions of one float that hardware only approximates, each as it is in float64.
SMOOTH = {Prim[op.name]: function for op, function in folding.SMOOTH.items()}


class Axis(Flag):
    """What a value varies along. With none, it is one scalar for a whole tile."""

    NONE = 0
    ROW = auto()
    KEY = auto()
    STEP = auto()


Range = tuple[int, int]
ANY_INT: Range = (INT_MIN, INT_MAX)


@dataclass(frozen=True, eq=False)
class Value:
    prim: Prim
    type: Type
    args: tuple["Value", ...]
    data: Hashable
    axes: Axis
    # For an int, the least and the greatest value that it can take.
    lo: int
    hi: int

    @property
    def range(self) -> Range:
        return self.lo, self.hi

    @property
    def is_const(self) -> bool:
        return self.prim is Prim.CONST

    def __bool__(self) -> bool:
        raise TypeError("a Value is only known when the kernel runs: use `build.select`")


_interned: WeakValueDictionary[Hashable, Value] = WeakValueDictionary()


def make(
    prim: Prim,
    type: Type,
    args: tuple[Value, ...] = (),
    *,
    data: Hashable = None,
    within: Range = ANY_INT,
    axes: Axis | None = None,
) -> Value:
    """The one Value with these parts. By default it varies along whatever its arguments do."""
    if axes is None:
        axes = Axis.NONE
        for arg in args:
            if arg.axes is not axes and arg.axes is not Axis.NONE:  # a Flag's `|` is slow
                axes |= arg.axes
    # repr tells 0.0 from -0.0, and lets a NaN equal itself.
    key = (prim, type, args, repr(data) if isinstance(data, float) else data, within, axes)
    return _interned.setdefault(key, Value(prim, type, args, data, axes, *within))


def ordered(*roots: Value) -> list[Value]:
    """Every value beneath `roots`, once, after its arguments."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            done.setdefault(value)
        elif value not in done:
            stack.append((value, True))
            stack.extend((arg, False) for arg in reversed(value.args))
    return list(done)
