"""A `Program`: all that a target knows of a variant, as tables and functions of the IR."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from attnc.codegen import abi
from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import Scope, builtins, input_name
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.mask import intervals
from attnc.codegen.mask.blocks import BlockTest, block_test
from attnc.codegen.mask.walk import Walk, listed_key, row_intervals, tile_test, walk
from attnc.codegen.score import Staged, stage
from attnc.codegen.work import IndexWork, Work, index_work, work
from attnc.dsl.ir import Input, Variant


@dataclass(frozen=True)
class Program:
    variant: Variant
    operations: Mapping[str, abi.Operation]
    work: Work | IndexWork
    dot_scale: Function
    visible: Function | None  # None if every key is visible
    score: Function | None  # None if the logit is the scaled dot product
    sink: Function | None
    walk: Walk
    tile_test: Function | None
    # Whether a tile's may intervals can hold keys that closed-form terms hide from all of its rows.
    # Their slots may hold NaN, so an edge tile must then read only the keys that a row sees.
    has_gaps: bool
    # Whether some row of a tile sees each key that its walk reaches, so that no mask need be asked.
    reach_is_seen: bool
    listed_key: Function | None = None  # None unless `keys` lists blocks
    row_intervals: Function | None = None  # None unless they are exact, and all keys are walked
    block_test: BlockTest | None = None  # may take the place of `tile_test`
    staged: Staged | None = None  # may take the place of an attention block's `score`

    def inputs_of(self, *functions: Function | None) -> tuple[Input, ...]:
        """The inputs that these functions read, in the spec's order."""
        present = [fn for fn in functions if fn is not None]
        return tuple(
            input
            for input in self.variant.inputs
            if any(input in fn.tables or input_name(input) in fn.names for fn in present)
        )

    def one_head_from(self, rows: int) -> int:
        """From how many tokens a request's tiles of `rows` rows each hold one head; if 0, never."""
        return 2 * rows if isinstance(self.work, Work) and self.work.heads_apart else 0

    @property
    def operation(self) -> abi.Operation:
        """The one that reads the spec's fields."""
        return self.operations["index" if self.variant.is_indexer else "attention"]

    @property
    def deals_tiles(self) -> bool:
        """Whether splits take a list's tiles in turn, and not in runs by `work.share`.

        Holes that pad a list to the batch's longest then move no key to another split.
        """
        return self.variant.keys is not None and self.variant.batch_invariant

    @property
    def walks_one_interval(self) -> bool:
        """With no tile test, too. Such a walk's tiles may start anywhere."""
        return self.tile_test is None and self.walk.may_count == 1

    @property
    def plan_inputs(self) -> tuple[Input, ...]:
        return self.inputs_of(self.work.survey) if isinstance(self.work, Work) else ()


@lru_cache(maxsize=64)
def lower(variant: Variant) -> Program:
    scope = Scope(builtins(variant))
    keys, open_terms = intervals.solve(variant.mask, scope)
    mask, score = scope.lower(variant.mask), scope.lower(variant.score)
    sink = None if variant.sink is None else scope.lower(variant.sink)

    visible = function("visible", "The mask.", seen=mask)
    logit = function("score", "The logit, from the scaled dot product.", logit=score)
    test = None if variant.keys else tile_test(variant.mask, scope, open_terms)
    scale = b.mul(abi.parameter("k_scale"), scope.lower(variant.scale))
    has_gaps = keys.coarse or not all(part.gapless for part in keys.may)
    exact = row_intervals(keys)
    is_plain = score is scope.names["s"] or variant.is_indexer
    staged = None if is_plain else stage(variant, score, scope.names)
    apart = staged is not None and staged.needs_one_head
    return Program(
        variant=variant,
        operations=abi.operations(variant),
        work=index_work(variant, keys) if variant.is_indexer else work(variant, keys, test, apart),
        dot_scale=function("dot_scale", "Multiplies a product with a stored key.", scale=scale),
        visible=None if mask is b.TRUE else visible,
        score=None if score is scope.names["s"] else logit,
        sink=None if sink is None else function("sink", "A logit with no value.", sink=sink),
        walk=walk(keys, scope),
        tile_test=test,
        has_gaps=has_gaps,
        reach_is_seen=mask is b.TRUE or (exact is not None and not has_gaps),
        listed_key=listed_key(variant.key_block) if variant.key_block > 1 else None,
        row_intervals=None if variant.keys else exact,
        block_test=block_test(variant.mask, scope, open_terms) if test else None,
        staged=staged,
    )
