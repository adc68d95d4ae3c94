"""The text of a variant's module, and of the shared one."""

import re
from collections.abc import Sequence
from dataclasses import replace

from attnc.codegen import abi
from attnc.codegen.ir.hoisting import steady_reads, with_parameters
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Axis, Prim
from attnc.codegen.mask.summaries import JOB_ENTRIES, LEAF_ENTRIES, MOST_JOBS
from attnc.codegen.program import Program, lower
from attnc.codegen.render import facts, render, tidy
from attnc.codegen.score import Line
from attnc.codegen.work.survey import is_tall
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import DType, Variant
from attnc.targets.base import TileShape
from attnc.targets.pallas import dialect, schedule
from attnc.targets.pallas.dense import as_packed
from attnc.targets.pallas.formats import Decoding
from attnc.targets.pallas.packing import (
    by_head,
    device_shape,
    packing,
    refuses_copies,
    remedy_for_copying,
)
from attnc.targets.pallas.runs import Gathering, gather

POSITIONAL = ("q", "k_cache", "v_cache", "cu_q_lens", "kv_lens", "block_table")


def _hoisted(whole: Function) -> tuple[Function | None, Function]:
    """A TPU gathers slowly: the reads that no key changes, and `whole` with them as parameters."""
    names = {read: f"read{n}" for n, read in enumerate(steady_reads(whole))}
    if not names:
        return None, whole
    rest = with_parameters(whole, names)
    summary = f"What `_{whole.name}` reads that is the same for every key."
    used = {name: read for read, name in names.items() if name in rest.names}
    return function(f"{whole.name}_reads", summary, **used), rest


def _tests(program: Program, runs: Gathering | None) -> list[Function]:
    """What the kernel asks in its search for keys. Empty if it walks all of the may intervals."""
    tests = [program.tile_test]
    if search := program.search:
        strided = search.strided_test if runs and runs.stride > 1 else None
        tests = [search.extremes, search.test, strided, *tests]
    return list(filter(None, tests))


def _has_interior(program: Program) -> bool:
    """Whether blocks inside a must interval go unmasked.

    Which do depends on the rows that share a tile, and so on the requests before theirs; and such a
    block is summed in another order. An indexer masks only its sums, which costs little. A search
    finds its own.
    """
    variant = program.variant
    if program.search or program.tile_test:
        return False
    return variant.keys is None and not variant.batch_invariant and not variant.is_indexer


def _line(program: Program) -> Line | None:
    """It pays where it spares a tile a gather, which visits every line of words that it touches."""
    if (staged := program.staged) is None or program.variant.keys:
        return None
    # Gathered keys may lie far from any anchor, and a line would then round their logits.
    if gather(program, packing(program.variant)):
        return None
    gathers = any(v.prim is Prim.LOAD and Axis.KEY in v.axes for v in staged.direct.values)
    return staged.line if gathers else None


def _scoring(program: Program) -> Sequence[Function | None]:
    if (staged := program.staged) is None:
        return [program.score]
    line = _line(program)
    return staged.with_steady(staged.direct, *(line.functions if line else ()))


def _functions(
    program: Program, score_reads: Function | None, runs: Gathering | None
) -> tuple[Function, ...]:
    """Those that the module calls: a sparse row walks its list."""
    walk, work, variant = program.walk, program.work, program.variant
    spec = program.dot_scale, program.visible, score_reads, *_scoring(program), program.sink
    keys = [walk.steps, walk.tile_start] if variant.keys is None else [program.listed_key]
    if tests := _tests(program, runs):
        summaries = (each for summary in program.summaries for each in (summary.jobs, summary.leaf))
        keys = [*summaries, *tests, *((runs.first_key, runs.token) if runs else ())]
    interior = walk.interior if _has_interior(program) else None
    unpaged = None if variant.is_indexer else work.unpaged_capacity
    rules = work.rows, is_tall(variant), work.paged_capacity, unpaged, work.candidates
    return tuple(filter(None, (*spec, walk.bounds, walk.reached, *keys, interior, *rules)))


def _planned_fields(program: Program) -> tuple[str, ...]:
    variant = program.variant
    own = "block", "r", "first_token", "q_len", "kv_len"
    flag: tuple[str, ...]
    flag = ("has_bad_page",) if variant.is_indexer else ("holds_sink",) if program.sink else ()
    kinds = ("may", "must") if _has_interior(program) else ("may",)
    keys = ("k_start", "k_stop") if program.search or program.tile_test else ()
    ends = (end for end in program.walk.bounds.results if end.startswith(kinds))
    return (*own, *flag, *keys, *ends)


def passed_names(operation: abi.Operation) -> list[str]:
    """Counts follow from shapes, results are returned, and the spec's inputs come as `**inputs`."""
    given = (each for each in operation if isinstance(each, abi.Number | abi.Tensor))
    return [x.name for x in given if not x.input and not getattr(x, "written", False)]


