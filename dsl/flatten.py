"""Inheritance and overrides: turns a block's lineage into one block with no `super`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from attnc.dsl import limits, names, syntax
from attnc.dsl.errors import SpecError, did_you_mean
from attnc.dsl.parser import parse_expression
from attnc.dsl.source import Source

Statements = dict[str, syntax.Statement]


@cache
def default(field: str) -> syntax.Node | None:
    text = names.FIELDS.get(field)
    return parse_expression(Source(f"<default of {field}>", text)) if text else None


class Flattener:
    """Later layers replace earlier ones. `taken` holds the names of the defs.

    What `super.x` reads becomes a `let` of the result, so it sees the final value of every other
    name, as all inherited statements do.
    """

    def __init__(self, layers: Sequence[Sequence[syntax.Statement]], taken: Iterable[str]) -> None:
        self._layers = [{each.name.text: each for each in layer} for layer in layers]
        self._taken = {*taken, *(name for layer in self._layers for name in layer)}
        self._aliases: dict[tuple[str, int], str] = {}
        self._pending: list[tuple[syntax.Statement, int]] = []

    def statements(self) -> Statements:
        final = {
            name: (statement, level)
            for level, layer in enumerate(self._layers)
            for name, statement in layer.items()
        }
        result: Statements = {}
        for entry in final.values():
            self._pending.append(entry)
            group = []
            while self._pending:
                group.append(self._statement(*self._pending.pop()))
            result.update({statement.name.text: statement for statement in reversed(group)})
        return result

    def _statement(self, statement: syntax.Statement, level: int) -> syntax.Statement:
        if isinstance(statement, syntax.InputDeclaration):
            return replace(statement, dims=tuple(self._node(dim, level) for dim in statement.dims))
        return replace(statement, value=self._node(statement.value, level))

    def _node(self, node: syntax.Node, level: int) -> syntax.Node:
        if isinstance(node, syntax.Inherited):
            return syntax.Name(node.span, self._alias(node, level))
        if isinstance(node, syntax.Compound):
            return replace(node, args=tuple(self._node(arg, level) for arg in node.args))
        return node

    def _alias(self, node: syntax.Inherited, level: int) -> str:
        """The name of the `let` that stands for `super.x` in a statement of that layer."""
        name = node.name.text
        value, owner = self._inherited(node, level)
        if (name, owner) not in self._aliases:
            alias = stem = f"super_{name}"[: limits.NAME_LENGTH - 10]
            copies = 1
            while alias in self._taken:
                copies += 1
                alias = f"{stem}_{copies}"
            self._taken.add(alias)
            self._aliases[name, owner] = alias
            self._pending.append((syntax.Let(syntax.Name(node.span, alias), value), owner))
        return self._aliases[name, owner]

    def _inherited(self, node: syntax.Inherited, level: int) -> tuple[syntax.Node, int]:
        """The value of `super.x`, and the layer that gave it: -1 for a default."""
        name = node.name.text
        if level == 0:
            remedy = "add `extends` and a block's name after this block's name"
            raise SpecError("this block has no parent for `super` to read", node.span, remedy)
        for owner in reversed(range(level)):
            statement = self._layers[owner].get(name)
            if isinstance(statement, syntax.InputDeclaration):
                raise SpecError("`super` cannot read an input", node.span, f"write `{name}`")
            if statement:
                return statement.value, owner
        if name in names.FIELDS and (value := default(name)):
            return value, -1
        known = [each for layer in self._layers[:level] for each in layer]
        known += [field for field, text in names.FIELDS.items() if text]
        remedy = did_you_mean(name, known, "`super` reads a field or a `let` of the parent")
        raise SpecError(f"the parent has no `{name}`", node.name.span, remedy)
