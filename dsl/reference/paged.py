"""Attention over a paged cache, a few rows and keys at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnc.dsl.ir import DType, Variant
from attnc.dsl.reference.batch import Cache, Request, is_misordered, requests, with_slots
from attnc.dsl.reference.expressions import Operand, evaluate
from attnc.dsl.reference.operations import Scale, head_scales, unfused

# The most elements in one step's logits or gathered keys, which bounds memory at any context.
STEP_ELEMENTS = 2**21
STEP_ROWS = 64


@torch.no_grad()
def attention(
    variant: Variant,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    cu_q_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor | None,
    *,
    kv_starts: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    key_range: Tensor | None = None,
    inputs: Mapping[str, Operand] | None = None,
    rows: Sequence[int] | Tensor | None = None,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """Returns out [rows, heads, value_dim] and lse [heads, rows], both float64.

    `rows` picks rows of `q`, in any order. A lower `precision` rounds where plain PyTorch in that
    dtype would: the dequantised cache, the dot products, the logits, the probabilities and `out`.
    Keys that it cannot hold are rounded as stored, and `k_scale` then multiplies their products.
    Wrong metadata gives NaN: in a request's rows or, for a page, in those that see one of its keys.
    """
    caches = k_cache, v_cache, k_scale, v_scale, block_table, kv_starts
    given = with_slots(variant, inputs, kv_lens, block_table, kv_starts)
    call = Call(variant, q, *keys_and_values(variant, *caches), given, precision)

    every = torch.arange(len(q), device="cpu")
    chosen = every if rows is None else torch.as_tensor(rows, device="cpu").long()
    shape = (len(chosen), variant.heads)
    out = q.new_zeros((*shape, variant.value_dim), dtype=torch.float64)
    lse = q.new_full(shape, -math.inf, dtype=torch.float64)
    if is_misordered(cu_q_lens):
        return out.fill_(math.nan), lse.T.contiguous().fill_(math.nan)
    for request, places in requests(chosen, cu_q_lens, kv_lens, key_range):
        if request.is_spoiled(len(q), call.keys, call.inputs):
            out[places] = lse[places] = math.nan
            continue
        for part in torch.split(places, call.step_rows):
            out[part], lse[part], _ = call.attend(request, chosen[part].to(q.device))
    return out, lse.T.contiguous()


def keys_and_values(
    variant: Variant,
    k_cache: Tensor,
    v_cache: Tensor | None,
    k_scale: Scale,
    v_scale: Scale,
    *places: Tensor | None,
) -> tuple[Cache, Cache]:
    """`places` are `block_table` and `kv_starts`."""
    k_cache, v_cache = unfused(variant, k_cache, v_cache)
    if variant.latent:
        v_cache = k_cache
        v_scale = k_scale if v_scale is None else v_scale
    assert v_cache is not None
    table, starts = places
    of_keys, device = variant.formats.get("k"), k_cache.device
    of_values = variant.formats.get("v", of_keys)
    return (
        Cache(variant, k_cache, head_scales(k_scale, device), table, starts, of_keys),
        Cache(variant, v_cache, head_scales(v_scale, device), table, starts, of_values),
    )


@dataclass(frozen=True)
class Call:
    """Tensors of one step are laid out [kv_heads, group, rows, keys or channels]."""

    variant: Variant
    q: Tensor
    keys: Cache
    values: Cache
    inputs: Mapping[str, Operand]
    precision: torch.dtype

    @property
    def step_rows(self) -> int:
        """With `keys`, each row has candidates of its own."""
        return STEP_ROWS if self.variant.keys is None else 1

    @property
    def _working(self) -> torch.dtype:
        return torch.float64 if self.precision == torch.float64 else torch.float32

    def _round(self, x: Tensor) -> Tensor:
        return x.to(self.precision).to(self._working)

    def attend(self, request: Request, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Some rows of one request: out [rows, heads, value_dim], lse [rows, heads], and what the
        lse lost to rounding. Beside a logit such as the least f32, that is the whole denominator.
        """
        variant = self.variant
        env = request.builtins(variant, rows)
        shape = (variant.kv_heads, variant.group, len(rows))
        queries = self._round(self.q[rows]).transpose(0, 1).reshape(*shape, -1)
        scale = evaluate(variant.scale, env, self.inputs).to(self._working)

        # The softmax so far: its largest logit, its denominator relative to that, and its result.
        peak = queries.new_full((*shape, 1), -math.inf)
        if variant.sink is not None and request.has_sink:
            peak = self._round(evaluate(variant.sink, env, self.inputs)).expand_as(peak)
        total = (peak != -math.inf).to(self._working)
        out = queries.new_zeros((*shape, variant.value_dim))

        for positions, mask in self._seen_keys(request, rows, env):
            s = self._round(self._round(self._products(queries, request, positions)) * scale)
            scores = evaluate(variant.score, {**env, "k": positions, "s": s}, self.inputs)
            scores = torch.where(self.keys.pages(request.index, positions)[1], scores, math.nan)
            logits = torch.where(mask, self._round(scores), -math.inf).expand_as(s)

            old_peak, peak = peak, torch.maximum(peak, logits.amax(-1, keepdim=True))
            origin = peak.masked_fill(peak == -math.inf, 0.0)
            earlier = total * (old_peak - origin).exp()
            weights = (logits - origin).exp_()
            total = earlier + weights.sum(-1, keepdim=True)
            divisor = total.masked_fill(total == 0, 1.0)
            values = self.values.gather(request.index, positions, self._working)
            values = self._round(values[..., : variant.value_dim])
            mixed = mix(self._round(weights / divisor), logits != -math.inf, values)
            out = out * (earlier / divisor) + mixed

        peak, rest = (x.reshape(variant.heads, -1).T for x in (peak.double(), total.double().log()))
        lse = peak + rest
        return self._round(out).double().flatten(0, 1).transpose(0, 1), lse, peak - lse + rest

    def _products(self, queries: Tensor, request: Request, positions: Tensor) -> Tensor:
        cache, variant = self.keys, self.variant
        must_round = variant.kv_dtype not in (variant.dtype, DType.FP8_E4M3)
        if must_round and self.precision.itemsize == 2:
            cache = replace(cache, scales=torch.ones_like(cache.scales))
        keys = self._round(cache.gather(request.index, positions, self._working))
        products = product(queries, keys.mT)
        return products if cache is self.keys else products * self.keys.scales.view(-1, 1, 1, 1)

    def _seen_keys(
        self, request: Request, rows: Tensor, env: Mapping[str, Operand]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The candidates that one of the rows sees, with their mask, a step at a time."""
        variant = self.variant
        width = variant.kv_heads * max(variant.head_dim, variant.value_dim)
        step = max(1, STEP_ELEMENTS // max(len(rows) * variant.heads, width))
        for candidates, listed in self._candidates(request, rows, step):
            mask = evaluate(variant.mask, {**env, "k": candidates}, self.inputs) & listed
            mask = mask.expand(*mask.shape[:-1], len(candidates))
            seen = mask.reshape(-1, len(candidates)).any(0)
            if seen.any():
                yield candidates[seen], mask[..., seen]

    def _candidates(
        self, request: Request, rows: Tensor, step: int
    ) -> Iterator[tuple[Tensor, Tensor | bool]]:
        """Positions, and which KV heads they are candidates for."""
        variant, device = self.variant, rows.device
        if variant.keys is None:
            for start in range(request.start, request.stop, step):
                yield torch.arange(start, min(start + step, request.stop), device=device), True
            return
        table = torch.as_tensor(self.inputs[variant.keys.name], device=device)
        lists = listed_keys(variant, table[rows[rows < len(table)]]).transpose(0, 1).flatten(1)
        heads = torch.arange(variant.kv_heads, device=device).view(-1, 1, 1, 1)
        for g, listed in enumerate(lists):
            listed = listed[(listed >= request.start) & (listed < request.stop)]
            for part in torch.split(listed, step) if len(listed) else ():
                yield part, heads == g if variant.keys_by_head else True


def listed_keys(variant: Variant, picks: Tensor) -> Tensor:
    """Rows of the input `keys` as positions: i64 [rows, kv_heads or 1, N * key_block]."""
    picks = picks if variant.keys_by_head else picks[:, None]
    within = torch.arange(variant.key_block, device=picks.device)
    return (picks.long()[..., None] * variant.key_block + within).flatten(2)


def product(a: Tensor, b: Tensor) -> Tensor:
    """[kv_heads, group, rows, n] by [kv_heads, n, m], with no copy of `b` for each query head."""
    return (a.flatten(1, 2) @ b).view(*a.shape[:3], -1)


def mix(probabilities: Tensor, seen: Tensor, values: Tensor) -> Tensor:
    """The weighted values. One that is not finite spoils only the rows that see its key."""
    if values.sum().isfinite():
        return product(probabilities, values)
    bad = ~values.isfinite()
    spoiled = product(seen.to(values.dtype), bad.to(values.dtype)) > 0
    return product(probabilities, values.masked_fill(bad, 0.0)).masked_fill(spoiled, math.nan)
