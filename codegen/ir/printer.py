"""Printing the statement IR. A dialect is a table; the walk over statements is here, once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.statements import Function, Let, Loop
from attnc.codegen.ir.values import Prim, Value, make
from attnc.dsl.ir import INT_MIN, Input, Type

# How tightly operators bind. Python and C++ agree on these, and each has its own beneath them.
SHIFT, SUM, PRODUCT, UNARY, ATOM = range(6, 11)
STEP_NAME = "sample"


@dataclass(frozen=True)
class Form:
    """How a primitive is written: `text` has `{0}`, `{1}`... for its operands."""

    text: str
    binds: int = ATOM
    # How tightly each operand must bind to go without brackets. None: any operand can.
    needs: tuple[int, ...] | None = None


def infix(symbol: str, binds: int, needs: tuple[int, int] | None = None) -> Form:
    """Left-associative, unless `needs` says otherwise."""
    return Form(f"{{0}} {symbol} {{1}}", binds, needs or (binds, binds + 1))


def bits(symbol: str, binds: int) -> Form:
    """Few readers know how these bind, so sums and other bit operators get brackets."""
    return infix(symbol, binds, (UNARY, UNARY))


def by_name(text: str, *prims: Prim) -> dict[Prim, Form]:
    """Forms that differ only in `NAME`, which is the primitive's in lower case."""
    return {prim: Form(text.replace("NAME", prim.name.lower())) for prim in prims}


def arithmetic(compare: int) -> dict[Prim, Form]:
    """What Python and C++ write alike. Comparisons bind as tightly as `compare`."""
    comparisons = {Prim.LT: "<", Prim.LE: "<=", Prim.EQ: "==", Prim.NE: "!="}
    return {
        Prim.ADD: infix("+", SUM),
        Prim.SUB: infix("-", SUM),
        Prim.MUL: infix("*", PRODUCT),
        Prim.DIV: infix("/", PRODUCT),
        Prim.REM: infix("%", PRODUCT),
        Prim.NEG: Form("-{0}", UNARY, (UNARY + 1,)),
        Prim.SHL: bits("<<", SHIFT),
        Prim.SHR: bits(">>", SHIFT),
        Prim.TO_INT: Form("int({0})"),
        Prim.TO_FLOAT: Form("float({0})"),
        **by_name("NAME({0}, {1})", Prim.MIN, Prim.MAX),
        **{prim: infix(symbol, compare, (SHIFT, SHIFT)) for prim, symbol in comparisons.items()},
    }


@dataclass(frozen=True)
class Dialect:
    """Its statements are Python's, unless it says otherwise."""

    forms: Mapping[Prim, Form]
    literal: Callable[[Value], str]
    # Of the input, its printed indices, and the test that they are in bounds, if one is needed.
    load: Callable[[Input, Sequence[str], str | None], str]
    # For a result that must be correctly rounded, where `forms` would not give one.
    exact_forms: Mapping[Prim, Form] = field(default_factory=dict)
    # For f32 operands, where `forms` has the form for ints.
    float_forms: Mapping[Prim, Form] = field(default_factory=dict)
    types: Mapping[Type, str] = field(default_factory=dict)
    # Statements. They have `{type}`, `{name}` and `{value}`; a loop counts from 1 to `{value}`.
    constant: str = "{name} = {value}"
    variable: str = "{name} = {value}"
    assign: str = "{name} = {value}"
    loop: str = "for {name} in range(1, {value} + 1):"
    end_loop: str | None = None

    def form(self, value: Value) -> Form:
        if value.data is True and value.prim in self.exact_forms:
            return self.exact_forms[value.prim]
        if value.prim in self.float_forms and value.args[0].type is Type.F32:
            return self.float_forms[value.prim]
        return self.forms[value.prim]


@dataclass(frozen=True)
class Printed:
    """A function's statements, and the expressions that it returns."""

    lines: tuple[str, ...]
    results: tuple[str, ...]


def address(input: Input, indices: Sequence[str]) -> list[str]:
    """The terms of an element's address: a pointer, and each index times its 64-bit stride."""
    offsets = (f"{index} * {input_name(input, f'stride{n}')}" for n, index in enumerate(indices))
    return [input_name(input), *offsets]


def print_function(function: Function, dialect: Dialect) -> Printed:
    printer = _Printer(dialect)
    lines = tuple(line for statement in function.body for line in printer.statement(statement))
    return Printed(lines, tuple(map(printer.operand, function.results.values())))


def print_value(value: Value, dialect: Dialect) -> str:
    """As one expression, which needs no brackets around it."""
    return _Printer(dialect).operand(value, ATOM)


class _Printer:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._names: dict[Value, str] = {}

    def statement(self, statement: Let | Loop) -> Iterator[str]:
        dialect = self._dialect
        if isinstance(statement, Let):
            yield self._bind(dialect.constant, statement, statement.value)
            return
        first, count, body = statement.scans[0].value.args
        for scan in statement.scans:
            yield self._bind(dialect.variable, scan, first)
        yield dialect.loop.format(name=STEP_NAME, value=self.operand(count, ATOM))
        for let in statement.body:
            yield "    " + self._bind(dialect.constant, let, let.value)
        for scan in statement.scans:
            assert isinstance(scan.value.data, Prim)
            folded = make(scan.value.data, body.type, (scan.value, body))
            yield "    " + self._bind(dialect.assign, scan, folded)
        if dialect.end_loop:
            yield dialect.end_loop
        for let in statement.body:
            del self._names[let.value]

    def _bind(self, statement: str, let: Let, value: Value) -> str:
        type = self._dialect.types.get(let.value.type)
        line = statement.format(type=type, name=let.name, value=self.operand(value))
        self._names[let.value] = let.name
        return line

    def operand(self, value: Value, needs: int = 0) -> str:
        text, binds = self._expression(value)
        return text if binds >= needs else f"({text})"

    def _expression(self, value: Value) -> tuple[str, int]:
        dialect = self._dialect
        if value in self._names:
            return self._names[value], ATOM
        if value.prim in (Prim.PARAM, Prim.STEP):
            return str(value.data or STEP_NAME), ATOM
        if value.is_const:
            text = dialect.literal(value)
            return text, dialect.forms[Prim.NEG].binds if text.startswith("-") else ATOM
        if isinstance(value.data, Input):
            in_bounds, *indices = value.args
            test = None if in_bounds is b.TRUE else self.operand(in_bounds)
            return dialect.load(value.data, [self.operand(i, ATOM) for i in indices], test), ATOM
        if value.prim is Prim.ADD and INT_MIN < value.args[1].lo == value.args[1].hi < 0:
            value = make(Prim.SUB, Type.I32, (value.args[0], b.neg(value.args[1])))
        form = dialect.form(value)
        needs = form.needs or (0,) * len(value.args)
        return form.text.format(*map(self.operand, value.args, needs)), form.binds
