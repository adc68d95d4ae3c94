"""How the statement IR is written in JAX. The same text runs inside a kernel and around it."""

from collections.abc import Iterator, Sequence

from attnc.codegen import abi
from attnc.codegen.cache.accesses import Access
from attnc.codegen.ir import statements
from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.printer import STEP_NAME, Dialect, Form, by_name, print_function, print_value
from attnc.codegen.ir.python_forms import COMPARE, OPERATORS, literal
from attnc.codegen.ir.statements import Function, Loop
from attnc.codegen.ir.values import SMOOTH, Axis, Prim
from attnc.dsl.ir import Input, Type

_FORMS = {
    **OPERATORS,
    Prim.DIV: Form("jnp.divide({0}, {1})"),
    Prim.QUOT: Form("lax.div({0}, {1})"),
    Prim.REM: Form("lax.rem({0}, {1})"),
    Prim.NOT: Form("jnp.logical_not({0})"),
    **by_name("jnp.NAME({0})", Prim.ABS, Prim.SQRT, Prim.FLOOR, *SMOOTH),
    Prim.SIGMOID: Form("lax.logistic({0})"),
    Prim.ERF: Form("lax.erf({0})"),
    Prim.MIN: Form("jnp.minimum({0}, {1})"),
    Prim.MAX: Form("jnp.maximum({0}, {1})"),
    Prim.POW: Form("jnp.power({0}, {1})"),
    Prim.FLOORDIV: Form("_exact_divmod({0}, {1})[0]"),
    Prim.MOD: Form("_exact_divmod({0}, {1})[1]"),
    Prim.TO_INT: Form("jnp.int32({0})"),
    Prim.TO_FLOAT: Form("jnp.float32({0})"),
    Prim.AS_FLOAT: Form("lax.bitcast_convert_type({0}, jnp.float32)"),
    Prim.AS_BITS: Form("lax.bitcast_convert_type({0}, jnp.int32)"),
    Prim.SELECT: Form("jnp.where({0}, {1}, {2})"),
    Prim.ROW_MIN: Form("jnp.min({0})"),
    Prim.ROW_MAX: Form("jnp.max({0})"),
    Prim.ROW_ANY: Form("jnp.max(jnp.where({0}, 1, 0)) != 0", COMPARE),
    Prim.ROW_ALL: Form("jnp.min(jnp.where({0}, 1, 0)) != 0", COMPARE),
}

# A tile test judges many tiles at once, which lie along the second axis.
_BY_TILE = {
    Prim.ROW_ANY: Form("jnp.max(jnp.where({0}, 1.0, 0.0), 0, keepdims=True) != 0", COMPARE),
    Prim.ROW_ALL: Form("jnp.min(jnp.where({0}, 1.0, 0.0), 0, keepdims=True) != 0", COMPARE),
}

# Of a NaN and a number, the language's min and max give the number.
_FLOAT_EXTREMES = {Prim.MIN: Form("jnp.fmin({0}, {1})"), Prim.MAX: Form("jnp.fmax({0}, {1})")}

_EXACT_FORMS = {
    **by_name("_exact_NAME({0}, {1})", Prim.DIV, Prim.POW),
    **by_name("_exact_NAME({0})", Prim.SQRT, *SMOOTH),
}

_LOOP, _END = "for ", "end"


def _load(input: Input, indices: Sequence[str], in_bounds: str | None) -> str:
    guard = [f"inside={in_bounds}"] if in_bounds else []
    return f"{input_name(input)}.read({', '.join([*indices, *guard])})"


def _dialect(function: Function) -> Dialect:
    floats = any(v.prim in _FLOAT_EXTREMES and v.type is Type.F32 for v in function.values)
    unfused = {Prim.MUL: Form("_exact_mul({0}, {1})")} if function.exact else {}
    forms = _FORMS | unfused | (_FLOAT_EXTREMES if floats else {})
    if any(v.prim in _BY_TILE and Axis.KEY in v.axes for v in function.values):
        forms |= _BY_TILE
    return Dialect(forms, literal, _load, _EXACT_FORMS, loop=_LOOP + "{value}", end_loop=_END)


def index_of(access: Access) -> str:
    return print_value(access.index, _dialect(statements.function("index", "", at=access.index)))


def _with_scans(function: Function, lines: Sequence[str]) -> Iterator[str]:
    """A traced loop is a function of what it carries, which the module's `_scan` runs."""
    loops = (statement for statement in function.body if isinstance(statement, Loop))
    for line in lines:
        if line.startswith(_LOOP):
            carried = ", ".join(scan.name for scan in next(loops).scans)
            yield f"@_scan({line.removeprefix(_LOOP)}, {carried})"
            yield f"def scanned({STEP_NAME}, {carried}):"
        elif line == _END:
            yield from (f"    return [{carried}]", f"[{carried}] = scanned")
        else:
            yield line


class Functions:
    """Definitions of the statement IR's functions, and calls that match them."""

    def __init__(self, readable: Sequence[abi.Number | abi.Tensor], made: Sequence[Input]) -> None:
        # A caller holds a call's numbers and the spec's inputs in one mapping, `inputs`.
        # So it does the tables that a call has `made`.
        self._sources = {input_name(table): f'inputs["{table.name}"]' for table in made}
        for each in readable:
            held = f'inputs["{each.name}"]'
            if isinstance(each, abi.Number):
                self._sources[each.value] = held + ".read({g})" * each.by_head
            else:
                self._sources[each.address] = held
                self._sources |= {name: f"{held}.shape[{axis}]" for axis, name in each.sizes}

    def _parameters(self, function: Function) -> list[str]:
        return [*function.names, *map(input_name, function.tables)]

    def define(self, function: Function) -> str:
        printed = print_function(function, _dialect(function))
        lines = [*_with_scans(function, printed.lines), f"return {', '.join(printed.results)}"]
        parameters = ", ".join(self._parameters(function))
        head = [f"def _{function.name}({parameters}):", f'"""{function.summary}"""']
        return "\n    ".join([*head, *map(_breakable, lines)])

    def invoke(self, function: Function, /, **arguments: str) -> str:
        """A call. A parameter gets the caller's variable of its name, unless told otherwise."""
        g = arguments.get("g", "g")
        given = {name: text.format(g=g) for name, text in self._sources.items()} | arguments
        passed = (given.get(name, name) for name in self._parameters(function))
        return f"_{function.name}({', '.join(passed)})"

    def fields(self, function: Function, /, **arguments: str) -> str:
        """A call whose parameters come from the work item `item`, unless told otherwise."""
        names = (name for name in function.names if name not in self._sources)
        return self.invoke(function, **{name: f"item.{name}" for name in names} | arguments)


def _breakable(line: str) -> str:
    """Python breaks a line only inside brackets."""
    if len(line) <= 96 or line.startswith(("@", "def ")):
        return line
    separator = "return " if line.startswith("return ") else " = "
    start, _, expression = line.partition(separator)
    return f"{start}{separator}({expression})"
