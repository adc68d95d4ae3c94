"""Typed IR to values: a spec's expression as a kernel evaluates it, one element at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal

from attnc.codegen.ir import build as b
from attnc.codegen.ir import integers
from attnc.codegen.ir.values import Axis, Prim, Range, Value, make
from attnc.dsl.ir import (
    DECISIONS,
    INT_MAX,
    Apply,
    Builtin,
    Const,
    Expr,
    Input,
    Op,
    Read,
    Type,
    Variant,
    operands,
)

LENGTH: Range = (0, INT_MAX)
POSITION: Range = (0, INT_MAX - 1)
# A query's position, and its distance from any key of its request, either way round.
DISTANCE: Range = (1 - INT_MAX, INT_MAX - 1)

# What a walk runs through: a request's keys, or its new tokens. Either is counted from 0.
Along = Literal["k", "q"]

_ANY_TYPE: dict[Op, Callable[..., Value]] = {
    Op.ADD: b.add,
    Op.SUB: b.sub,
    Op.MUL: b.mul,
    Op.NEG: b.neg,
    Op.ABS: b.absolute,
    Op.MIN: b.minimum,
    Op.MAX: b.maximum,
    Op.LT: b.lt,
    Op.LE: b.le,
    Op.GT: lambda x, y: b.lt(y, x),
    Op.GE: lambda x, y: b.le(y, x),
    Op.EQ: b.eq,
    Op.NE: b.ne,
    Op.AND: b.both,
    Op.OR: b.either,
    Op.NOT: b.negate,
    Op.SELECT: b.select,
    Op.FLOOR: integers.floor_to_int,
    Op.FLOAT: b.to_float,
}

_INT_ONLY: dict[Op, Callable[..., Value]] = {
    Op.FLOORDIV: integers.floor_div,
    Op.MOD: integers.floor_mod,
    Op.POW: lambda x, exponent: integers.power(x, exponent.lo),
    Op.BITAND: partial(integers.bitwise, Prim.BITAND),
    Op.BITOR: partial(integers.bitwise, Prim.BITOR),
    Op.BITXOR: partial(integers.bitwise, Prim.BITXOR),
    Op.SHL: partial(integers.shift, Prim.SHL),
    Op.SHR: partial(integers.shift, Prim.SHR),
}


def input_name(input: Input, role: str = "in") -> str:
    """The role leads, so a spec's name can equal neither a keyword nor a template's variable."""
    return f"{role}_{input.name}"


def builtins(variant: Variant, along: Along = "k") -> dict[str, Value]:
    """Along queries a tile's rows are keys, and it takes one head at a time."""
    queries, keys = (Axis.ROW, Axis.KEY) if along == "k" else (Axis.KEY, Axis.ROW)
    return {
        "q": b.param("q", (-INT_MAX, INT_MAX - 1), queries),
        "k": b.param("k", POSITION, keys),
        "h": b.param("h", (0, variant.heads - 1), queries & Axis.ROW),
        "g": b.param("g", (0, variant.kv_heads - 1)),
        "r": b.param("r", POSITION),
        "t": b.param("t", POSITION, queries),
        "q_len": b.param("q_len", (1, INT_MAX)),
        "kv_len": b.param("kv_len", LENGTH),
        "s": b.param("s", axes=Axis.ROW | Axis.KEY, type=Type.F32),
    }


def is_distance(expr: Expr) -> bool:
    """Whether this is `q - k` or `k - q`, which cannot wrap although their ranges could."""
    names = {arg.name if isinstance(arg, Builtin) else None for arg in operands(expr)}
    return isinstance(expr, Apply) and expr.op is Op.SUB and names == {"q", "k"}


def _with_distance(expr: Apply) -> Apply:
    """`s + q - k` as `s + (q - k)`: a float sum with a far position would round `s` away."""
    terms: list[tuple[Op, Expr]] = []
    rest: Expr = expr
    while isinstance(rest, Apply) and rest.type is Type.F32 and rest.op in (Op.ADD, Op.SUB):
        terms.append((rest.op, rest.args[1]))
        rest = rest.args[0]
    terms = [(Op.ADD, rest), *reversed(terms)]
    ints = {
        sign: (at, term.args[0])
        for at, (sign, term) in enumerate(terms)
        if isinstance(term, Apply) and term.op is Op.FLOAT and isinstance(term.args[0], Builtin)
    }
    if len(ints) < 2:
        return expr
    (added, left), (taken, right) = ints[Op.ADD], ints[Op.SUB]
    if not is_distance(distance := Apply(Type.I32, expr.span, Op.SUB, (left, right))):
        return expr
    terms[added] = Op.ADD, Apply(Type.F32, expr.span, Op.FLOAT, (distance,))
    del terms[taken]
    joined = terms[0][1]
    for sign, term in terms[1:]:
        joined = Apply(Type.F32, expr.span, sign, (joined, term))
    assert isinstance(joined, Apply)
    return joined


