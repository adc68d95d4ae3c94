"""The terms of a spec that keep its kernels from skipping keys, and faster ways to write them."""

import math
from collections.abc import Iterator

from attnc.codegen.ir.expressions import Scope, builtins
from attnc.codegen.mask import intervals, scans
from attnc.codegen.mask.keysets import MOST_INTERVALS
from attnc.dsl.errors import SpecWarning
from attnc.dsl.ir import Apply, Builtin, Const, Expr, Op, Read, Type, Variant, operands, walk
from attnc.dsl.source import Span

_PERIODIC = {Op.MOD, Op.BITAND, Op.BITOR, Op.BITXOR}
_WIDE_RUN = 64  # the commonest width of a tile
_LIST_THEM = "list them in `keys`"


def advice(variant: Variant) -> Iterator[SpecWarning]:
    scope = Scope(builtins(variant))
    keys, open_terms = intervals.solve(variant.mask, scope)
    # A list of keys is walked whole, whatever the mask.
    for term in dict.fromkeys(open_terms if variant.keys is None else ()):
        yield SpecWarning(*_about(term, scope))
    if keys.coarse and variant.keys is None:
        yield SpecWarning(
            f"this mask has over {MOST_INTERVALS} intervals, so the keys between some are read too",
            variant.mask.span,
            f"join intervals that are near each other, or {_LIST_THEM}",
        )
    for node in walk(variant.score):
        if isinstance(node, Apply) and node.op is Op.SELECT and _hides_by_position(node, scope):
            message = "a key that `score` hides is still read and multiplied"
            yield SpecWarning(message, node.span, "move the condition into `mask`")


def _hides_by_position(choice: Apply, scope: Scope) -> bool:
    hides = any(isinstance(arm, Const) and arm.value == -math.inf for arm in choice.args[1:])
    return hides and "s" not in scope.builtins_of(choice.args[0])


def _run(term: Expr) -> int:
    """The keys for which a term keeps one value, if it reads `k` only as `k // n` or `k >> n`."""
    runs = []
    for node in (node for node in walk(term) if isinstance(node, Apply)):
        if any(isinstance(arg, Builtin) and arg.name == "k" for arg in node.args):
            last = node.args[-1]
            by = int(last.value) if isinstance(last, Const) else 0
            runs.append({Op.FLOORDIV: by, Op.SHR: 2 ** (by % 32)}.get(node.op, 1))
    return math.gcd(*runs) if all(runs) else 1


def _about(term: Expr, scope: Scope) -> tuple[str, Span, str]:
    moving = [node for node in walk(term) if scope.moves(node)]
    for read in (node for node in moving if isinstance(node, Read)):
        name = read.input.name
        bounds = "if a row's keys form a run, pass its ends and write `start[t] <= k < stop[t]`"
        if any(scans.step_for(node, scope) for node in moving):
            remedy = f"{bounds};\nif they are a few blocks, {_LIST_THEM} with a `key_block`"
            return f"`{name}` is scanned for each tile, to learn which to skip", read.span, remedy
        coarser = f"index it by `k // 64`, which can be scanned; or, {bounds}"
        return f"`{name}` changes too often by row and key to skip tiles by", read.span, coarser
    for node in (node for node in moving if isinstance(node, Apply) and node.op in _PERIODIC):
        if (run := _run(node)) >= _WIDE_RUN:
            message = f"this is tested for each tile, and skips whole runs of {run} keys"
            return message, node.span, f"that suits a prefill; for long decodes, {_LIST_THEM}"
        remedy = f"keep whole runs of keys, as `k // 128 % 4 == 0` does, or {_LIST_THEM}"
        return "a periodic term skips only the tiles that it hides whole", node.span, remedy
    for part in moving:
        if sum(map(scope.moves, operands(part))) > 1:
            remedy = "gather `k` in one place, as in `2 * k < q` for `k < q - k`"
            return "`k` is on both sides of this, so it gives no interval", part.span, remedy
    if any(node.type is Type.F32 for node in moving):
        remedy = "keep `k` an int, and do the rest on the other side, as in `k < q * 0.5`"
        return "arithmetic on `k` in floats gives no interval", term.span, remedy
    remedy = "compare `k`, `k // n` or `abs(q - k)` with something that does not read `k`"
    return "this term gives no interval", term.span, remedy
