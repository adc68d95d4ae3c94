"""A score in stages, so that little of it is left to do for each pair of a row and a key.

Each term is a function of its own, and later stages take it as a parameter of the same name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import size_of
from attnc.codegen.ir.statements import Function, decided, function
from attnc.codegen.ir.values import Axis, Prim, Value, ordered
from attnc.codegen.score import terms
from attnc.codegen.score.distance import find_distance
from attnc.codegen.score.line import fit
from attnc.codegen.score.rewriting import moves, names_of, outermost, replaced
from attnc.dsl.ir import Input, Type, Variant

_MOST_HEIGHT = 1e3


@dataclass(frozen=True)
class Term:
    name: str
    type: Type
    function: Function
    # Whether rows have their own. In a table of one head's rows, the term is then of the distance.
    by_row: bool


@dataclass(frozen=True)
class Gather:
    """A read whose address is a row's plus a key's, wherever a tile stays inside the input."""

    term: Term  # the read as it is, for other tiles
    input: Input
    parts: Function  # for each axis n: of_row{n}, of_key{n} and size{n}
    moving: tuple[int, ...]  # the axes that have a part by key


@dataclass(frozen=True)
class Line:
    """Where `fit` holds, a logit is `factor * (core + tilt * (k - k_anchor)) + offset`.

    The factor is then positive. Keys lie from `k_first` to `k_last`, and `k_anchor` is one of them.
    """

    fit: Function
    core: Function | None  # of `s` times `gain`; None for the dot product, which is not yet scaled
    gain: float

    @property
    def always(self) -> bool:
        return self.fit.results["holds"] is b.TRUE

    @property
    def is_bounded(self) -> bool:
        """Whether `factor * core` is never so large that its rounding could show in a weight."""
        squashes = self.core is not None and self.core.results["core"].prim is Prim.TANH
        factor = self.fit.results["factor"].data
        return self.always and squashes and isinstance(factor, float) and factor <= _MOST_HEIGHT

    @property
    def tilts(self) -> bool:
        return self.fit.results["tilt"] is not b.const(0.0)


@dataclass(frozen=True)
class Staged:
    """`direct` and `tabled` may take `k_anchor`, a key nearby, and `onward`, `k` less that."""

    steady: tuple[Term, ...]  # once an item
    tables: tuple[Term, ...]  # once a tile, for each key or each distance
    gather: Gather | None
    direct: Function  # the logit, from `steady` and `gather`
    tabled: Function  # and from `tables` too
    line: Line | None

    @property
    def functions(self) -> list[Function]:
        found = [term.function for term in (*self.steady, *self.tables)]
        found += [self.gather.term.function, self.gather.parts] if self.gather else []
        found += filter(None, (self.line.fit, self.line.core)) if self.line else []
        if self.line and self.line.always:
            return found
        return [*found, self.direct, *[self.tabled] * bool(self.tables)]

    @property
    def needs_one_head(self) -> bool:
        """Whether `tables` are right only for rows that are all of one head."""
        return any(term.by_row or "h" in term.function.names for term in self.tables) or any(
            term.name in table.function.names and term.by_row
            for table in self.tables
            for term in self.steady
        )

    @property
    def reads_by_pair(self) -> bool:
        """Whether, even with `tables`, each logit has a read of its own."""
        return bool(self.gather) or any(
            v.prim is Prim.LOAD and moves(v) for v in self.tabled.values
        )


def stage(variant: Variant, logit: Value, names: Mapping[str, Value]) -> Staged:
    """`names` are the built-in ones, with which `logit` was lowered."""
    if variant.group == 1:
        logit = replaced(logit, {names["h"]: names["g"]})
    logit, distance = find_distance(logit, names)
    # Which way a tile takes depends on all its rows, and the ways round differently.
    is_free = not variant.batch_invariant

    fitted = fit(logit, names["s"], distance)
    if fitted and not is_free and fitted.results["holds"] is not b.TRUE:
        fitted = None
    of_line = (
        [*fitted.results.values(), *[fitted.core] * (fitted.core is not None)] if fitted else []
    )
    if variant.keys and any(name.startswith("k_") for v in of_line for name in names_of(v)):
        fitted, of_line = None, []

    shared, read, parts = [], None, None
    if not variant.keys:
        shared = terms.table_terms(logit, is_free, is_free or variant.group == 1)
        for load in outermost([logit], lambda v: v in shared or _is_read_by_pair(v)):
            if load not in shared and (parts := terms.index_parts(load, distance)):
                read = load
                break
    as_read = _parameters("read", [] if read is None else [read])
    shared = [v for v in shared if v in ordered(replaced(logit, as_read))]
    as_tables = _parameters("table", shared)
    indices = [part for pair in parts or () for part in pair]
    as_steady = _parameters("steady", terms.steady_terms([logit, *of_line, *indices]))
    deciding = decided(logit)

    def staged(name: str, summary: str, given: Mapping[Value, Value], **results: Value) -> Function:
        found = {n: distance.spelled(replaced(v, given)) for n, v in results.items()}
        feeds = not deciding.isdisjoint(results.values())
        return replace(function(name, summary, **found), feeds_decision=feeds)

    def term(value: Value, param: Value, summary: str, given: Mapping[Value, Value]) -> Term:
        name, by_row = str(param.data), Axis.ROW in value.axes
        given = {other: by for other, by in given.items() if other is not value}
        if param in as_tables.values():
            by_row = "distance" in names_of(value)
        return Term(name, value.type, staged(f"score_{name}", summary, given, term=value), by_row)

    def whole(name: str, summary: str, given: Mapping[Value, Value]) -> Function:
        return staged(name, summary, {}, logit=distance.ramped(replaced(logit, given)))

    gather = line = None
    if read is not None and parts and isinstance(input := read.data, Input):
        results = {}
        for n, (of_row, of_key) in enumerate(parts):
            results |= {f"of_row{n}": of_row, f"of_key{n}": of_key, f"size{n}": size_of(input, n)}
        gather = Gather(
            term(read, as_read[read], "What the score reads for a row and a key.", as_steady),
            input,
            staged("score_indices", "Each index of that read, in two parts.", as_steady, **results),
            tuple(n for n, (_, of_key) in enumerate(parts) if of_key is not b.ZERO),
        )
    if fitted:
        summary, core = "What is left of the score on a line.", fitted.core
        line = Line(
            staged("score_line", "The score as a line over a tile.", as_steady, **fitted.results),
            None if core is None else staged("score_core", summary, as_steady, core=core),
            fitted.gain,
        )
    return Staged(
        steady=tuple(term(*x, "A term that no key changes.", as_steady) for x in as_steady.items()),
        tables=tuple(term(*x, "A term that pairs share.", as_steady) for x in as_tables.items()),
        gather=gather,
        direct=whole("score_direct", "The logit, given those terms.", as_steady | as_read),
        tabled=whole("score_tabled", "The logit, given tables.", as_steady | as_read | as_tables),
        line=line,
    )


def _is_read_by_pair(value: Value) -> bool:
    return value.prim is Prim.LOAD and Axis.ROW | Axis.KEY in value.axes


def _parameters(prefix: str, values: list[Value]) -> dict[Value, Value]:
    return {v: b.param(f"{prefix}{n}", v.range, v.axes, v.type) for n, v in enumerate(values)}
