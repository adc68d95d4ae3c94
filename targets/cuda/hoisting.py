"""An indexer's score, less the reads that no key changes. Those are made once for each head.

The compiler leaves a guarded load inside the loop over keys, where it costs as much as the product.
"""

from attnc.codegen.ir.hoisting import steady_reads, with_parameters
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import ordered

# Each takes a register for every head that a thread scores. Further reads stay in the score.
_MOST_READS = 4


def hoist(score: Function | None) -> tuple[Function | None, dict[str, Function]]:
    """The score, and the reads by the parameter of it that each gives."""
    if score is None:
        return None, {}
    loads = steady_reads(score)
    within_indices = set(ordered(*(arg for load in loads for arg in load.args)))
    outermost = [load for load in loads if load not in within_indices][:_MOST_READS]
    names = {load: f"input{n}" for n, load in enumerate(outermost)}
    summary = "What the score reads whatever the key."
    reads = {name: function(f"read_{name}", summary, given=load) for load, name in names.items()}
    return with_parameters(score, names), reads
