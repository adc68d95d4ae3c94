"""Runs the statement IR on the CPU: the real printer, with a dialect for NumPy."""

from collections.abc import Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.printer import Dialect, Form, by_name, print_function
from attnc.codegen.ir.python_forms import OPERATORS
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import SMOOTH, Prim
from attnc.dsl.ir import Type

_ELEMENTS = {Type.BOOL: "np.bool_", Type.I32: "np.int32", Type.F32: "np.float32"}
_SMOOTH = {prim.name.lower(): function for prim, function in SMOOTH.items()}

_NUMPY = Dialect(
    forms={
        **OPERATORS,
        **by_name("np.float32(smooth['NAME'](np.float64({0})))", *SMOOTH),
        Prim.SQRT: Form("np.float32(np.sqrt(np.float64({0})))"),
        **by_name("np.NAME({0})", Prim.ABS, Prim.FLOOR),
        **by_name("np.fNAME({0}, {1})", Prim.MIN, Prim.MAX),
        Prim.POW: Form("np.float32(np.power(np.float64({0}), {1}))"),
        Prim.FLOORDIV: Form("np.float32(np.floor(np.divide(np.float64({0}), {1})))"),
        Prim.MOD: Form("np.float32(np.mod(np.float64({0}), {1}))"),
        Prim.NOT: Form("np.invert({0})"),
        Prim.QUOT: Form("divide({0}, {1})[0]"),
        Prim.REM: Form("divide({0}, {1})[1]"),
        Prim.TO_INT: Form("np.int32({0})"),
        Prim.TO_FLOAT: Form("np.float32({0})"),
        Prim.AS_FLOAT: Form("np.asarray({0}, np.int32).view(np.float32)"),
        Prim.AS_BITS: Form("np.asarray({0}, np.float32).view(np.int32)"),
        Prim.SELECT: Form("np.where({0}, {1}, {2})"),
        Prim.ROW_MIN: Form("np.min({0}, 0)"),
        Prim.ROW_MAX: Form("np.max({0}, 0)"),
        Prim.ROW_ANY: Form("np.any({0}, 0)"),
        Prim.ROW_ALL: Form("np.all({0}, 0)"),
    },
    literal=lambda value: f"{_ELEMENTS[value.type]}({value.data!r})",
    load=lambda input, indices, inside: (
        f"load({input_name(input)}, {inside or True}, {', '.join(indices)})"
    ),
    types=_ELEMENTS,
    constant="{name} = {type}({value})",
    variable="{name} = {type}({value})",
    loop="for {name} in np.arange(1, {value} + 1, dtype=np.int32):",
)


def _divide(x: Any, y: Any) -> tuple[Any, Any]:
    """As hardware does, which may trap on what the IR promises never to ask."""
    assert not np.any((y == 0) | ((y == -1) & (x == -(2**31))))
    remainder = np.fmod(x, y)
    return (x - remainder) // y, remainder


def _load(table: Any, inside: Any, *indices: Any) -> Any:
    if not table.size:
        assert not np.any(inside), "a read outside its table"
        return np.zeros(np.broadcast(inside, *indices).shape, table.dtype)
    # NumPy refuses an index past the end, and so a negative one once it is unsigned.
    found = table[tuple(np.where(inside, index, 0).astype(np.uint32) for index in indices)]
    return np.where(inside, found, table.dtype.type(0))


def bind_inputs(values: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's inputs under the names that the statement IR gives them."""
    names = {}
    for name, value in values.items():
        names[f"in_{name}"] = value
        names |= {f"len{axis}_{name}": np.int32(size) for axis, size in enumerate(value.shape)}
    return names


@lru_cache(maxsize=64)
def _compiled(function: Function) -> CodeType:
    printed = print_function(function, _NUMPY)
    lines = *printed.lines, f"results = [{', '.join(printed.results)}]"
    return compile("\n".join(lines), function.name, "exec")


def run(function: Function, names: Mapping[str, Any]) -> dict[str, Any]:
    """The function's results by name. `names` has its parameters, ints as int32.

    Rows lie along the first axis.
    """
    scope = {"np": np, "divide": _divide, "load": _load, "inf": np.inf, "nan": np.nan, **names}
    scope["smooth"] = _SMOOTH
    with np.errstate(all="ignore"):
        exec(_compiled(function), scope)
    return dict(zip(function.results, scope["results"], strict=True))
