"""The dense call: the packed one, with a request and a page for each row of the batch."""

from collections.abc import Mapping

import torch
from torch import Tensor

from attnc.dsl.ir import Variant
from attnc.dsl.reference.expressions import Operand
from attnc.dsl.reference.paged import attention


def dense(
    variant: Variant,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    inputs: Mapping[str, Operand] | None = None,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """Returns out [batch, heads, q_len, value_dim] and lse [batch, heads, q_len], both float64."""
    batch, _, q_len, _ = q.shape
    r = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    out, lse = attention(
        variant.for_dense(),
        q.transpose(1, 2).flatten(0, 1),
        k.transpose(1, 2),
        None if v is None else v.transpose(1, 2),
        r * q_len,
        r.new_full((batch,), k.shape[2]),
        r[:-1, None],
        inputs=inputs,
        precision=precision,
    )
    rows = batch, q_len
    return out.unflatten(0, rows).transpose(1, 2), lse.unflatten(1, rows).transpose(0, 1)
