"""A compiler from a few lines of attention spec to paged-attention kernels."""

from typing import TYPE_CHECKING

from attnc.dsl.errors import AttncError, InputError, SpecError, TargetError
from attnc.lazy import on_first_use
from attnc.loading import compile, load

if TYPE_CHECKING:
    from attnc import integrations as integrations
    from attnc.indexer import Indexer
    from attnc.op import Op
    from attnc.plan import Plan
    from attnc.shared import merge_states, to_slots

__all__ = [
    "AttncError",
    "Indexer",
    "InputError",
    "Op",
    "Plan",
    "SpecError",
    "TargetError",
    "compile",
    "load",
    "merge_states",
    "to_slots",
]

# These import NumPy, which checking a spec and generating source do not need.
_HOMES = {
    "Indexer": "indexer",
    "Op": "op",
    "Plan": "plan",
    "merge_states": "shared",
    "to_slots": "shared",
}

if not TYPE_CHECKING:
    __getattr__ = on_first_use(__name__, _HOMES, ("compat", "integrations", "parallel"))
