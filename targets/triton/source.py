"""The text of a variant's module, and of the shared one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from attnc.codegen.lower import Lowered, lower
from attnc.codegen.render import render, tidy
from attnc.codegen.schedule import INDEX_SCRATCH_BYTES, Piece, Tiling, next_power_of_two
from attnc.codegen.splitting import OWN_SPLITS, SAMPLED_ROWS, OwnSplits
from attnc.codegen.statements import Function
from attnc.codegen.values import Axis, Prim
from attnc.dsl.ir import E4M3_MAX, LEAST_MAGNITUDE, MLA_RECORD, DType, Input, MlaRecord, Variant
from attnc.targets.triton import dialect, knobs, schedule

SHARED_MODULE = "shared_ops"

_HELPERS = ("_tanh", "_fast_tanh", "_pow", "_divmod")

_ELEMENTS = {
    DType.BF16: "tl.bfloat16",
    DType.F16: "tl.float16",
    DType.F32: "tl.float32",
    # As bytes, because not all hardware has the type.
    DType.FP8_E4M3: "tl.uint8",
    DType.FP8_DS_MLA: "tl.uint8",
    DType.FP8_DS_INDEX: "tl.uint8",
}


@dataclass(frozen=True)
class Interpreter:
    """The device that the interpreter stands in for: an H100's tiles, on few cores."""

    cores: int = 4
    shared_bytes: int = schedule.SHARED_BYTES["sm_90"]


@dataclass(frozen=True)
class _SharedContext:
    interpreter: Interpreter


@dataclass(frozen=True)
class _Context:
    variant: Variant
    lowered: Lowered
    interpreter: Interpreter
    dtype: str
    kv_dtype: str
    key_pieces: tuple[Piece, ...]
    value_pieces: tuple[Piece, ...]
    value_width: int
    schedules: Mapping[int, tuple[Tiling, ...]]  # by shared memory, most first
    two_heights: bool
    sampled_rows: int
    walk: str
    functions: tuple[Function, ...]
    helpers: frozenset[str]  # those of parts/functions.j2 that `functions` call
    attend_inputs: tuple[Input, ...]
    reads_position: bool
    exact_floats: bool
    define: Callable[[Function], str]
    invoke: Callable[..., str]
    call: Callable[..., str]
    input_names: Callable[[Iterable[Input]], list[str]]
    input_parameters: Callable[[Input], str]
    own_splits: OwnSplits = OWN_SPLITS
    tile_caps: tuple[tuple[int, int, int], ...] = schedule.CAPS
    record: MlaRecord = MLA_RECORD
    e4m3_max: float = E4M3_MAX
    least_magnitude: float = LEAST_MAGNITUDE


@dataclass(frozen=True, kw_only=True)
class _IndexerContext(_Context):
    bound_inputs: tuple[Input, ...]  # those that the may intervals read
    head_width: int  # the heads, padded to a power of two
    head_passes: bool  # whether some device's tile holds only part of a token's heads
    spare_heads: bool
    scratch_bytes: int = INDEX_SCRATCH_BYTES


def _functions(lowered: Lowered) -> tuple[Function, ...]:
    """Those that the kernels call: a sparse row walks its list, and a tile test knows interiors."""
    walk, splitting = lowered.walk, lowered.splitting
    if lowered.variant.is_indexer:
        # It masks sums, which are few beside their terms, so it needs no interiors.
        meaning = lowered.scale, lowered.visible, lowered.score
        steps = walk.bounds, walk.steps, walk.tile_start, walk.reached, splitting.share
        return tuple(function for function in (*meaning, *steps) if function is not None)
    dense = lowered.variant.keys is None
    candidates = (
        lowered.scale,
        lowered.visible,
        lowered.score,
        lowered.sink,
        walk.bounds,
        walk.steps if dense else None,
        walk.tile_start if dense else None,
        lowered.listed_key,
        walk.reached,
        lowered.tile_test or (walk.interior if dense else None),
        splitting.row_keys,
        splitting.split_count,
        None if lowered.deals_tiles else splitting.share,
        splitting.profile,
        splitting.halved if dense and not lowered.variant.batch_invariant else None,
    )
    return tuple(function for function in candidates if function is not None)


def _walk(lowered: Lowered) -> str:
    """Which of parts/walk_*.j2 loops over the keys.

    One loop with a branch keeps its pipeline full. But Triton lays out a branch badly when it
    holds a tile-sized load or feeds one, so such masks get a loop for each kind of tile.
    """
    if lowered.variant.keys is not None:
        return "listed"
    masking = lowered.visible.values if lowered.visible else []
    looks_up = any(value.prim is Prim.LOAD and Axis.KEY in value.axes for value in masking)
    return "sorted" if looks_up or lowered.has_gaps or lowered.tile_test else "straight"


def variant_source(variant: Variant, settings: Mapping[str, int] | None = None) -> str:
    schedules = knobs.schedules(variant, settings or {})
    lowered = lower(variant)
    functions = _functions(lowered)
    # An indexer's scores decide its picks, and no rounded probability hides their error.
    fast_tanh = variant.dtype is not DType.F32 and not variant.is_indexer
    printer = dialect.Functions(dialect.dialect(fast_tanh))
    definitions = "".join(map(printer.define, functions))
    read = lowered.inputs_of(*functions)
    estimates = lowered.splitting.split_count, lowered.splitting.halved
    context = _Context(
        variant=variant,
        lowered=lowered,
        interpreter=Interpreter(),
        dtype=_ELEMENTS[variant.dtype],
        kv_dtype=_ELEMENTS[variant.kv_dtype],
        key_pieces=schedule.key_pieces(variant),
        value_pieces=schedule.value_pieces(variant),
        value_width=next_power_of_two(variant.value_dim),
        schedules={size: each.tilings for size, each in schedules.items()},
        two_heights=variant.keys is None,
        sampled_rows=SAMPLED_ROWS,
        walk=_walk(lowered),
        functions=functions,
        helpers=frozenset(n for n in _HELPERS if f"{n}(" in definitions),
        attend_inputs=tuple(i for i in variant.inputs if i in read or i is variant.keys),
        reads_position=any("q" in function.names for function in functions),
        exact_floats=any(fn.exact for fn in functions if fn not in estimates),
        define=printer.define,
        invoke=printer.invoke,
        call=printer.call,
        input_names=dialect.input_names,
        input_parameters=dialect.input_parameters,
    )
    if variant.is_indexer:
        return tidy(render("triton", "indexer.py.j2", _indexer_context(context)))
    return tidy(render("triton", "attention.py.j2", context))


def _indexer_context(context: _Context) -> _IndexerContext:
    lowered, heads = context.lowered, context.variant.heads
    width = next_power_of_two(heads)
    held = [min(tiling.rows, width) for (tiling,) in context.schedules.values()]
    # With no passes over the heads, a tile cannot give up any of a token's.
    least = 0 if min(held) < heads else width
    caps = dict.fromkeys((max(rows, least), *rest) for rows, *rest in context.tile_caps)
    return _IndexerContext(
        **vars(context) | {"tile_caps": tuple(caps)},
        bound_inputs=lowered.inputs_of(lowered.walk.bounds),
        head_width=width,
        head_passes=min(held) < heads,
        spare_heads=any(heads % count for count in held),
    )


def shared_source() -> str:
    return tidy(render("triton", "shared.py.j2", _SharedContext(Interpreter())))
