"""Expressions of the spec language, and their text. Equal expressions are one object."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary

# The language's order of binding.
IF, OR, AND, NOT, COMPARE, BITS, SUM, PRODUCT, UNARY, POWER, ATOM = range(11)
# A longer expression gets a name, which also keeps brackets within the parser's limit.
_LONGEST = 200


@dataclass(frozen=True, eq=False)
class Node:
    """`form` has a `{}` for each argument, which needs brackets if it binds less than `needs`."""

    form: str
    binds: int
    args: tuple["Node", ...]
    needs: tuple[int, ...]


_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


def node(form: str, binds: int = ATOM, *args: Node, needs: tuple[int, ...] = ()) -> Node:
    # Callers bracket one form in different ways, and no text may depend on who came first.
    fields = form, binds, args, needs or (IF,) * len(args)
    return _interned.setdefault(fields, Node(*fields))


def infix(symbol: str, binds: int, a: Node, b: Node) -> Node:
    needs = {
        OR: tuple(OR if each.binds == OR else NOT for each in (a, b)),
        AND: (AND, AND),
        COMPARE: (SUM, SUM),
        BITS: (UNARY, UNARY),
        POWER: (ATOM, ATOM),
    }.get(binds, (binds, binds + 1))
    return node(f"{{}} {symbol} {{}}", binds, a, b, needs=needs)


def statements(fields: Mapping[str, Node]) -> list[str]:
    """The fields, after a `let` for each part that is used twice."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in reversed([*fields.values()])]
    while stack:
        top, is_ready = stack.pop()
        if is_ready:
            ordered[top] = None
        elif top not in ordered:
            stack += [(top, True), *((arg, False) for arg in reversed(top.args))]
    uses = Counter(arg for each in ordered for arg in each.args)
    lines: list[str] = []
    printed: dict[Node, tuple[str, int]] = {}
    for each in ordered:
        args = zip(map(printed.__getitem__, each.args), each.needs, strict=True)
        text = each.form.format(*(x if binds >= need else f"({x})" for (x, binds), need in args))
        printed[each] = text, each.binds
        if (uses[each] > 1 and each.args) or (uses[each] and len(text) > _LONGEST):
            printed[each] = f"x{len(lines)}", ATOM
            lines.append(f"let x{len(lines)} = {text}")
    return [*lines, *(f"{name} = {printed[root][0]}" for name, root in fields.items())]
