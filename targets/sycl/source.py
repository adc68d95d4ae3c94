"""The text of a variant's header and source, of the shared ones, and of the JIT's own files."""

import hashlib
import re
from typing import Any

from attnc.codegen import abi as table
from attnc.codegen.ir import cpp_forms
from attnc.codegen.ir.statements import Function
from attnc.codegen.mask.summaries import JOB_WORDS, MOST_JOBS
from attnc.codegen.program import Program, lower
from attnc.codegen.render import facts, render, tidy
from attnc.codegen.work import IndexWork
from attnc.dsl.ir import DType, Variant
from attnc.targets.sycl import abi, schedule
from attnc.targets.sycl.dialect import Functions, members

_ELEMENTS = {DType.BF16: "Bf16", DType.F16: "F16", DType.F32: "float", DType.FP8_E4M3: "Fp8"}
# What a cache that holds its own scales is made of, beside f32. Its strides count the first.
_PARTS = {DType.FP8_DS_MLA: (DType.FP8_E4M3, DType.BF16), DType.FP8_DS_INDEX: (DType.FP8_E4M3,)}
_MACHINE = (
    *("short_tokens", "tall_workers", "short_workers", "TALL_ROWS", "SHORT_ROWS", "TALL_KEYS"),
    *("TALL_WAVES", "SHORT_WAVES", "LEAST_KEYS"),
)


def _functions(program: Program) -> tuple[list[Function], list[Function]]:
    """The free ones and the spec's. A sparse row walks its list, and a test knows interiors."""
    walk, work, search, runs = program.walk, program.work, program.search, program.runs
    staged = program.staged
    scoring = staged.with_steady(staged.direct) if staged else filter(None, [program.score])
    called = [program.dot_scale, program.visible, *scoring, program.sink]
    called += [walk.bounds, walk.reached, program.listed_key]
    if program.variant.keys is None:
        called += [walk.steps, walk.tile_start]
        called += [program.tile_test or (None if search else walk.interior)]
    if search:
        called += [search.extremes, search.test, search.strided_test, runs and runs.first_key]
    called += [summary.leaf for summary in program.summaries]
    called += [work.rows, work.candidates, None if program.deals_tiles else work.share]
    if isinstance(work, IndexWork):
        free = [work.paged_capacity, work.slices]
        called += [work.peak_keys, work.split_evenly]
    else:
        free = [work.layout, work.room]
        called += [work.paged_capacity, work.unpaged_capacity, work.survey, work.split_short]
        called += [work.split_tall, work.listing, work.tile_count, work.item]
    free += [summary.jobs for summary in program.summaries]
    free += [runs.token] if runs and runs.token else []
    return free, list({each.name: each for each in called if each}.values())


def _files(name: str, source: str, /, **variables: Any) -> dict[str, str]:
    def text(template: str) -> str:
        rendered = render("sycl", template, name=name, **variables)
        return tidy(re.sub(r"(?m)^ +#pragma", "#pragma", rendered))

    return {f"{name}.h": text("header.h.j2"), f"{name}.cpp": text(source)}


def variant_sources(variant: Variant) -> dict[str, str]:
    program, interface = lower(variant), abi.interface(variant)
    free, of_spec = _functions(program)
    printer = Functions(variant, free)
    free_rules, definitions = (tuple(map(printer.define, each)) for each in (free, of_spec))
    printed = "".join((*free_rules, *definitions))
    stored = _PARTS.get(variant.kv_dtype, (variant.kv_dtype,))
    return _files(
        variant.name,
        "variant.cpp.j2",
        **facts(program),
        indexer=variant.is_indexer,
        digest=hashlib.sha256((variant.listing + "dense" * variant.dense).encode()).hexdigest()[
            :12
        ],
        numbers=(*table.NUMBERS, *(number for number in program.operation.numbers if number.input)),
        structs=interface.by_guard(variant.is_indexer),
        inputs=interface.inputs,
        dtypes=frozenset({variant.dtype, *stored}),
        data=_ELEMENTS[variant.dtype],
        stored=_ELEMENTS[stored[0]],
        schedules={body: schedule.tilings(variant, body) for body in schedule.bodies(variant)},
        steady=schedule.steady_terms(variant),
        local_bytes=schedule.LOCAL_BYTES,
        free_rules=free_rules,
        job_words=JOB_WORDS,
        most_jobs=MOST_JOBS,
        helpers=tuple(cpp_forms.helpers(printed, "inline", floor="__builtin_floor")),
        definitions=definitions,
        invoke=printer.invoke,
        call=printer.call,
        members=members,
        machine=_MACHINE,
        loaded=abi.loaded,
        types=cpp_forms.TYPES,
    )


def shared_sources() -> dict[str, str]:
    interface = {"structs": abi.OF_SHARED, "inputs": None, "dtypes": abi.MERGE_DTYPES}
    return _files("shared_ops", "shared.cpp.j2", variant=None, **interface)


def jit_source(file: str) -> str:
    """One of templates/sycl/jit, which take no variables."""
    return render("sycl", f"jit/{file}.j2")
