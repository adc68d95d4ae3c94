"""Text to syntax tree."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from attnc.dsl import limits, syntax, syntax_errors
from attnc.dsl.errors import SpecError
from attnc.dsl.source import Source, Span
from attnc.dsl.syntax_errors import span_of

_CLOSERS = {"(": ")", "[": "]"}
_WORDS = {"true": True, "false": False, "none": None}


def parse_items(source: Source, counter: Iterator[int] | None = None) -> list[syntax.Item]:
    """The files of one spec share a `counter`, which numbers their tokens."""
    reader = _Reader(source)
    return [reader.item(tree) for tree in _parse(source, "file", counter or count()).children]


def parse_expression(source: Source) -> syntax.Node:
    return _Reader(source).expression(_parse(source, "override", count()).children[0])


@cache
def _lark() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    # No `propagate_positions`: it runs at each level of precedence, and doubles a parse's time.
    return Lark(grammar, start=["file", "override"], parser="lalr", lexer="basic")


def _parse(source: Source, start: str, counter: Iterator[int]) -> Any:
    tokens = _tokens(source, counter)
    parser = _lark().parse_interactive(start=start)
    for position, token in enumerate(tokens):
        try:
            parser.feed_token(token)
        except UnexpectedToken as error:
            if start == "override" and position and tokens[position - 1].type == "_END":
                remedy = "an override is one expression"
                raise SpecError(f"unexpected `{token}`", span_of(source, token), remedy) from None
            raise syntax_errors.bad_token(source, tokens, position, set(error.expected)) from None
    try:
        return parser.feed_token(Token("$END", ""))
    except UnexpectedToken:
        raise syntax_errors.unfinished(source, tokens) from None


def _tokens(source: Source, counter: Iterator[int]) -> list[Token]:
    """With brackets matched, no line end inside them, and an `_END` last."""
    if len(source.text) > limits.FILE_SIZE:
        raise syntax_errors.too_large(source.name)
    tokens: list[Token] = []
    opened: list[Token] = []
    try:
        for token in _lark().lex(source.text):
            _check_size(source, token, next(counter), len(opened))
            if token in _CLOSERS:
                opened.append(token)
            elif opened and token == _CLOSERS[opened[-1]]:
                opened.pop()
            elif opened and token in (")", "]", "{", "}"):
                break
            if not (opened and token == "\n"):
                tokens.append(token)
    except UnexpectedCharacters as error:
        span = Span(source, error.line, error.column)
        raise syntax_errors.bad_character(span, error.char) from None
    if opened:
        raise syntax_errors.unclosed(source, opened[-1], _CLOSERS[opened[-1]])
    last_line = source.text.rpartition("\n")[2]
    end = Token("_END", "\n", len(source.text), source.text.count("\n") + 1, len(last_line) + 1)
    return _with_soft_keywords([*tokens, end])


def _with_soft_keywords(tokens: list[Token]) -> list[Token]:
    """`format` and `store` are names too, wherever no name follows them."""
    for at, (token, following) in enumerate(pairwise(tokens)):
        starts = not at or tokens[at - 1].type == "_END" or tokens[at - 1] in ("{", "}")
        if starts and token in ("format", "store") and following.type == "NAME":
            tokens[at] = token.update(type=token.upper())
    return tokens


def _check_size(source: Source, token: Token, number: int, depth: int) -> None:
    if number >= limits.TOKENS:
        message = f"this spec has more than {limits.TOKENS:,} tokens"
        raise limits.PastLimit(message, span_of(source, token), "pass a long table as an `input`")
    if depth > limits.DEPTH:
        raise syntax_errors.too_deep(span_of(source, token))
    longest = {"NAME": limits.NAME_LENGTH, "NUMBER": limits.NUMBER_LENGTH}.get(token.type)
    if longest is not None and len(token) > longest:
        message = f"this {token.type.lower()} is longer than {longest} characters"
        raise SpecError(message, span_of(source, token), "shorten it")


class _Reader:
    """Turns lark's untyped trees into the syntax tree."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def item(self, tree: Tree[Any]) -> syntax.Item:
        parts: list[Any] = tree.children
        if tree.data == "use":
            return syntax.Use(span_of(self._source, parts[0]), parts[0][1:-1])
        if tree.data == "definition":
            name, parameters, body = parts
            names = tuple(map(self._name, parameters.children))
            return syntax.Definition(self._name(name), names, self.expression(body))
        if tree.data == "format":
            stores = tuple(self._store(*x.children) for x in parts[2:] if x.data == "store")
            others: Any = (self._statement(x) for x in parts[2:] if x.data != "store")
            return syntax.Format(self._name(parts[1]), stores, tuple(others))
        kind, name, parent, *statements = parts
        body = tuple(map(self._statement, statements))
        return syntax.Block(self._name(kind), self._name(name), parent and self._name(parent), body)

    def _store(self, _: Token, name: Token, type: Token, size: Any, value: Any) -> syntax.Store:
        names = self._name(name), self._name(type)
        return syntax.Store(*names, self.expression(size), self.expression(value))

    def _statement(self, tree: Tree[Any]) -> syntax.Statement:
        parts: list[Any] = tree.children
        name = self._name(parts[0])
        if tree.data == "input":
            dims = tuple(map(self.expression, parts[2:]))
            if len(dims) > limits.DIMENSIONS:
                message = f"`{name.text}` has more than {limits.DIMENSIONS} dimensions"
                raise SpecError(message, name.span, "join two, and index them as `x[i * n + j]`")
            return syntax.InputDeclaration(name, self._name(parts[1]), dims)
        kind = syntax.Let if tree.data == "let" else syntax.Field
        return kind(name, self.expression(parts[1]))

    def expression(self, tree: Tree[Any], depth: int = 1) -> syntax.Node:
        grouped = tree.data == "group"
        while tree.data == "group":
            tree = tree.children[1]
        if tree.data == "name" and depth <= limits.DEPTH:
            return self._name(_edge(tree, 0))
        first, last = _edge(tree, 0), _edge(tree, -1)
        span = Span(self._source, first.line, first.column, last.end_pos - first.start_pos)
        if depth > limits.DEPTH:
            raise syntax_errors.too_deep(span)
        names = [self._name(part) for part in tree.children if isinstance(part, Token)]
        args = [self.expression(p, depth + 1) for p in tree.children if isinstance(p, Tree)]
        match tree.data:
            case "literal":
                return syntax.Literal(names[0].span, _literal(names[0]), names[0].text)
            case "inherited":
                return syntax.Inherited(span, names[-1])
        return syntax.Compound(span, str(tree.data), tuple(names), tuple(args), grouped)

    def _name(self, token: Token) -> syntax.Name:
        return syntax.Name(span_of(self._source, token), str(token))


def _edge(part: Any, side: int) -> Any:
    """An expression's first token, or with a `side` of -1 its last."""
    while isinstance(part, Tree):
        part = part.children[side]
    return part


def _literal(word: syntax.Name) -> bool | int | float | None:
    if word.text in _WORDS:
        return _WORDS[word.text]
    with suppress(ValueError):
        return int(word.text, 0)
    with suppress(ValueError):
        # `float` would also take `010`, which is not an int in Python and is 8 in C.
        if not word.text.replace("_", "").isdigit():
            return float(word.text)
    remedy = "write numbers as Python does: `4096`, `0xff`, `0.5`, `1e-6`"
    raise SpecError(f"`{word.text}` is not a number", word.span, remedy)
