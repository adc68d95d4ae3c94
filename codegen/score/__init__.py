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
from attnc.codegen.score.line import Fit, fit
from attnc.codegen.score.rewriting import moves, names_of, replaced
from attnc.dsl.ir import Input, Type, Variant

# Up to this, a capped logit is too small for its rounding to show in a weight.
_MOST_HEIGHT = 1e3


@dataclass(frozen=True)
class Term:
    name: str
    type: Type
    function: Function
    by_row: bool  # whether rows have their own; for a table, whether it is of the distance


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
    def functions(self) -> list[Function]:
        return [self.fit, self.core] if self.core else [self.fit]

    @property
    def always(self) -> bool:
        return self.fit.results["holds"] is b.TRUE

    @property
    def is_bounded(self) -> bool:
        """Whether no logit is huge."""
        squashes = self.core is not None and self.core.results["core"].prim is Prim.TANH
        factor = self.fit.results["factor"].data
        return self.always and squashes and isinstance(factor, float) and factor <= _MOST_HEIGHT

    @property
    def tilts(self) -> bool:
        return self.fit.results["tilt"] is not b.const(0.0)


@dataclass(frozen=True)
class Staged:
    """A target takes the stages that pay on it."""

    steady: tuple[Term, ...]  # once an item; each may take earlier ones
    direct: Function  # the logit, from `steady`
    gather: Gather | None
    # The logit, from `gather` too. It converts no distance, but may take `k_anchor`, a position
    # near the key or else `anchor`'s, and the float `onward`, which is `k` less that.
    ramped: Function
    anchor: Function
    tables: tuple[Term, ...]  # once a tile, for each key or each distance
    tabled: Function  # `ramped`, from `tables` too
    line: Line | None

    def with_steady(self, *functions: Function) -> list[Function]:
        """The functions of the steady terms that these need, and then these."""
        found = list(functions)
        for term in reversed(self.steady):
            if any(term.name in each.names for each in found):
                found.insert(0, term.function)
        return found

    def reads_token(self, term: Term) -> bool:
        return any({"q", "t"} & set(each.names) for each in self.with_steady(term.function))

    @property
    def needs_one_head(self) -> bool:
        """Whether `tables` are right only for rows that are all of one head."""
        needed = self.with_steady(*(term.function for term in self.tables))
        return any(term.by_row for term in self.tables) or any("h" in f.names for f in needed)

    @property
    def reads_by_pair(self) -> bool:
        """Whether, even with `tables`, each logit has a read of its own."""
        reads = (v for v in self.tabled.values if v.prim is Prim.LOAD)
        return self.gather is not None or any(map(moves, reads))


def _is_usable(fitted: Fit, variant: Variant) -> bool:
    holds = fitted.results["holds"]
    if variant.batch_invariant:
        # Which way a tile takes depends on all its rows, and the ways round differently.
        return holds is b.TRUE
    return not variant.keys or not any(name.startswith("k_") for name in names_of(holds))


def stage(variant: Variant, logit: Value, names: Mapping[str, Value]) -> Staged:
    """`names` are the built-in ones, with which `logit` was lowered."""
    if variant.group == 1:
        logit = replaced(logit, {names["h"]: names["g"]})
    logit, distance = find_distance(logit, names)
    fitted = fit(logit, names["s"], distance)
    fitted = fitted if fitted and _is_usable(fitted, variant) else None

    # Whether a request's heads get their own tiles depends on its length.
    by_head = variant.group == 1 or not variant.batch_invariant
    shared = [] if variant.keys else terms.table_terms(logit, by_head)
    read, parts = (None, []) if variant.keys else terms.gathered(logit, shared, distance)
    as_read = _parameters("read", [] if read is None else [read])
    as_tables = _parameters("table", [v for v in shared if v in ordered(replaced(logit, as_read))])
    roots = [logit, *(fitted.values if fitted else ()), *(x for pair in parts for x in pair)]
    as_steady = _parameters("steady", terms.steady_terms(roots))
    deciding = decided(logit)

    def staged(name: str, summary: str, but: Value | None = None, **results: Value) -> Function:
        given = {value: param for value, param in as_steady.items() if value is not but}
        found = {n: distance.spelled(replaced(v, given)) for n, v in results.items()}
        feeds = not deciding.isdisjoint(results.values())
        return replace(function(f"score_{name}", summary, **found), feeds_decision=feeds)

    def term(value: Value, param: Value, summary: str) -> Term:
        name, by_row = str(param.data), Axis.ROW in value.axes
        by_row = "distance" in names_of(value) if value in as_tables else by_row
        return Term(name, value.type, staged(name, summary, value, term=value), by_row)

    def ramped(name: str, summary: str, given: Mapping[Value, Value]) -> Function:
        return staged(name, summary, logit=distance.ramped(replaced(logit, {**as_steady, **given})))

    gather = line = None
    if read is not None and isinstance(input := read.data, Input):
        split: dict[str, Value] = {}
        for n, (of_row, of_key) in enumerate(parts):
            split |= {f"of_row{n}": of_row, f"of_key{n}": of_key, f"size{n}": size_of(input, n)}
        gather = Gather(
            term(read, as_read[read], "What the score reads for a row and a key."),
            input,
            staged("indices", "Each index of that read, in two parts.", None, **split),
            tuple(n for n, (_, of_key) in enumerate(parts) if of_key is not b.ZERO),
        )
    if fitted:
        summary, core = "What is left of the score on a line.", fitted.core
        line = Line(
            staged("line", "The score as a line over a tile.", None, **fitted.results),
            None if core is None else staged("core", summary, core=core),
            fitted.gain,
        )
    first = b.over_rows(Prim.ROW_MIN, b.maximum(distance.origin, 0))
    return Staged(
        steady=tuple(term(*each, "A term that no key changes.") for each in as_steady.items()),
        direct=staged("direct", "The logit, from the scaled dot product.", logit=logit),
        gather=gather,
        ramped=ramped("ramped", "The logit, from the scaled dot product.", as_read),
        anchor=function("score_anchor", "A position near the tile's rows.", k_anchor=first),
        tables=tuple(term(*each, "A term that pairs share.") for each in as_tables.items()),
        tabled=ramped(
            "tabled", "The logit, given the terms that pairs share.", as_read | as_tables
        ),
        line=line,
    )


def _parameters(prefix: str, values: list[Value]) -> dict[Value, Value]:
    return {v: b.param(f"{prefix}{n}", v.range, v.axes, v.type) for n, v in enumerate(values)}
