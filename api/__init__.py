"""A compiler from a few lines of attention spec to paged-attention kernels."""

from importlib import import_module
from typing import TYPE_CHECKING

from attnc.dsl.errors import AttncError, InputError, SpecError, TargetError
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

    def __getattr__(name):
        if name in ("compat", "integrations", "parallel"):
            return import_module(f"attnc.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"attnc.{_HOMES[name]}"), name)
        return value
