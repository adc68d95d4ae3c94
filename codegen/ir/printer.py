"""Printing the statement IR. A dialect is a table; the walk over statements is here, once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from attnc.codegen.ir import build as b
from attnc.codegen.ir.statements import Function, Let, Loop
from attnc.codegen.ir.values import Prim, Value, make
from attnc.dsl.ir import INT_MIN, Input, Type

ATOM = 100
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


@dataclass(frozen=True)
class Dialect:
    forms: Mapping[Prim, Form]
    # For a result that must be correctly rounded, where `forms` would not give one.
    exact_forms: Mapping[Prim, Form]
    literal: Callable[[Value], str]
    # Of the input, its printed indices, and the test that they are in bounds, if one is needed.
    load: Callable[[Input, Sequence[str], str | None], str]
    types: Mapping[Type, str]
    # Statements. They have `{type}`, `{name}` and `{value}`; a loop counts from 1 to `{value}`.
    constant: str
    variable: str
    assign: str
    loop: str
    end_loop: str | None = None

    def form(self, value: Value) -> Form:
        if value.data is True and value.prim in self.exact_forms:
            return self.exact_forms[value.prim]
        return self.forms[value.prim]


@dataclass(frozen=True)
class Printed:
    """A function's statements, and the expressions that it returns."""

    lines: tuple[str, ...]
    results: tuple[str, ...]


def print_function(function: Function, dialect: Dialect) -> Printed:
    printer = _Printer(dialect)
    lines = tuple(line for statement in function.body for line in printer.statement(statement))
    return Printed(lines, tuple(map(printer.operand, function.results.values())))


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
        type = self._dialect.types[let.value.type]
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
