"""The text of a variant's source and header, and of the shared ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from attnc.codegen import cpp_forms
from attnc.codegen.lower import Lowered, lower
from attnc.codegen.render import render, tidy
from attnc.codegen.splitting import OWN_SPLITS, SAMPLED_ROWS, OwnSplits
from attnc.codegen.statements import Function
from attnc.dsl.ir import DType, Type, Variant
from attnc.targets.cuda import records
from attnc.targets.cuda.dialect import Functions
from attnc.targets.cuda.schedule import Limits, Schedule, Tiles

SHARED_NAME = "shared_ops"


@dataclass(frozen=True)
class _Common:
    types: Sequence[DType]
    tables: Sequence[Type]  # of the inputs that are read by index
    fast_tanh: bool
    limits: Limits
    element: Callable[[DType], str]


@dataclass(frozen=True)
class _SharedContext(_Common):
    name: str
    merge: records.Record
    slots: records.Record


@dataclass(frozen=True)
class _Context(_Common):
    variant: Variant
    lowered: Lowered
    prefix: str
    caches: str
    converts: bool  # whether keys change type on their way to shared memory
    hopper: Tiles | None
    ampere: Tiles | None
    plain: Tiles
    attention: records.Record
    append: records.Record
    helpers: Sequence[str]
    definitions: Sequence[str]
    intervals: dict[str, int]  # how many are "may", and how many "must"
    mask_reads_head: bool
    sampled_rows: int
    own_splits: OwnSplits
    invoke: Callable[..., str]


def _element(dtype: DType) -> str:
    return "float" if dtype is DType.F32 else str(dtype)


def _functions(lowered: Lowered) -> list[Function]:
    """Those that the kernels call: a sparse row walks its list, and a tile test knows interiors."""
    variant, walk, splitting = lowered.variant, lowered.walk, lowered.splitting
    dense = walk.steps, walk.tile_start, lowered.tile_test or walk.interior
    candidates = (
        *(lowered.scale, lowered.visible, lowered.score, lowered.sink, walk.bounds, walk.reached),
        *((lowered.listed_key,) if variant.keys else dense),
        *(splitting.row_keys, splitting.profile, splitting.split_count),
        None if variant.keys and variant.batch_invariant else splitting.share,
    )
    return [function for function in candidates if function is not None]


def _files(name: str, template: str, context: _Common) -> dict[str, str]:
    return {
        f"{name}.{suffix}": tidy(render("cuda", f"{template}.{suffix}.j2", context))
        for suffix in ("cu", "h")
    }


def variant_sources(variant: Variant, schedule: Schedule) -> dict[str, str]:
    lowered = lower(variant)
    printer = Functions(variant)
    functions = _functions(lowered)
    definitions = list(map(printer.define, functions))
    printed = "".join(definitions)
    masking = lowered.visible, lowered.walk.bounds, lowered.tile_test
    context = _Context(
        types=(variant.dtype, variant.kv_dtype),
        tables=[table.type for function in functions for table in function.tables],
        fast_tanh="fast_tanh(" in printed,
        limits=Limits(),
        element=_element,
        variant=variant,
        lowered=lowered,
        prefix=records.prefix(variant),
        caches=records.caches(variant),
        converts=variant.kv_dtype is not variant.dtype,
        hopper=schedule.hopper,
        ampere=schedule.ampere,
        plain=schedule.plain,
        attention=records.attention(variant),
        append=records.append(variant),
        helpers=cpp_forms.helpers(printed, "DEVICE", "floor"),
        definitions=definitions,
        intervals={
            kind: sum(name.startswith(f"{kind}_lo") for name in lowered.walk.bounds.results)
            for kind in ("may", "must")
        },
        mask_reads_head=any("h" in function.names for function in masking if function),
        sampled_rows=SAMPLED_ROWS,
        own_splits=OWN_SPLITS,
        invoke=printer.invoke,
    )
    return _files(variant.name, "attention", context)


def shared_sources() -> dict[str, str]:
    context = _SharedContext(
        records.MERGED_TYPES,
        (),
        False,
        Limits(),
        _element,
        SHARED_NAME,
        records.MERGE,
        records.SLOTS,
    )
    return _files(SHARED_NAME, "shared", context)
