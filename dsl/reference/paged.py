"""Attention over a paged cache, a few rows and keys at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnc.dsl.ir import Variant
from attnc.dsl.reference.expressions import Operand, evaluate
from attnc.dsl.reference.layouts import unfused
from attnc.dsl.reference.operations import Scale, head_scales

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
    A row that sees a key whose page is outside the cache gets NaN.
    """
    k_cache, v_cache = unfused(variant, k_cache, v_cache)
    if variant.latent:
        v_cache = k_cache[..., : variant.value_dim]
        v_scale = k_scale if v_scale is None else v_scale
    assert v_cache is not None
    keys = _Cache(k_cache, head_scales(k_scale, q.device), block_table, kv_starts)
    values = _Cache(v_cache, head_scales(v_scale, q.device), block_table, kv_starts)
    call = _Call(variant, q, keys, values, inputs or {}, precision)

    chosen = torch.arange(len(q)) if rows is None else torch.as_tensor(rows).long().cpu()
    shape = (len(chosen), variant.heads)
    out = q.new_zeros((*shape, variant.value_dim), dtype=torch.float64)
    lse = q.new_full(shape, -math.inf, dtype=torch.float64)
    # With `keys`, each row has candidates of its own.
    step = STEP_ROWS if variant.keys is None else 1
    for request, places in _requests(chosen, cu_q_lens, kv_lens, key_range):
        for part in torch.split(places, step):
            out[part], lse[part] = call.attend(request, chosen[part].to(q.device))
    return out, lse.T.contiguous()


@dataclass(frozen=True)
class _Request:
    index: int
    first_row: int
    q_len: int
    kv_len: int
    start: int  # the candidates are [start, stop)
    stop: int
    has_sink: bool


def _requests(
    rows: Tensor, cu_q_lens: Tensor, kv_lens: Tensor, key_range: Tensor | None
) -> Iterator[tuple[_Request, Tensor]]:
    """Each request that owns some of `rows`, with their places in `rows`. Padding has no owner."""
    edges = cu_q_lens.cpu().long()
    # The running maximum changes nothing in a sound batch, and makes a wrong one searchable.
    owners = torch.searchsorted(edges.cummax(0).values, rows.contiguous(), right=True) - 1
    owners, places = owners.sort(stable=True)
    present, counts = torch.unique_consecutive(owners, return_counts=True)
    for r, owned in zip(present.tolist(), torch.split(places, counts.tolist()), strict=True):
        if 0 <= r < min(len(kv_lens), len(edges) - 1):
            first, last = edges[r : r + 2].tolist()
            kv_len = int(kv_lens[r])
            start, stop = (0, kv_len) if key_range is None else key_range[r].tolist()
            has_sink = key_range is None or start <= 0 < stop
            span = max(start, 0), min(stop, kv_len)
            yield _Request(r, first, last - first, kv_len, *span, has_sink), owned


