"""What a proof is about: the functions that narrow down one walk."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from attnc.codegen.ir.expressions import Along
from attnc.codegen.ir.statements import Function
from attnc.codegen.mask.blocks import BlockTest
from attnc.codegen.mask.runs import Runs
from attnc.codegen.mask.search import Search
from attnc.codegen.mask.summaries import Summary
from attnc.codegen.mask.walk import Walk
from attnc.codegen.program import Program
from attnc.dsl.ir import Variant


@dataclass(frozen=True)
class Stages:
    """As in `Program`. Along queries, the claims' "keys" are tokens, and their rows are keys."""

    variant: Variant
    along: Along
    visible: Function | None
    walk: Walk
    search: Search | None
    tile_test: Function | None
    runs: Runs | None
    summaries: tuple[Summary, ...]
    row_bits: Mapping[int, Function]
    row_intervals: Function | None = None
    block_test: BlockTest | None = None
    walks_one_interval: bool = False


def stages_of(lowered: Program) -> Stages:
    return Stages(**{each.name: getattr(lowered, each.name) for each in fields(Stages)})
