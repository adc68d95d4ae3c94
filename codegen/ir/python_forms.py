"""What the dialects that print Python have in common."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from attnc.codegen.ir.printer import PRODUCT, Dialect, Form, arithmetic, bits, infix, print_function
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Prim, Value

# Python's order of binding. Bools are joined by `&` and `|`, which bind tighter than comparisons.
COMPARE, _OR, _XOR, _AND = range(1, 5)

OPERATORS = {
    **arithmetic(COMPARE),
    Prim.QUOT: infix("//", PRODUCT),
    Prim.BITAND: bits("&", _AND),
    Prim.BITOR: bits("|", _OR),
    Prim.BITXOR: bits("^", _XOR),
    Prim.AND: infix("&", _AND),
    Prim.OR: bits("|", _OR),
}


def literal(value: Value) -> str:
    """A float gets the fewest digits that name its f32, unless they could pass for an f64."""
    if not isinstance(number := value.data, float):
        return str(number)
    if not math.isfinite(number):
        return f'float("{number}")'
    short = float(str(np.float32(number)))
    return repr(short if 2.0**-126 <= abs(short) < 3e38 else number)


# For rules whose ints never wrap, which a host evaluates in a microsecond or two.
_HOST_FORMS = {
    Prim.FLOOR: Form("{0} // 1", PRODUCT, (PRODUCT,)),
    Prim.SELECT: Form("{1} if {0} else {2}", 0, (COMPARE,) * 3),
}
_HOST = Dialect(OPERATORS | _HOST_FORMS, literal, load=NotImplemented)


def host_definition(function: Function, name: str) -> str:
    """Plain Python. It takes keywords, and ignores those that it has no use for."""
    printed = print_function(function, _HOST)
    body = f'"""{function.summary}"""', *printed.lines, f"return {', '.join(printed.results)}"
    parameters = ["*", *function.names] if function.names else []
    return "\n    ".join([f"def {name}({', '.join([*parameters, '**_'])}):", *body])


def on_host(function: Function) -> Callable[..., Any]:
    scope: dict[str, Any] = {}
    exec(host_definition(function, function.name), scope)
    made: Callable[..., Any] = scope[function.name]
    return made
