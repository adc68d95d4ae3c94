"""The text of a variant's backward pass, which is a module of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from attnc.codegen import abi
from attnc.codegen.backward import Use, lower_backward
from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Axis
from attnc.codegen.mask.summaries import JOB_ENTRIES, LEAF_ENTRIES, MOST_JOBS, Summary
from attnc.codegen.program import Program
from attnc.codegen.render import facts, render, tidy
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import DType, Input, Variant
from attnc.targets.pallas import dialect, schedule, source
from attnc.targets.pallas.dense import as_packed

# The summaries of both walks, by their table and axis.
_Summaries = Mapping[tuple[Input, int], Summary]


@dataclass(frozen=True)
class _Side:
    """What one kernel asks, to find the tiles that its block visits."""

    bounds: Function
    interior: Function | None  # None if `range_test` says as much
    extremes: Function | None
    range_test: Function | None
    tile_test: Function | None
    aliases: Mapping[str, str]  # where a call holds each summary that these read

    def __iter__(self) -> Iterator[Function]:
        tests = self.interior, self.extremes, self.range_test, self.tile_test
        return filter(None, (self.bounds, *tests))


def _side(program: Program, suffix: str, summaries: _Summaries) -> _Side:
    """The two programs number their summaries apart, and name their functions alike."""

    def named(function: Function) -> Function:
        return replace(function, name=function.name + suffix)

    walk, search = program.walk, program.search
    tests = (None, search.extremes, search.test) if search else (walk.interior, None, None)
    interior, extremes, range_test, tile_test = (
        x and named(x) for x in (*tests, program.tile_test)
    )
    aliases = {
        input_name(each.words): f'inputs["{summaries[each.table, each.axis].words.name}"]'
        for each in program.summaries
    }
    return _Side(named(walk.bounds), interior, extremes, range_test, tile_test, aliases)


def _require_plain(variant: Variant) -> None:
    if variant.is_indexer:
        raise TargetError(f"`{variant.name}` is an indexer, whose picks have no gradient")
    if variant.kv_dtype not in (DType.BF16, DType.F32):
        raise TargetError(
            f"`{variant.name}` has a cache of {variant.kv_dtype}, which has no backward pass; "
            "use the dense call, or set `kv_dtype` to bf16 or f32"
        )


def backward_source(variant: Variant) -> str:
    source.require_loadable(variant)
    _require_plain(variant)
    variant = as_packed(variant)
    lowered = lower_backward(variant)
    program, score, sink, scale = lowered.forward, lowered.score, lowered.sink, lowered.dot_scale
    # Listed keys are gathered by XLA, and need no walk.
    walked = {"": program, "_along_queries": lowered.along_queries} if not variant.keys else {}
    read = dict.fromkeys((x.table, x.axis) for each in walked.values() for x in each.summaries)
    summaries = {key: Summary.of(*key, str(number)) for number, key in enumerate(read)}
    sides = [_side(each, suffix, summaries) for suffix, each in walked.items()]

    slopes = [each for each in (score, sink, scale) if each]
    places = [use.place for each in slopes for use in each.uses if use.place]
    searches = [function for side in sides for function in side]
    work = program.work
    functions = [
        *filter(None, (program.visible, *(each.function for each in slopes), *places)),
        *(function for each in summaries.values() for function in (each.jobs, each.leaf)),
        *filter(None, (*searches, program.listed_key)),
        *(work.rows, work.unpaged_capacity, work.candidates),
    ]
    operation = program.operation
    tables = (each for each in operation if isinstance(each, abi.Tensor) and each.input)
    readable: list[abi.Number | abi.Tensor] = [*operation.numbers, *tables]
    made = [each.words for each in summaries.values()]
    printer = dialect.Functions(readable, made)
    definitions = "".join(map(printer.define, functions))
    in_kernel = program.inputs_of(program.visible, score.function if score else None, *searches)
    passed = [name for name in source.passed_names(operation) if name != "block_table"]

    def add_to(use: Use, terms: str) -> str:
        own = {name: name for name in "qkhgts"}
        place = f", {printer.fields(use.place, **own)}" if use.place else ""
        return f'_add_to(d_inputs, "{use.input.name}", {terms}{place})'

    uses = score.uses if score else ()
    text = render(
        "pallas",
        "backward/module.py.j2",
        **facts(program),
        score=score,
        sink=sink,
        scale=scale,
        sums_anew=lowered.sums_anew,
        # The score's reads whose terms a kernel sums along a row, and those that it cannot.
        by_row=[use for use in uses if Axis.KEY not in use.axes],
        by_pair=[use for use in uses if Axis.KEY in use.axes],
        placed_by={name for place in places for name in place.names},
        differentiable=tuple(input.name for input in lowered.inputs),
        sides=sides,
        summaries=list(summaries.values()),
        most_jobs=MOST_JOBS,
        leaves=JOB_ENTRIES // LEAF_ENTRIES,
        passed=passed,
        keywords=[name for name in passed if name not in (*source.POSITIONAL, "kv_starts")],
        readable=readable,
        kernel_inputs=sorted(input.name for input in (*in_kernel, *made)) if sides else [],
        schedule=schedule,
        block=schedule.backward_block(variant),
        functions=functions,
        helpers=source.exact_helpers(variant, definitions),
        scans="@_scan(" in definitions,
        define=printer.define,
        invoke=printer.invoke,
        on_item=printer.fields,
        add_to=add_to,
    )
    return tidy(text)
