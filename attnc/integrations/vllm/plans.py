"""The plans of one pass through a model.

They are not kept in a step's metadata: each group of caches has its own, and would plan again.
"""

from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context

from attnc.call.op import Op
from attnc.call.plan import Plan
from attnc.integrations.serving import Plans


def plan_of(op: Op, layer: object, cu_q_lens: Tensor, kv_lens: Tensor, /, **rest: Any) -> Plan:
    by_batch = get_forward_context().additional_kwargs.setdefault("attnc_plans", {})
    plans: Plans = by_batch.setdefault(cu_q_lens.data_ptr(), Plans())
    return plans.of(op, layer, cu_q_lens, kv_lens, **rest)
