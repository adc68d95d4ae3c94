"""The text of the source and the header of a variant's backward pass."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from attnc.codegen import abi
from attnc.codegen.backward import Backward, Slopes
from attnc.codegen.ir.build import TRUE
from attnc.codegen.ir.statements import Function
from attnc.codegen.program import Program
from attnc.codegen.render import facts
from attnc.codegen.score.terms import hoist_steady
from attnc.dsl.ir import DType
from attnc.targets.cuda import records, source
from attnc.targets.cuda.backward import layout
from attnc.targets.cuda.backward.schedule import LEAST_ARCHITECTURES, Tilings, factors, is_sloped
from attnc.targets.cuda.dialect import Functions
from attnc.targets.cuda.tiles import Limits

# From here an lse's rounding passes that of a weight.
_COARSE_FROM = {DType.BF16: 8192.0, DType.F16: 1024.0}


def summarised(backward: Backward, is_tiled: bool) -> Program:
    """Whose summaries a call makes. The plain kernel does not search."""
    return (
        backward.along_queries
        if is_tiled
        else replace(backward.forward, search=None, tile_test=None)
    )


def _row_bits(program: Program) -> Function:
    return program.row_bits[program.runs.stride if program.runs else 1]


def _functions(
    backward: Backward, score: Slopes | None, is_tiled: bool
) -> Iterator[Function | None]:
    forward, work = backward.forward, backward.forward.work
    yield from (work.rows, work.candidates, forward.dot_scale, forward.visible)
    yield None if forward.variant.dense else work.unpaged_capacity
    for slopes in filter(None, (score, backward.sink, backward.dot_scale)):
        yield slopes.function if slopes.uses or slopes is not backward.dot_scale else None
        yield from (use.place for use in slopes.uses)
    if is_tiled:
        program = backward.along_queries
        yield from (program.walk.bounds, *source.walking(program), _row_bits(program))
        yield from (program.runs.token, program.runs.first_key) if program.runs else ()
    else:
        walk = forward.walk
        yield from (walk.bounds, walk.reached)
        yield from [forward.listed_key] if forward.variant.keys else [walk.steps, walk.tile_start]


def sources(backward: Backward, tilings: Tilings | None) -> dict[str, str]:
    forward, is_tiled = backward.forward, tilings is not None
    variant, operation = forward.variant, layout.operation(backward)
    program, printer = summarised(backward, is_tiled), Functions(variant, operation)
    score = backward.score_along_queries if is_tiled else backward.score
    steady: list[Function] = []
    if score and is_tiled:
        rest, steady = hoist_steady(score.function)
        score = replace(score, function=rest)
    functions = [*steady, *filter(None, _functions(backward, score, is_tiled))]
    line, name = forward.staged and forward.staged.line, f"{variant.name}_backward"
    known: dict[str, Any] = facts(forward) | {"program": program}
    if tilings:
        bits, runs = _row_bits(program), program.runs
        known |= {
            "by_key": partial(
                printer.invoke, k="row.k", h="item.h", first_token="item.first_token"
            ),
            "row_bits": bits,
            "coarse_from": _COARSE_FROM[variant.dtype],
            "leaves_bits_open": bits.results["decided"] is not TRUE and forward.visible,
            "mask_reads_head": bool(forward.visible and "h" in forward.visible.names),
            "boxed": variant.dense and runs and runs.token,
            "box": tilings.hopper.box,
            "pair_uses": factors(backward),
            "kept": list(dict.fromkeys(name for _, name in factors(backward) if name)),
            "is_sloped": is_sloped(backward),
            "is_bounded": bool(line and line.is_bounded),
        }
    return source.files(
        name,
        "backward/source",
        **known,
        **source.printed(program, printer, functions, ()),
        name=name,
        prefix=layout.prefix(backward),
        args=layout.record(backward),
        backward=backward,
        forward=forward,
        score=score,
        steady=steady,
        steady_by_key={term.name for term in steady if "k" in term.names},
        sink=backward.sink,
        sums=bool(backward.inputs) or not is_tiled,
        bins=layout.BINS,
        binned=layout.binned(backward),
        tilings=tilings,
        hopper=tilings and tilings.hopper,
        least_architectures=LEAST_ARCHITECTURES,
        row_tensors=[
            x for x in operation if isinstance(x, abi.Tensor) and x.strides and not x.input
        ],
        regions=layout.regions(backward, is_tiled),
        launches=layout.launches(backward, is_tiled),
        passes=[each.name for each in layout.Pass],
        alignment=layout.ALIGNMENT,
        block_rows=layout.block_rows(is_tiled),
        caches=records.caches(variant),
        limits=Limits(),
        types=(variant.dtype,),
        boxes=True,
        **dict.fromkeys(("indexes", "converts", "pairs_codes", "shares"), False),
    )
