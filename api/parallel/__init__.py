"""One attention over several devices: each takes some of the heads, or some of the keys."""

from importlib import import_module
from typing import TYPE_CHECKING

from attnc.parallel.heads import HeadShard

if TYPE_CHECKING:
    from attnc.parallel.mesh import MeshOp
    from attnc.parallel.processes import gather_heads, merge_contexts, split_context

__all__ = ["HeadShard", "MeshOp", "gather_heads", "merge_contexts", "split_context"]

# One imports JAX and the other torch, and a user may have either alone.
_HOMES = {
    "MeshOp": "mesh",
    "gather_heads": "processes",
    "merge_contexts": "processes",
    "split_context": "processes",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value
