"""Summaries of tables: the least and the greatest entry of each aligned stretch along one axis.

A call makes them before it attends, since a table may change under a plan. A *job* covers 1,024
entries of one line, as a binary tree: node 1 is all of them, and nodes 32 to 63 are its leaves of
32 entries. Node `n` of a job has its least at `job * JOB_WORDS + 2 * n`, and then its greatest.
A target asks `Summary.leaf` for the leaves, and joins them in pairs.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import LENGTH, input_name
from attnc.codegen.ir.integers import floor_div, floor_mod, saturating_mul, shift
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Axis, Prim, Value, make
from attnc.dsl.ir import INT_MAX, Input, Type

_LEAF_BITS, _JOB_BITS = 5, 10
LEAF_ENTRIES, JOB_ENTRIES = 1 << _LEAF_BITS, 1 << _JOB_BITS
JOB_WORDS = 4 * JOB_ENTRIES // LEAF_ENTRIES
# A host refuses a table that needs more, so that a word's place counts in 32 bits.
MOST_JOBS = INT_MAX // JOB_WORDS


@dataclass(frozen=True)
class Summary:
    """Functions read it as the dense input `words`: f32 for a table of floats, or else i32."""

    table: Input
    axis: int
    words: Input  # its name starts with a digit, as no name in a spec does

    @staticmethod
    def of(table: Input, axis: int, label: str) -> "Summary":
        type = Type.F32 if table.type is Type.F32 else Type.I32
        return Summary(table, axis, Input(f"{label}_{table.name}", type, ("_",), table.span))

    @property
    def _sizes(self) -> list[Value]:
        return [
            b.const(dim) if isinstance(dim, int) else b.param(name, LENGTH)
            for axis, dim in enumerate(self.table.dims)
            for name in [input_name(self.table, f"len{axis}")]
        ]

    @property
    def _jobs_a_line(self) -> Value:
        return b.add(floor_div(b.maximum(b.sub(self._sizes[self.axis], 1), 0), JOB_ENTRIES), 1)

    @cached_property
    def jobs(self) -> Function:
        others = (b.maximum(size, 1) for n, size in enumerate(self._sizes) if n != self.axis)
        is_filled = b.both(*(b.lt(0, size) for size in self._sizes))
        count = b.select(is_filled, reduce(saturating_mul, others, self._jobs_a_line), 0)
        summary = f"The jobs that summarise `{self.table.name}`."
        return function(input_name(self.words, "jobs"), summary, jobs=count)

    @cached_property
    def leaf(self) -> Function:
        """Of a `job`, with `leaf` from 0 to 31 across rows. A line's last entry fills its tree."""
        job = b.param("job", (0, MOST_JOBS))
        leaf = b.param("leaf", (0, JOB_ENTRIES // LEAF_ENTRIES - 1), Axis.ROW)
        sizes, indices = self._sizes, {}
        line = floor_div(job, self._jobs_a_line)
        for axis, size in reversed(list(enumerate(sizes))):
            if axis != self.axis:
                indices[axis] = floor_mod(line, b.maximum(size, 1))
                line = floor_div(line, b.maximum(size, 1))
        start = b.mul(
            floor_mod(job, self._jobs_a_line), JOB_ENTRIES, (0, INT_MAX - JOB_ENTRIES + 1)
        )
        start, last = b.add(start, b.mul(leaf, LEAF_ENTRIES)), b.sub(sizes[self.axis], 1)

        def entry(offset: Value, if_nan: float) -> Value:
            at = indices | {self.axis: b.minimum(b.add(start, offset), last)}
            where = (at[axis] for axis in range(len(sizes)))
            x = make(Prim.LOAD, self.table.type, (b.TRUE, *where), data=self.table)
            if x.type is Type.F32:
                return b.select(b.eq(x, x), x, if_nan)
            return b.select(x, 1, 0) if x.type is Type.BOOL else x

        def scan(combine: Prim, if_nan: float) -> Value:
            step = make(Prim.STEP, Type.I32, within=(1, LEAF_ENTRIES - 1), axes=Axis.STEP)
            args = entry(b.ZERO, if_nan), b.const(LEAF_ENTRIES - 1), entry(step, if_nan)
            return make(Prim.SCAN, self.words.type, args, data=combine, axes=Axis.ROW)

        return function(
            input_name(self.words, "leaf"),
            f"The least and the greatest of {LEAF_ENTRIES} entries of `{self.table.name}`.",
            least=scan(Prim.MIN, -math.inf),
            most=scan(Prim.MAX, math.inf),
        )

    def between(self, indices: list[Value], last: Value) -> tuple[Value, Value, Value]:
        """Bounds on what reads give from `indices`, up to `last` along the axis, and whether they
        hold. Two nodes cover the stretch, and an aligned one of up to 2,048 entries exactly.
        """
        sizes, line = self._sizes, b.ZERO
        inside: list[Value] = []
        for axis, (index, size) in enumerate(zip(indices, sizes, strict=True)):
            if axis != self.axis:
                inside += b.le(0, index), b.lt(index, size)
                line = b.add(b.mul(line, size), index)
        first, size = indices[self.axis], sizes[self.axis]
        top = b.maximum(b.sub(size, 1), 0)
        ends = [b.minimum(b.maximum(end, 0), top) for end in (first, last)]

        def is_apart(bits: int) -> Value:
            return b.lt(1, b.sub(floor_div(ends[1], 1 << bits), floor_div(ends[0], 1 << bits)))

        wider = (b.select(is_apart(bits), 1, 0) for bits in range(_LEAF_BITS, _JOB_BITS))
        level = reduce(b.add, wider, b.const(_LEAF_BITS))

        def word(end: Value, side: int) -> Value:
            job = b.add(b.mul(line, self._jobs_a_line), floor_div(end, JOB_ENTRIES))
            node = shift(Prim.SHR, b.add(floor_mod(end, JOB_ENTRIES), JOB_ENTRIES), level)
            at = b.add(b.mul(job, JOB_WORDS), b.add(b.mul(node, 2), side))
            exists = b.both(*inside, b.le(0, last), b.lt(b.maximum(first, 0), size))
            return make(Prim.LOAD, self.words.type, (exists, at), data=self.words)

        least, most = b.minimum(*(word(x, 0) for x in ends)), b.maximum(*(word(x, 1) for x in ends))
        leaves = b.either(b.lt(first, 0), b.le(size, last))
        zero = 0.0 if self.words.type is Type.F32 else 0
        least = b.select(leaves, b.minimum(least, zero), least)
        most = b.select(leaves, b.maximum(most, zero), most)
        if self.table.type is Type.BOOL:
            least, most = b.ne(least, 0), b.ne(most, 0)
        return least, most, b.negate(is_apart(_JOB_BITS))
