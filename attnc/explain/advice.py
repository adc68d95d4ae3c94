"""The terms of a spec that keep its kernels from skipping keys, and faster ways to write them."""

import math
from collections.abc import Iterator

from attnc.codegen.ir.expressions import Scope, builtins
from attnc.codegen.mask import scans
from attnc.codegen.mask.runs import MOST_STRIDE, RUN
from attnc.codegen.mask.spans import period_of
from attnc.codegen.program import Program, lower
from attnc.dsl.errors import SpecWarning
from attnc.dsl.ir import Apply, Const, Expr, Op, Read, Type, Variant, operands, walk
from attnc.dsl.source import Span
from attnc.explain.blame import to_blame
from attnc.explain.survey import Survey

# Keys visited for each that is visible. A window as wide as a tile has rows costs this much.
POOR = 2.0
_SCATTERING = {Op.MOD, Op.BITAND, Op.BITOR, Op.BITXOR}
_LIST_THEM = "list them in `keys`"


def advice(variant: Variant, cost: Survey | None = None) -> Iterator[SpecWarning]:
    if cost and cost.computed_pairs > POOR * cost.visible_pairs:
        lowered = lower(variant)
        if term := to_blame(variant, cost.sample, lowered.analysis.open_terms):
            why, span, remedy = _about(term, lowered, cost)
            yield SpecWarning(f"this term wastes the most: {why}", span, remedy)
    scope = Scope(builtins(variant))
    for node in walk(variant.score):
        if isinstance(node, Apply) and node.op is Op.SELECT and _hides_by_position(node, scope):
            message = "a key that `score` hides is still read and multiplied"
            yield SpecWarning(message, node.span, "move the condition into `mask`")


def _hides_by_position(choice: Apply, scope: Scope) -> bool:
    hides = any(isinstance(arm, Const) and arm.value == -math.inf for arm in choice.args[1:])
    return hides and "s" not in scope.builtins_of(choice.args[0])


def _about_table(read: Read, term: Expr, lowered: Program, scope: Scope) -> tuple[str, Span, str]:
    name, summarised = read.input.name, lowered.summarised
    moving = (x for x in walk(*read.indices) if isinstance(x, Apply) and scope.moves(x))
    has_stretches = read in summarised and not any(x.op in _SCATTERING for x in moving)
    if has_stretches or any(scans.step_for(x, scope, summarised) for x in walk(term)):
        why = f"a tile is skipped only if all its entries of `{name}` rule it out for all its rows"
        remedy = "order the tokens so that neighbours see the same keys;\n"
        return (
            why,
            read.span,
            remedy + f"if each sees a few blocks, {_LIST_THEM} with a `key_block`",
        )
    remedy = "index it by `k` or `k // 64`; or, if a row's keys form a run, pass its ends\n"
    why = f"`{name}` is read at an index that no tile can be skipped by"
    return why, read.span, remedy + "and write `start[t] <= k < stop[t]`"


def _about_scattering(
    node: Apply, term: Expr, lowered: Program, cost: Survey
) -> tuple[str, Span, str]:
    variant, runs = lowered.variant, cost.runs
    remedy = f"keep whole runs of keys, as `k // 128 % 4 == 0` does, or {_LIST_THEM}"
    if variant.is_indexer or variant.batch_invariant:
        kind = "an indexer" if variant.is_indexer else "a `batch_invariant` variant"
        return f"it scatters a row's keys, and {kind} gathers none", node.span, remedy
    if runs and runs.token:
        why = f"a tile reads runs of {RUN} keys, for every row of a box of queries"
        return why, node.span, "a tile of fewer rows wastes less"
    is_arm = any(isinstance(x, Apply) and x.op is Op.OR for x in walk(variant.mask))
    is_dilation = isinstance(term, Apply) and term.op is Op.EQ and node in term.args
    if is_arm and is_dilation and (period_of(node) or MOST_STRIDE + 1) <= MOST_STRIDE:
        why = "its keys are scattered, and one order of keys must serve the whole mask"
        apart = "give this side of the `or` a variant of its own, less the keys of the other side,"
        return why, node.span, f"{apart}\nand join the two with `merge_states`; or {_LIST_THEM}"
    return "it scatters a row's keys over tiles that it hides only in part", node.span, remedy


def _about(term: Expr, lowered: Program, cost: Survey) -> tuple[str, Span, str]:
    scope = Scope(builtins(lowered.variant))
    if set(lowered.analysis.open_terms).isdisjoint(walk(term)):
        tile = f"{cost.tile.rows} rows by {cost.tile.keys} keys"
        why = f"it is solved exactly, but leaves a row few of the keys that a tile of {tile} reads"
        return why, term.span, "a smaller tile wastes less"
    moving = [node for node in walk(term) if scope.moves(node)]
    for read in (node for node in moving if isinstance(node, Read)):
        return _about_table(read, term, lowered, scope)
    for node in (node for node in moving if isinstance(node, Apply) and node.op in _SCATTERING):
        return _about_scattering(node, term, lowered, cost)
    for part in moving:
        if sum(map(scope.moves, operands(part))) > 1:
            remedy = "gather `k` in one place, as in `2 * k < q` for `k < q - k`"
            return (
                "`k` is on both sides of this, so it is only bounded, not solved",
                part.span,
                remedy,
            )
    if any(node.type is Type.F32 for node in moving):
        remedy = "keep `k` an int, and do the rest on the other side, as in `k < q * 0.5`"
        return "arithmetic on `k` in floats is only bounded, not solved", term.span, remedy
    remedy = "compare `k`, `k // n` or `abs(q - k)` with something that does not read `k`"
    return "it is only bounded, not solved", term.span, remedy
