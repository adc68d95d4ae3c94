"""Taking a function's reads of tables out of the loop over keys.

A TPU gathers slowly, and its compiler leaves a gather's loop where it finds it.
"""

from attnc.codegen import build as b
from attnc.codegen.statements import Function, function
from attnc.codegen.values import Axis, Prim, Value, make


def hoisted(whole: Function) -> tuple[Function | None, Function]:
    """The reads that are the same for every key, and `whole` with them as parameters."""
    reads: dict[str, Value] = {}
    new: dict[Value, Value] = {}
    for value in whole.values:
        if value.prim is Prim.LOAD and Axis.KEY not in value.axes:
            name = f"read{len(reads)}"
            reads[name] = value
            new[value] = b.param(name, value.range, value.axes, value.type)
        else:
            args = tuple(new[arg] for arg in value.args)
            new[value] = make(
                value.prim, value.type, args, data=value.data, within=value.range, axes=value.axes
            )
    if not reads:
        return None, whole
    results = {name: new[value] for name, value in whole.results.items()}
    rest = function(whole.name, whole.summary, **results)
    summary = f"What `_{whole.name}` reads that is the same for every key."
    used = {name: value for name, value in reads.items() if name in rest.names}
    return function(f"{whole.name}_reads", summary, **used), rest
