"""The wording of errors in a spec's characters and grammar."""

import unicodedata

from lark import Token

from attnc.dsl import limits
from attnc.dsl.errors import SpecError, did_you_mean
from attnc.dsl.limits import PastLimit
from attnc.dsl.source import Source, Span

_KEYWORDS = frozenset(
    {"attention", "indexer", "extends", "def", "use", "let", "input", "super"}
    | {"true", "false", "none", "and", "or", "not", "if", "else"}
)
_ITEMS = 'a file holds `attention name { ... }`, `def name = ...` and `use "other.attn"`'
_STATEMENTS = "a block holds `field = ...`, `let name = ...` and `input name: type[dims]`"
_PARTS = "a format holds `store name: type[size] = ...`, `value = ...` and `let name = ...`"
_CONTINUE = "a line end finishes a statement; wrap the expression in ( ) to continue it"
_NAMES = "a name is made of ASCII letters, digits and `_`"
_COMMENT = "a comment starts with `#`"

_CHARACTER_REMEDIES = {
    "!": "write `not`",
    "~": "write `not x` for a bool, or `x ^ -1` for an int",
    "?": "write `a if condition else b`",
    "\\": "wrap the expression in ( ) to continue it on the next line",
    "`": "remove it; Markdown's fences are not part of a spec",
    "\0": "save the file as UTF-8 text",
    "\x1b": "this starts a terminal colour code; save the spec as plain text",
    "\ufffd": "save the file as UTF-8 text",
    "\N{LESS-THAN OR EQUAL TO}": "write `<=`",
    "\N{GREATER-THAN OR EQUAL TO}": "write `>=`",
    "\N{NOT EQUAL TO}": "write `!=`",
    "\N{MULTIPLICATION SIGN}": "write `*`",
    "\N{DIVISION SIGN}": "write `/`",
    "\N{INFINITY}": "write `inf`",
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "write `-`"),
    **dict.fromkeys("\"'\u2018\u2019\u201c\u201d", "close the quotes on the same line"),
}
# Operators of other languages, which the lexer reads as two of ours.
_FOREIGN_OPERATORS = {
    "&&": "write `and`",
    "||": "write `or`",
    "<>": "write `!=`",
    "=<": "write `<=`",
    "=>": "write `>=`",
    "===": "write `==`",
    ":=": "write `=`",
    "/*": _COMMENT,
}
# What to call the parser's expectations: the first of these that it would take.
_EXPECTATIONS = {
    "NUMBER": "an expression",
    "STRING": "a path in quotes",
    "EQUAL": "`=`",
    "COLON": "`:`",
    "DOT": "`.`",
    "LBRACE": "`{`",
    "NAME": "a name",
}


def span_of(source: Source, token: Token) -> Span:
    return Span(source, token.line or 1, token.column or 1, len(token))


def too_large(name: str) -> SpecError:
    message = f"this spec is larger than {limits.FILE_SIZE:,} bytes"
    return PastLimit(message, Span(Source(name, ""), 1, 1), "check that it is the right file")


def too_deep(span: Span) -> SpecError:
    message = f"this expression nests more than {limits.DEPTH} levels deep"
    return PastLimit(message, span, "flatten it: `and`, `or`, `min` and `max` take many operands")


def unclosed(source: Source, opener: Token, closer: str) -> SpecError:
    return SpecError(f"this `{opener}` is never closed", span_of(source, opener), f"add `{closer}`")


def unfinished(source: Source, tokens: list[Token]) -> SpecError:
    """Every token was taken, and only a block can still be open after a line end."""
    opener = next(
        t for t in reversed(tokens) if t in ("{", "attention", "indexer") or t.type == "FORMAT"
    )
    if opener == "{":
        return unclosed(source, opener, "}")
    return SpecError("this block has no body", span_of(source, opener), "add `{ ... }`")


def bad_character(span: Span, character: str) -> SpecError:
    shown = "backquote" if character == "`" else f"`{character}`"
    if not (character.isascii() and character.isprintable()):
        shown = f"character U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()
    plain = unicodedata.normalize("NFKC", character)
    if character in _CHARACTER_REMEDIES:
        remedy = _CHARACTER_REMEDIES[character]
    elif plain != character and plain.isascii() and not character.isdigit():
        remedy = f"write `{plain}`"
    elif character.isalpha():
        remedy = _NAMES
    else:
        remedy = "remove it, or put it in a `#` comment"
    return SpecError(f"unexpected {shown}", span, remedy)


