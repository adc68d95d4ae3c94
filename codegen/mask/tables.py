"""Which of a mask's reads of tables are answered from a summary."""

from collections.abc import Mapping

from attnc.codegen.ir.expressions import Scope
from attnc.codegen.mask import scans
from attnc.codegen.mask.summaries import LEAF_ENTRIES, Summary
from attnc.dsl.ir import Builtin, Expr, Input, Read, walk

Summaries = Mapping[Expr, Summary]


def summarised(mask: Expr, scope: Scope) -> Summaries:
    """By the read. Those of one table along one axis share a summary."""
    made: dict[tuple[Input, int], Summary] = {}
    found: dict[Expr, Summary] = {}
    for read in walk(mask):
        if isinstance(read, Read) and (axis := _axis(read, scope)) is not None:
            fresh = Summary.of(read.input, axis, f"{len(made)}{scope.along.strip('k')}")
            found[read] = made.setdefault((read.input, axis), fresh)
    return found


def _axis(read: Read, scope: Scope) -> int | None:
    moving = [axis for axis, index in enumerate(read.indices) if scope.moves(index)]
    if len(moving) != 1:
        return None
    index, dim = read.indices[moving[0]], read.input.dims[moving[0]]
    # What another table gives is no stretch of this one, and a short table is soon scanned.
    if scans.looks_up(index, scope) or (isinstance(dim, int) and dim <= LEAF_ENTRIES):
        return None
    # A line that serves only some rows repays its summary only if it has an entry for every key.
    by_row = any(scope.reads_row(other) for other in read.indices if other is not index)
    return moving[0] if not by_row or isinstance(index, Builtin) else None