def apply(expr: Apply, args: list[Value], exact: bool) -> Value:
    """`expr`'s operator on `args`. A float result is correctly rounded if `exact`."""
    op = expr.op
    if is_distance(expr):
        return b.sub(args[0], args[1], DISTANCE)
    if op in _ANY_TYPE:
        return _ANY_TYPE[op](*args)
    if expr.type is Type.I32:
        return _INT_ONLY[op](*args)
    if op is Op.POW and args[1] is b.const(2.0):
        return b.mul(args[0], args[0])
    divisor = args[-1].data
    if op is Op.DIV and not exact and isinstance(divisor, float) and 1e-30 < abs(divisor) < 1e30:
        return b.mul(args[0], 1 / divisor)
    return b.real(Prim[op.name], *args, exact=exact)


def size_of(input: Input, axis: int) -> Value:
    dim = input.dims[axis]
    return (
        b.const(dim) if isinstance(dim, int) else b.param(input_name(input, f"len{axis}"), LENGTH)
    )


def read(input: Input, indices: list[Value]) -> Value:
    if not input.dims:
        return b.param(input_name(input), type=input.type)
    inside = []
    for axis, index in enumerate(indices):
        inside += [b.le(0, index), b.lt(index, size_of(input, axis))]
    in_bounds = b.both(*inside)
    if in_bounds is b.FALSE:
        return b.const({Type.BOOL: False, Type.I32: 0, Type.F32: 0.0}[input.type])
    return make(Prim.LOAD, input.type, (in_bounds, *indices), data=input)


class Scope:
    """Lowers expressions with the built-in names bound to given values."""

    def __init__(self, names: Mapping[str, Value], along: Along = "k") -> None:
        self.names, self.along = names, along
        self._lowered: dict[tuple[Expr, bool], Value] = {}
        self._reads: dict[Expr, frozenset[str]] = {}
        # The walk's variable, how many values it takes, and each name that moves with it, at 0.
        if along == "k":
            self.index, self.count, self.origins = names["k"], names["kv_len"], {"k": b.ZERO}
        else:
            self.index, self.count = b.param("token", POSITION, Axis.KEY), names["q_len"]
            first = b.sub(names["kv_len"], names["q_len"])
            self.origins = {"q": first, "t": b.param("first_token", POSITION)}

    def position(self, name: str, index: Value) -> Value:
        origin = self.origins[name]
        return index if origin is b.ZERO else b.add(origin, index, self.names[name].range)

    def at(self, index: Value) -> "Scope":
        moved = {name: self.position(name, index) for name in self.origins}
        return Scope({**self.names, **moved}, self.along)

    def over_digit(self, count: int) -> "Scope":
        """In which only the built-in name `digit` moves, from 0 to `count`."""
        scope = Scope({**self.names, "digit": b.param("digit", (0, count - 1))}, self.along)
        scope.index, scope.count = scope.names["digit"], b.const(count)
        scope.origins = {"digit": b.ZERO}
        return scope

    def on_diagonal(self) -> "Scope":
        fixed = self.names["q" if self.along == "k" else "k"]
        return Scope({**self.names, self.along: fixed}, self.along)

    def builtins_of(self, expr: Expr) -> frozenset[str]:
        if expr not in self._reads:
            own = frozenset([expr.name] if isinstance(expr, Builtin) else [])
            self._reads[expr] = own.union(*map(self.builtins_of, operands(expr)))
        return self._reads[expr]

    def moves(self, expr: Expr) -> bool:
        return not self.builtins_of(expr).isdisjoint(self.origins)

    def reads_row(self, expr: Expr) -> bool:
        return not self.builtins_of(expr).isdisjoint("qht" if self.along == "k" else "k")

    def lower(self, expr: Expr, exact: bool = False) -> Value:
        # Floats reach an int or a bool only through a decision, which sets `exact` again.
        exact = exact and expr.type is Type.F32
        if (expr, exact) not in self._lowered:
            self._lowered[expr, exact] = self._lower(expr, exact)
        return self._lowered[expr, exact]

    def _lower(self, expr: Expr, exact: bool) -> Value:
        match expr:
            case Const():
                return b.const(expr.exact if exact else expr.value)
            case Builtin():
                return self.names[expr.name]
            case Read():
                return read(expr.input, [self.lower(index) for index in expr.indices])
            case Apply():
                expr = expr if exact else _with_distance(expr)
                beneath = exact or expr.op in DECISIONS
                return apply(expr, [self.lower(arg, beneath) for arg in expr.args], exact)
        raise AssertionError(expr)
