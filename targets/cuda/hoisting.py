"""An indexer's score, less the reads that no key changes. Those are made once for each head.

The compiler leaves a guarded load inside the loop over keys, where it costs as much as the product.
"""

from dataclasses import dataclass

from attnc.codegen import build as b
from attnc.codegen.statements import Function, function
from attnc.codegen.values import Axis, Prim, Value, make, ordered

# Each takes a register for every head that a thread scores. Further reads stay in the score.
_MOST_READS = 4


@dataclass(frozen=True)
class Hoisted:
    score: Function | None
    reads: dict[str, Function]  # by the parameter of `score` that each gives


def hoist(score: Function | None) -> Hoisted:
    if score is None:
        return Hoisted(None, {})
    loads = [v for v in score.values if v.prim is Prim.LOAD and Axis.KEY not in v.axes]
    within_indices = set(ordered(*(arg for load in loads for arg in load.args)))
    outermost = [load for load in loads if load not in within_indices][:_MOST_READS]
    names = {load: f"input{n}" for n, load in enumerate(outermost)}

    new: dict[Value, Value] = {}
    for v in score.values:
        if v in names:
            new[v] = b.param(names[v], v.range, v.axes, v.type)
        else:
            args = tuple(new[arg] for arg in v.args)
            new[v] = make(v.prim, v.type, args, data=v.data, within=v.range, axes=v.axes)
    results = {name: new[value] for name, value in score.results.items()}
    summary = "What the score reads whatever the key."
    return Hoisted(
        function(score.name, score.summary, **results),
        {name: function(f"read_{name}", summary, given=load) for load, name in names.items()},
    )
