"""Whether two specs are one variant, whatever they call their blocks, `let`s, `def`s and inputs."""

from collections.abc import Hashable
from dataclasses import fields

from attnc.dsl.ir import (
    Apply,
    Builtin,
    Const,
    Expr,
    Extreme,
    Format,
    Input,
    Read,
    Variant,
    operands,
)

_WORDING = ("name", "listing", "inputs")


def meaning(variant: Variant) -> Hashable:
    """Equal for variants whose fields and typed expressions are. It is never stored, so the IR is
    free to change.
    """
    inputs: dict[Input, int] = {}
    # A node is described by its operands' numbers, so that a DAG is never unfolded to a tree.
    nodes: dict[Hashable, int] = {}
    numbers: dict[Expr, int] = {}

    def own(part: object) -> Hashable:
        match part:
            case Extreme():
                return part.name, part.width
            case Format():
                stores = ((own(x), x.element, x.plane, number(part.stores[x])) for x in part.parts)
                return part.plain, *stores, number(part.value)
            case Input():
                return inputs.setdefault(part, len(inputs)), part.type, part.dims
            case Const():
                return part.value, part.exact
            case Builtin():
                return part.name
            case Read():
                return own(part.input)
            case Apply():
                return part.op
        return part

    def number(root: Expr) -> int:
        stack = [root]
        while stack:
            expr = stack.pop()
            if waiting := [each for each in operands(expr) if each not in numbers]:
                stack += [expr, *waiting]
            else:
                node = expr.type, own(expr), *(numbers[each] for each in operands(expr))
                numbers[expr] = nodes.setdefault(node, len(nodes))
        return numbers[root]

    values = [getattr(variant, each.name) for each in fields(variant) if each.name not in _WORDING]
    parts = tuple(number(value) if isinstance(value, Expr) else own(value) for value in values)
    return parts, tuple(nodes)
