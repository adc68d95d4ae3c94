"""Keywords of `load` and `--set`, read as one more layer of statements."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from attnc.dsl import names, syntax
from attnc.dsl.errors import SpecError, quoted
from attnc.dsl.ir import Format
from attnc.dsl.parser import parse_expression
from attnc.dsl.source import Source, Span, normalise


def overridable(lineage: Sequence[syntax.Block]) -> list[str]:
    lets = [name for name, each in latest(lineage).items() if isinstance(each, syntax.Let)]
    fields = names.fields_of(lineage[-1].kind.text)
    return [*lets, *(name for name in fields if name not in ("mask", "score"))]


def override_layer(
    lineage: Sequence[syntax.Block], overrides: Mapping[str, object], formats: Collection[str]
) -> list[syntax.Statement]:
    """`formats` are the spec's own, whose names win over other libraries' for a dtype."""
    allowed = overridable(lineage)
    layer: list[syntax.Statement] = []
    for name, value in overrides.items():
        if name not in allowed:
            raise _refusal(lineage, name, allowed)
        is_own = isinstance(value, str) and value in formats
        text = str(value) if is_own else _text(name, value, lineage[-1].name.span)
        source = Source(f"<override of {name}>", text)
        kind = syntax.Let if isinstance(latest(lineage).get(name), syntax.Let) else syntax.Field
        layer.append(kind(syntax.Name(Span(source, 1, 1), name), parse_expression(source)))
    return layer


def latest(lineage: Sequence[syntax.Block]) -> dict[str, syntax.Statement]:
    return {each.name.text: each for block in lineage for each in block.statements}


def _refusal(lineage: Sequence[syntax.Block], name: str, allowed: list[str]) -> SpecError:
    block = lineage[-1].name
    statement = latest(lineage).get(name)
    span = statement.name.span if statement else block.span
    if isinstance(statement, syntax.InputDeclaration):
        remedy = "pass it at each call"
        return SpecError(f"`{name}` is an input, so it cannot be overridden", span, remedy)
    if name in names.fields_of(lineage[-1].kind.text):
        remedy = f"override a `let` that it reads, or write a block that extends `{block.text}`"
        return SpecError(f"`{name}` is not a constant, so it cannot be overridden", span, remedy)
    remedy = names.suggest(name, allowed, f"choose from {quoted(allowed)}")
    return SpecError(f"`{block.text}` has no field or `let` named `{name}`", span, remedy)


def _text(name: str, value: object, span: Span) -> str:
    """A Python value, as the language spells it."""
    if value is None:
        return "none"
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, numbers.Integral):
        # Any int this large is refused, and Python will not print a huge one.
        return str(min(max(int(value), -(2**64)), 2**64))
    if isinstance(value, numbers.Real):
        if math.isnan(value):
            raise SpecError(f"the override of `{name}` is NaN", span, "pass a number")
        return repr(float(value)).replace("inf", "1e999")  # a spec may have its own `inf`
    is_torch_dtype = (type(value).__module__, type(value).__name__) == ("torch", "dtype")
    if isinstance(value, str | np.dtype | Format) or is_torch_dtype:
        text = normalise(str(value)).strip().removeprefix("torch.")
        if name in names.CHOICES or text in ("True", "False", "None") or not isinstance(value, str):
            return names.FOREIGN_CONSTANTS.get(text, text)
        return text
    message = f"the override of `{name}` is a {type(value).__name__}"
    remedy = "pass a bool, a number, a dtype or a string; a tensor belongs in an `input`"
    raise SpecError(message, span, remedy)
