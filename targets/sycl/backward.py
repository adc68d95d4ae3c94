"""The header and the source of a variant's backward pass, with its structs and its tiles."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import SimpleNamespace

from attnc.codegen import abi as table
from attnc.codegen.backward import Backward, Use, lower_backward
from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.statements import Function
from attnc.codegen.program import Program
from attnc.codegen.schedule import next_power_of_two
from attnc.codegen.work import Work
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.targets.sycl import abi, schedule, source
from attnc.targets.sycl.dialect import Functions
from attnc.targets.sycl.schedule import LANES, Body, Tiling


@dataclass(frozen=True)
class Interface:
    call: abi.Struct
    inputs: abi.Struct | None


def interface(variant: Variant) -> Interface:
    """Each variant has structs of its own, so its forward header may be included too."""
    name = f"attnc_{variant.name}_backward"
    arguments = tuple(each for each in table.backward_operation(variant) if not each.input)
    fields = [abi.Field("int32_t", "deterministic", "unless 0, every call gives the same bits")]
    if not variant.dense:
        fields += [abi.Field("int64_t", "cache_rows", "of each cache, and of its gradient")]
    for input in lower_backward(variant).inputs:
        note = f"NULL, or the gradient of `{input.name}`: of its shape, with no gaps"
        fields += [abi.Field("float*", input_name(input, "d_in"), note)]
    fields += [field for argument in arguments for field in abi.fields(argument)]
    call = abi.Struct(f"{name}_call", "A forward call, and gradients.", tuple(fields), arguments)
    inputs = abi.interface(variant).inputs
    return Interface(call, inputs and replace(inputs, name=f"{name}_inputs"))


def _tiling(variant: Variant, body: Body, tallies: int) -> Tiling:
    """The largest that fits. Both passes hold `rows`, and walk along tiles of `keys`."""
    widths = [-(-dim // LANES) * LANES for dim in (variant.head_dim, variant.value_dim)]
    tallest = max(next_power_of_two(variant.group), 8) if variant.keys else 64
    for rows, keys in (64, 64), (64, 32), (32, 32), (16, 32), (16, 16), (8, 16), (4, 16), (2, 16):
        rows = min(rows, tallest)
        words = rows * (2 * sum(widths) + 2 * keys + tallies) + keys * (max(widths) + 2)
        if 4 * (words + 4 * max(rows, keys)) <= schedule.LOCAL_BYTES[body]:
            tiling = schedule.divided(variant, body, Tiling(rows, keys, 1, 1, least_keys=keys))
            return replace(tiling, band=min(tiling.band, rows))
    raise TargetError(f"the backward pass of `{variant.name}` does not fit in local memory")


def _reads_key(use: Use) -> bool:
    return use.place is not None and "k" in use.place.names


def _defined(printer: Functions, functions: Iterable[Function | None]) -> tuple[str, ...]:
    return tuple(map(printer.define, {each.name: each for each in functions if each}.values()))


def _boxing(program: Program) -> list[Function]:
    return [program.runs.token] if program.runs and program.runs.token else []


def _along_queries(backward: Backward) -> SimpleNamespace:
    """What the parts take in place of the forward walk's variables."""
    program, free = backward.along_queries, _boxing(backward.along_queries)
    printer = Functions(program.variant, free, "q")
    return SimpleNamespace(
        program=program,
        invoke=printer.invoke,
        call=printer.call,
        free_rules=_defined(printer, free),
        definitions=_defined(printer, source.walk_functions(program)),
    )


def sources(variant: Variant) -> dict[str, str]:
    if not variant.has_plain_cache:
        raise TargetError(
            f"`{variant.name}` has no backward pass, which is for attention with `layout = split` "
            f"and `kv_dtype = {variant.dtype}`"
        )
    backward, structs = lower_backward(variant), interface(variant)
    forward = backward.forward
    work, parts = forward.work, [backward.dot_scale, backward.score, backward.sink]
    assert isinstance(work, Work)
    uses = [use for part in parts if part for use in part.uses]
    score_uses = backward.score.uses if backward.score else ()
    # Nothing lists the rows of a listed key, so such a variant has no walk along queries.
    transposed = None if variant.keys else _along_queries(backward)
    summaries = forward.summaries + (transposed.program.summaries if transposed else ())

    free = [*(summary.jobs for summary in summaries), *_boxing(forward)]
    called = [forward.visible, *(part.function for part in parts if part)]
    called += [*(use.place for use in uses), *source.walk_functions(forward)]
    called += [summary.leaf for summary in summaries]
    called += [work.rows, work.candidates, work.unpaged_capacity, forward.dot_scale]
    printer = Functions(variant, free)
    free_rules, definitions = _defined(printer, free), _defined(printer, called)
    printed = [*free_rules, *definitions]
    printed += [*transposed.free_rules, *transposed.definitions] if transposed else []

    # An f32 variant is for checking, and spends a walk to be free of the forward pass's roundings.
    sums_anew = backward.sums_anew
    tallies = ["total", *["d_logit"] * sums_anew, *["d_scale"] * bool(backward.dot_scale.uses)]
    tallies += [use.slope for use in score_uses if not _reads_key(use)]
    caches = ["k"] if variant.latent else ["k", "v"]
    bodies = Body.CPU, Body.PORTABLE
    return source.files(
        f"{variant.name}_backward",
        "backward/source.cpp.j2",
        "backward/header.h.j2",
        **source.variables(forward, printer, "".join(printed)),
        backward=backward,
        forward=forward,
        transposed=transposed,
        both=SimpleNamespace(summaries=summaries),
        structs=abi.OF_ANY_CALL,
        call_struct=structs.call,
        inputs=structs.inputs,
        schedules={body: _tiling(variant, body, len(tallies)) for body in bodies},
        free_rules=free_rules,
        definitions=definitions,
        caches=caches,
        tallies=tallies,
        sums_anew=sums_anew,
        score_uses=score_uses,
        key_uses=list(filter(_reads_key, uses)),
        row_uses=[use for use in uses if not _reads_key(use)],
        sums=[*map(input_name, backward.inputs), *(caches if variant.keys else ())],
    )
