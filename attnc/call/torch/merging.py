"""The gradients of `merge_states`, in torch's own operators."""

import math

import torch
from torch import Tensor


def merge_gradients(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, d_out: Tensor, d_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """An empty part gets zeros, and gives the other nothing, whatever its `out` holds."""
    empty_a, empty_b = lse_a.isinf(), lse_b.isinf()
    lead = lse_a.masked_fill(empty_a, -math.inf) - lse_b.masked_fill(empty_b, -math.inf)
    share_a, share_b = lead.sigmoid(), (-lead).sigmoid()
    pull = (d_out.float() * (out_a.float() - out_b.float())).sum(-1).T
    pull = torch.where(empty_a | empty_b, 0.0, share_a * share_b * pull)

    def of_part(share: Tensor, empty: Tensor, pull: Tensor) -> tuple[Tensor, Tensor]:
        d_part = (share.T[..., None] * d_out).masked_fill(empty.T[..., None], 0.0)
        return d_part.to(d_out.dtype), (share * d_lse + pull).masked_fill(empty, 0.0)

    return *of_part(share_a, empty_a, pull), *of_part(share_b, empty_b, -pull)
