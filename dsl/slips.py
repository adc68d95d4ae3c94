"""What is right by the rules and cannot be meant (a SpecError), or seldom is (a SpecWarning)."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypeGuard

from attnc.dsl import syntax
from attnc.dsl.errors import Finding, SpecError, SpecWarning
from attnc.dsl.flatten import Statements
from attnc.dsl.ir import (
    Apply,
    Builtin,
    Const,
    Expr,
    Op,
    Read,
    SlotSource,
    Type,
    Variant,
    operands,
    walk,
)
from attnc.dsl.source import Span

# A slip that shows only in how something is written. It counts if the variant uses the expression:
# a constant condition may discard it. With None, it always counts.
Suspect = tuple[Expr | None, Finding]

BY_HEAD = "pass what depends on the head as an input, such as `slopes: f32[heads]` and `slopes[h]`"
_ON_BITS = {"&": "and", "|": "or", "^": "!="}
_DIVISIONS = (Op.DIV, Op.FLOORDIV, Op.MOD)
_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, *_DIVISIONS)
_BY_POSITION = "for a value at each position, declare `[requests, _]` and read `[r, k]` or `[r, q]`"


def in_chain(node: syntax.Compound, args: Sequence[Expr], in_scale: bool) -> Iterator[Finding]:
    """`args` are the values of the chain's operands."""
    for at, (left, right) in enumerate(pairwise(args)):
        operator, written = node.words[at], node.args[at : at + 2]
        if operator.text == "^" and left.type is Type.I32:
            yield from _power(written, left, right, operator.span)
        elif operator.text == "//":
            yield from _fraction(node, args, at, in_scale)
        elif at and operator.text in ("<", "<=", ">", ">=", "==", "!="):
            yield from _joined(written[0], *args[at - 1 : at + 2])


def _power(written: Sequence[syntax.Node], a: Expr, b: Expr, span: Span) -> Iterator[Finding]:
    # `^` binds loosely: `q - 2^12` is `(q - 2) ^ 12`.
    base, exponent = _nearest(written[0], -1), _nearest(written[1], 0)
    texts = [each.text if isinstance(each, syntax.Literal) else "" for each in (base, exponent)]
    if any(text[:2].lower() in ("0x", "0b", "0o") for text in texts) or texts[1] in ("0", "1"):
        return
    remedy = "write `**` for a power; to flip bits, write the number in hex, as in `x ^ 0x2`"
    words = "`^` is exclusive or, not a power", span, remedy
    is_round = texts[0] in ("2", "10") or (_value(a) in (2, 10) and _value(b) in range(2, 32))
    if all(texts) or is_round:
        yield SpecError(*words)
    elif texts[1] == "2":
        yield SpecWarning(*words)


def _is_bare_chain(node: syntax.Node) -> TypeGuard[syntax.Compound]:
    return isinstance(node, syntax.Compound) and node.kind == "chain" and not node.grouped


def _nearest(node: syntax.Node, side: int) -> syntax.Node:
    while _is_bare_chain(node):
        node = node.args[side]
    return node


def _fraction(
    node: syntax.Compound, args: Sequence[Expr], at: int, scale: bool
) -> Iterator[Finding]:
    top, bottom = _value(args[at]), _value(args[at + 1])
    words = "`//` rounds this down to a whole number", node.words[at].span, "write `/`"
    if at and node.words[at - 1].text != "*":
        return
    written = node.args[at]
    is_signed = isinstance(written, syntax.Compound) and written.kind == "unary"
    if (is_signed or isinstance(written, syntax.Literal)) and top in (1, -1):
        yield SpecError(*words)
    elif not at and top and bottom and 0 < top / bottom < 1:
        if scale or args[at + 1].type is Type.F32:
            yield SpecError(*words)
    elif isinstance(left := args[at], Builtin) and left.name == "s":
        yield SpecWarning(*words)


def _joined(written: syntax.Node, before: Expr, middle: Expr, after: Expr) -> Iterator[Finding]:
    """`a < b & c < d` is one chain, around `b & c`."""
    if not _is_bare_chain(written) or (operator := written.words[0]).text not in _ON_BITS:
        return
    # `0 < k & 7 < 4` cannot mean `7 < 4`.
    parts = operands(middle)
    pairs = [(before, parts[0]), (after, parts[-1])] if parts else []
    if not any(isinstance(a, Const) and isinstance(b, Const) for a, b in pairs):
        yield SpecError(
            f"`{operator.text}` binds tighter than a comparison, so it does not join these two",
            operator.span,
            f"write `{_ON_BITS[operator.text]}` between the comparisons, each in parentheses; "
            "or put the numbers and the operator in parentheses",
        )


def in_prelude(name: str, args: Sequence[object], result: Expr, span: Span) -> Iterator[Suspect]:
    """In a call of one of the prelude's defs."""
    size = _value(args[-1]) if args else None
    if name == "softcap":
        if size is not None and not 0 < abs(size) < math.inf:
            remedy = "for no cap, leave it out, or write `softcap(s, cap) if cap > 0 else s`"
            yield result, SpecError(f"a cap of {size} leaves nothing of the score", span, remedy)
        elif (
            _value(args[0]) is not None
            and isinstance(cap := args[1], Expr)
            and "s" in _sources(cap, {})
        ):
            yield result, SpecError("the cap comes second", span, "write `softcap(s, cap)`")
    elif size is not None and (size < 0 or (math.isfinite(size) and size % 1)):
        remedy = "`//` divides ints; for no limit, write `causal`"
        last = result.args[-1] if isinstance(result, Apply) else result  # `and` is flattened
        yield last, SpecWarning(f"`{name}` counts keys, and {size:g} is no count", span, remedy)


