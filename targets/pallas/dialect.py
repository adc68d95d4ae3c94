"""How the statement IR is written in JAX. The same text runs inside a kernel and around it."""

from collections.abc import Sequence

from attnc.codegen import abi
from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.printer import Dialect, Form, by_name, print_function
from attnc.codegen.ir.python_forms import COMPARE, OPERATORS, literal
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import SMOOTH, Prim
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
    Prim.SELECT: Form("jnp.where({0}, {1}, {2})"),
    Prim.ROW_MIN: Form("jnp.min({0})"),
    Prim.ROW_MAX: Form("jnp.max({0})"),
    Prim.ROW_ANY: Form("jnp.max(jnp.where({0}, 1, 0)) != 0", COMPARE),
    Prim.ROW_ALL: Form("jnp.min(jnp.where({0}, 1, 0)) != 0", COMPARE),
}

# Of a NaN and a number, the language's min and max give the number.
_FLOAT_EXTREMES = {Prim.MIN: Form("jnp.fmin({0}, {1})"), Prim.MAX: Form("jnp.fmax({0}, {1})")}

_EXACT_FORMS = {
    **by_name("_exact_NAME({0}, {1})", Prim.DIV, Prim.POW),
    **by_name("_exact_NAME({0})", Prim.SQRT, *SMOOTH),
}


def _load(input: Input, indices: Sequence[str], in_bounds: str | None) -> str:
    guard = [f"inside={in_bounds}"] if in_bounds else []
    return f"{input_name(input)}.read({', '.join([*indices, *guard])})"


def _dialect(function: Function) -> Dialect:
    floats = any(v.prim in _FLOAT_EXTREMES and v.type is Type.F32 for v in function.values)
    unfused = {Prim.MUL: Form("_exact_mul({0}, {1})")} if function.exact else {}
    forms = _FORMS | unfused | (_FLOAT_EXTREMES if floats else {})
    return Dialect(forms, literal, _load, _EXACT_FORMS)


class Functions:
    """Definitions of the statement IR's functions, and calls that match them."""

    def __init__(self, readable: Sequence[abi.Number | abi.Tensor]) -> None:
        # A caller holds a call's numbers and the spec's inputs in one mapping, `inputs`.
        self._sources: dict[str, str] = {}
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
        lines = [*printed.lines, f"return {', '.join(printed.results)}"]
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
    if len(line) <= 96:
        return line
    separator = "return " if line.startswith("return ") else " = "
    start, _, expression = line.partition(separator)
    return f"{start}{separator}({expression})"
