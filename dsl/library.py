"""The defs and blocks that a file can see, and the checks that need no evaluation."""

import json
from collections.abc import Iterable, Mapping
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import count
from pathlib import Path

from attnc.dsl import limits, names, syntax
from attnc.dsl.elements import Element
from attnc.dsl.errors import SpecError, did_you_mean, quoted
from attnc.dsl.parser import parse_items
from attnc.dsl.source import Source, Span, normalise
from attnc.dsl.syntax_errors import too_large

PRELUDE_NAME = "<prelude>"
NOT_IN_A_DEF = "a `def` sees no `let` or input; pass it as an argument"


@cache
def _prelude_items() -> list[syntax.Item]:
    text = Path(__file__).with_name("prelude.attn").read_text(encoding="utf-8")
    return parse_items(Source(PRELUDE_NAME, text))


@cache
def prelude() -> Mapping[str, syntax.Definition]:
    return {x.name.text: x for x in _prelude_items() if isinstance(x, syntax.Definition)}


@cache
def prelude_formats() -> Mapping[str, syntax.Format]:
    return {x.name.text: x for x in _prelude_items() if isinstance(x, syntax.Format)}


def read_source(path: Path, asked_at: Span | None = None) -> Source:
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_SIZE + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        remedy = "the path is relative to this file" if asked_at else "check the path"
        span = asked_at or Span(Source(str(path), ""), 1, 1)
        raise SpecError(f"cannot read `{path}`: {reason.lower()}", span, remedy) from None
    if len(data) > limits.FILE_SIZE:
        raise too_large(str(path))
    try:
        # The standard library's reading of UTF-8, 16 and 32, with or without a byte-order mark.
        return Source(str(path), normalise(data.decode(json.detect_encoding(data))))
    except UnicodeDecodeError as error:
        read = normalise(error.object[: error.start].decode(error.encoding))
        span = Span(Source(str(path), read), read.count("\n") + 1, len(read) - read.rfind("\n"))
        message = f"byte {error.object[error.start]:#04x} is not {error.encoding.upper()} text"
        remedy = "the file is in another encoding, such as Latin-1, or is damaged; save it as UTF-8"
        raise SpecError(message, span, remedy) from None


