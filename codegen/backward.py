"""What a backward pass needs beside the forward `Program`: derivatives, and the walk along queries.

With `p = exp(logit - lse)` and `delta = sum(out * d_out) - d_lse`, a visible pair's logit has the
gradient `p * (dot(d_out, v) - delta)`, and a row's sink has `-exp(sink - lse) * delta`. Each is
multiplied by a slope of the functions here, and summed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from attnc.codegen.ir import build as b
from attnc.codegen.ir.derivatives import derivative
from attnc.codegen.ir.expressions import Along, builtins, input_name
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Axis, Prim, Value
from attnc.codegen.program import Program, lower
from attnc.codegen.score.distance import find_distance
from attnc.codegen.score.rewriting import names_of
from attnc.dsl.ir import INT_MAX, DType, Input, Type, Variant


def most_entries(input: Input) -> float:
    """Infinite if a call decides one of its sizes."""
    return math.prod(dim if isinstance(dim, int) else math.inf for dim in input.dims)


@dataclass(frozen=True)
class Use:
    """One read of an f32 input, to whose element the gradient goes."""

    input: Input
    slope: str  # its name among the results of `Slopes.function`
    place: Function | None  # `inside`, then `index0`...; None for a scalar
    axes: Axis  # along which that element changes; along the others, a tile's terms are summed
    by_distance: bool  # whether only `q - k` moves its element within a tile

    def _reads(self, *names: str) -> bool:
        return self.place is not None and not set(names).isdisjoint(self.place.names)

    @property
    def by_key(self) -> bool:
        return self._reads("k")

    @property
    def by_token(self) -> bool:
        return self._reads("q", "t")

    @property
    def by_head(self) -> bool:
        return self._reads("h")

    @property
    def is_small(self) -> bool:
        """Whether an element's offset is sure to fit 32 bits."""
        return most_entries(self.input) <= INT_MAX


@dataclass(frozen=True)
class Slopes:
    """Of a function of the forward pass. Its own result comes first, then `by_s` for a score."""

    function: Function
    uses: tuple[Use, ...]


@dataclass(frozen=True)
class Backward:
    forward: Program
    # Its tiles' rows are keys of one KV head, and it walks a request's tokens, one head at a time.
    along_queries: Program
    score: Slopes | None  # None if the logit is the scaled dot product
    score_along_queries: Slopes | None
    sink: Slopes | None
    dot_scale: Slopes

    @property
    def inputs(self) -> tuple[Input, ...]:
        """Those that have a gradient, in the spec's order."""
        parts = filter(None, (self.score, self.sink, self.dot_scale))
        used = {use.input for part in parts for use in part.uses}
        return tuple(input for input in self.forward.variant.inputs if input in used)

    @property
    def sums_anew(self) -> bool:
        """An f32 variant is for checking, so it spends a walk to shed the forward's roundings."""
        return self.forward.variant.dtype is DType.F32


@lru_cache(maxsize=64)
def lower_backward(variant: Variant) -> Backward:
    forward, transposed = lower(variant), lower(variant, along="q")
    return Backward(
        forward,
        transposed,
        _slopes(forward.score, variant) if forward.score else None,
        _slopes(transposed.score, variant, "q") if transposed.score else None,
        _slopes(forward.sink, variant) if forward.sink else None,
        _slopes(forward.dot_scale, variant),
    )


def _slopes(whole: Function, variant: Variant, along: Along = "k") -> Slopes:
    names = builtins(variant, along)
    (root,) = whole.results.values()
    results, uses = dict(whole.results), list[Use]()
    if whole.name == "score":
        by_s = next((derivative(root, x) for x in whole.params if x.data == "s"), None)
        results["by_s"] = b.const(0.0) if by_s is None else by_s
    scalars: dict[object, Input] = {input_name(input): input for input in variant.inputs}
    for value in whole.values:
        input = value.data if value.prim is Prim.LOAD else scalars.get(value.data)
        if not isinstance(input, Input) or input.type is not Type.F32:
            continue
        if (slope := derivative(root, value)) is not None:
            name = f"{whole.name}_read{len(uses)}"
            results[f"by_{name}"] = slope
            place = _place(name, value)
            uses.append(Use(input, f"by_{name}", place, value.axes, _by_distance(place, names)))
    summary = f"The {whole.name.replace('_', ' ')}, and its derivatives."
    return Slopes(function(f"{whole.name}_slopes", summary, **results), tuple(uses))


def _by_distance(place: Function | None, names: Mapping[str, Value]) -> bool:
    moving = set[str]()
    for index in place.results.values() if place else ():
        rest, distance = find_distance(index, names)
        moving |= {"q", "k", "t", str(distance.param.data)}.intersection(names_of(rest))
    return moving == {"distance"}


def _place(name: str, read: Value) -> Function | None:
    if read.prim is not Prim.LOAD:
        return None
    inside, *indices = read.args
    named = {f"index{axis}": index for axis, index in enumerate(indices)}
    return function(
        name, "Where a read lies. Outside its input it has no gradient.", inside=inside, **named
    )
