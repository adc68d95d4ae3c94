"""Which axes of a variant's inputs run over its heads, and whether a shard keeps its meaning.

A shard counts `h` and `g` from 0, and has its own `heads`. So it computes its part of the whole
only if the spec reads `h` and `g` as plain indices, and `heads` as nothing but a size.
"""

from collections import defaultdict
from typing import Any

from attnc.dsl.errors import SpecError
from attnc.dsl.ir import Apply, Builtin, Const, Expr, Read, Variant, operands, walk
from attnc.dsl.slips import BY_HEAD

# By an input's name: its axes that run over heads, each with "h" or "g".
Axes = dict[str, dict[int, str]]
_ONE_INDEX = "give it the size `heads` and read it only at `h`, or `kv_heads` and only at `g`"


def head_axes(whole: Variant, shard: Variant) -> Axes:
    """Raises SpecError if cutting the inputs along them would not give the whole's result."""
    indexed: dict[tuple[str, int], set[str | None]] = defaultdict(set)
    if whole.keys is not None and whole.keys_by_head:
        indexed[whole.keys.name, 1].add("g")
    for node in walk(*whole.expressions):
        for axis, operand in enumerate(operands(node)):
            head = operand.name if isinstance(operand, Builtin) else None
            head = head if head in ("h", "g") else None
            if isinstance(node, Read):
                indexed[node.input.name, axis].add(head)
            elif head:
                message = f"`{head}` starts from 0 in each shard, so this cannot be split by heads"
                raise SpecError(message, operand.span, BY_HEAD)
    _require_same(whole, shard)

    sizes = {"h": (whole.heads, shard.heads), "g": (whole.kv_heads, shard.kv_heads)}
    local = {each.name: each for each in shard.inputs}
    axes: Axes = {each.name: {} for each in whole.read_inputs}
    for each in whole.read_inputs:
        for axis, dims in enumerate(zip(each.dims, local[each.name].dims, strict=True)):
            heads = indexed[each.name, axis]
            if heads <= {None} and dims[0] == dims[1]:
                continue
            head = next(iter(heads)) if len(heads) == 1 else None
            if head is None or dims not in (sizes[head], ("_", "_")):
                message = f"`{each.name}` cannot be split by heads along axis {axis}"
                raise SpecError(message, each.span, _ONE_INDEX)
            axes[each.name][axis] = head
    return axes


def _require_same(whole: Variant, shard: Variant) -> None:
    message, remedy = "this depends on the number of heads, which a shard changes", BY_HEAD
    for name in "head_dim", "value_dim", "page", "key_block", "latent", "batch_invariant":
        if getattr(whole, name) != getattr(shard, name):
            raise SpecError(f"`{name}` depends on the number of heads", remedy="give it a number")
    pending, seen = list(zip(whole.expressions, shard.expressions, strict=True)), set()
    while pending:
        if (pair := pending.pop()) not in seen:
            seen.add(pair)
            if _label(pair[0]) != _label(pair[1]):
                raise SpecError(message, pair[0].span, remedy)
            pending += zip(*map(operands, pair), strict=True)


def _label(node: Expr) -> Any:
    match node:
        case Const():
            return node.type, repr(node.value)  # NaN differs from itself
        case Builtin():
            return node.name
        case Read():
            return "read", node.input.name
    assert isinstance(node, Apply)
    return node.op, len(node.args)
