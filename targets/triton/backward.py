"""The text of the module that has a variant's backward pass."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from attnc.codegen import abi
from attnc.codegen.backward import Backward, Use, lower_backward
from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.printer import Dialect
from attnc.codegen.ir.python_forms import host_definition
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Prim
from attnc.codegen.mask.runs import MOST_STRIDE, RUN
from attnc.codegen.mask.summaries import JOB_WORDS, MOST_JOBS
from attnc.codegen.program import Program
from attnc.codegen.render import facts, render, tidy
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import DType, Input, Variant
from attnc.targets.triton import arguments, backward_schedule, dialect, schedule, source

# With these, the pairs of a tile may read the same element.
_FLATTENING = frozenset({Prim.MIN, Prim.MAX, Prim.QUOT, Prim.SHR, Prim.SELECT, Prim.TO_INT})


@dataclass(frozen=True)
class Sum:
    """A gradient that many programs add to, and its names in a kernel."""

    floats: str
    fixed: str
    wanted: str = ""
    input: Input | None = None  # None for listed keys and values

    @staticmethod
    def of(input: Input) -> "Sum":
        floats, fixed, wanted = (input_name(input, role) for role in ("floats", "fixed", "WANTS"))
        return Sum(floats, fixed, wanted, input)


@dataclass(frozen=True)
class Read(Use):
    """With the names that a kernel has for it."""

    of: str  # the function that reads

    @property
    def name(self) -> str:
        return self.slope.replace("by_", "of_", 1)

    @property
    def sum(self) -> Sum:
        return Sum.of(self.input)

    @property
    def may_coincide(self) -> bool:
        return self.place is not None and any(
            value.prim in _FLATTENING or value.prim is Prim.LOAD for value in self.place.values
        )

    @property
    def offset_type(self) -> str:
        return "tl.int32" if self.is_small else "tl.int64"


class _Printer(dialect.Functions):
    """Defines the functions that the templates call. Of two with one name, the later is renamed."""

    def __init__(self, of: Dialect) -> None:
        super().__init__(of)
        self.functions: dict[str, Function] = {}

    def invoke(self, function: Function, /, **arguments: str) -> str:
        if self.define(self.functions.setdefault(function.name, function)) != self.define(function):
            return self.invoke(replace(function, name=f"{function.name}_by_key"), **arguments)
        return super().invoke(function, **arguments)


def _reads(backward: Backward) -> list[Read]:
    parts = {"score": backward.score, "sink": backward.sink, "dot_scale": backward.dot_scale}
    return [
        Read(**vars(use), of=name)
        for name, slopes in parts.items()
        for use in (slopes.uses if slopes else ())
    ]


def _is_searched(program: Program) -> bool:
    return bool(program.search or program.tile_test)


def _passes(backward: Backward, known: dict[str, Any]) -> list[str]:
    forward, transposed, variant = backward.forward, backward.along_queries, known["variant"]
    searched = [each for each in (forward, transposed) if each.search] or [forward]
    texts = [render("triton", "backward/places.j2", **known | {"program": searched[0]})]
    texts += [render("triton", "backward/rows.j2", **known, heads_at_once=1)]
    if not variant.keys:
        held = (use for use in known["score_uses"] if use.by_key and not use.by_token)
        by_head = any(use.by_head for use in held) or bool(
            forward.visible and "h" in forward.visible.names
        )
        of_keys = {"program": transposed, "heads_at_once": 1 if by_head else variant.group}
        texts += [render("triton", "backward/keys.j2", **known | of_keys)]
    return texts


def backward_source(variant: Variant) -> str:
    if not variant.has_plain_cache:
        needs = f"an attention block with `layout = split` and `kv_dtype = {variant.dtype}`"
        raise TargetError(f"`{variant.name}` has no backward pass, which needs {needs}")
    backward = lower_backward(variant)
    forward, operation = backward.forward, abi.backward_operation(variant)
    programs = [forward] if variant.keys else [forward, backward.along_queries]
    printer = _Printer(dialect.dialect(fast_tanh=variant.dtype is not DType.F32))

    uses = _reads(backward)
    cached = "" if not variant.keys else "k" if variant.latent else "kv"
    sums = [*(Sum(f"{x}_floats", f"{x}_fixed") for x in cached), *map(Sum.of, backward.inputs)]
    # Either pass reads summaries of its own, and one launch makes them all.
    both: Any = SimpleNamespace(summaries=[each for p in programs for each in p.summaries])
    tables = dict.fromkeys(summary.table for summary in both.summaries)
    batch = "requests", "tokens", "cu_q_lens", "kv_lens", "kv_starts"
    left_out = ("d_k", "d_v") if variant.keys else ()
    line = forward.staged and forward.staged.line
    score = backward.score.function if backward.score else None
    of_rows = [forward.visible, forward.walk.bounds, forward.sink, forward.dot_scale, score]
    known = facts(forward) | source.INTERPRETER
    known |= {
        "is_bounded": bool(line and line.is_bounded),
        "in_base_2": forward.score is None and variant.dtype is not DType.F32,
        # An f32 variant is for checking, and spends a walk to be free of the forward's roundings.
        "sums_anew": backward.sums_anew,
        "forward": forward,
        "visible": forward.visible,
        "score": backward.score,
        "score_ignores_dot": bool(score and "s" not in score.names),
        "constant_slopes": [n for n, x in score.results.items() if x.is_const] if score else [],
        "reads_position": any("q" in each.names for each in of_rows if each),
        "sink": backward.sink,
        "dot_scale": backward.dot_scale,
        "uses": uses,
        "score_uses": [use for use in uses if use.of == "score"],
        "row_uses": [use for use in uses if not use.by_key],
        "sums": sums,
        "kernels": {
            "backward": tuple(x for x in operation if x.input or x.name not in left_out),
            "survey": tuple(x for x in operation if not x.input and x.name in batch),
            "summarise": tuple(map(abi.of_input, tables)),
        },
        "searched": any(map(_is_searched, programs)),
        "ring_words": 512 if any(each.runs for each in programs) else 128,
        "summaries": arguments.summaries(both),
        "dtype": f"tl.{variant.dtype.element}",
        "key_pieces": schedule.key_pieces(variant),
        "value_pieces": schedule.value_pieces(variant),
        "invoke": printer.invoke,
        "call": printer.call,
        "arguments": arguments,
    }
    passes, summarising = _passes(backward, known), ""
    if tables:
        jobs = {"job_words": JOB_WORDS, "most_jobs": MOST_JOBS, "host_definition": host_definition}
        summarising = render("triton", "parts/summaries.j2", **known | jobs | {"program": both})
    # The parts that the module includes call a rule of their own.
    printer.invoke(forward.work.rows)
    definitions = tuple(map(printer.define, printer.functions.values()))
    sizes = sorted(set(schedule.SHARED_BYTES.values()), reverse=True)
    text = render(
        "triton",
        "backward/module.py.j2",
        **known,
        passes=passes,
        summarising=summarising,
        definitions=definitions,
        helpers=source.helpers(definitions),
        exact_floats=any(function.exact for function in printer.functions.values()),
        schedules={size: backward_schedule.tilings(variant, size) for size in sizes},
        keys_apart=backward_schedule.keys_apart(variant),
        overhang=RUN * MOST_STRIDE,
        two_heights=False,
        tile_caps=schedule.CAPS,
    )
    return tidy(text)
