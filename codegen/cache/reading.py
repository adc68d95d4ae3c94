"""From a row's bytes to its channels."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby
from typing import Any

import numpy as np

from attnc.codegen.cache.accesses import Access, Lowering
from attnc.codegen.cache.elements import widening
from attnc.codegen.ir import build as b
from attnc.codegen.ir import evaluate
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Prim, Value, ordered
from attnc.dsl.elements import Element
from attnc.dsl.indices import Ints, live_reads
from attnc.dsl.ir import DType, Format, Part, Type

_F16_MAX = Element.F16.largest


def part_of(access: Access) -> Part:
    assert isinstance(access.source, Part)
    return access.source


@dataclass(frozen=True, eq=False)
class Channels:
    """Some channels of a row: a function of stored elements, and perhaps of the channel `c`."""

    function: Function
    accesses: tuple[Access, ...]

    @property
    def value(self) -> Value:
        return self.function.results["x"]

    def access(self, value: Value) -> Access | None:
        """The one that `value` is, if it is no more than a stored element."""
        is_given = value.prim is Prim.PARAM
        return next((each for each in self.accesses if is_given and each.name == value.data), None)

    @property
    def alone(self) -> Access | None:
        return self.access(self.value)

    @property
    def factors(self) -> list[Value]:
        """Their product is a channel."""
        pending, found = [self.value], []
        while pending:
            value = pending.pop()
            if value.prim is Prim.MUL and value.type is Type.F32:
                pending += reversed(value.args)
            else:
                found.append(value)
        return found

    def of(self, name: str, summary: str, value: Value) -> "Channels":
        made = function(name, summary, x=value)
        return Channels(made, tuple(each for each in self.accesses if each.name in made.names))

    @property
    def reads_position(self) -> bool:
        """Whether `function` takes the channel's index."""
        return "c" in self.function.names


class Reader:
    """Of one cache. Functions are named from `stem`, and those that come out alike are one."""

    def __init__(self, format: Format, stem: str, dtype: DType) -> None:
        self.format, self._stem, self._dtype = format, stem, dtype

    def at(self, places: Ints, apart: bool = False) -> Channels:
        """Exactly as the format has them or, if `apart`, without the row's `factor`."""
        if apart:
            assert self._split is not None
            (codes,), alone = self._split[0].accesses, self._split[0].function
            own = replace(codes, table=codes.table[places])
            return Channels(alone, (own,))
        c = b.param("c", (0, self.format.dim - 1))
        lowering = Lowering(self.format.value, c, places)
        value = lowering.lower(self.format.value, exact=False)
        shared = self._shared(value)
        return Channels(shared, tuple(x for x in lowering.accesses if x.name in shared.names))

    def operands(self, places: Ints, apart: bool = False) -> Channels:
        """As `at`, for a kernel that rounds them to `dtype`.

        Rounding a scale can take a row's largest channel just past f16's, and so to infinity.
        """
        found = self.at(places, apart)
        if self._dtype is not DType.F16 or self.format.plain or not _may_pass_f16(found):
            return found
        x = found.value
        inside = b.minimum(b.maximum(x, -_F16_MAX), _F16_MAX)
        kept = b.select(b.le(b.absolute(x), 2 * _F16_MAX), inside, x)
        return replace(found, function=self._shared(kept))

    @cached_property
    def whole(self) -> Channels:
        return self.at(np.arange(self.format.dim))

    @property
    def factor(self) -> Channels | None:
        """What multiplies a whole row of small codes, and so may multiply scores or weights."""
        return self._split[1] if self._split else None

    @cached_property
    def is_finite_at_zero(self) -> bool:
        """Whether zero bytes, which kernels put for a row that they skip, read as numbers."""
        given: dict[str, Any] = {"c": np.arange(self.format.dim, dtype=np.int32)}
        for each in self.whole.accesses:
            given[each.name] = evaluate.run(widening(part_of(each).element), {"code": np.int32(0)})[
                "x"
            ]
        return bool((abs(evaluate.run(self.whole.function, given)["x"]) <= _F16_MAX).all())

    @cached_property
    def segments(self) -> tuple[range, ...]:
        """The runs of channels that read the same parts."""
        lives = live_reads(self.format.value, np.arange(self.format.dim)).values()
        kinds = groupby(range(self.format.dim), lambda c: [bool(live[c]) for live in lives])
        runs = (list(run) for _, run in kinds)
        return tuple(range(run[0], run[-1] + 1) for run in runs)

    @cached_property
    def _split(self) -> tuple[Channels, Channels] | None:
        whole = self.whole
        steady = {each.name for each in whole.accesses if each.is_steady}

        def is_steady(factor: Value) -> bool:
            return all(x.data in steady for x in ordered(factor) if x.prim is Prim.PARAM)

        moving = [each for each in whole.factors if not is_steady(each)]
        others = [each for each in whole.factors if is_steady(each)]
        codes = whole.access(moving[0]) if len(moving) == 1 else None
        # Any 16-bit float holds such a code exactly.
        if not codes or part_of(codes).element.bits > 8 or part_of(codes).element is Element.E8M0:
            return None
        factor = whole.of(
            f"{self._stem}_factor", "Multiplies a whole row.", reduce(b.mul, others, b.const(1.0))
        )
        return (whole.of("codes", "", moving[0]), factor) if factor.accesses else None

    def _shared(self, value: Value) -> Function:
        """Its name follows from its steps, and so not from what else has been asked for."""
        steps = {each: n for n, each in enumerate(ordered(value))}
        outline = [(x.prim.name, x.data, [steps[arg] for arg in x.args]) for x in steps]
        name = f"{self._stem}_value_{hashlib.sha256(repr(outline).encode()).hexdigest()[:6]}"
        return function(name, f"A channel of `{self.format}`, from stored elements.", x=value)


def _may_pass_f16(channels: Channels) -> bool:
    """An f32 part is taken to be fine enough that what `append` was given comes back in range."""
    elements = [part_of(each).element for each in channels.accesses]
    if Element.F32 in elements:
        return False
    factors = [channels.access(each) for each in channels.factors]
    sizes = [part_of(each).element.largest if each else np.inf for each in factors]
    return bool(np.prod(sizes) > _F16_MAX)
