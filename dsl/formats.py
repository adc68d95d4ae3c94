"""Checks a `format` block for rows of one width, and makes the Format."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import islice

import numpy as np

from attnc.dsl import ir, limits, syntax
from attnc.dsl.builder import CHOOSE_A_NUMBER, check_divisors
from attnc.dsl.elements import Element
from attnc.dsl.errors import SpecError, count
from attnc.dsl.format_scope import FormatScope
from attnc.dsl.indices import in_order, known_values, live_reads
from attnc.dsl.ir import (
    Apply,
    Builtin,
    Const,
    DType,
    Expr,
    Extreme,
    Format,
    Input,
    Op,
    Part,
    Read,
    Type,
)
from attnc.dsl.library import PRELUDE_NAME, prelude
from attnc.dsl.scope import Value, describe
from attnc.dsl.source import Span

_Defs = Mapping[str, syntax.Definition]


@dataclass(frozen=True)
class Rows:
    """Those of one cache."""

    field: str  # that gives their width
    dim: int
    to_a_page: int
    asked_at: Span  # where their format is named


def build_format(block: syntax.Format, defs: _Defs, rows: Rows) -> Format:
    if block.name.span.source.name != PRELUDE_NAME:
        return _build(block, defs, rows.dim, rows.to_a_page)
    with suppress(SpecError):
        return _build(block, prelude(), rows.dim, rows.to_a_page)
    # The user cannot mend the prelude, so the error is in the width.
    widths = (dim for dim in range(8, limits.WIDTH + 1, 8) if _fits(block, dim))
    *first, last = map(str, islice(widths, 4))
    fitting = f"a width such as {', '.join(first)} or {last}" if first else f"a width of {last}"
    message = f"`{block.name.text}` cannot hold rows of a `{rows.field}` of {rows.dim}"
    raise SpecError(message, rows.asked_at, f"it needs {fitting}; or choose another format")


def as_format(dtype: DType, rows: Rows) -> Format:
    """A cache of plain elements, which lies beside one of another kind."""
    span, element = rows.asked_at, dtype.stored_as
    new = Input(ir.NEW_ROW, Type.F32, (rows.dim,), span)
    part = Part("channels", Type.F32, (rows.dim,), span, element, 0, 0, element.bits == 8)
    stores = {part: Read(Type.F32, span, new, (Builtin(Type.I32, span, "i"),))}
    value = Read(Type.F32, span, part, (Builtin(Type.I32, span, "c"),))
    return Format(dtype.value, rows.dim, rows.to_a_page, (part,), stores, value, dtype)


def as_dtype(format: Format) -> DType | None:
    """The one-byte element type that a format comes to, if it only rounds each channel to one."""
    part, *others = format.parts
    if others or not _is_whole(format.value, part.name, format.dim):
        return None
    matches = (each for each in DType if each.stored_as is part.element and each.bytes == 1)
    return next(matches, None) if _is_whole(format.stores[part], ir.NEW_ROW, format.dim) else None


def _is_whole(expr: Expr, source: str, dim: int) -> bool:
    """Whether `expr` reads each of the `dim` elements of `source` in its turn."""
    if not isinstance(expr, Read) or (expr.input.name, *expr.input.dims) != (source, dim):
        return False
    places = np.arange(dim)
    return np.array_equal(known_values(expr, places)[expr.indices[0]], places)


def _has_scale_planes(parts: tuple[Part, ...], value: Expr, dim: int) -> bool:
    shape = [(part.element, part.count, part.plane) for part in parts]
    if shape != [(Element.E4M3, dim, 0), (Element.F32, 1, 1)] or dim % 4:
        return False
    factors = value.args if isinstance(value, Apply) and value.op is Op.MUL else ()
    has_scale = any(isinstance(each, Read) and each.input is parts[1] for each in factors)
    return has_scale and any(_is_whole(each, parts[0].name, dim) for each in factors)


def _fits(block: syntax.Format, dim: int) -> bool:
    with suppress(SpecError):
        return bool(_build(block, prelude(), dim, 1))
    return False


def _build(block: syntax.Format, defs: _Defs, dim: int, rows: int) -> Format:
    scope = FormatScope(block, defs, dim)
    parts = _parts(block, scope)
    scope.parts = {part.name: part for part in parts}
    stores: dict[Part, Expr] = {}
    for part, store in zip(parts, block.stores, strict=True):
        given = scope.expression(part.name, store.value)
        stores[part] = _number(scope, f"`{part.name}`", given, store.value.span)
        _check(stores[part], "i", part.count, f"`store {part.name}`")
    value = _number(scope, "`value`", scope.value("value"), scope.span("value"))
    _check(value, "c", dim, "`value`")
    if not any(isinstance(node, Read) for node in ir.walk(value)):
        remedy = f"read one, as in `value = {parts[0].name}[c]`"
        raise SpecError("`value` reads no part", scope.span("value"), remedy)
    for statement in block.statements:
        if isinstance(statement, syntax.Let):
            scope.value(statement.name.text)
    stores, has_scale_planes = _in_writing_order(stores), _has_scale_planes(parts, value, dim)
    return Format(block.name.text, dim, rows, parts, stores, value, None, has_scale_planes)


def _parts(block: syntax.Format, scope: FormatScope) -> tuple[Part, ...]:
    apart = _plane_starts(block, scope)
    parts: list[Part] = []
    plane = offset = total = 0
    for store in block.stores:
        name, element = store.name.text, Element(store.type.text)
        size = scope.expression(name, store.count)
        if isinstance(size, Expr):
            check_divisors(size)
        if not (isinstance(size, Const) and size.type is Type.I32 and size.value >= 1):
            found = f"{size.value}" if isinstance(size, Const) else "not a constant"
            remedy = "it is a positive int, from `dim` and constants, as in `dim // 32`"
            raise SpecError(f"the size of `{name}` is {found}", store.count.span, remedy)
        elements = int(size.value)
        if elements * element.bits % 8:
            message = f"`{name}` is not whole bytes: it has {count(elements, 'element')} of 4 bits"
            raise SpecError(message, store.count.span, "give it an even number of elements")
        if parts and name in apart:
            plane, offset = plane + 1, 0
        parts.append(Part(name, Type.F32, (elements,), store.name.span, element, plane, offset))
        offset, total = offset + parts[-1].bytes, total + parts[-1].bytes
        if total > limits.ROW_BYTES:
            message = f"a row of `{block.name.text}` has more than {limits.ROW_BYTES:,} bytes"
            raise SpecError(message, store.count.span, "store fewer elements, or narrower ones")
    return tuple(parts)


def _plane_starts(block: syntax.Format, scope: FormatScope) -> list[str]:
    """The parts that lie after the earlier parts of a whole page."""
    parts = [store.name.text for store in block.stores]
    node = next((each.value for each in block.statements if each.name.text == "planar"), None)
    if node is None:
        return []
    if isinstance(node, syntax.Name) and node.text in parts:
        return [node.text]
    planar = scope.value("planar")
    if not (isinstance(planar, Const) and planar.type is Type.BOOL):
        remedy = "write `true`, `false`, or the name of the first part that lies apart"
        raise SpecError(f"`planar` cannot be {describe(planar)}", node.span, remedy)
    return parts if planar.value else []


def _number(scope: FormatScope, owner: str, value: Value, span: Span) -> Expr:
    if isinstance(value, Expr) and value.type is not Type.BOOL:
        check_divisors(value)
        return scope.builder.widen(value)
    remedy = f"read one element: `{value.name}[...]`" if isinstance(value, Input) else ""
    message = f"{owner} must be a number, not {describe(value)}"
    raise SpecError(message, span, remedy or CHOOSE_A_NUMBER)


def _check(root: Expr, variable: str, size: int, owner: str) -> None:
    terms: dict[Expr, int] = {}
    for node in in_order(root):
        terms[node] = 1 + sum(terms[each] for each in ir.operands(node))
        if terms[node] > limits.FORMAT_TERMS:
            message = f"{owner} expands to more than {limits.FORMAT_TERMS:,} terms"
            raise SpecError(message, node.span, "simplify it, or store a step of it as a part")
        if isinstance(node, Builtin) and node.name != variable:
            remedy = "`store` counts its elements by `i`, and `value` its channels by `c`"
            raise SpecError(f"{owner} cannot read `{node.name}`", node.span, remedy)
        if isinstance(node, Read) and variable == "c" and not isinstance(node.input, Part):
            remedy = "attention sees only what was stored; keep it in a part, and read that"
            raise SpecError(f"{owner} cannot read `{node.input.name}`", node.span, remedy)

    places = np.arange(size)
    known = known_values(root, places)
    for read, live in live_reads(root, places).items():
        if read.indices[0] not in known:
            remedy = f"it reads only `{variable}` and constants; choose among elements with `if`"
            raise SpecError("an index cannot depend on a row's contents", read.span, remedy)
        for node in ir.walk(read.indices[0]):
            if isinstance(node, Apply) and node.op in (Op.MUL, Op.POW) and node.type is Type.F32:
                remedy = "multiply ints, and divide them with `//`"
                raise SpecError("an index cannot multiply floats", node.span, remedy)
        index, (length,) = known[read.indices[0]], read.input.dims
        if len(outside := np.flatnonzero(live & ((index < 0) | (index >= length)))):
            at = outside[0]
            raise _outside(read, f"at {variable} = {at}", int(index[at]))


def _outside(read: Read, where: str, index: int) -> SpecError:
    name, length = read.input.name, int(read.input.dims[0])
    remedy = "mend the index or the size, or guard the read with `if`"
    if isinstance(read.input, Extreme):
        width = read.input.width
        message = f"{where}, `{name}` takes channels {index} to {index + width - 1}"
        return SpecError(f"{message} of a row of {length + width - 1}", read.span, remedy)
    message = f"{where}, this reads `{name}[{index}]`, and `{name}` has {count(length, 'element')}"
    return SpecError(message, read.span, remedy)


def _in_writing_order(stores: Mapping[Part, Expr]) -> dict[Part, Expr]:
    def needs(expr: Expr) -> list[Part]:
        sources = (node.input for node in in_order(expr) if isinstance(node, Read))
        return [each for each in sources if isinstance(each, Part)]

    try:
        order = TopologicalSorter({part: needs(expr) for part, expr in stores.items()})
        return {part: stores[part] for part in order.static_order()}
    except CycleError as error:
        cycle = error.args[1][::-1]
        route = " -> ".join(part.name for part in cycle)
        remedy = "a part reads others as they were stored, so work one of these out from `x` alone"
        message = f"`{cycle[0].name}` is stored in terms of itself: {route}"
        raise SpecError(message, cycle[0].span, remedy) from None
