"""A TPU gathers slowly, so a function's reads that no key changes are made once, together."""

from attnc.codegen.ir.hoisting import steady_reads, with_parameters
from attnc.codegen.ir.statements import Function, function


def hoisted(whole: Function) -> tuple[Function | None, Function]:
    """The reads that are the same for every key, and `whole` with them as parameters."""
    names = {read: f"read{n}" for n, read in enumerate(steady_reads(whole))}
    if not names:
        return None, whole
    rest = with_parameters(whole, names)
    summary = f"What `_{whole.name}` reads that is the same for every key."
    used = {name: read for read, name in names.items() if name in rest.names}
    return function(f"{whole.name}_reads", summary, **used), rest
