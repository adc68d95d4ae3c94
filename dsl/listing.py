"""Prints syntax trees back as spec text."""

from attnc.dsl import syntax
from attnc.dsl.flatten import Statements
from attnc.dsl.library import Library, prelude

_LEVELS = ("if", "or", "and", "not", "< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / // %")
_PRECEDENCE = {word: level for level, words in enumerate(_LEVELS) for word in words.split()}
_SIGN = len(_LEVELS)
_POWER = _PRECEDENCE["**"] = _SIGN + 1
_ATOM = _POWER + 1


def listing(name: str, statements: Statements, library: Library, kind: str = "attention") -> str:
    """The flattened block, after the defs and formats outside the prelude that it needs."""
    roots = [node for statement in statements.values() for node in syntax.expressions(statement)]
    pending = [each.text for each in syntax.mentions(*roots)]
    needed: set[str] = set()
    while pending:
        if (used := pending.pop()) not in needed:
            needed.add(used)
            if definition := library.defs.get(used):
                pending += library.called_by(definition)
                mentioned = (each.text for each in syntax.mentions(definition.body))
                pending += (each for each in mentioned if each in library.own_formats)
            if format := library.own_formats.get(used):
                pending += (each.text for each in syntax.mentions(*format.expressions))
    defs = needed - set(prelude())
    lines = [_definition(library.defs[each]) for each in library.defs if each in defs]
    formats = (format for each, format in library.own_formats.items() if each in needed)
    lines += (line for format in formats for line in _format(format))
    lines += [""] if lines else []
    lines += [f"{kind} {name} {{", *(f"  {_statement(s)}" for s in statements.values()), "}"]
    return "\n".join(lines) + "\n"


def show(node: syntax.Node, least: int = 0) -> str:
    """In parentheses if it binds more loosely than `least`."""
    level = _ATOM
    match node:
        case syntax.Literal() | syntax.Name():
            text = node.text
        case syntax.Inherited():
            text = f"super.{node.name.text}"
        case syntax.Compound(kind="call" | "index", words=(name, opener, *_, closer)):
            text = name.text + opener.text + ", ".join(map(show, node.args)) + closer.text
        case syntax.Compound(kind="unary", words=(sign,), args=(operand,)):
            level = _PRECEDENCE["not"] if sign.text == "not" else _SIGN
            text = ("not " if sign.text == "not" else sign.text) + show(operand, level)
        case syntax.Compound(kind="conditional", args=(then, condition, otherwise)):
            level, text = 0, f"{show(then, 1)} if {show(condition, 1)} else {show(otherwise)}"
        case syntax.Compound():
            level = _PRECEDENCE[node.words[0].text]
            text = show(node.args[0], level + 1)
            for operator, arg in zip(node.words, node.args[1:], strict=True):
                text += f" {operator.text} {show(arg, _SIGN if level == _POWER else level + 1)}"
            if node.grouped:  # `(k // 2) ^ 3` is a slip without them
                least = _ATOM
    return f"({text})" if level < least else text


def _definition(definition: syntax.Definition) -> str:
    parameters = ", ".join(parameter.text for parameter in definition.parameters)
    head = f"{definition.name.text}({parameters})" if parameters else definition.name.text
    return f"def {head} = {show(definition.body)}"


def _format(format: syntax.Format) -> list[str]:
    stores = (
        f"  store {each.name.text}: {each.type.text}[{show(each.count)}] = {show(each.value)}"
        for each in format.stores
    )
    others = (f"  {_statement(each)}" for each in format.statements)
    return [f"format {format.name.text} {{", *stores, *others, "}"]


def _statement(statement: syntax.Statement) -> str:
    name = statement.name.text
    if isinstance(statement, syntax.InputDeclaration):
        dims = f"[{', '.join(map(show, statement.dims))}]" if statement.dims else ""
        return f"input {name}: {statement.type.text}{dims}"
    keyword = "let " if isinstance(statement, syntax.Let) else ""
    return f"{keyword}{name} = {show(statement.value)}"
