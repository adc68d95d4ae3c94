"""The text of a variant's source and header, and of the shared ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from attnc.codegen import cpp_forms
from attnc.codegen.capping import Cap, cap_of
from attnc.codegen.lower import Lowered, lower
from attnc.codegen.render import render, tidy
from attnc.codegen.splitting import OWN_SPLITS, SAMPLED_ROWS, OwnSplits
from attnc.codegen.statements import Function
from attnc.dsl.ir import E4M3_MAX, LEAST_MAGNITUDE, MLA_RECORD, DType, MlaRecord, Type, Variant
from attnc.targets.cuda import records
from attnc.targets.cuda.ampere import AmpereTiles
from attnc.targets.cuda.dialect import Functions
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
    lowered: Lowered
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
    intervals: dict[str, int]  # how many are "may", and how many "must"
    sampled_rows: int
    invoke: Callable[..., str]


@dataclass(frozen=True)
class _AttentionContext(_BlockContext):
    hopper: HopperTiles | None
    boxes: bool  # whether the copy engine brings the Hopper kernel's keys
    ampere: AmpereTiles | None
    plain: Tiles
    attention: records.Record
    cap: Cap | None
    mask_reads_head: bool
    parts_heads: bool
    own_splits: OwnSplits


@dataclass(frozen=True)
class _IndexerContext(_BlockContext):
    reads: Mapping[str, Function]  # by the parameter of the score that each gives
    type_names: Mapping[Type, str]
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


def _functions(lowered: Lowered, reads: Iterable[Function]) -> list[Function]:
    """Those that the kernels call: a sparse row walks its list, and a tile test knows interiors."""
    variant, walk, splitting = lowered.variant, lowered.walk, lowered.splitting
    by_blocks = lowered.block_test
    tests = (
        [by_blocks.blocks, by_blocks.rest] if by_blocks else [lowered.tile_test or walk.interior]
    )
    dense = walk.steps, walk.tile_start, *tests
    candidates = (
        *(lowered.scale, lowered.visible, *reads, lowered.score, lowered.sink),
        *(walk.bounds, walk.reached),
        *((lowered.listed_key,) if variant.keys else dense),
        *(splitting.row_keys, None if variant.is_indexer else splitting.profile),
        splitting.split_count,
        None if lowered.deals_tiles else splitting.share,
    )
    return [function for function in candidates if function is not None]


def _files(name: str, template: str, context: _Common) -> dict[str, str]:
    return {
        f"{name}.{suffix}": tidy(wrap(render("cuda", f"{template}.{suffix}.j2", context)))
        for suffix in ("cu", "h")
    }


def _block(
    lowered: Lowered,
    limits: Limits | IndexLimits,
    unpacks_codes: bool,
    reads: Iterable[Function] = (),
) -> _BlockContext:
    variant = lowered.variant
    printer = Functions(variant)
    functions = _functions(lowered, reads)
    definitions = list(map(printer.define, functions))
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
        lowered=lowered,
        prefix=records.prefix(variant),
        caches=records.caches(variant),
        converts=variant.kv_dtype is not variant.dtype,
        record=MLA_RECORD if variant.kv_dtype is DType.FP8_DS_MLA else None,
        append=records.append(variant),
        append_lanes=append_lanes(variant),
        least_magnitude=LEAST_MAGNITUDE,
        largest_code=E4M3_MAX,
        helpers=cpp_forms.helpers(printed, "DEVICE", "floor"),
        definitions=definitions,
        intervals={
            kind: sum(name.startswith(f"{kind}_lo") for name in lowered.walk.bounds.results)
            for kind in ("may", "must")
        },
        sampled_rows=SAMPLED_ROWS,
        invoke=printer.invoke,
    )


def parts_heads(lowered: Lowered) -> bool:
    """Whether a long request's tiles each hold one query head, as heads skip different keys."""
    variant, skipping = lowered.variant, (lowered.splitting.row_keys, lowered.tile_test)
    return variant.group > 1 and not variant.keys and any("h" in fn.names for fn in skipping if fn)


def variant_sources(variant: Variant, schedule: Schedule) -> dict[str, str]:
    lowered = lower(variant)
    tiled = bool(schedule.families)
    masks_quickly = lowered.walk.interior if variant.keys else lowered.row_intervals
    more = [masks_quickly] if tiled and masks_quickly else []
    block = _block(lowered, Limits(), variant.kv_dtype.holds_scales and tiled, more)
    block = replace(block, pairs_codes=tiled and variant.kv_dtype is DType.FP8_E4M3)
    masking = lowered.visible, lowered.walk.bounds, lowered.tile_test
    context = _AttentionContext(
        **vars(block),
        hopper=schedule.of(HopperTiles),
        boxes=schedule.box > 0,
        ampere=schedule.of(AmpereTiles),
        plain=schedule.plain,
        attention=records.attention(variant),
        cap=cap_of(lowered.score),
        mask_reads_head=any("h" in function.names for function in masking if function),
        parts_heads=parts_heads(lowered),
        own_splits=OWN_SPLITS,
    )
    return _files(variant.name, "attention", context)


def indexer_sources(variant: Variant, tiles: IndexTiles) -> dict[str, str]:
    hoisted = hoist(lower(variant).score)
    lowered = replace(lower(variant), score=hoisted.score, block_test=None)
    unpacks_codes = variant.kv_dtype.bytes == 1 and tiles.stages > 0
    context = _IndexerContext(
        **vars(_block(lowered, IndexLimits(), unpacks_codes, hoisted.reads.values())),
        reads=hoisted.reads,
        type_names=cpp_forms.TYPES,
        tiles=tiles,
        index=records.index(variant),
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
