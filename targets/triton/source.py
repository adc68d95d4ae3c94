"""The text of a variant's module, and of the shared one."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from attnc.codegen import abi
from attnc.codegen.cache.reading import part_of
from attnc.codegen.ir.printer import print_value
from attnc.codegen.ir.python_forms import host_definition
from attnc.codegen.ir.statements import Function
from attnc.codegen.mask.summaries import JOB_WORDS, MOST_JOBS
from attnc.codegen.program import Program, lower
from attnc.codegen.render import facts, render, tidy
from attnc.codegen.schedule import next_power_of_two
from attnc.codegen.work import IndexWork
from attnc.dsl.ir import DType, Variant
from attnc.targets.triton import arguments, dialect, formats, knobs, schedule
from attnc.targets.triton.loops import loops

SHARED_MODULE = "shared_ops"

_HELPERS = ("_tanh", "_fast_tanh", "_pow", "_divmod")

# The device that the interpreter stands in for: an H100's tiles, on few cores.
INTERPRETER = {"cores": 4, "shared_bytes": schedule.SHARED_BYTES["sm_90"]}


def helpers(definitions: tuple[str, ...]) -> frozenset[str]:
    """Those of parts/functions.j2 that these call."""
    return frozenset(name for name in _HELPERS if f"{name}(" in "".join(definitions))


def _scoring(program: Program) -> list[Function | None]:
    """A line would put a branch around the tile's loads, and Triton shares a key's terms itself."""
    if (staged := program.staged) is None:
        return [program.score]
    reads = [staged.gather.term.function] if staged.gather else []
    anchor = [staged.anchor] if "k_anchor" in staged.ramped.names else []
    return [*anchor, *staged.with_steady(*reads, staged.ramped)]


def _meaning(program: Program) -> list[Function]:
    """Those that the kernels call: a sparse row walks its list, and a search knows interiors."""
    walk, dense = program.walk, program.variant.keys is None
    functions = [program.dot_scale, program.visible, *_scoring(program), program.sink, walk.bounds]
    functions += [walk.steps, walk.tile_start] if dense else [program.listed_key]
    functions += [walk.reached]
    if search := program.search:
        functions += [search.extremes, search.test, search.strided_test]
    if runs := program.runs:
        functions += [runs.first_key, runs.token]
    functions += [program.tile_test, *(summary.leaf for summary in program.summaries)]
    # An indexer masks sums, which are few beside their terms, so it needs no interiors.
    if loops(program).walk in ("straight", "sorted") and not program.variant.is_indexer:
        functions += [walk.interior]
    return [function for function in functions if function is not None]


def _rules(program: Program) -> tuple[list[Function], list[Function]]:
    """Those that workers call, and those that only the planner does."""
    work = program.work
    common = [work.rows, work.candidates, work.share]
    if isinstance(work, IndexWork):
        return common, []
    common += [work.paged_capacity, work.unpaged_capacity, work.layout, work.tile_count, work.item]
    one_rule = program.variant.keys or program.variant.batch_invariant
    splits = [work.split_short] if one_rule else [work.split_short, work.split_tall]
    return common, [work.survey, *splits, work.listing]


def _kernels(program: Program) -> dict[str, tuple[abi.Argument, ...]]:
    """What each takes of the argument table."""

    def taken(operation: str, *names: str) -> tuple[abi.Argument, ...]:
        """Those that are named or, with no names, all but what only the host reads."""
        listed = program.operations[operation]
        if names:
            return tuple(listed[name] for name in names)
        counts = "tokens", "requests", "cu_q_lens", "kv_lens"
        return tuple(x for x in listed if not isinstance(x, abi.Count) or x.name in counts)

    batch = "requests", "tokens", "cu_q_lens"
    tables = dict.fromkeys(summary.table for summary in program.summaries)
    common = {"append": taken("append"), "summarise": tuple(map(abi.of_input, tables))}
    if program.variant.is_indexer:
        return {"index": taken("index"), **common}
    inputs = map(abi.of_input, program.plan_inputs)
    return {
        "plan": (*taken("plan", *batch, "kv_lens", "key_range"), *inputs),
        "attend": taken("attention"),
        "finish": taken("attention", *batch, "out", "lse"),
        **common,
    }


def _of_formats(program: Program) -> dict[str, Any]:
    """The variables of parts/formats.j2."""
    variant, own = program.variant, program.formats
    if own is None:
        return {"format_definitions": (), "exact_reading": False}
    pieces = {"k": schedule.key_pieces(variant), "v": schedule.value_pieces(variant)}
    readings = formats.readings(own, {x: pieces[x] for x in variant.formats})
    read = [each.channels for each in readings.values()]
    exact = dialect.dialect(fast_tanh=False)
    printer = dialect.Functions(exact)
    return {
        "readings": readings,
        "format_definitions": tuple(map(printer.define, own.functions(read, formats.NATIVE))),
        "format_indices": tuple(print_value(each.index, exact) for each in own.accesses(read)),
        "exact_reading": any(each.function.exact for each in read),
        "elements_read": {part_of(x).element for each in read for x in each.accesses},
        "native": formats.NATIVE,
        "invoke_format": printer.invoke,
        "index_of": lambda access: print_value(access.index, exact),
        "power_of_two": next_power_of_two,
    }


def variant_source(variant: Variant, settings: Mapping[str, int] | None = None) -> str:
    schedules = knobs.schedules(variant, settings or {})
    program = lower(variant)
    score = program.staged.ramped if program.staged else program.score
    # An indexer's scores decide its picks, and no rounded probability hides their error.
    fast_tanh = variant.dtype is not DType.F32 and not variant.is_indexer
    printer = dialect.Functions(dialect.dialect(fast_tanh))
    functions, (of_workers, of_planner) = _meaning(program), _rules(program)
    meaning, plain = tuple(map(printer.define, functions)), dialect.Functions(dialect.PLANNING)
    rules = *map(printer.define, of_workers), *map(plain.define, of_planner)
    width, is_bytes = (
        next_power_of_two(variant.heads),
        variant.formats or variant.kv_dtype.bytes == 1,
    )
    held = [min(each.short.rows, width) for each in schedules.values()]
    # With no passes over the heads, an indexer's tile cannot give up any of a token's.
    least = width if variant.is_indexer and min(held) >= variant.heads else 0
    of_formats = _of_formats(program)
    of_caches = *of_formats["format_definitions"], *of_formats.get("format_indices", ())
    text = render(
        "triton",
        "variant.py.j2",
        **facts(program),
        **INTERPRETER,
        **of_formats,
        dtype=f"tl.{variant.dtype.element}",
        # Not all hardware has an 8-bit float.
        kv_dtype="tl.uint8" if is_bytes else f"tl.{variant.kv_dtype.element}",
        key_pieces=schedule.key_pieces(variant),
        value_pieces=schedule.value_pieces(variant),
        hopper_pieces=partial(schedule.hopper_pieces, variant),
        value_width=next_power_of_two(variant.value_dim),
        schedules={
            schedule.SHARED_BYTES[name]: each.tilings
            for name, each in schedules.items()
            if name != schedule.HOPPER
        },
        hopper_tilings=schedules[schedule.HOPPER].tilings,
        two_heights=variant.keys is None and not variant.is_indexer,
        walk=loops(program).walk,
        loops=loops(program),
        intervals=program.walk.may_count,
        # Such a score lacks a tile's shape.
        score_ignores_dot=bool(score and "s" not in score.names),
        # Whether one multiply-add takes a dot product to its exponent.
        in_base_2=program.score is None and variant.dtype is not DType.F32,
        scoring=_scoring(program),
        kernels=_kernels(program),
        page_step=variant.page & -variant.page,  # the greatest power of two that divides it
        job_words=JOB_WORDS,
        most_jobs=MOST_JOBS,
        meaning=meaning,
        rules=rules,
        helpers=helpers(meaning + rules + of_caches),
        bounds_read_head="h" in program.walk.bounds.names,
        reads_position=any("q" in function.names for function in functions),
        exact_floats=of_formats["exact_reading"] or any(x.exact for x in (*functions, *of_workers)),
        head_width=width,
        head_passes=not least,  # whether some device's tile holds only part of a token's heads
        spare_heads=any(variant.heads % count for count in held),
        tile_caps=tuple(dict.fromkeys((max(rows, least), *rest) for rows, *rest in schedule.CAPS)),
        invoke=printer.invoke,
        call=printer.call,
        host_definition=host_definition,
        arguments=arguments,
    )
    return tidy(text)


def shared_source() -> str:
    return tidy(render("triton", "shared.py.j2", **INTERPRETER))
