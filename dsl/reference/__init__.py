"""What a variant means: its IR, evaluated in float64 on the tensors' own device."""

from attnc.dsl.reference.expressions import evaluate, visible
from attnc.dsl.reference.layouts import unfused
from attnc.dsl.reference.operations import append, merge_states, to_slots
from attnc.dsl.reference.paged import attention

__all__ = ["append", "attention", "evaluate", "merge_states", "to_slots", "unfused", "visible"]
