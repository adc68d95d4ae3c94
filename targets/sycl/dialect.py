"""How the statement IR is written in SYCL: as members of a struct that holds the spec's inputs."""

from collections.abc import Collection, Iterable, Iterator

from attnc.codegen import abi
from attnc.codegen.ir import cpp_forms, statements
from attnc.codegen.ir.expressions import Along, input_name
from attnc.codegen.ir.hoisting import with_parameters
from attnc.codegen.ir.printer import Form, by_name, print_function
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import SMOOTH, Prim, Value
from attnc.dsl.ir import Type, Variant

DIALECT = cpp_forms.CppDialect(
    forms={
        **cpp_forms.OPERATORS,
        Prim.ABS: Form("sycl::abs({0})"),
        Prim.AS_FLOAT: Form("sycl::bit_cast<float>({0})"),
        Prim.AS_BITS: Form("sycl::bit_cast<int>({0})"),
    },
    float_forms={
        **by_name("sycl::fNAME({0}, {1})", Prim.MIN, Prim.MAX),
        **by_name("sycl::NAME({0})", Prim.SQRT, Prim.FLOOR, *SMOOTH),
        Prim.SIGMOID: Form("(1.0f / (1.0f + sycl::exp(-({0}))))"),
        Prim.ABS: Form("sycl::fabs({0})"),
        Prim.POW: Form("sycl::pow({0}, {1})"),
    },
    # `/` is correctly rounded as it stands, under the flags that the source asks for.
    exact_forms={
        Prim.POW: Form("float(sycl::pow(double({0}), double({1})))"),
        **by_name("float(sycl::NAME(double({0})))", Prim.SQRT, *SMOOTH),
        Prim.SIGMOID: Form("float(1.0 / (1.0 + sycl::exp(-double({0}))))"),
    },
)

# A reduction's start, one lane's step, and the sub-group's.
_FOLDS = {
    Prim.ROW_MIN: ("int {} = INT_MAX;", "min({}, {})", "minimum"),
    Prim.ROW_MAX: ("int {} = INT_MIN;", "max({}, {})", "maximum"),
    Prim.ROW_ANY: ("bool {} = false;", "{} || ({})", "logical_or"),
    Prim.ROW_ALL: ("bool {} = true;", "{} && ({})", "logical_and"),
}
_FLOAT_FOLDS = {
    Prim.ROW_MIN: ("float {} = INFINITY;", "sycl::fmin({}, {})", "minimum"),
    Prim.ROW_MAX: ("float {} = -INFINITY;", "sycl::fmax({}, {})", "maximum"),
}
_OF_A_ROW = {"k": ("q", "h", "t"), "q": ("k",)}  # by what the walk runs along


def _reductions(function: Function) -> dict[Value, str]:
    """Those across a tile's rows, each with the name of its result."""
    found = (value for value in function.values if value.prim in _FOLDS)
    return {value: f"across{n}" for n, value in enumerate(found)}


def members(**holders: Function | Iterable[str]) -> dict[str, str]:
    """Arguments for `Functions.invoke`: what each variable holds, by name or as a result."""
    return {
        name: f"{holder}.{name}"
        for holder, held in holders.items()
        for name in (held.results if isinstance(held, Function) else held)
    }


class Functions:
    """Definitions of the statement IR's functions, and calls that match them."""

    def __init__(self, variant: Variant, free: Collection[Function], along: Along = "k") -> None:
        self._of_a_row = _OF_A_ROW[along]
        arguments = *abi.NUMBERS, *map(abi.of_input, variant.read_inputs)
        self._members = {field.name for argument in arguments for field in argument.fields}
        self._free = {function.name for function in free}
        self._structs: cpp_forms.Structs = {}

    def _is_static(self, function: Function) -> bool:
        return not function.tables and self._members.isdisjoint(function.names)

    def _parameters(self, function: Function) -> dict[str, str]:
        """Names, with their types. A function across rows takes the tile in place of one row."""
        held = () if function.name in self._free else self._members
        passed = {n: t for n, t in cpp_forms.parameters(function).items() if n not in held}
        if not _reductions(function):
            return passed
        of_tile = {n: t for n, t in passed.items() if n not in self._of_a_row}
        return {"tile": "const Tile&"} | of_tile

    def _across_rows(self, function: Function) -> Iterator[str]:
        """A tile has more rows than a sub-group has lanes, so each lane folds several in a loop."""
        reductions = _reductions(function)
        folds = {
            name: (_FLOAT_FOLDS if value.type is Type.F32 else _FOLDS)[value.prim]
            for value, name in reductions.items()
        }
        added = {f"term{n}": value.args[0] for n, value in enumerate(reductions)}
        terms = statements.function(function.name, function.summary, **added)
        printed = print_function(terms, DIALECT)
        yield from (start.format(name) for name, (start, _, _) in folds.items())
        yield "for (int first = 0; first < tile.rows; first += Folders::SIZE) {"
        yield "    const Row row = tile.row(first + Folders::member());"
        yield from (f"    const int {n} = row.{n};" for n in self._of_a_row if n in terms.names)
        yield from (f"    {line}" for line in printed.lines)
        for (name, (_, step, _)), term in zip(folds.items(), printed.results, strict=True):
            yield f"    {name} = {step.format(name, term)};"
        yield "}"
        for name, (_, _, operation) in folds.items():
            yield f"{name} = Folders::reduce({name}, sycl::{operation}<>());"

    def define(self, function: Function) -> str:
        body = ["#pragma clang fp contract(off)"] if function.exact else []
        tables = map(input_name, function.tables)
        body += [f"const auto {table} = global(this->{table});" for table in tables]
        body += self._across_rows(function) if _reductions(function) else ()
        parameters = ", ".join(f"{type} {n}" for n, type in self._parameters(function).items())
        head = f"{{returns}} {function.name}({parameters})"
        if function.name in self._free:
            head = f"inline {head}"
        else:
            head = f"static {head}" if self._is_static(function) else f"{head} const"
        reduced = with_parameters(function, _reductions(function))
        return cpp_forms.define(reduced, DIALECT, head, body, self._structs)

    def invoke(self, function: Function, /, **arguments: str) -> str:
        """A call. A parameter gets the caller's variable of its name, unless told otherwise."""
        passed = (arguments.get(name, name) for name in self._parameters(function))
        owner = "Spec::" if self._is_static(function) else "spec."
        return f"{'' if function.name in self._free else owner}{function.name}({', '.join(passed)})"

    def call(self, function: Function, /, **arguments: str) -> str:
        """A statement that binds the results to their own names."""
        names = ", ".join(function.results)
        names = f"[{names}]" if len(function.results) > 1 else names
        return f"const auto {names} = {self.invoke(function, **arguments)};"
