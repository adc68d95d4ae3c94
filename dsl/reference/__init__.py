"""What a variant means: its IR, evaluated in float64 on the tensors' own device."""

from attnc.dsl.reference.backward import Gradients, gradients
from attnc.dsl.reference.dense import dense, dense_gradients
from attnc.dsl.reference.expressions import evaluate, visible
from attnc.dsl.reference.indexer import index, index_sums
from attnc.dsl.reference.operations import (
    append,
    merge_states,
    rounded_queries,
    to_slots,
    unfused,
)
from attnc.dsl.reference.paged import attention, listed_keys

__all__ = [
    "Gradients",
    "append",
    "attention",
    "dense",
    "dense_gradients",
    "evaluate",
    "gradients",
    "index",
    "index_sums",
    "listed_keys",
    "merge_states",
    "rounded_queries",
    "to_slots",
    "unfused",
    "visible",
]
