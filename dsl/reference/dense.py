"""The dense call: the packed one, with a request and a page for each row of the batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attnc.dsl.ir import Variant
from attnc.dsl.reference.backward import Gradients, gradients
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
    arguments = _packed(q, k, v)
    out, lse = attention(variant.for_dense(), *arguments, inputs=inputs, precision=precision)
    rows = batch, q_len
    return out.unflatten(0, rows).transpose(1, 2), lse.unflatten(1, rows).transpose(0, 1)


def dense_gradients(
    variant: Variant,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    d_out: Tensor,
    d_lse: Tensor | None = None,
    **keywords: Any,
) -> Gradients:
    """It takes the keywords of `gradients`, and has the dense call's shapes."""
    d_out = d_out.transpose(1, 2).flatten(0, 1)
    d_lse = None if d_lse is None else d_lse.transpose(0, 1).flatten(1)
    by = gradients(variant.for_dense(), *_packed(q, k, v), d_out=d_out, d_lse=d_lse, **keywords)
    d_q = by.q.unflatten(0, (q.shape[0], q.shape[2])).transpose(1, 2)
    d_v = None if by.v is None else by.v.transpose(1, 2)
    return Gradients(d_q, by.k.transpose(1, 2), d_v, by.inputs)


def _packed(
    q: Tensor, k: Tensor, v: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    batch, _, q_len, _ = q.shape
    r = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    caches = k.transpose(1, 2), None if v is None else v.transpose(1, 2)
    metadata = r * q_len, r.new_full((batch,), k.shape[2]), r[:-1, None]
    return q.transpose(1, 2).flatten(0, 1), *caches, *metadata
