"""From a new row to its bytes: a part at a time, each reading earlier ones as they were stored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from attnc.codegen.cache import elements
from attnc.codegen.cache.accesses import Access, Lowering
from attnc.codegen.ir import build as b
from attnc.codegen.ir.hoisting import substitute
from attnc.codegen.ir.statements import Function, function
from attnc.dsl.ir import INT_MAX, Extreme, Format, Part, Type


@dataclass(frozen=True)
class Reduction:
    """An extreme of `width` channels, from the access's index on.

    It is `value` of the greatest `rank` among them. Ranks are ints, so any order gives the same.
    """

    access: Access
    width: int
    rank: Function
    value: Function


@dataclass(frozen=True)
class Store:
    """How one part is written. A unit is an element or, of 4-bit ones, a byte of two."""

    part: Part
    function: Function  # the bits of the unit `j`
    new: tuple[Access, ...]  # channels of the new row
    stored: tuple[Access, ...]
    reductions: tuple[Reduction, ...]

    @property
    def unit_bytes(self) -> int:
        return max(self.part.element.bits // 8, 1)

    @property
    def units(self) -> int:
        return self.part.bytes // self.unit_bytes

    def sharing(self, lanes: int) -> int:
        """How many of these work on one unit: more than one only to share its reductions."""
        return max(lanes >> (self.units - 1).bit_length(), 1) if self.reductions else 1

    @property
    def functions(self) -> Iterator[Function]:
        yield from (f for each in self.reductions for f in (each.rank, each.value))
        yield self.function


def stores(format: Format, stem: str) -> tuple[Store, ...]:
    """In the order of writing."""
    return tuple(_store(format, part, stem) for part in format.stores)


def _store(format: Format, part: Part, stem: str) -> Store:
    expr, to_a_unit = format.stores[part], 2 if part.element.bits == 4 else 1
    units = np.arange(part.count // to_a_unit)
    j, bits = b.param("j", (0, len(units) - 1)), b.ZERO
    accesses: dict[tuple[object, bytes], Access] = {}
    for half in range(to_a_unit):
        i = b.add(b.mul(j, to_a_unit), half)
        lowering = Lowering(expr, i, units * to_a_unit + half, "ab"[half])
        wanted = lowering.lower(expr, exact=True)
        # The two halves of a byte mostly share their scales.
        same = {
            each.name: accesses.setdefault((each.source, each.table.tobytes()), each).name
            for each in lowering.accesses
        }
        renamed = {name: b.param(to, type=Type.F32) for name, to in same.items()}
        code = elements.narrowed(part.element, substitute(wanted, renamed), part.saturates)
        bits = elements.joined(bits, elements.shifted(code, 4)) if half else code
    name = f"{stem}_part{format.parts.index(part)}"
    made = function(name, f"The bits of `{format}` for a unit of `{part.name}`.", bits=bits)
    used = [each for each in accesses.values() if each.name in made.names]
    return Store(
        part,
        replace(made, feeds_decision=True),
        new=tuple(each for each in used if not isinstance(each.source, Part | Extreme)),
        stored=tuple(each for each in used if isinstance(each.source, Part)),
        reductions=tuple(
            Reduction(each, min(each.source.width, format.dim), *_ranking(each.source.name))
            for each in used
            if isinstance(each.source, Extreme)
        ),
    )


def _ranking(kind: str) -> tuple[Function, Function]:
    x, rank = b.param("x", type=Type.F32), b.param("rank")
    size, back = elements.magnitude(x), b.as_float(rank)
    if kind != "peak":
        # The least of some numbers is the greatest of their negations. Both zeros rank as 0.
        is_negative = b.lt(b.as_bits(x), 0)
        down = is_negative if kind == "high" else b.negate(is_negative)
        size = b.select(elements.is_nan(size), INT_MAX, b.select(down, b.neg(size), size))
        was_negative = b.lt(rank, 0) if kind == "high" else b.lt(0, rank)
        back = b.as_float(elements.joined(b.absolute(rank), b.select(was_negative, 1 << 31, 0)))
    return (
        function(f"rank_for_{kind}", f"An int that is greatest for the {kind}, or NaN.", rank=size),
        function(f"{kind}_of_rank", "The float that has that rank.", x=back),
    )
