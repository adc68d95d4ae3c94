"""Cutting a function at its reductions across a tile's rows.

A tile has more rows than a sub-group has lanes, so each lane folds several rows in a loop. What
follows the reductions then runs once.
"""

from dataclasses import dataclass

from attnc.codegen.ir import build as b
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Prim, Value, make

REDUCTIONS = (Prim.ROW_MIN, Prim.ROW_MAX, Prim.ROW_ANY, Prim.ROW_ALL)


@dataclass(frozen=True)
class Cut:
    reductions: dict[str, Prim]  # by the name that `rest` reads each one's result under
    terms: Function  # of one row: what it adds to each reduction, in that order
    rest: Function


def cut(whole: Function) -> Cut:
    reductions: dict[str, Prim] = {}
    terms: dict[str, Value] = {}
    rebuilt: dict[Value, Value] = {}
    for value in whole.values:
        if value.prim in REDUCTIONS:
            name = f"across{len(terms)}"
            reductions[name], terms[f"term{len(terms)}"] = value.prim, value.args[0]
            rebuilt[value] = b.param(name, value.range, value.axes, value.type)
        else:
            args = tuple(rebuilt[arg] for arg in value.args)
            rebuilt[value] = make(
                value.prim, value.type, args, data=value.data, within=value.range, axes=value.axes
            )
    results = {name: rebuilt[value] for name, value in whole.results.items()}
    return Cut(
        reductions,
        function(whole.name, whole.summary, **terms),
        function(whole.name, whole.summary, **results),
    )
