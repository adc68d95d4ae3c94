"""Taking a function's reads of tables out of the loop over keys, where compilers leave them."""

from collections.abc import Mapping

from attnc.codegen.ir import build as b
from attnc.codegen.ir.evaluate import run
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Axis, Prim, Value, make, ordered
from attnc.dsl.ir import Type


def steady_reads(whole: Function) -> list[Value]:
    """Those that are the same for every key, in order."""
    return [v for v in whole.values if v.prim is Prim.LOAD and Axis.KEY not in v.axes]


def with_parameters(whole: Function, names: Mapping[Value, str]) -> Function:
    """`whole`, taking these values as parameters."""
    new: dict[Value, Value] = {}
    for v in whole.values:
        if v in names:
            new[v] = b.param(names[v], v.range, v.axes, v.type)
        else:
            args = tuple(new[arg] for arg in v.args)
            new[v] = make(v.prim, v.type, args, data=v.data, within=v.range, axes=v.axes)
    results = {name: new[value] for name, value in whole.results.items()}
    return function(whole.name, whole.summary, **results)


def substitute(root: Value, names: Mapping[str, Value]) -> Value:
    """`root` with values for the parameters of these names, each within that one's range."""
    new: dict[Value, Value] = {}
    for v in ordered(root):
        args = tuple(new[arg] for arg in v.args)
        if v.prim is Prim.PARAM:
            new[v] = names.get(str(v.data), v)
        else:
            new[v] = v if args == v.args else folded(b.rebuild(v, args))
    return new[root]


def folded(v: Value) -> Value:
    """A dialect that prints Python would work out an int of literals without wrapping."""
    of_literals = v.args and all(arg.is_const for arg in v.args)
    if of_literals and v.type is Type.I32 and v.prim is not Prim.LOAD:
        return b.const(int(run(function("folded", "", x=v), {})["x"]))
    return v
