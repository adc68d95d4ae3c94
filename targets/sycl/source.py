"""The text of a variant's header and source, of the shared ones, and of the JIT's own files."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from attnc.codegen import abi as table
from attnc.codegen.ir import cpp_forms
from attnc.codegen.ir.statements import Function
from attnc.codegen.program import Program, lower
from attnc.codegen.render import render, tidy
from attnc.codegen.work import IndexWork, Work
from attnc.dsl.ir import E4M3_MAX, LEAST_MAGNITUDE, MLA_RECORD, DType, MlaRecord, Type, Variant
from attnc.targets.sycl import abi, schedule
from attnc.targets.sycl.dialect import Functions, members

SHARED_NAME = "shared_ops"

_ELEMENTS = {DType.BF16: "Bf16", DType.F16: "F16", DType.F32: "float", DType.FP8_E4M3: "Fp8"}
# What a cache that holds its own scales is made of, beside f32. Its strides count the first.
_PARTS = {DType.FP8_DS_MLA: (DType.FP8_E4M3, DType.BF16), DType.FP8_DS_INDEX: (DType.FP8_E4M3,)}
_MACHINE = (
    *("short_tokens", "tall_workers", "short_workers", "TALL_ROWS", "SHORT_ROWS", "TALL_KEYS"),
    *("TALL_WAVES", "SHORT_WAVES", "LEAST_KEYS"),
)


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
    program: Program
    work: Work | IndexWork
    operation: table.Operation  # attention, or index
    numbers: tuple[table.Number, ...]  # of every call, and then the inputs
    structs: tuple[tuple[str, tuple[abi.Struct, ...]], ...]
    inputs: abi.Struct | None
    dtypes: frozenset[str]
    data: str
    stored: str
    schedules: Mapping[str, tuple[schedule.Tiling, ...]]
    local_bytes: Mapping[schedule.Body, int]
    host_rules: tuple[str, ...]
    helpers: tuple[str, ...]
    definitions: tuple[str, ...]
    invoke: Callable[..., str]
    call: Callable[..., str]
    members: Callable[..., dict[str, str]] = members
    machine: tuple[str, ...] = _MACHINE
    loaded: Callable[[table.Number, str], str] = abi.loaded
    types: Callable[[Type], str] = cpp_forms.TYPES.__getitem__
    record: MlaRecord = MLA_RECORD
    least_magnitude: float = LEAST_MAGNITUDE
    e4m3_max: float = E4M3_MAX


def _functions(program: Program) -> tuple[list[Function], list[Function]]:
    """The host's and the kernels'. A sparse row walks its list, and a tile test knows interiors."""
    walk, work = program.walk, program.work
    called = [program.dot_scale, program.visible, program.score, program.sink]
    called += [walk.bounds, walk.reached, program.listed_key]
    if program.variant.keys is None:
        called += [walk.steps, walk.tile_start, program.tile_test or walk.interior]
    called += [work.rows, work.candidates, None if program.deals_tiles else work.share]
    if isinstance(work, IndexWork):
        on_host = [work.paged_capacity, work.slices]
        called += [work.peak_keys, work.split_evenly]
    else:
        on_host = [work.layout, work.room]
        called += [work.paged_capacity, work.unpaged_capacity, work.survey, work.split_short]
        called += [work.split_tall, work.listing, work.tile_count, work.item]
    return on_host, list({each.name: each for each in called if each}.values())


def _files(name: str, template: str, context: object) -> dict[str, str]:
    def text(suffix: str) -> str:
        rendered = render("sycl", f"{template}.{suffix}.j2", **vars(context))
        return tidy(re.sub(r"(?m)^ +#pragma", "#pragma", rendered))

    return {f"{name}.{suffix}": text(suffix) for suffix in ("h", "cpp")}


def variant_sources(variant: Variant) -> dict[str, str]:
    program, interface = lower(variant), abi.interface(variant)
    on_host, on_device = _functions(program)
    printer = Functions(variant, on_host)
    host_rules, definitions = (tuple(map(printer.define, each)) for each in (on_host, on_device))
    printed = "".join((*host_rules, *definitions))
    operation = program.operations["index" if variant.is_indexer else "attention"]
    stored = _PARTS.get(variant.kv_dtype, (variant.kv_dtype,))
    context = _Context(
        name=variant.name,
        digest=hashlib.sha256(variant.listing.encode()).hexdigest()[:12],
        variant=variant,
        program=program,
        work=program.work,
        operation=operation,
        numbers=(*table.NUMBERS, *(number for number in operation.numbers if number.input)),
        structs=tuple(interface.by_guard(variant.is_indexer).items()),
        inputs=interface.inputs,
        dtypes=frozenset({variant.dtype, *stored}),
        data=_ELEMENTS[variant.dtype],
        stored=_ELEMENTS[stored[0]],
        schedules={body: schedule.tilings(variant, body) for body in schedule.bodies(variant)},
        local_bytes=schedule.LOCAL_BYTES,
        host_rules=host_rules,
        helpers=tuple(cpp_forms.helpers(printed, "inline", floor="__builtin_floor")),
        definitions=definitions,
        invoke=printer.invoke,
        call=printer.call,
    )
    return _files(variant.name, "indexer" if variant.is_indexer else "attention", context)


def shared_sources() -> dict[str, str]:
    return _files(SHARED_NAME, "shared", _SharedContext())


def jit_source(file: str) -> str:
    """One of templates/sycl/jit, which take no variables."""
    return render("sycl", f"jit/{file}.j2", **vars(_SharedContext()))
