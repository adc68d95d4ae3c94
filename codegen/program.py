"""A `Program`: all that a target knows of a variant, as tables and functions of the IR."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from attnc.codegen import abi
from attnc.codegen.cache import Formats, formats_of
from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import Along, Scope, builtins, input_name
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.mask import TILE_ROWS, Analysis, analyse
from attnc.codegen.mask.bits import row_bits
from attnc.codegen.mask.blocks import BlockTest, block_test
from attnc.codegen.mask.runs import Runs
from attnc.codegen.mask.search import Search
from attnc.codegen.mask.summaries import Summary
from attnc.codegen.mask.tables import Summaries
from attnc.codegen.mask.walk import Walk, listed_key, row_intervals
from attnc.codegen.score import Staged, stage
from attnc.codegen.work import IndexWork, Work, index_work, work
from attnc.dsl.ir import Const, Input, Type, Variant


@dataclass(frozen=True)
class Program:
    along: Along
    variant: Variant
    operations: Mapping[str, abi.Operation]
    analysis: Analysis
    dot_scale: Function
    visible: Function | None  # None if every key is visible
    score: Function | None  # None if the logit is the scaled dot product
    sink: Function | None
    walk: Walk
    search: Search | None
    tile_test: Function | None
    runs: Runs | None
    summarised: Summaries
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

    @cached_property
    def work(self) -> Work | IndexWork:
        variant, found = self.variant, self.analysis
        if variant.is_indexer:
            return index_work(variant, found.keys)
        return work(variant, found, apart=bool(self.staged and self.staged.needs_one_head))

    @property
    def formats(self) -> Formats | None:
        """None if the caches hold elements of one DType."""
        return formats_of(self.variant) if self.variant.formats else None

    @cached_property
    def summaries(self) -> tuple[Summary, ...]:
        """Those that a call must make, for the search and the tile test to read."""
        tests = self.search and self.search.test, self.tile_test
        read = {table for test in tests if test for table in test.tables}
        return tuple(each for each in dict.fromkeys(self.summarised.values()) if each.words in read)

    @cached_property
    def row_bits(self) -> dict[int, Function]:
        """By the stride of a run."""
        made = {read: each for read, each in self.summarised.items() if each in self.summaries}
        mask, scope = self.variant.mask, Scope(builtins(self.variant, self.along), self.along)
        strides = 1, self.runs.stride if self.runs else 1
        return {stride: row_bits(mask, scope, made, stride) for stride in dict.fromkeys(strides)}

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
        """And skips none of it. Such a walk's tiles may start anywhere."""
        return not (self.search or self.tile_test) and self.walk.may_count == 1

    @property
    def plan_inputs(self) -> tuple[Input, ...]:
        return self.inputs_of(self.work.survey) if isinstance(self.work, Work) else ()


@lru_cache(maxsize=64)
def lower(variant: Variant, rows: int = TILE_ROWS, along: Along = "k") -> Program:
    """Along queries, its functions' "keys" are tokens and its rows keys; `work` does not apply."""
    scope = Scope(builtins(variant, along), along)
    # An indexer's sums lie by position, and which keys share a tile changes a row's bits.
    gathers = not (variant.is_indexer or variant.batch_invariant)
    group = variant.group if along == "k" else 1
    mask, score = scope.lower(variant.mask), scope.lower(variant.score)
    # Ranges can settle a mask whose terms do not. With no `visible`, there must be no search.
    written = Const(Type.BOOL, variant.mask.span, True, True) if mask is b.TRUE else variant.mask
    found = analyse(written, scope, group, variant.keys is not None, gathers, rows)
    keys, test = found.keys, found.tile_test
    sink = None if variant.sink is None else scope.lower(variant.sink)

    visible = function("visible", "The mask.", seen=mask)
    logit = function("score", "The logit, from the scaled dot product.", logit=score)
    scale = b.mul(abi.parameter("k_scale"), scope.lower(variant.scale))
    # The rows of a box are not consecutive.
    is_boxed = bool(found.runs and found.runs.token)
    joined = (part.fixed_ends > 0 if is_boxed else part.gapless for part in keys.may)
    has_gaps = keys.coarse or not all(joined)
    exact = row_intervals(keys)
    is_plain = score is scope.names["s"] or variant.is_indexer or along == "q"
    staged = None if is_plain else stage(variant, score, scope.names)
    by_blocks = None
    if test and along == "k":
        by_blocks = block_test(variant.mask, scope, found.open_terms, found.summaries)
    return Program(
        along=along,
        variant=variant,
        operations=abi.operations(variant),
        analysis=found,
        dot_scale=function("dot_scale", "Multiplies a product with a stored key.", scale=scale),
        visible=None if mask is b.TRUE else visible,
        score=None if score is scope.names["s"] else logit,
        sink=None if sink is None else function("sink", "A logit with no value.", sink=sink),
        walk=found.walk,
        search=found.search,
        tile_test=test,
        runs=found.runs,
        summarised=found.summaries,
        has_gaps=has_gaps,
        reach_is_seen=mask is b.TRUE or (exact is not None and not has_gaps),
        listed_key=listed_key(variant.key_block) if variant.key_block > 1 else None,
        row_intervals=None if variant.keys else exact,
        block_test=by_blocks,
        staged=staged,
    )