class Library:
    """A file and all that it uses. They share one set each of defs, formats and blocks."""

    def __init__(self, source: Source) -> None:
        self.defs = dict(prelude())
        self.blocks: dict[str, syntax.Block] = {}
        self.own_formats: dict[str, syntax.Format] = {}
        self._finished: dict[str, bool] = {}
        self._tokens = count()
        self._load(source)
        self.formats = {**prelude_formats(), **self.own_formats}
        for format in self.own_formats.values():
            _check_format(format)
        for definition in self.defs.values():
            self._check_definition(definition)
        self._check_recursion()
        for block in self.blocks.values():
            self._check_statements(block)
            self.lineage(block)

    def lineage(self, block: syntax.Block) -> list[syntax.Block]:
        """The block's ancestors, oldest first, and then the block."""
        chain, seen = [block], {block.name.text}
        while parent := chain[-1].parent:
            if parent.text not in self.blocks:
                others = [name for name in self.blocks if name != chain[-1].name.text]
                remedy = did_you_mean(parent.text, others, "define it, or `use` its file")
                raise SpecError(f"there is no block named `{parent.text}`", parent.span, remedy)
            if (kind := self.blocks[parent.text].kind.text) != chain[-1].kind.text:
                message = f"an `{chain[-1].kind.text}` block cannot extend an `{kind}` block"
                raise SpecError(message, parent.span, "share an expression through a `def`")
            if parent.text in seen:
                route = " -> ".join([*(each.name.text for each in chain), parent.text])
                message = f"`{parent.text}` extends itself: {route}"
                raise SpecError(message, parent.span, "remove one `extends`")
            if len(chain) > limits.ANCESTORS:
                message = f"`{block.name.text}` has more than {limits.ANCESTORS} ancestors"
                raise limits.PastLimit(message, block.name.span, "extend an earlier block")
            chain.append(self.blocks[parent.text])
            seen.add(parent.text)
        return chain[::-1]

    def _load(self, source: Source) -> None:
        self._finished[_identity(source.name)] = False
        for item in parse_items(source, self._tokens):
            if isinstance(item, syntax.Use):
                self._use(item)
            elif isinstance(item, syntax.Definition):
                if earlier := self.defs.get(item.name.text):
                    raise _given_twice(item.name, earlier.name)
                self.defs[item.name.text] = item
            elif isinstance(item, syntax.Format):
                if same := self.own_formats.get(item.name.text):
                    raise _given_twice(item.name, same.name)
                self.own_formats[item.name.text] = item
            elif other := self.blocks.get(item.name.text):
                raise _given_twice(item.name, other.name)
            else:
                self.blocks[item.name.text] = item
        self._finished[_identity(source.name)] = True

    def _use(self, use: syntax.Use) -> None:
        path = Path(use.span.source.name).parent / use.path
        finished = self._finished.get(_identity(str(path)))
        if finished is False:
            remedy = "move what the files share to a file of its own"
            raise SpecError(f"`{use.path}` uses itself through this line", use.span, remedy)
        if finished:
            return
        if len(self._finished) >= limits.FILES:
            message = f"this spec uses more than {limits.FILES} files"
            raise limits.PastLimit(message, use.span, "join some of them")
        self._load(read_source(path, use.span))

    def _check_definition(self, definition: syntax.Definition) -> None:
        name = definition.name
        if taken := names.reserved_as(name.text):
            raise SpecError(f"`{name.text}` is already {taken}", name.span, "choose another name")
        _check_distinct(definition.parameters)
        for node in syntax.descendants(definition.body):
            if isinstance(node, syntax.Inherited):
                raise SpecError("a `def` has no `super`", node.span, "pass it as an argument")
        parameters = {parameter.text for parameter in definition.parameters}
        scopes = (parameters, self.defs, names.BUILTINS, names.FUNCTIONS, names.CONSTANT_FIELDS)
        words = names.WORDS, self.formats, names.SLOT_BUILTINS, {"inf", "top"}
        for used in syntax.mentions(definition.body):
            if not any(used.text in scope for scope in (*scopes, *words)):
                known = [*(each for scope in scopes for each in scope), "true", "false"]
                remedy = names.suggest(used.text, known, NOT_IN_A_DEF)
                raise SpecError(f"unknown name `{used.text}`", used.span, remedy)

    def called_by(self, definition: syntax.Definition) -> list[str]:
        parameters = {parameter.text for parameter in definition.parameters}
        used = (name.text for name in syntax.mentions(definition.body))
        return [name for name in used if name in self.defs and name not in parameters]

    def _check_recursion(self) -> None:
        graph = {name: self.called_by(definition) for name, definition in self.defs.items()}
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            message = f"`{cycle[0]}` is defined in terms of itself: {' -> '.join(cycle)}"
            span = self.defs[cycle[0]].name.span
            raise SpecError(message, span, "a `def` cannot be recursive") from None

    def _check_statements(self, block: syntax.Block) -> None:
        fields = names.fields_of(block.kind.text)
        if "top" in fields and (clash := self.defs.get("top")):
            message = f"`top` is already a field of the indexer `{block.name.text}`"
            raise SpecError(message, clash.name.span, "choose another name")
        for statement in block.statements:
            name = statement.name
            if isinstance(statement, syntax.Field):
                if name.text not in fields:
                    raise self._wrong_field(name, fields)
            elif taken := self._taken_as(name.text, fields):
                remedy = "choose another name"
                if taken == "a field" and isinstance(statement, syntax.Let):
                    remedy = "remove `let` to set the field, or choose another name"
                raise SpecError(f"`{name.text}` is already {taken}", name.span, remedy)
        _check_distinct(statement.name for statement in block.statements)

    def _wrong_field(self, name: syntax.Name, fields: tuple[str, ...]) -> SpecError:
        if name.text in names.FIELDS:
            remedy = f"it has one key a token and no values; its fields are {quoted(fields)}"
            return SpecError(f"an `indexer` has no `{name.text}`", name.span, remedy)
        if name.text in self.defs:
            remedy = f"`{name.text}` is a `def`: use it in `mask = ...` or `score = ...`"
        else:
            otherwise = f"write `let {name.text} = ...`, or set one of {quoted(fields)}"
            remedy = names.suggest(name.text, list(fields), otherwise)
        return SpecError(f"unknown field `{name.text}`", name.span, remedy)

    def _taken_as(self, name: str, fields: tuple[str, ...]) -> str | None:
        if name in fields and name not in names.YIELDING:
            return "a field"
        if name in self.defs:
            return "a `def` of the prelude" if name in prelude() else "a `def`"
        if name in names.CALL_KEYWORDS:
            return "a keyword of `load` or of the call"
        return names.reserved_as(name)


