"""The text of a variant's module, and of the shared one."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from attnc.codegen import abi
from attnc.codegen.ir.statements import Function
from attnc.codegen.program import Program, lower
from attnc.codegen.render import render, tidy
from attnc.codegen.work.survey import is_tall
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import E4M3_MAX, LEAST_MAGNITUDE, MLA_RECORD, DType, MlaRecord, Variant
from attnc.targets.pallas import dialect, schedule
from attnc.targets.pallas.hoisting import hoisted
from attnc.targets.pallas.packing import Packing, by_head, device_shape, packing, remedy_for_copying

SHARED_MODULE = "shared_ops"

_POSITIONAL = ("q", "k_cache", "v_cache", "cu_q_lens", "kv_lens", "block_table")
_ELEMENTS = {
    DType.BF16: "jnp.bfloat16",
    DType.F32: "jnp.float32",
    DType.FP8_E4M3: "jnp.float8_e4m3fn",
    DType.FP8_DS_MLA: "jnp.uint8",
    DType.FP8_DS_INDEX: "jnp.uint8",
}


@dataclass(frozen=True)
class _SharedContext:
    """The shared module depends on nothing."""


@dataclass(frozen=True)
class _Context:
    variant: Variant
    program: Program
    operation: abi.Operation
    passed: tuple[str, ...]  # its arguments that the entry point names
    keywords: tuple[str, ...]  # those of them that may be left out
    readable: tuple[abi.Number | abi.Tensor, ...]  # by the statement IR
    kernel_inputs: tuple[str, ...]  # those of them that the kernel reads
    packing: Packing
    dense_matrix: bool  # whether runs of slots are fetched from a matrix
    # Tiles of an unpaged matrix start at an aligned slot (`skewed`) or, where a request's place
    # must not order its sums, are moved into line once they are fetched (`realigned`).
    skewed: bool
    realigned: bool
    by_head: bool
    record: MlaRecord | None
    e4m3_max: float
    least_magnitude: float
    widened: bool  # whether a line is converted to `dtype` as it is read
    device_shape: tuple[int, ...]
    remedy_for_copying: str
    dtype: str
    kv_dtype: str
    device_tilings: tuple[schedule.Tiling, ...]
    interpreter_tilings: tuple[schedule.Tiling, ...]
    vmem_bytes: int
    functions: tuple[Function, ...]
    is_tall: Function
    score_reads: Function | None  # an indexer's, whose results `program.score` takes
    helpers: frozenset[str]  # those of parts/exact.j2 that the module calls
    planned_fields: tuple[str, ...]  # of a work item
    may_count: int
    must_count: int
    has_gaps: bool  # whether an item may reach a key that none of its rows sees
    asks_mask: bool  # whether a bad page in reach may be one that no row sees
    results: Callable[[Function], tuple[str, ...]]
    define: Callable[[Function], str]
    invoke: Callable[..., str]
    on_item: Callable[..., str]


def _has_interior(variant: Variant) -> bool:
    """Whether blocks inside a must interval go unmasked.

    Which do depends on the rows that share a tile, and so on the requests before theirs; and such a
    block is summed in another order. An indexer masks only its sums, which costs little.
    """
    return variant.keys is None and not variant.batch_invariant and not variant.is_indexer


def _functions(program: Program, score_reads: Function | None) -> tuple[Function, ...]:
    """Those that the module calls: a sparse row walks its list."""
    walk, work, variant = program.walk, program.work, program.variant
    spec = program.dot_scale, program.visible, score_reads, program.score, program.sink
    keys = (walk.steps, walk.tile_start) if variant.keys is None else (program.listed_key,)
    interior = walk.interior if _has_interior(variant) else None
    unpaged = None if variant.is_indexer else work.unpaged_capacity
    rules = work.rows, is_tall(variant), work.paged_capacity, unpaged, work.candidates
    return tuple(filter(None, (*spec, walk.bounds, walk.reached, *keys, interior, *rules)))


def _planned_fields(program: Program) -> tuple[str, ...]:
    variant = program.variant
    own = "block", "r", "first_token", "q_len", "kv_len"
    flag = ("has_bad_page",) if variant.is_indexer else ("holds_sink",) if program.sink else ()
    kinds = ("may", "must") if _has_interior(variant) else ("may",)
    return (*own, *flag, *(end for end in program.walk.bounds.results if end.startswith(kinds)))


def readable(operation: abi.Operation) -> tuple[abi.Number | abi.Tensor, ...]:
    """Its numbers, and the spec's tables."""
    tables = (each for each in operation if isinstance(each, abi.Tensor) and each.input)
    return *operation.numbers, *tables


