"""How the statement IR is written in Triton, and how its functions are defined and called."""

from collections.abc import Sequence
from dataclasses import replace

from attnc.codegen import abi
from attnc.codegen.ir.printer import ATOM, UNARY, Dialect, Form, address, by_name, print_function
from attnc.codegen.ir.python_forms import COMPARE, OPERATORS, literal
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import SMOOTH, Prim, Value
from attnc.dsl.ir import Input, Type

_FORMS = {
    **OPERATORS,
    Prim.NOT: Form("~{0}", UNARY, (UNARY + 1,)),
    **by_name("tl.NAME({0})", Prim.ABS, Prim.SQRT, Prim.FLOOR, *SMOOTH),
    Prim.MIN: Form("tl.minimum({0}, {1})"),
    Prim.MAX: Form("tl.maximum({0}, {1})"),
    Prim.POW: Form("_pow({0}, {1}, tl.float32)"),
    Prim.TANH: Form("_tanh({0})"),
    Prim.SIGMOID: Form("(1.0 / (1.0 + tl.exp(-({0}))))"),
    Prim.FLOORDIV: Form("_divmod({0}, {1})[0]"),
    Prim.MOD: Form("_divmod({0}, {1})[1]"),
    Prim.TO_INT: Form("tl.cast({0}, tl.int32)"),
    Prim.TO_FLOAT: Form("tl.cast({0}, tl.float32)"),
    Prim.AS_FLOAT: Form("tl.cast({0}, tl.float32, bitcast=True)"),
    Prim.AS_BITS: Form("tl.cast({0}, tl.int32, bitcast=True)"),
    Prim.SELECT: Form("tl.where({0}, {1}, {2})"),
    Prim.ROW_MIN: Form("tl.min({0}, 0)"),
    Prim.ROW_MAX: Form("tl.max({0}, 0)"),
    Prim.ROW_ANY: Form("tl.max(tl.where({0}, 1, 0), 0, keep_dims=True) != 0", COMPARE),
    Prim.ROW_ALL: Form("tl.min(tl.where({0}, 1, 0), 0, keep_dims=True) != 0", COMPARE),
}

_EXACT_FORMS = {
    Prim.DIV: Form("tl.div_rn({0}, {1})"),
    Prim.SQRT: Form("tl.sqrt_rn({0})"),
    Prim.POW: Form("_pow({0}, {1}, tl.float64)"),
    **by_name("tl.NAME(tl.cast({0}, tl.float64)).to(tl.float32)", *SMOOTH),
    Prim.TANH: Form("_tanh(tl.cast({0}, tl.float64)).to(tl.float32)"),
    Prim.SIGMOID: Form("(1.0 / (1.0 + tl.exp(-tl.cast({0}, tl.float64)))).to(tl.float32)"),
}


def _literal(value: Value) -> str:
    # Triton takes a literal below the normal range of f32 for an f64.
    subnormal = isinstance(value.data, float) and 0 < abs(value.data) < 2.0**-126
    return f"tl.full([], {value.data!r}, tl.float32)" if subnormal else literal(value)


def _load(input: Input, indices: Sequence[str], in_bounds: str | None) -> str:
    guard = f", mask={in_bounds}, other=0" if in_bounds else ""
    loaded = f"tl.load({' + '.join(address(input, indices))}{guard})"
    return f"({loaded} != 0)" if input.type is Type.BOOL else loaded


def dialect(fast_tanh: bool) -> Dialect:
    """The hardware's tanh has 11 good bits: enough beside 16-bit probabilities, but not for f32."""
    tanh = {Prim.TANH: Form("_fast_tanh({0}, SM)")} if fast_tanh else {}
    return Dialect(_FORMS | tanh, _literal, _load, _EXACT_FORMS)


# Quotients round as the host's do. A scan over heads holds a value for each request.
PLANNING = replace(
    dialect(fast_tanh=False),
    forms=_FORMS | {Prim.DIV: _EXACT_FORMS[Prim.DIV]},
    # The interpreter would spread a bare comparison of two numbers over lanes as floats.
    float_forms={
        prim: replace(form, text=f"tl.where({form.text}, True, False)", binds=ATOM)
        for prim, form in OPERATORS.items()
        if form.binds == COMPARE
    },
    variable="{name} = {value} + tl.zeros_like(length)",
    loop="for head in range(1, {value} + 1):\n        {name} = tl.cast(head, tl.int32)",
)


class Functions:
    """Definitions of the statement IR's functions, and calls that match them."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def _parameters(self, function: Function) -> list[str]:
        tables = [
            field.name
            for input in function.tables
            for field in abi.of_input(input).fields
            if field.name in function.names or field.role is not abi.Role.SIZE
        ]
        printed = print_function(function, self._dialect)
        hardware = ["SM"] if ", SM)" in "".join(printed.lines + printed.results) else []
        names = [name for name in function.names if name not in tables]
        return sorted(names + tables + hardware, key=str.isupper)

    def define(self, function: Function) -> str:
        printed = print_function(function, self._dialect)
        names = self._parameters(function)
        parameters = ", ".join(f"{n}: tl.constexpr" if n.isupper() else n for n in names)
        results = ", ".join(printed.results)
        body = [
            f'"""{function.summary}"""',
            *printed.lines,
            f"return ({results})" if len(results) > 80 else f"return {results}",
        ]
        return "\n    ".join([f"@triton.jit\ndef _{function.name}({parameters}):", *body])

    def invoke(self, function: Function, /, **arguments: str) -> str:
        """A call. A parameter gets the caller's variable of its name, unless told otherwise."""
        passed = (arguments.get(name, name) for name in self._parameters(function))
        return f"_{function.name}({', '.join(passed)})"

    def call(self, function: Function, /, **arguments: str) -> str:
        """A statement that binds the results to their own names."""
        names = ", ".join(function.results)
        targets = f"({names})" if len(names) > 70 else names
        return f"{targets} = {self.invoke(function, **arguments)}"