def _check_format(format: syntax.Format) -> None:
    """What holds for rows of any width."""
    name, types = format.name, [each.value for each in Element]
    if taken := "a type or a layout" if name.text in names.WORDS else names.reserved_as(name.text):
        raise SpecError(f"`{name.text}` is already {taken}", name.span, "choose another name")
    if not 1 <= len(format.stores) <= limits.PARTS:
        remedy = f"give it 1 to {limits.PARTS}, such as `store codes: i8[dim] = x[i]`"
        raise SpecError(f"`{name.text}` has {len(format.stores)} parts", name.span, remedy)
    own = [store.name for store in format.stores]
    own += (each.name for each in format.statements if isinstance(each, syntax.Let))
    for each in own:
        if each.text in (*names.FORMAT_FIELDS, *names.FORMAT_BUILTINS):
            message = f"`{each.text}` already has a meaning in a format"
            raise SpecError(message, each.span, "choose another name")
    fields = [each.name for each in format.statements if isinstance(each, syntax.Field)]
    for each in fields:
        if each.text not in names.FORMAT_FIELDS:
            otherwise = "a format sets `value` and `planar`; others start with `store` or `let`"
            remedy = did_you_mean(each.text, names.FORMAT_FIELDS, otherwise)
            raise SpecError(f"unknown field `{each.text}`", each.span, remedy)
    _check_distinct([*own, *fields])
    if all(each.text != "value" for each in fields):
        remedy = f"say what channel `c` reads as: `value = {own[0].text}[c]`"
        raise SpecError(f"`{name.text}` does not set `value`", name.span, remedy)
    for store in format.stores:
        if (word := store.type).text not in types:
            remedy = did_you_mean(word.text, types, f"choose one of {quoted(types)}")
            raise SpecError(f"`{word.text}` is not a type of element", word.span, remedy)
    for node in syntax.descendants(*format.expressions):
        if isinstance(node, syntax.Inherited):
            raise SpecError("a format has no `super`", node.span, "share it through a `def`")


def _identity(path: str) -> str:
    """The same for every route to one file."""
    try:
        return str(Path(path).resolve())
    except (OSError, RuntimeError, ValueError):  # reading it will say what is wrong
        return path


def _check_distinct(given: Iterable[syntax.Name]) -> None:
    seen: dict[str, syntax.Name] = {}
    for name in given:
        if seen.setdefault(name.text, name) is not name:
            raise _given_twice(name, seen[name.text])


def _given_twice(name: syntax.Name, first: syntax.Name) -> SpecError:
    if first.span.source.name == PRELUDE_NAME:
        remedy = "the prelude defines it; choose another name"
    else:
        remedy = f"the first is at {first.span}; remove or rename one"
    return SpecError(f"`{name.text}` is given twice", name.span, remedy)