def _passed(operation: abi.Operation) -> list[abi.Number | abi.Tensor]:
    """Counts follow from shapes, results are returned, and the spec's inputs come as `**inputs`."""
    given = (each for each in operation if isinstance(each, abi.Number | abi.Tensor))
    return [x for x in given if not x.input and not (isinstance(x, abi.Tensor) and x.written)]


def _helpers(variant: Variant, definitions: str) -> frozenset[str]:
    # A scale is stored, so a quotient that is one bit out would show.
    stored = ["div"] if variant.kv_dtype.holds_scales else []
    return frozenset([*re.findall(r"\b_exact_(\w+)\(", definitions), *stored])


def variant_source(variant: Variant) -> str:
    if DType.F16 in (variant.dtype, variant.kv_dtype):
        raise TargetError(
            f"`{variant.name}` uses f16, which a TPU cannot load; for the pallas target set "
            "`dtype` and `kv_dtype` to bf16 or f32"
        )
    program, packed = lower(variant), packing(variant)
    score_reads = None
    if variant.is_indexer and program.score is not None:
        score_reads, score = hoisted(program.score)
        program = replace(program, score=score)
    functions, fields = _functions(program, score_reads), _planned_fields(program)
    operation = program.operations["index" if variant.is_indexer else "attention"]
    passed, printer = _passed(operation), dialect.Functions(readable(operation))
    bounds = program.walk.bounds
    in_kernel = [fn for fn in (program.visible, score_reads, program.score, program.sink) if fn]
    read = {input.name for input in program.inputs_of(*in_kernel)}
    read |= {x.name for x in operation.numbers if any(x.value in fn.names for fn in in_kernel)}
    # One fetch serves every KV head, so their intervals are joined, and that can leave gaps.
    has_gaps = not program.reach_is_seen or "g" in bounds.names
    walks_a_matrix = packed.matrix and variant.keys is None and not variant.is_indexer
    context = _Context(
        variant=variant,
        program=program,
        operation=operation,
        passed=tuple(each.name for each in passed),
        keywords=tuple(each.name for each in passed if each.name not in _POSITIONAL),
        readable=readable(operation),
        kernel_inputs=tuple(sorted(read)),
        packing=packed,
        dense_matrix=packed.matrix and (variant.keys is None or variant.key_block > 1),
        skewed=walks_a_matrix and not variant.batch_invariant,
        realigned=walks_a_matrix and variant.batch_invariant,
        by_head=by_head(variant),
        record=MLA_RECORD if variant.kv_dtype is DType.FP8_DS_MLA else None,
        e4m3_max=E4M3_MAX,
        least_magnitude=LEAST_MAGNITUDE,
        widened=variant.dtype is DType.F32 and variant.kv_dtype in (DType.BF16, DType.FP8_E4M3),
        device_shape=device_shape(variant),
        remedy_for_copying=remedy_for_copying(variant),
        dtype=_ELEMENTS[variant.dtype],
        kv_dtype=_ELEMENTS[variant.kv_dtype],
        device_tilings=schedule.for_device(variant),
        interpreter_tilings=schedule.for_interpreter(variant),
        vmem_bytes=schedule.VMEM_BYTES,
        functions=functions,
        is_tall=is_tall(variant),
        score_reads=score_reads,
        helpers=_helpers(variant, "".join(map(printer.define, functions))),
        planned_fields=fields,
        may_count=sum(name.startswith("may_lo") for name in bounds.results),
        must_count=sum(name.startswith("must_lo") for name in fields),
        has_gaps=has_gaps,
        asks_mask=not variant.is_indexer and (has_gaps or variant.keys is not None),
        results=lambda function: tuple(function.results),
        define=printer.define,
        invoke=printer.invoke,
        on_item=printer.fields,
    )
    return tidy(render("pallas", "module.py.j2", **vars(context)))


def shared_source() -> str:
    return tidy(render("pallas", "shared.py.j2", **vars(_SharedContext())))