def bad_token(source: Source, tokens: list[Token], position: int, expected: set[str]) -> SpecError:
    """The parser took `tokens[:position]`, and wanted a terminal in `expected` next."""
    token = tokens[position]
    span = span_of(source, token)
    if foreign := _foreign_operator(source, tokens, position):
        return foreign
    start = position
    while start and tokens[start - 1].type != "_END" and tokens[start - 1] not in ("{", "}"):
        start -= 1
    statement = tokens[start:position]
    in_block = sum((each == "{") - (each == "}") for each in tokens[:position]) > 0
    found = "the end of the line" if token == "\n" else f"`{token[:40]}`"

    if not statement and "NUMBER" not in expected and "LBRACE" not in expected:
        remedy = _PARTS if "STORE" in expected else _opening(token, in_block)
        return SpecError(f"a statement cannot start with {found}", span, remedy)
    if token in _KEYWORDS and "NAME" in expected and "NUMBER" not in expected:
        return SpecError(f"`{token}` is a keyword", span, "choose another name")
    wanted = next((text for kind, text in _EXPECTATIONS.items() if kind in expected), None)
    if wanted is None and token == "\n" and "if" in statement:
        wanted = "`else`"
    message = f"expected {wanted}, found {found}" if wanted else f"unexpected {found}"
    return SpecError(message, span, _remedy(statement, token, wanted))


def _foreign_operator(source: Source, tokens: list[Token], position: int) -> SpecError | None:
    for token in tokens[max(position - 1, 0) : position + 1]:
        for text, remedy in _FOREIGN_OPERATORS.items():
            if source.text.startswith(text, token.start_pos):
                span = Span(source, token.line or 1, token.column or 1, len(text))
                return SpecError(f"`{text}` is not an operator", span, remedy)
    return None


def _opening(token: Token, in_block: bool) -> str:
    if token == "//":
        return _COMMENT
    if token in ("and", "or", "if", "else", "+", "-", "*", "/", "&", "|"):
        return _CONTINUE
    if in_block and token in ("def", "use", "attention", "indexer", "format"):
        return f"`{token}` belongs outside any block; is a `}}` missing above?"
    if token == "store":
        return "`store` belongs in a `format name { ... }`"
    if in_block:
        return _STATEMENTS
    return did_you_mean(token, ("attention", "def", "use", "format"), _ITEMS)


def _remedy(statement: list[Token], token: Token, wanted: str | None) -> str:
    head = statement[0] if statement else ""
    if "//" in statement and token.type == "NAME":
        return f"`//` divides; {_COMMENT}"
    if head == "store" and len(statement) > 1 and "=" not in statement:
        return "write `store name: type[size] = ...`, as in `store scale: f32[1] = peak(0, dim)`"
    if head == "format" and len(statement) > 1:
        return "write `format name { ... }`"
    if wanted == "`=`":
        if head == "def":
            return "write `def name = ...` or `def name(a, b) = ...`"
        assign = f"write `{' '.join(statement)} = ...`"
        return did_you_mean(head, ("let", "input"), assign) if len(statement) == 1 else assign
    if wanted == "`{`" and token in ("-", "."):
        return _NAMES
    if head in ("attention", "indexer") or wanted == "`{`":
        return "write `attention name { ... }` or `attention name extends parent { ... }`"
    if head == "input":
        return "write `input name: type` or `input name: type[dims]`, as in `input x: f32[heads]`"
    if head == "use":
        return 'write `use "other.attn"`'
    if wanted == "`.`":
        return "write `super.mask` for the parent's mask"
    if token.type == "STRING":
        return "remove the quotes"
    if token == "if" or wanted == "`else`" or ("if" in statement and token in (")", "}", ";")):
        return "write `a if condition else b`"
    if token == "\n" and wanted == "an expression":
        return "give it a value" if statement[-1:] in ([], ["="]) else _CONTINUE
    if wanted and token != "not":
        return f"put {wanted} here"
    return {
        "=": "compare with `==`; separate statements with a line end or `;`",
        ",": "separate statements with a line end or `;`; write numbers as `4096` or `0.5`",
        "[": "only an input can be indexed, all dimensions at once: `x[i, j]`",
        ".": "names have no dots: write `bf16` or `tanh(x)`, with no module",
        ":": "an index picks one element; there are no slices",
        ")": "remove it, or add the `(` that it closes",
        "]": "remove it, or add the `[` that it closes",
        "not": "wrap it in parentheses: `(not x)`",
    }.get(token, "is an operator, or a line end, missing?")
