"""The text of a variant's header and source, of the shared ones, and of the JIT's own files."""

import hashlib
import re
from typing import Any

from attnc.codegen import abi as table
from attnc.codegen.ir import cpp_forms
from attnc.codegen.ir.printer import print_value
from attnc.codegen.ir.statements import Function
from attnc.codegen.mask.summaries import JOB_WORDS, MOST_JOBS
from attnc.codegen.program import Program, lower
from attnc.codegen.render import facts, render, tidy
from attnc.codegen.work import IndexWork
from attnc.dsl.ir import DType, Variant
from attnc.targets.sycl import abi, schedule
from attnc.targets.sycl.dialect import DIALECT, Functions, members
from attnc.targets.sycl.formats import Staging

_ELEMENTS = {DType.BF16: "Bf16", DType.F16: "F16", DType.F32: "float", DType.E4M3: "Fp8"}
_MACHINE = (
    *("short_tokens", "tall_workers", "short_workers", "TALL_ROWS", "SHORT_ROWS", "TALL_KEYS"),
    *("TALL_WAVES", "SHORT_WAVES", "LEAST_KEYS"),
)


def walk_functions(program: Program) -> list[Function]:
    """A sparse row walks its list, and a test knows interiors."""
    walk, search, runs = program.walk, program.search, program.runs
    called = [walk.bounds, walk.reached, program.listed_key]
    if program.variant.keys is None:
        called += [walk.steps, walk.tile_start]
        called += [program.tile_test or (None if search else walk.interior)]
    if search:
        called += [search.extremes, search.test, search.strided_test]
        called += [runs.first_key] if runs else []
    return [each for each in called if each]


def _functions(program: Program) -> tuple[list[Function], list[Function]]:
    """The free ones and the spec's."""
    work, runs, staged = program.work, program.runs, program.staged
    scoring = staged.with_steady(staged.direct) if staged else filter(None, [program.score])
    called = [program.dot_scale, program.visible, *scoring, program.sink, *walk_functions(program)]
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


def files(name: str, source: str, header: str = "header.h.j2", /, **known: Any) -> dict[str, str]:
    def text(template: str) -> str:
        rendered = render("sycl", template, name=name, **known)
        return tidy(re.sub(r"(?m)^ +#pragma", "#pragma", rendered))

    return {f"{name}.h": text(header), f"{name}.cpp": text(source)}


def variables(program: Program, printer: Functions, printed: str) -> dict[str, Any]:
    """What the parts need in either pass. `printed` has the definitions of all functions."""
    variant = program.variant
    # An indexer reads scaled codes itself.
    coded = DType.E4M3 if variant.scales_sums else variant.dtype
    stored = variant.kv_dtype if isinstance(variant.kv_dtype, DType) else coded
    digest = hashlib.sha256((variant.listing + "dense" * variant.dense).encode())
    return facts(program) | {
        "indexer": variant.is_indexer,
        "digest": digest.hexdigest()[:12],
        "numbers": (*table.NUMBERS, *(each for each in program.operation.numbers if each.input)),
        "dtypes": frozenset({variant.dtype, stored}),
        "data": _ELEMENTS[variant.dtype],
        "stored": _ELEMENTS[stored],
        "local_bytes": schedule.LOCAL_BYTES,
        "job_words": JOB_WORDS,
        "most_jobs": MOST_JOBS,
        "helpers": tuple(cpp_forms.helpers(printed, "inline", floor="__builtin_floor")),
        "invoke": printer.invoke,
        "call": printer.call,
        "members": members,
        "from_inputs": lambda function: members(inputs=function.names),
        "shares_pieces": "piece" in program.work.share.names,
        "loaded": abi.loaded,
        "types": cpp_forms.TYPES,
    }


def variant_sources(variant: Variant) -> dict[str, str]:
    program, interface = lower(variant), abi.interface(variant)
    free, of_spec = _functions(program)
    staging, of_formats, indices = None, [], []
    if formats := program.formats:
        staging = Staging(formats, variant)
        of_formats = formats.functions(staging.read)
        indices = [print_value(each.index, DIALECT) for each in formats.accesses(staging.read)]
    printer = Functions(variant, [*free, *of_formats])
    printed = (tuple(map(printer.define, each)) for each in (free, of_spec, of_formats))
    free_rules, definitions, format_definitions = printed
    return files(
        variant.name,
        "variant.cpp.j2",
        **variables(
            program, printer, "".join((*free_rules, *definitions, *format_definitions, *indices))
        ),
        staging=staging,
        format_definitions=format_definitions,
        index_of=lambda access: print_value(access.index, DIALECT),
        qualifier="inline",
        spec_space="",
        structs=interface.by_guard(variant.is_indexer),
        inputs=interface.inputs,
        schedules={body: schedule.tilings(variant, body) for body in schedule.bodies(variant)},
        steady=schedule.steady_terms(variant),
        free_rules=free_rules,
        definitions=definitions,
        machine=_MACHINE,
    )


def shared_sources() -> dict[str, str]:
    interface = {"structs": abi.OF_SHARED, "inputs": None, "dtypes": abi.MERGE_DTYPES}
    return files("shared_ops", "shared.cpp.j2", variant=None, **interface)


def jit_source(file: str) -> str:
    """One of templates/sycl/jit, which take no variables."""
    return render("sycl", f"jit/{file}.j2")
