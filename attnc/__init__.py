"""A compiler from a few lines of attention spec to paged-attention kernels."""

from typing import TYPE_CHECKING

from attnc.call.loading import compile, load
from attnc.dsl.errors import AttncError, InputError, SpecError, SpecWarning, TargetError
from attnc.lazy import on_first_use

if TYPE_CHECKING:
    from attnc import integrations as integrations
    from attnc.call.op import Indexer, Op, merge_states, to_slots
    from attnc.call.plan import Plan

__all__ = [
    "AttncError",
    "Indexer",
    "InputError",
    "Op",
    "Plan",
    "SpecError",
    "SpecWarning",
    "TargetError",
    "compile",
    "load",
    "merge_states",
    "to_slots",
]

# These import NumPy, which checking a spec and generating source do not need.
_HOMES = {"call.op": ("Indexer", "Op", "merge_states", "to_slots"), "call.plan": ("Plan",)}

if not TYPE_CHECKING:
    __getattr__ = on_first_use(__name__, _HOMES, ("compat", "integrations", "parallel"))
