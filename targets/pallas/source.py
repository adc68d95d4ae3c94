"""The text of a variant's module, and of the shared one."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from attnc.codegen.lower import Lowered, lower
from attnc.codegen.render import render, tidy
from attnc.codegen.statements import Function
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import DType, Input, Variant
from attnc.targets.pallas import dialect, schedule
from attnc.targets.pallas.packing import Packing, packing, remedy_for_copying

SHARED_MODULE = "shared_ops"

_ELEMENTS = {
    DType.BF16: "jnp.bfloat16",
    DType.F32: "jnp.float32",
    DType.FP8_E4M3: "jnp.float8_e4m3fn",
}


@dataclass(frozen=True)
class _SharedContext:
    """The shared module depends on nothing."""


@dataclass(frozen=True)
class _Context:
    variant: Variant
    lowered: Lowered
    packing: Packing
    dense_matrix: bool  # whether runs of slots are fetched from a matrix
    remedy_for_copying: str
    dtype: str
    kv_dtype: str
    device_tilings: tuple[schedule.Tiling, ...]
    interpreter_tilings: tuple[schedule.Tiling, ...]
    vmem_bytes: int
    functions: tuple[Function, ...]
    helpers: frozenset[str]  # those of parts/exact.j2 that `functions` call
    planned_fields: tuple[str, ...]  # of a work item
    may_count: int
    must_count: int
    has_gaps: bool
    row_names: frozenset[str]  # the built-in names that the mask, the score and the sink read
    plan_inputs: tuple[Input, ...]
    kernel_inputs: tuple[Input, ...]
    define: Callable[[Function], str]
    invoke: Callable[..., str]
    on_item: Callable[..., str]


def plan_inputs(lowered: Lowered) -> tuple[Input, ...]:
    return lowered.inputs_of(lowered.walk.bounds)


def _functions(lowered: Lowered) -> tuple[Function, ...]:
    """Those that the module calls: a sparse row walks its list."""
    walk = lowered.walk
    dense = (walk.steps, walk.tile_start, walk.interior) if lowered.variant.keys is None else ()
    spec = lowered.scale, lowered.visible, lowered.score, lowered.sink
    return tuple(fn for fn in (*spec, walk.bounds, walk.reached, *dense) if fn is not None)


def _planned_fields(lowered: Lowered) -> tuple[str, ...]:
    own = "block", "r", "first_token", "q_len", "kv_len", "holds_sink"
    dense = lowered.variant.keys is None
    return (*own, *(end for end in lowered.walk.bounds.results if dense or end.startswith("may")))


def variant_source(variant: Variant) -> str:
    if DType.F16 in (variant.dtype, variant.kv_dtype):
        raise TargetError(
            f"`{variant.name}` uses f16, which a TPU cannot load; for the pallas target set "
            "`dtype` and `kv_dtype` to bf16 or f32"
        )
    lowered, packed = lower(variant), packing(variant)
    functions = _functions(lowered)
    printer = dialect.Functions(variant.inputs)
    bounds = lowered.walk.bounds
    in_kernel = [fn for fn in (lowered.visible, lowered.score, lowered.sink) if fn is not None]
    context = _Context(
        variant=variant,
        lowered=lowered,
        packing=packed,
        dense_matrix=packed.matrix and variant.keys is None,
        remedy_for_copying=remedy_for_copying(variant),
        dtype=_ELEMENTS[variant.dtype],
        kv_dtype=_ELEMENTS[variant.kv_dtype],
        device_tilings=schedule.for_device(variant),
        interpreter_tilings=schedule.for_interpreter(variant),
        vmem_bytes=schedule.VMEM_BYTES,
        functions=functions,
        helpers=frozenset(re.findall(r"\b_exact_(\w+)\(", "".join(map(printer.define, functions)))),
        planned_fields=_planned_fields(lowered),
        may_count=sum(name.startswith("may_lo") for name in bounds.results),
        must_count=sum(name.startswith("must_lo") for name in bounds.results),
        # One fetch serves every KV head, so their intervals are joined, and that can leave gaps.
        has_gaps=lowered.has_gaps or "g" in bounds.names,
        row_names=frozenset(name for fn in in_kernel for name in fn.names),
        plan_inputs=plan_inputs(lowered),
        kernel_inputs=lowered.inputs_of(*in_kernel),
        define=printer.define,
        invoke=printer.invoke,
        on_item=printer.fields,
    )
    return tidy(render("pallas", "attention.py.j2", context))


def shared_source() -> str:
    return tidy(render("pallas", "shared.py.j2", _SharedContext()))
