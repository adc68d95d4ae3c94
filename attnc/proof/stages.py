"""What a proof is about: the functions that narrow down one walk."""

from collections.abc import Mapping
from dataclasses import dataclass

from attnc.codegen.ir.expressions import Along, Scope, builtins
from attnc.codegen.ir.statements import Function
from attnc.codegen.mask import analyse
from attnc.codegen.mask.bits import row_bits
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


def along_keys(lowered: Program) -> Stages:
    names = Stages.__dataclass_fields__.keys() - {"along"}
    return Stages(along="k", **{name: getattr(lowered, name) for name in names})


def along_queries(lowered: Program) -> Stages:
    """The walk of a tile of keys through the tokens that see it."""
    variant = lowered.variant
    scope = Scope(builtins(variant, "q"), "q")
    found = analyse(variant.mask, scope, 1, variant.keys is not None, gathers=True)
    strides = {1, found.runs.stride if found.runs else 1}
    return Stages(
        variant,
        "q",
        lowered.visible,
        found.walk,
        found.search,
        found.tile_test,
        found.runs,
        tuple(dict.fromkeys(found.summaries.values())),
        {stride: row_bits(variant.mask, scope, found.summaries, stride) for stride in strides},
    )