def in_variant(
    variant: Variant, statements: Statements, suspects: Sequence[Suspect]
) -> Iterator[Finding]:
    used = dict.fromkeys(walk(*variant.expressions))
    yield from (finding for expr, finding in suspects if expr is None or expr in used)
    known: dict[Expr, frozenset[str]] = {}
    for node in used:
        if isinstance(node, Read) and not isinstance(node.input, SlotSource):
            declared = syntax.expressions(statements[node.input.name])
            for axis, index in enumerate(node.indices):
                yield from _index(variant, node, axis, declared[axis], _sources(index, known))
        elif isinstance(node, Apply) and node.op in _DIVISIONS and _value(node.args[1]) == 0:
            yield SpecError("this divides by zero", node.span, "make the divisor another number")
        elif isinstance(node, Apply) and node.op in _ARITHMETIC:
            for arg in (arg for arg in node.args if math.isnan(_value(arg) or 0)):
                remedy = "look for `0 / 0`, `0 * inf`, or a `sqrt` or `log` of a negative number"
                yield SpecError("this constant is NaN", arg.span, remedy)


def unread_inputs(
    variant: Variant, layers: Sequence[Sequence[syntax.Statement]]
) -> Iterator[SpecWarning]:
    """A block may drop what its parent reads, and so may an override or a constant condition."""
    written = [each for layer in layers for each in layer]
    reads: dict[str, set[str]] = {}
    for each in written:
        used = syntax.mentions(*syntax.expressions(each))
        reads.setdefault(each.name.text, set()).update(name.text for name in used)
    pending = [each.name.text for each in written if isinstance(each, syntax.Field)]
    while pending:
        pending += reads.pop(pending.pop(), ())
    for unread in (input for input in variant.inputs if input.name in reads):
        remedy = "remove it, or read it in `mask`, `score`, `sink` or `scale`"
        yield SpecWarning(f"nothing reads the input `{unread.name}`", unread.span, remedy)


def on_a_shard(variant: Variant) -> Iterator[SpecWarning]:
    """For a variant whose `heads` an override has cut."""
    args = (arg for x in walk(*variant.expressions) if isinstance(x, Apply) for arg in x.args)
    if head := next((x for x in args if isinstance(x, Builtin) and x.name in ("h", "g")), None):
        message = f"`heads` is overridden, and in a shard `{head.name}` starts from 0 again"
        yield SpecWarning(message, head.span, BY_HEAD)


def _index(
    variant: Variant, read: Read, axis: int, declared: syntax.Node, sources: frozenset[str]
) -> Iterator[Finding]:
    name, size, index = read.input.name, read.input.dims[axis], read.indices[axis]
    word = declared.text if isinstance(declared, syntax.Name) else ""
    alone = index.name if isinstance(index, Builtin) else ""
    wrong = f"this axis of `{name}` runs over `{word}`, and is read at "
    wrong += " and ".join(f"`{each}`" for each in sorted(sources))
    if (at := _value(index)) is not None:
        if at < 0 or (isinstance(size, int) and at >= size):
            remedy = "an index counts from 0, never from the end; a read outside gives 0"
            yield SpecError(f"index {at} is outside `{name}`", read.span, remedy)
    elif "" in sources:
        return  # an input may map anything to this axis
    elif axis in read.input.by_slot:
        if alone:
            yield SpecError(wrong, read.span, "read it at `k_slot` or `q_slot`")
    elif size == "tokens":
        # `t - q + k` is a new key's row, and so may `r * n + k` be.
        if "t" not in sources and ("r" not in sources or alone):
            yield SpecError(wrong, read.span, f"a query's row is `t`; {_BY_POSITION}")
    elif size == "requests":
        if "r" not in sources:
            # `t // n` is the request, if each has `n` tokens.
            kind = SpecWarning if "t" in sources and not alone else SpecError
            yield kind(wrong, read.span, f"a row's request is `r`; {_BY_POSITION}")
    elif word in ("heads", "kv_heads"):
        own, other = "hg" if word == "heads" else "gh"
        if not sources & {"h", "g"} or (alone == other and variant.group > 1):
            yield SpecWarning(wrong, read.span, f"read it at `{own}`, or declare another size")
    elif isinstance(size, int) and size < {"h": variant.heads, "g": variant.kv_heads}.get(alone, 0):
        remedy = f"declare its size as `{'heads' if alone == 'h' else 'kv_heads'}`"
        yield SpecWarning(f"heads from {size} on read 0, outside `{name}`", read.span, remedy)


def _sources(expr: Expr, known: dict[Expr, frozenset[str]]) -> frozenset[str]:
    """The built-ins that it is computed from, with "" for any input."""
    if isinstance(expr, Builtin | Read):
        return frozenset([expr.name if isinstance(expr, Builtin) else ""])
    if expr not in known:
        known[expr] = frozenset().union(*(_sources(arg, known) for arg in operands(expr)))
    return known[expr]


def _value(expr: object) -> float | None:
    return expr.value if isinstance(expr, Const) else None
