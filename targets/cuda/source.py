"""The text of a variant's source and header, and of the shared ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from attnc.codegen.ir import cpp_forms
from attnc.codegen.ir.capping import Cap, cap_of
from attnc.codegen.ir.statements import Function
from attnc.codegen.program import Program, lower
from attnc.codegen.render import render, tidy
from attnc.codegen.work import IndexWork, Work
from attnc.dsl.ir import E4M3_MAX, LEAST_MAGNITUDE, MLA_RECORD, DType, MlaRecord, Type, Variant
from attnc.targets.cuda import records
from attnc.targets.cuda.ampere import AmpereTiles
from attnc.targets.cuda.dialect import Functions, gather
from attnc.targets.cuda.hoisting import hoist
from attnc.targets.cuda.hopper import HopperTiles
from attnc.targets.cuda.index_schedule import IndexLimits, IndexTiles
from attnc.targets.cuda.schedule import Schedule, append_lanes
from attnc.targets.cuda.tiles import Limits, Tiles
from attnc.targets.cuda.wrapping import wrap

SHARED_NAME = "shared_ops"


@dataclass(frozen=True)
class _Common:
    types: Sequence[DType]
    tables: Sequence[Type]  # of the inputs that are read by index
    fast_tanh: bool
    unpacks_codes: bool  # whether fp8 is loaded in words
    pairs_codes: bool  # whether fp8 becomes `dtype` two codes at a time
    indexes: bool
    limits: Limits | IndexLimits
    element: Callable[[DType], str]


@dataclass(frozen=True)
class _SharedContext(_Common):
    name: str
    merge: records.Record
    slots: records.Record


@dataclass(frozen=True)
class _BlockContext(_Common):
    variant: Variant
    program: Program
    work: Work | IndexWork
    prefix: str
    caches: str
    converts: bool  # whether keys change type on their way to the tensor cores
    record: MlaRecord | None  # if a cached token is one
    append: records.Record
    append_lanes: int
    least_magnitude: float
    largest_code: float
    helpers: Sequence[str]
    definitions: Sequence[str]
    intervals: dict[str, int]  # how many are "may", "must" and, for one row, "seen"
    invoke: Callable[..., str]
    gather: Callable[..., str]
    number: Callable[[str, str], str]


@dataclass(frozen=True)
class _AttentionContext(_BlockContext):
    hopper: HopperTiles | None
    boxes: bool  # whether the copy engine brings the Hopper kernel's keys
    ampere: AmpereTiles | None
    plain: Tiles
    attention: records.Record
    cap: Cap | None
    mask_reads_head: bool
    blocks_read_head: bool  # whether the rows of one token differ to the block test
    teamed: bool  # whether the Hopper kernel gives short items to teams
    families: Sequence[Tiles]


@dataclass(frozen=True)
class _IndexerContext(_BlockContext):
    reads: Mapping[str, Function]  # by the parameter of the score that each gives
    type_of: Callable[[Function], str]
    tiles: IndexTiles
    index: records.Record
    scaled_keys: bool  # whether each key has its own scale


def _types(variant: Variant) -> tuple[DType, ...]:
    """A format that holds scales is e4m3 codes, and a record has bf16 channels too."""
    if not variant.kv_dtype.holds_scales:
        return variant.dtype, variant.kv_dtype
    rotary = (DType.BF16,) if variant.kv_dtype is DType.FP8_DS_MLA else ()
    return variant.dtype, DType.FP8_E4M3, *rotary


def _element(dtype: DType) -> str:
    if dtype.holds_scales:
        return str(DType.FP8_E4M3)
    return "float" if dtype is DType.F32 else str(dtype)


def _functions(program: Program, more: Iterable[Function]) -> list[Function]:
    """Those that the kernels call: a sparse row walks its list, and a tile test knows interiors."""
    variant, walk, work = program.variant, program.walk, program.work
    by_blocks = program.block_test
    tests = (
        [by_blocks.blocks, by_blocks.rest] if by_blocks else [program.tile_test or walk.interior]
    )
    dense = walk.steps, walk.tile_start, *tests
    candidates = (
        *(program.dot_scale, program.visible, program.score, program.sink),
        *(walk.bounds, walk.reached),
        *((program.listed_key,) if variant.keys else dense),
        *(work.rows, work.paged_capacity, work.candidates),
        *more,
        None if program.deals_tiles else work.share,
    )
    return [function for function in candidates if function is not None]


def _files(name: str, template: str, context: _Common) -> dict[str, str]:
    return {
        f"{name}.{suffix}": tidy(wrap(render("cuda", f"{template}.{suffix}.j2", context)))
        for suffix in ("cu", "h")
    }


def _block(
    program: Program,
    limits: Limits | IndexLimits,
    unpacks_codes: bool,
    more: Iterable[Function],
    on_host: Sequence[Function],
) -> _BlockContext:
    variant = program.variant
    printer = Functions(variant, program.operations["index" if variant.is_indexer else "attention"])
    functions = _functions(program, (*more, *on_host))
    definitions = list(printer.define(functions, on_host))
    ends = *program.walk.bounds.results, *getattr(program.row_intervals, "results", ())
    printed = "".join(definitions)
    return _BlockContext(
        types=_types(variant),
        tables=[table.type for function in functions for table in function.tables],
        fast_tanh="fast_tanh(" in printed,
        unpacks_codes=unpacks_codes,
        pairs_codes=False,
        indexes=variant.is_indexer,
        limits=limits,
        element=_element,
        variant=variant,
        program=program,
        work=program.work,
        prefix=records.prefix(variant),
        caches=records.caches(variant),
        converts=variant.kv_dtype is not variant.dtype,
        record=MLA_RECORD if variant.kv_dtype is DType.FP8_DS_MLA else None,
        append=records.of(variant, "append"),
        append_lanes=append_lanes(variant),
        least_magnitude=LEAST_MAGNITUDE,
        largest_code=E4M3_MAX,
        helpers=cpp_forms.helpers(printed, "__host__ DEVICE", "floor"),
        definitions=definitions,
        intervals={
            kind: sum(name.startswith(f"{kind}_lo") for name in ends)
            for kind in ("may", "must", "seen")
        },
        invoke=printer.invoke,
        gather=gather,
        number=printer.number,
    )


def variant_sources(variant: Variant, schedule: Schedule) -> dict[str, str]:
    program = lower(variant)
    tiled = bool(schedule.families)
    masks_quickly = program.walk.interior if variant.keys else program.row_intervals
    more = [masks_quickly] if tiled and masks_quickly else []
    work, teamed = program.work, any(each.team_keys for each in schedule.families)
    assert isinstance(work, Work)
    more += work.unpaged_capacity, work.survey, work.split_short, work.split_tall
    more += *([work.split_for_teams] * teamed), work.listing, work.tile_count, work.item
    unpacks_codes = variant.kv_dtype.holds_scales and tiled
    block = _block(program, Limits(), unpacks_codes, more, (work.layout, work.room))
    by_blocks = program.block_test
    block = replace(block, pairs_codes=tiled and variant.kv_dtype is DType.FP8_E4M3)
    masking = program.visible, program.walk.bounds, program.tile_test
    context = _AttentionContext(
        **vars(block),
        hopper=schedule.of(HopperTiles),
        boxes=schedule.box > 0,
        ampere=schedule.of(AmpereTiles),
        plain=schedule.plain,
        attention=records.of(variant, "attention"),
        cap=cap_of(program.score),
        mask_reads_head=any("h" in function.names for function in masking if function),
        blocks_read_head=bool(by_blocks and "h" in by_blocks.blocks.names and variant.group > 1),
        teamed=teamed,
        families=schedule.families or (schedule.plain,),
    )
    return _files(variant.name, "attention", context)


def indexer_sources(variant: Variant, tiles: IndexTiles) -> dict[str, str]:
    hoisted = hoist(lower(variant).score)
    program = replace(lower(variant), score=hoisted.score, block_test=None)
    unpacks_codes = variant.kv_dtype.bytes == 1 and tiles.stages > 0
    work = program.work
    assert isinstance(work, IndexWork)
    more = *hoisted.reads.values(), work.peak_keys, work.split_evenly
    on_host = work.paged_capacity, work.slices
    context = _IndexerContext(
        **vars(_block(program, IndexLimits(), unpacks_codes, more, on_host)),
        reads=hoisted.reads,
        type_of=lambda read: cpp_forms.TYPES[read.results["given"].type],
        tiles=tiles,
        index=records.of(variant, "index"),
        scaled_keys=variant.kv_dtype.holds_scales,
    )
    return _files(variant.name, "indexer", context)


def shared_sources() -> dict[str, str]:
    context = _SharedContext(
        types=records.MERGED_TYPES,
        tables=(),
        fast_tanh=False,
        unpacks_codes=False,
        pairs_codes=False,
        indexes=False,
        limits=Limits(),
        element=_element,
        name=SHARED_NAME,
        merge=records.MERGE,
        slots=records.SLOTS,
    )
    return _files(SHARED_NAME, "shared", context)
