"""An evaluated block as statements again, with an engine's own expressions for some of its names.

Constants are folded by then, so layers that come out alike have one text.
"""

import math
import re
from collections.abc import Mapping
from functools import cache

from attnc.dsl import ir
from attnc.dsl.ir import INT_MIN, Apply, Builtin, Const, Expr, Op, Read, Type
from attnc.mods.printing import ATOM, IF, Node, node, statements

_FORMS = {Op.NEG: "-{}", Op.NOT: "not {}", Op.FLOAT: "{} * 1.0", Op.SELECT: "{1} if {0} else {2}"}
_RELATIVE = ir.COMPARISONS | {Op.SUB}


def rewritten(fields: Mapping[str, Expr], names: Mapping[str, str], origin: str) -> list[str]:
    """`names` replaces built-ins and scalar inputs. `origin`, if any, is taken from `q` and `k`."""

    # They are put in last, since their own `let`s are named as the printer's are.
    def named(name: str) -> Node:
        return node(f"@{name}" if name in names else name)

    @cache
    def printed(x: Expr, is_exact: bool) -> Node:
        if isinstance(x, Const):
            return _constant(x.exact if is_exact else x.value, x.type)
        if isinstance(x, Read):
            return named(x.input.name)
        if isinstance(x, Builtin):
            is_moved = origin and x.name in ("q", "k")
            return node("{} - @origin", IF, named(x.name)) if is_moved else named(x.name)
        assert isinstance(x, Apply)
        places = [arg.name for arg in x.args if ir.is_builtin(arg, "q", "k")]
        if x.op in _RELATIVE and len(places) == 2:
            # The origin cancels, and a window stays one that the mask analysis can solve.
            return _applied(x.op, [named(name) for name in places])
        return _applied(x.op, [printed(y, is_exact or x.op in ir.DECISIONS) for y in _widened(x)])

    def final(found: re.Match[str]) -> str:
        text = {**names, "origin": origin}[found[1]] if found[1] else f"spec_{found[2]}"
        return f"({text})" if " " in text else text

    lines = statements({name: printed(x, False) for name, x in fields.items()})
    return [re.sub(r"@(\w+)|\bx(\d+)\b", final, line) for line in lines]


def _widened(x: Apply) -> list[Expr]:
    """Beside a float, an int needs no conversion written out."""
    ints: dict[Expr, Expr] = {
        y: y.args[0] for y in x.args if isinstance(y, Apply) and y.op is Op.FLOAT
    }
    has_float = any(y.type is Type.F32 and y not in ints for y in x.args)
    return [ints.get(y, y) if has_float else y for y in x.args]


def _applied(op: Op, args: list[Node]) -> Node:
    holes = ["{}"] * len(args)
    if op not in _FORMS and op not in (Op.AND, Op.OR) and op.value.isidentifier():
        return node(f"{op.value}({', '.join(holes)})", ATOM, *args)
    form = _FORMS.get(op) or f" {op.value} ".join(holes)
    return node(form, IF, *args, needs=(ATOM,) * len(args))


def _constant(value: bool | int | float, kind: Type) -> Node:
    if kind is Type.BOOL:
        return node(str(bool(value)).lower())
    if kind is Type.I32:
        text = f"{INT_MIN + 1} - 1" if value == INT_MIN else str(int(value))
    else:
        text = "inf - inf" if math.isnan(value) else repr(float(value))
    return node(text, IF if "-" in text else ATOM)