@dataclass(frozen=True)
class _Cache:
    stored: Tensor
    scales: Tensor
    block_table: Tensor | None
    kv_starts: Tensor | None

    @property
    def capacity(self) -> int:
        """No position from this one on has a slot."""
        if self.block_table is None:
            return len(self.stored)
        return self.block_table.shape[1] * self.stored.shape[1]

    def gather(self, r: int, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Real values [kv_heads, keys, dim]; NaN for a position with no slot."""
        if self.block_table is None:
            assert self.kv_starts is not None
            stored, pages = self.stored.unsqueeze(1), self.kv_starts[r] + positions
        else:
            stored, pages = self.stored, torch.full_like(positions, -1)
            listed = positions < self.capacity
            pages[listed] = self.block_table[r, positions[listed] // stored.shape[1]].long()
        inside = (pages >= 0) & (pages < len(stored))
        real = stored[pages[inside], positions[inside] % stored.shape[1]].to(dtype)
        if not inside.all():
            found, real = real, real.new_full((len(positions), *real.shape[1:]), math.nan)
            real[inside] = found
        return real.mul_(self.scales).transpose(0, 1)


@dataclass(frozen=True)
class _Call:
    """Tensors of one step are laid out [kv_heads, group, rows, keys or channels]."""

    variant: Variant
    q: Tensor
    keys: _Cache
    values: _Cache
    inputs: Mapping[str, Operand]
    precision: torch.dtype

    @property
    def _working(self) -> torch.dtype:
        return torch.float64 if self.precision == torch.float64 else torch.float32

    def _round(self, x: Tensor) -> Tensor:
        return x.to(self.precision).to(self._working)

    def attend(self, request: _Request, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Some rows of one request: out [rows, heads, value_dim] and lse [rows, heads]."""
        variant = self.variant
        env = self._positions(request, rows)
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
            keys = self._round(self.keys.gather(request.index, positions, self._working))
            s = self._round(self._round(_product(queries, keys.mT)) * scale)
            scores = evaluate(variant.score, {**env, "k": positions, "s": s}, self.inputs)
            logits = torch.where(mask, self._round(scores), -math.inf).expand_as(s)

            old_peak, peak = peak, torch.maximum(peak, logits.amax(-1, keepdim=True))
            origin = peak.masked_fill(peak == -math.inf, 0.0)
            earlier = total * (old_peak - origin).exp()
            weights = (logits - origin).exp_()
            total = earlier + weights.sum(-1, keepdim=True)
            divisor = total.masked_fill(total == 0, 1.0)
            values = self._round(self.values.gather(request.index, positions, self._working))
            out = out * (earlier / divisor) + _mix(self._round(weights / divisor), logits, values)

        lse = (peak.double() + total.double().log()).reshape(variant.heads, -1)
        return self._round(out).double().flatten(0, 1).transpose(0, 1), lse.T

    def _positions(self, request: _Request, rows: Tensor) -> dict[str, Operand]:
        """Every built-in but `k` and `s`."""
        variant = self.variant
        h = torch.arange(variant.heads, device=rows.device).view(variant.kv_heads, -1, 1, 1)
        t = rows.view(-1, 1)
        return {
            "h": h,
            "g": h[:, :1] // variant.group,
            "r": request.index,
            "t": t,
            "q": request.kv_len - request.q_len + (t - request.first_row),
            "q_len": request.q_len,
            "kv_len": request.kv_len,
        }

    def _seen_keys(
        self, request: _Request, rows: Tensor, env: Mapping[str, Operand]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The candidates that one of the rows sees, with their mask, a step at a time."""
        variant = self.variant
        width = variant.kv_heads * max(variant.head_dim, variant.value_dim)
        step = max(1, STEP_ELEMENTS // max(len(rows) * variant.heads, width))
        for candidates in self._candidates(request, rows, step):
            mask = evaluate(variant.mask, {**env, "k": candidates}, self.inputs)
            mask = mask.expand(*mask.shape[:-1], len(candidates))
            seen = mask.reshape(-1, len(candidates)).any(0)
            if seen.any():
                yield candidates[seen], mask[..., seen]

    def _candidates(self, request: _Request, rows: Tensor, step: int) -> Iterator[Tensor]:
        if self.variant.keys is None:
            # A wrong length may be huge; one key past the table is enough to spoil the request.
            stop = min(request.stop, self.keys.capacity + 1)
            for start in range(request.start, stop, step):
                yield torch.arange(start, min(start + step, stop), device=rows.device)
        else:
            table = torch.as_tensor(self.inputs[self.variant.keys.name], device=rows.device)
            listed = table[rows[rows < len(table)]].flatten().long()
            listed = listed[(listed >= request.start) & (listed < request.stop)]
            yield from torch.split(listed, step) if len(listed) else ()


def _product(a: Tensor, b: Tensor) -> Tensor:
    """[kv_heads, group, rows, n] by [kv_heads, n, m], with no copy of `b` for each query head."""
    return (a.flatten(1, 2) @ b).view(*a.shape[:3], -1)


def _mix(probabilities: Tensor, logits: Tensor, values: Tensor) -> Tensor:
    """The weighted values. One that is not finite spoils only the rows that see its key."""
    if values.sum().isfinite():
        return _product(probabilities, values)
    bad = ~values.isfinite()
    spoiled = _product((logits != -math.inf).to(values.dtype), bad.to(values.dtype)) > 0
    return _product(probabilities, values.masked_fill(bad, 0.0)).masked_fill(spoiled, math.nan)
