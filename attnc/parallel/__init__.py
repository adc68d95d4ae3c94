"""One attention over several devices: each takes some of the heads, or some of the keys."""

from typing import TYPE_CHECKING

from attnc.lazy import on_first_use
from attnc.parallel.heads import HeadShard

if TYPE_CHECKING:
    from attnc.parallel.mesh import MeshOp
    from attnc.parallel.processes import gather_heads, merge_contexts, split_context

__all__ = ["HeadShard", "MeshOp", "gather_heads", "merge_contexts", "split_context"]

# One imports JAX and the other torch, and a user may have either alone.
_HOMES = {"mesh": ("MeshOp",), "processes": ("gather_heads", "merge_contexts", "split_context")}

if not TYPE_CHECKING:
    __getattr__ = on_first_use(__name__, _HOMES)
