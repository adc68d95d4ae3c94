"""The syntax tree: a spec as it was written, with no name resolved."""

from collections.abc import Iterator
from dataclasses import dataclass

from attnc.dsl.source import Span


@dataclass(frozen=True, eq=False)
class Node:
    span: Span


@dataclass(frozen=True, eq=False)
class Literal(Node):
    value: bool | int | float | None
    text: str


@dataclass(frozen=True, eq=False)
class Name(Node):
    text: str


@dataclass(frozen=True, eq=False)
class Inherited(Node):
    """`super.name`"""

    name: Name


@dataclass(frozen=True, eq=False)
class Compound(Node):
    """An expression with operands. Its own tokens and its operands are each in reading order.

    `kind` is the grammar's rule: "call", "index", "unary", "conditional", or "chain" for operands
    with operators of one precedence between them, such as `a - b + c`.
    """

    kind: str
    words: tuple[Name, ...]
    args: tuple[Node, ...]
    grouped: bool  # written in parentheses


@dataclass(frozen=True, eq=False)
class Field:
    name: Name
    value: Node


@dataclass(frozen=True, eq=False)
class Let:
    name: Name
    value: Node


@dataclass(frozen=True, eq=False)
class InputDeclaration:
    name: Name
    type: Name
    dims: tuple[Node, ...]


Statement = Field | Let | InputDeclaration


@dataclass(frozen=True, eq=False)
class Definition:
    name: Name
    parameters: tuple[Name, ...]
    body: Node


@dataclass(frozen=True, eq=False)
class Block:
    kind: Name
    name: Name
    parent: Name | None
    statements: tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Store:
    name: Name
    type: Name
    count: Node
    value: Node


@dataclass(frozen=True, eq=False)
class Format:
    name: Name
    stores: tuple[Store, ...]
    statements: tuple[Field | Let, ...]

    @property
    def expressions(self) -> list[Node]:
        sizes = (store.count for store in self.stores)
        return [*sizes, *(x.value for x in self.stores), *(x.value for x in self.statements)]


@dataclass(frozen=True, eq=False)
class Use:
    span: Span
    path: str


Item = Use | Definition | Block | Format


def descendants(*roots: Node) -> Iterator[Node]:
    """`roots` and every node beneath them, in reading order."""
    stack = list(reversed(roots))
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, Compound):
            stack.extend(reversed(node.args))


def mentions(*roots: Node) -> Iterator[Name]:
    """Each name that is read, called or indexed."""
    for node in descendants(*roots):
        if isinstance(node, Name):
            yield node
        elif isinstance(node, Compound) and node.kind in ("call", "index"):
            yield node.words[0]


def expressions(statement: Statement) -> tuple[Node, ...]:
    return statement.dims if isinstance(statement, InputDeclaration) else (statement.value,)
