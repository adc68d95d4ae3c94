"""An indexer's sums, and the positions that it picks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnc.dsl.ir import Variant
from attnc.dsl.reference.batch import Cache, Request, is_misordered, requests, with_slots
from attnc.dsl.reference.expressions import Operand, evaluate
from attnc.dsl.reference.operations import Scale, head_scales
from attnc.dsl.reference.paged import STEP_ELEMENTS, STEP_ROWS


@dataclass(frozen=True)
class Sums:
    """Of some rows of one request."""

    request: int
    rows: Tensor
    # float64 [rows, keys]: `score` summed over the heads. A hidden key and a NaN give -inf.
    values: Tensor
    # Likewise, of the terms' magnitudes; 0 where `values` is not finite.
    sizes: Tensor


@torch.no_grad()
def index(variant: Variant, q: Tensor, *batch: Tensor, **keywords: Any) -> Tensor:
    """i32 [tokens, top]: each row's picks in rising order of position, then -1s.

    It takes the arguments of `index_sums`.
    A spoiled request picks nothing, and no row picks a key whose page is outside the cache.
    """
    assert variant.top is not None
    picks = torch.full((len(q), variant.top), -1, dtype=torch.int32, device=q.device)
    for part in index_sums(variant, q, *batch, **keywords):
        # A stable sort leaves ties in the order of their positions.
        best, positions = part.values.sort(dim=1, descending=True, stable=True)
        past = part.values.shape[1]
        chosen = positions.masked_fill(best == -math.inf, past)[:, : variant.top].sort(1).values
        picks[part.rows, : chosen.shape[1]] = chosen.masked_fill(chosen == past, -1).int()
    return picks


def index_sums(
    variant: Variant,
    q: Tensor,
    k_cache: Tensor,
    cu_q_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    k_scale: Scale = None,
    inputs: Mapping[str, Operand] | None = None,
    precision: torch.dtype = torch.float64,
) -> Iterator[Sums]:
    """A lower `precision` rounds the stored keys to it, and works in f32."""
    format = variant.formats.get("k")
    cache = Cache(variant, k_cache, head_scales(None, q.device), block_table, None, format)
    working = torch.float64 if precision == torch.float64 else torch.float32
    given, device = with_slots(variant, inputs, kv_lens, block_table), q.device

    def sums(request: Request, rows: Tensor) -> Sums:
        env = request.builtins(variant, rows)
        scale = (evaluate(variant.scale, env, given) * head_scales(k_scale, device)).to(working)
        queries = q[rows].to(working).transpose(0, 1)
        values = torch.empty((len(rows), request.stop), dtype=torch.float64, device=device)
        sizes = torch.empty_like(values)
        step = max(1, STEP_ELEMENTS // max(len(rows) * variant.heads, variant.head_dim))
        for start in range(0, request.stop, step):
            k = torch.arange(start, min(start + step, request.stop), device=device)
            keys = cache.gather(request.index, k, working)
            # A key's own scale multiplies the product, and so rounds no key.
            if not variant.scales_sums:
                keys = keys.to(precision).to(working)
            s = (queries @ keys.mT * scale)[None]
            scores = evaluate(variant.score, {**env, "k": k, "s": s}, given).expand_as(s)[0]
            total = scores.to(working).sum(0).double()
            seen = evaluate(variant.mask, {**env, "k": k}, given).expand(1, 1, *total.shape)
            seen = seen[0, 0] & cache.pages(request.index, k)[1]
            values[:, k] = total.masked_fill(~seen | total.isnan(), -math.inf)
            sizes[:, k] = scores.abs().sum(0)
        return Sums(request.index, rows, values, sizes.masked_fill(~values.isfinite(), 0))

    if is_misordered(cu_q_lens):
        return
    for request, rows in requests(torch.arange(len(q), device="cpu"), cu_q_lens, kv_lens, None):
        if not request.is_spoiled(len(q), cache, given):
            yield from (sums(request, part) for part in torch.split(rows.to(device), STEP_ROWS))
