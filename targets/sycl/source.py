"""The text of a variant's header and source, of the shared ones, and of the JIT's own files."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from attnc.codegen import cpp_forms
from attnc.codegen.lower import Lowered, lower
from attnc.codegen.render import render, tidy
from attnc.codegen.schedule import INDEX_SCRATCH_BYTES
from attnc.codegen.splitting import OWN_SPLITS, OwnSplits
from attnc.codegen.statements import Function
from attnc.dsl.ir import E4M3_MAX, LEAST_MAGNITUDE, MLA_RECORD, DType, MlaRecord, Variant
from attnc.targets.sycl import abi, schedule
from attnc.targets.sycl.dialect import Functions, members

SHARED_NAME = "shared_ops"

_ELEMENTS = {DType.BF16: "Bf16", DType.F16: "F16", DType.F32: "float", DType.FP8_E4M3: "Fp8"}
# What a cache that holds its own scales is made of, beside f32. Its strides count the first.
_PARTS = {DType.FP8_DS_MLA: (DType.FP8_E4M3, DType.BF16), DType.FP8_DS_INDEX: (DType.FP8_E4M3,)}


@dataclass(frozen=True)
class _SharedContext:
    name: str = SHARED_NAME
    structs: tuple[tuple[str, tuple[abi.Struct, ...]], ...] = tuple(abi.OF_SHARED.items())
    dtypes: tuple[str, ...] = abi.MERGE_DTYPES


@dataclass(frozen=True)
class _Context:
    name: str
    digest: str
    variant: Variant
    lowered: Lowered
    structs: tuple[tuple[str, tuple[abi.Struct, ...]], ...]
    inputs: abi.Struct | None
    dtypes: frozenset[str]
    data: str
    stored: str
    schedules: Mapping[str, tuple[schedule.Tiling, ...]]
    local_bytes: Mapping[schedule.Body, int]
    helpers: tuple[str, ...]
    definitions: tuple[str, ...]
    invoke: Callable[..., str]
    call: Callable[..., str]
    members: Callable[[str, Function], dict[str, str]] = members
    most_scratch: int = INDEX_SCRATCH_BYTES
    own_splits: OwnSplits = OWN_SPLITS
    record: MlaRecord = MLA_RECORD
    least_magnitude: float = LEAST_MAGNITUDE
    e4m3_max: float = E4M3_MAX


def _functions(lowered: Lowered) -> tuple[Function, ...]:
    """Those that the kernels call: a sparse row walks its list, and a tile test knows interiors."""
    walk, splitting = lowered.walk, lowered.splitting
    functions = [lowered.scale, lowered.visible, lowered.score, lowered.sink]
    functions += [walk.bounds, walk.reached, lowered.listed_key]
    if lowered.variant.keys is None:
        functions += [walk.steps, walk.tile_start, lowered.tile_test or walk.interior]
    split_count = None if lowered.variant.is_indexer else splitting.split_count
    functions += [splitting.row_keys, split_count, None if lowered.deals_tiles else splitting.share]
    return tuple(function for function in functions if function is not None)


def _files(name: str, template: str, context: object) -> dict[str, str]:
    def text(suffix: str) -> str:
        rendered = render("sycl", f"{template}.{suffix}.j2", context)
        return tidy(re.sub(r"(?m)^ +#pragma", "#pragma", rendered))

    return {f"{name}.{suffix}": text(suffix) for suffix in ("h", "cpp")}


def variant_sources(variant: Variant) -> dict[str, str]:
    lowered, printer = lower(variant), Functions(variant)
    definitions = tuple(map(printer.define, _functions(lowered)))
    stored = _PARTS.get(variant.kv_dtype, (variant.kv_dtype,))
    context = _Context(
        name=variant.name,
        digest=hashlib.sha256(variant.listing.encode()).hexdigest()[:12],
        variant=variant,
        lowered=lowered,
        structs=tuple((abi.OF_INDEXERS if variant.is_indexer else abi.OF_VARIANTS).items()),
        inputs=abi.inputs(variant),
        dtypes=frozenset({variant.dtype, *stored}),
        data=_ELEMENTS[variant.dtype],
        stored=_ELEMENTS[stored[0]],
        schedules={body: schedule.tilings(variant, body) for body in schedule.bodies(variant)},
        local_bytes=schedule.LOCAL_BYTES,
        helpers=tuple(cpp_forms.helpers("".join(definitions), "inline", floor="sycl::floor")),
        definitions=definitions,
        invoke=printer.invoke,
        call=printer.call,
    )
    return _files(variant.name, "indexer" if variant.is_indexer else "attention", context)


def shared_sources() -> dict[str, str]:
    return _files(SHARED_NAME, "shared", _SharedContext())


def jit_source(file: str) -> str:
    """One of templates/sycl/jit, which take no variables."""
    return render("sycl", f"jit/{file}.j2", _SharedContext())
