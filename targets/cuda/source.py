"""The text of a variant's source and header, and of the shared ones."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from attnc.codegen.ir import cpp_forms
from attnc.codegen.ir.build import TRUE
from attnc.codegen.ir.statements import Function
from attnc.codegen.mask.summaries import JOB_WORDS, MOST_JOBS
from attnc.codegen.program import Program, lower
from attnc.codegen.render import facts, render, tidy
from attnc.codegen.score.terms import hoist_reads
from attnc.codegen.work import IndexWork, Work
from attnc.dsl.ir import DType, Format, Variant
from attnc.targets.cuda import records
from attnc.targets.cuda.ampere import AmpereTiles
from attnc.targets.cuda.dialect import Functions, gather
from attnc.targets.cuda.formats import Shares
from attnc.targets.cuda.hopper import HopperTiles
from attnc.targets.cuda.index_schedule import IndexLimits, IndexTiles
from attnc.targets.cuda.prefixes import sharing_of
from attnc.targets.cuda.schedule import PLAIN, Schedule, append_lanes
from attnc.targets.cuda.tiles import Limits
from attnc.targets.cuda.wrapping import wrap


def _element(dtype: DType | Format) -> str:
    if isinstance(dtype, Format):
        return "unsigned char"
    return "float" if dtype is DType.F32 else str(dtype.stored_as)


def walking(program: Program) -> list[Function | None]:
    """What a walk calls to step through its tiles. A tile test knows interiors."""
    walk, by_blocks = program.walk, program.block_test
    tests: list[Function | None]
    tests = [by_blocks.blocks, by_blocks.rest] if by_blocks else [program.tile_test]
    if search := program.search:
        tests += search.extremes, search.test, search.strided_test if program.runs else None
    tests += (f for summary in program.summaries for f in (summary.jobs, summary.leaf))
    return [walk.steps, walk.tile_start, *(tests if any(tests) else [walk.interior])]


def _functions(program: Program, more: Iterable[Function]) -> list[Function]:
    """Those that the kernels call. A sparse row walks its list."""
    variant, walk, work = program.variant, program.walk, program.work
    candidates = (
        *(program.dot_scale, program.visible, program.score, program.sink),
        *(walk.bounds, walk.reached),
        *((program.listed_key,) if variant.keys else walking(program)),
        *(work.rows, work.paged_capacity, work.candidates),
        *more,
        None if program.deals_tiles else work.share,
    )
    return [function for function in candidates if function is not None]


def _scoring(program: Program) -> list[Function]:
    """The stages of a score, which the kernels for tensor cores call."""
    if (staged := program.staged) is None:
        return []
    found = staged.line.functions if staged.line else []
    if not (staged.line and staged.line.always):
        found += [staged.gather.term.function, staged.gather.parts] if staged.gather else []
        found += [term.function for term in staged.tables]
        found += [staged.direct] if program.variant.keys or staged.tables else []
        found += [] if program.variant.keys else [staged.ramped]
        found += [staged.tabled] if staged.tables else []
    return [*(term.function for term in staged.steady), *found]


def files(name: str, template: str, /, **variables: Any) -> dict[str, str]:
    def text(suffix: str) -> str:
        return render("cuda", f"{template}.{suffix}.j2", element=_element, **variables)

    return {f"{name}.{suffix}": tidy(wrap(text(suffix))) for suffix in ("cu", "h")}


def printed(
    program: Program,
    printer: Functions,
    functions: Sequence[Function],
    on_host: Sequence[Function],
    inline: str = "",
) -> dict[str, Any]:
    """What templates need to define these functions, and to call them. `inline` is other code
    that was printed, and may need helpers.
    """
    on_host = *on_host, *(summary.jobs for summary in program.summaries)
    definitions = list(printer.define(functions, on_host))
    text = "".join(definitions) + inline
    return {
        "reads_tables": any(function.tables for function in functions),
        "fast_tanh": "fast_tanh(" in text,
        "compares_float_rows": "greatest(" in text,
        "job_words": JOB_WORDS,
        "most_jobs": MOST_JOBS,
        "type_of": lambda each: cpp_forms.TYPES[each.type],
        "waves": [name for name in ("fast_turn", "exact_wave") if f"{name}(" in text],
        "helpers": cpp_forms.helpers(text, "__host__ DEVICE", "floor"),
        "definitions": definitions,
        "invoke": printer.invoke,
        "gather": gather,
        "number": printer.number,
    }


def _block_files(
    program: Program,
    more: Iterable[Function],
    on_host: Sequence[Function],
    shares: Shares | None,
    **variables: Any,
) -> dict[str, str]:
    variant, printer = program.variant, Functions(program.variant, program.operation)
    functions, indices = _functions(program, (*more, *on_host)), ""
    if shares and program.formats:
        functions += program.formats.functions(shares.read)
        indices = "".join(map(printer.index_of, program.formats.accesses(shares.read)))
    return files(
        variant.name,
        "indexer" if variant.is_indexer else "attention",
        **facts(program),
        **printed(program, printer, functions, on_host, indices),
        types=(variant.dtype, *(shares.types if shares else [variant.kv_dtype])),
        shares=shares,
        index_of=printer.index_of,
        qualifier="DEVICE",
        spec_space="spec::",
        skips=bool(program.search or program.tile_test),
        indexes=variant.is_indexer,
        prefix=records.prefix(variant),
        caches=records.caches(variant),
        # Whether keys change type on their way to the tensor cores.
        converts=variant.kv_dtype is not variant.dtype,
        args=records.of(variant, program.operation.name),
        append=records.of(variant, "append"),
        append_lanes=append_lanes(variant),
        **variables,
    )


def variant_sources(variant: Variant, schedule: Schedule) -> dict[str, str]:
    program, tiled = lower(variant), bool(schedule.families)
    work, teamed = program.work, any(each.team_keys for each in schedule.families)
    assert isinstance(work, Work)
    if not all(each.can_gather for each in schedule.families):
        program = replace(program, runs=None)
    runs, is_open = program.runs, bool(program.visible and not program.row_intervals)
    by_bits, has_gaps = (not variant.keys and x for x in (tiled and is_open, program.has_gaps))
    row_bits = program.row_bits[runs.stride if runs else 1] if by_bits or has_gaps else None
    masks_quickly = program.walk.interior if variant.keys else program.row_intervals
    more = [masks_quickly if tiled else None, row_bits, program.walk.common if has_gaps else None]
    more += (runs.token, runs.first_key) if runs else ()
    more += work.unpaged_capacity, work.survey, work.split_short, work.split_tall
    more += *([work.split_for_teams] * teamed), work.listing, work.tile_count, work.item
    more += _scoring(program) if tiled else ()
    sharing = sharing_of(variant, schedule.of(HopperTiles))
    more += sharing.functions if sharing else ()
    by_blocks = program.block_test
    shares = Shares(variant, tiled, teamed) if variant.formats else None
    return _block_files(
        program,
        filter(None, more),
        (work.layout, work.room, *([sharing.room] if sharing else [])),
        shares,
        limits=Limits(),
        pairs_codes=tiled and variant.kv_dtype is DType.E4M3,  # converted two at a time
        hopper=schedule.of(HopperTiles),
        ampere=schedule.of(AmpereTiles),
        plain=PLAIN,
        families=schedule.families or (PLAIN,),
        boxes=schedule.box > 0,  # the copy engine brings the Hopper kernel's keys
        teamed=teamed,  # and it gives short items to teams
        sharing=sharing,
        staged=program.staged,
        mask_reads_head=bool(program.visible and "h" in program.visible.names),
        boxed=runs and runs.token,
        row_bits=row_bits,
        masks_by_bits=by_bits,
        leaves_bits_open=by_bits and row_bits and row_bits.results["decided"] is not TRUE,
        blocks_read_head=bool(by_blocks and "h" in by_blocks.blocks.names and variant.group > 1),
    )


def indexer_sources(variant: Variant, tiles: IndexTiles) -> dict[str, str]:
    score, reads = hoist_reads(lower(variant).score)
    program = replace(lower(variant), score=score, block_test=None)
    work = program.work
    assert isinstance(work, IndexWork)
    return _block_files(
        program,
        (*reads.values(), work.peak_keys, work.split_evenly),
        (work.paged_capacity, work.slices),
        Shares(variant, False, False) if variant.formats else None,
        limits=IndexLimits(),
        pairs_codes=variant.kv_dtype.bytes == 1 and tiles.stages > 0,
        hopper=None,
        reads=reads,
        tiles=tiles,
        scaled_keys=variant.scales_sums,
    )


def shared_sources() -> dict[str, str]:
    unused = dict.fromkeys(("fast_tanh", "pairs_codes", "shares"), False)
    structs = {"merge": records.MERGE, "slots": records.SLOTS, "types": records.MERGED_TYPES}
    return files("shared_ops", "shared", limits=Limits(), **structs, **unused)