def exact_helpers(variant: Variant, definitions: str) -> frozenset[str]:
    # A scale is stored, so a quotient that is one bit out would show.
    stored = ["div"] if variant.formats else []
    return frozenset([*re.findall(r"\b_exact_(\w+)\(", definitions), *stored])


def lowered(variant: Variant) -> Program:
    """With boxes of queries that are shaped for a device's tallest tile."""
    return lower(variant, schedule.for_device(variant)[-1].tokens * variant.group)


def walked(variant: Variant, tile: TileShape) -> tuple[Program, TileShape]:
    """For `explain`. Where a step is gathered from aligned runs, a run stands for a tile."""
    program = lowered(variant)
    runs = gather(program, packing(variant))
    if runs is None or (program.runs and program.runs.stride == runs.stride):
        return program, tile
    return replace(program, runs=None), replace(tile, keys=runs.keys)


def require_loadable(variant: Variant) -> None:
    if DType.F16 in (variant.dtype, variant.kv_dtype, *(x.plain for x in variant.formats.values())):
        raise TargetError(
            f"`{variant.name}` uses f16, which a TPU cannot load; for the pallas target set "
            "`dtype` and `kv_dtype` to bf16 or f32"
        )


def variant_source(variant: Variant) -> str:
    require_loadable(variant)
    is_dense, variant = variant.dense, as_packed(variant)
    program, packed = lowered(variant), packing(variant)
    score_reads = None
    if variant.is_indexer and program.score is not None:
        score_reads, score = _hoisted(program.score)
        program = replace(program, score=score)
    runs = gather(program, packed)
    functions, tests = _functions(program, score_reads, runs), _tests(program, runs)
    decodings, indices = {}, ""
    if formats := program.formats:
        decodings = {each: Decoding(each) for each in formats.distinct if not variant.scales_sums}
        lines = [line.channels for each in decodings.values() for line in each.lines]
        functions += tuple(formats.functions(lines))
        indices = "".join(map(dialect.index_of, formats.accesses(lines)))
    operation, passed = program.operation, passed_names(program.operation)
    tables = (each for each in operation if isinstance(each, abi.Tensor) and each.input)
    readable: list[abi.Number | abi.Tensor] = [*operation.numbers, *tables]
    made = [summary.words for summary in program.summaries]
    printer = dialect.Functions(readable, made)
    definitions = "".join(map(printer.define, functions))
    in_kernel = [fn for fn in (program.visible, score_reads, program.score, program.sink) if fn]
    in_kernel += tests
    read = {input.name for input in (*program.inputs_of(*in_kernel), *made)}
    read |= {x.name for x in operation.numbers if any(x.value in fn.names for fn in in_kernel)}
    # One fetch serves every KV head, so their intervals are joined, and that can leave gaps.
    has_gaps = not program.reach_is_seen or "g" in program.walk.bounds.names
    walks_a_matrix = packed.matrix and variant.keys is None and not variant.is_indexer
    text = render(
        "pallas",
        "module.py.j2",
        **facts(program),
        is_dense=is_dense,
        passed=passed,
        keywords=[name for name in passed if name not in POSITIONAL],
        readable=readable,
        kernel_inputs=sorted(read),
        packing=packed,
        # Whether runs of slots are fetched from a matrix.
        dense_matrix=packed.matrix and (variant.keys is None or variant.key_block > 1),
        # Tiles of an unpaged matrix start at an aligned slot (`skewed`) or, where a request's place
        # must not order its sums, are moved into line once they are fetched (`realigned`).
        skewed=walks_a_matrix and not variant.batch_invariant,
        realigned=walks_a_matrix and variant.batch_invariant,
        by_head=by_head(variant),
        # Whether a line is converted to `dtype` as it is read.
        widened=variant.dtype is DType.F32 and variant.kv_dtype in (DType.BF16, DType.E4M3),
        device_shape=device_shape(variant),
        device_shapes={x: device_shape(variant, x) for x in variant.formats},
        refuses_copies=refuses_copies(variant),
        decodings=decodings,
        index_of=dialect.index_of,
        remedy_for_copying=remedy_for_copying(variant),
        schedule=schedule,
        functions=functions,
        is_tall=is_tall(variant),
        score_reads=score_reads,
        line=_line(program),
        helpers=exact_helpers(variant, definitions + indices),
        scans="@_scan(" in definitions,
        searches=bool(tests),
        searched_by={name for test in tests for name in test.names},
        gather=runs,
        most_jobs=MOST_JOBS,
        leaves=JOB_ENTRIES // LEAF_ENTRIES,
        planned_fields=_planned_fields(program),
        has_gaps=has_gaps,
        # Whether a bad page in reach may be one that no row sees.
        asks_mask=not variant.is_indexer and (has_gaps or variant.keys is not None),
        define=printer.define,
        invoke=printer.invoke,
        on_item=printer.fields,
    )
    return tidy(text)


def shared_source() -> str:
    return tidy(render("pallas", "shared.py.j2"))
