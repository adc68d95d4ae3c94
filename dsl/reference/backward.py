"""The gradients of attention, a few rows and keys at a time."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnc.dsl.ir import Type, Variant
from attnc.dsl.reference.batch import Cache, Request, is_misordered, requests, with_slots
from attnc.dsl.reference.expressions import Operand, evaluate
from attnc.dsl.reference.operations import Scale
from attnc.dsl.reference.paged import Call, keys_and_values, mix, product
from attnc.dsl.reference.slopes import Slope, slopes


class Gradients(NamedTuple):
    """Each is shaped like what it is the gradient of."""

    q: Tensor
    k: Tensor
    v: Tensor | None
    inputs: dict[str, Tensor]


@torch.no_grad()
def gradients(
    variant: Variant,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    cu_q_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor | None,
    *,
    d_out: Tensor,
    d_lse: Tensor | None = None,
    kv_starts: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    key_range: Tensor | None = None,
    inputs: Mapping[str, Operand] | None = None,
    wanted: Collection[str] | None = None,
    rows: Tensor | None = None,
    precision: torch.dtype = torch.float64,
    sizes: bool = False,
) -> Gradients:
    """Of `sum(out * d_out) + sum(lse * d_lse)`, in float64, for caches that are split and plain.

    `wanted` names inputs, by default all that are f32. With `rows`, which are distinct, the sums
    are over those rows of `q` alone. A lower `precision` rounds where plain PyTorch in that dtype
    would. A request with wrong metadata has NaN in its rows of `q`'s gradient, and adds to no
    other.

    With `sizes`, an element is instead the root of the summed squares of its terms: how large it
    would be, and so how much a rounding moves it, if nothing cancelled.
    """
    given = with_slots(variant, inputs, kv_lens, block_table, kv_starts)
    if wanted is None:
        wanted = [each.name for each in variant.read_inputs if each.type is Type.F32]

    def zeros(like: Operand) -> Tensor:
        return q.new_zeros(getattr(like, "shape", ()), dtype=torch.float64)

    d_v = None if v_cache is None else zeros(v_cache)
    sums = Gradients(zeros(q), zeros(k_cache), d_v, {name: zeros(given[name]) for name in wanted})
    caches = keys_and_values(variant, k_cache, v_cache, k_scale, v_scale, block_table, kv_starts)
    d_lse = zeros(q[..., 0].T) if d_lse is None else d_lse
    call = _Backward(variant, q, *caches, given, precision, d_out, d_lse, sums, sizes)

    if is_misordered(cu_q_lens):
        sums.q.fill_(math.nan)
        return sums
    chosen = torch.arange(len(q), device="cpu") if rows is None else rows.cpu().long()
    for request, places in requests(chosen, cu_q_lens, kv_lens, key_range):
        if request.is_spoiled(len(q), call.keys, given):
            sums.q[chosen[places]] = math.nan
            continue
        for part in torch.split(chosen[places].to(q.device), call.step_rows):
            call.add(request, part)
    for each in sums.q, sums.k, sums.v:
        if each is not None:
            each.copy_(each.sqrt() if sizes else each.to(precision))
    for each in sums.inputs.values() if sizes else ():
        each.sqrt_()
    return sums


@dataclass(frozen=True)
class _Backward(Call):
    d_out: Tensor
    d_lse: Tensor
    sums: Gradients
    sizes: bool

    def add(self, request: Request, rows: Tensor) -> None:
        """What some rows of one request add to every gradient."""
        variant, r = self.variant, request.index
        env = request.builtins(variant, rows)

        def by_head(x: Tensor) -> Tensor:
            grouped = x.transpose(0, 1).reshape(variant.kv_heads, variant.group, len(rows), -1)
            return grouped.to(self._working)

        out, lse, lost = map(by_head, self.attend(request, rows))
        queries, d_out = (self._round(by_head(x[rows])) for x in (self.q, self.d_out))
        d_lse = by_head(self.d_lse.T[rows])
        # A logit's gradient is `p * (dot(d_out, v) + shift)`.
        shift = self._term(d_out * out).sum(-1, keepdim=True)
        shift = shift + d_lse**2 if self.sizes else d_lse - shift
        scale = evaluate(variant.scale, env, self.inputs).to(self._working)
        _, by_scale = slopes(variant.scale, env, self.inputs)

        if variant.sink is not None and request.has_sink:
            sink = self._round(evaluate(variant.sink, env, self.inputs))
            seen = (sink != -math.inf).expand_as(lse)
            _, reads = slopes(variant.sink, env, self.inputs)
            self._to_inputs(reads, self._round((sink - lse - lost).exp()) * shift, seen)

        for positions, mask in self._seen_keys(request, rows, env):
            keys, values = (
                self._round(each.gather(r, positions, self._working))
                for each in (self.keys, self.values)
            )
            values = values[..., : variant.value_dim]
            dots = self._round(product(queries, keys.mT))
            pair = {**env, "k": positions, "s": self._round(dots * scale)}
            logits = self._round(evaluate(variant.score, pair, self.inputs))
            seen = (mask & (logits != -math.inf)).expand_as(dots)
            p = self._round((logits - lse - lost).exp()).where(seen, 0.0)
            d_p = self._round(product(self._term(d_out), self._term(values).mT))
            # With `sizes` this has `p` where its square belongs. An input's terms from one row err
            # together, and that bounds the square of their sum.
            d_logits = self._round(p * (d_p + shift))
            by_s, reads = slopes(variant.score, pair, self.inputs)
            d_s = self._round(d_logits * self._term(by_s))
            self._to_inputs(reads, d_logits, seen)
            if by_scale:
                self._to_inputs(by_scale, d_s * self._term(dots), seen)

            weights = p
            if self.sizes and variant.keys is not None:
                # A key that is listed n times has one term, n times as large.
                _, which, counts = positions.unique(return_inverse=True, return_counts=True)
                weights = p * counts[which]
            d_dots = d_s * self._term(scale) * (weights if self.sizes else 1)
            d_dots = self._round(d_dots).where(seen, 0.0)
            self.sums.q[rows] += mix(d_dots, seen, self._term(keys)).flatten(0, 1).transpose(0, 1)
            d_values = self.sums.k if self.sums.v is None else self.sums.v
            by_value = p * weights if self.sizes else p
            self._to_keys(self.sums.k, self.keys, r, positions, d_dots, seen, queries)
            self._to_keys(d_values, self.values, r, positions, by_value, seen, d_out)

    def _term(self, x: Tensor) -> Tensor:
        return x * x if self.sizes else x

    def _to_keys(
        self,
        total: Tensor,
        cache: Cache,
        r: int,
        positions: Tensor,
        weights: Tensor,
        seen: Tensor,
        rows: Tensor,
    ) -> None:
        weights, seen = (x.flatten(1, 2).mT[:, None] for x in (weights, seen))
        terms = mix(weights, seen, self._term(rows).flatten(1, 2))[:, 0].transpose(0, 1)
        pages, _ = cache.pages(r, positions)
        places = (pages,) if cache.block_table is None else (pages, positions % total.shape[1])
        terms = (terms * self._term(cache.scales)).double()
        total[..., : terms.shape[-1]].index_put_(places, terms, accumulate=True)

    def _to_inputs(self, reads: list[Slope], d_result: Tensor, seen: Tensor) -> None:
        for read in reads:
            total = self.sums.inputs.get(read.input.name)
            if total is None:
                continue
            terms = (d_result.double() * self._term(read.value)).where(seen, 0.0)
            if not read.indices:
                total += terms.sum()
                continue
            indices = torch.broadcast_tensors(*read.indices)
            bounds = zip(indices, total.shape, strict=True)
            inside = torch.stack([(i >= 0) & (i < size) for i, size in bounds]).all(0)
            terms = terms.sum_to_size(inside.shape)[inside]
            total.index_put_(tuple(i[inside] for i in indices), terms, accumulate=True)
