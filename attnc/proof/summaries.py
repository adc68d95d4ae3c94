"""Summaries of tables: where their nodes lie, and that each bounds the entries beneath it.

That is proved of the leaves. A target joins them in pairs, which is taken on trust.
"""

import math
from collections.abc import Iterator, Sequence

import z3

from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.values import Prim
from attnc.codegen.mask.summaries import JOB_ENTRIES, JOB_WORDS, LEAF_ENTRIES, MOST_JOBS, Summary
from attnc.dsl.ir import Type
from attnc.proof.claim import Claim, is_seen
from attnc.proof.stages import Stages
from attnc.proof.terms import Term
from attnc.proof.tile import Tile

_NODE_ENTRIES = [1 << n for n in range(LEAF_ENTRIES.bit_length() - 1, JOB_ENTRIES.bit_length())]


def _sizes(summary: Summary, tile: Tile) -> list[Term]:
    return [
        z3.IntVal(dim) if isinstance(dim, int) else tile.names[input_name(summary.table, f"len{n}")]
        for n, dim in enumerate(summary.table.dims)
    ]


def _digits(summary: Summary, tile: Tile, indices: Sequence[Term]) -> list[tuple[Term, Term]]:
    """Of the number of an entry's job, each with its base, from the most significant."""
    digits = list(zip(indices, _sizes(summary, tile), strict=True))
    index, size = digits.pop(summary.axis)
    last = tile.apply(Prim.MAX, [tile.apply(Prim.ADD, [size, z3.IntVal(-1)]), z3.IntVal(0)])
    job, last_job = (tile.integers.quotient(x, JOB_ENTRIES) for x in (index, last))
    return [*digits, (job, tile.apply(Prim.ADD, [last_job, z3.IntVal(1)]))]


def _prefixes(tile: Tile, digits: Sequence[tuple[Term, Term]]) -> list[Term]:
    """The number that the first digit makes, then the first two, and so on."""
    numbers = [digits[0][0]]
    for digit, base in digits[1:]:
        numbers.append(tile.apply(Prim.MUL, [numbers[-1], base]) + digit)
    return numbers


def _are_allowed(numbers: Sequence[Term]) -> Term:
    """A host refuses a table of more jobs."""
    return z3.And(*(z3.And(number >= 0, number < MOST_JOBS) for number in numbers))


def _bound(tile: Tile, type: Type, least: Term, most: Term, entry: Term) -> Term:
    """A NaN counts as both infinities."""
    if type is not Type.F32:
        entry = z3.If(entry, 1, 0) if type is Type.BOOL else entry
        return z3.And(least <= entry, entry <= most)
    is_number = tile.apply(Prim.EQ, [entry, entry], Type.BOOL, type)
    lo, hi = (z3.If(is_number, entry, tile.constant(type, end)) for end in (-math.inf, math.inf))
    return z3.And(*(tile.apply(Prim.LE, x, Type.BOOL, type) for x in ([least, lo], [hi, most])))


def is_seen_by_summaries(stages: Stages, tile: Tile) -> Term:
    """Ask first: each node is then assumed to bound the entries that the mask reads at the key."""
    seen = is_seen(stages, tile)
    tile.summarised = {each.words: each.table.type for each in stages.summaries}
    for table, inside, indices, entry in list(tile.reads):
        for summary in (each for each in stages.summaries if each.table is table):
            word = z3.Function(
                input_name(summary.words), z3.IntSort(), tile.sort(summary.words.type)
            )
            numbers = _prefixes(tile, _digits(summary, tile, indices))
            facts = [_are_allowed(numbers)]
            place = tile.integers.remainder(indices[summary.axis], JOB_ENTRIES)
            for entries in _NODE_ENTRIES:
                node = tile.integers.quotient(place + JOB_ENTRIES, entries)
                at = numbers[-1] * JOB_WORDS + 2 * node
                facts.append(_bound(tile, table.type, word(at), word(at + 1), entry))
            tile.assume(z3.Implies(inside, z3.And(*facts)))
    return seen


def of_leaves(stages: Stages) -> Iterator[Claim]:
    for summary in stages.summaries:
        tile = Tile(stages.variant, only_orders=True)
        sizes = _sizes(summary, tile)
        indices = [tile.unknown(f"index{axis}") for axis in range(len(sizes))]
        tile.assume(*(z3.And(i >= 0, i < size) for i, size in zip(indices, sizes, strict=True)))
        digits, index = _digits(summary, tile, indices), indices[summary.axis]
        numbers = _prefixes(tile, digits)
        tile.assume(_are_allowed(numbers))
        # These follow from what a number's digits are, but z3 is slow to see it.
        for above, number, (digit, base) in zip(numbers, numbers[1:], digits[1:], strict=False):
            quotient, rest = (tile.apply(prim, [number, base]) for prim in (Prim.QUOT, Prim.REM))
            tile.assume(quotient == above, rest == digit)
        # A scan is known by its samples beside `k`.
        tile.assume(tile.index == index)
        ints = tile.integers
        leaf = tile.call(
            summary.leaf,
            job=ints.within(numbers[-1], 0, MOST_JOBS),
            leaf=ints.quotient(ints.remainder(index, JOB_ENTRIES), LEAF_ENTRIES),
            k_first=index - ints.remainder(index, LEAF_ENTRIES),
        )
        entry = tile.read(summary.table, z3.BoolVal(True), indices)
        holds = _bound(tile, summary.table.type, leaf["least"], leaf["most"], entry)
        yield Claim(
            f"a leaf of the summary of `{summary.table.name}` bounds its entries", tile, holds
        )
