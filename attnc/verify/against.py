"""A spec beside its author's own function. That is run in torch, and the spec in the reference."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from attnc.call import slots
from attnc.call.adapt import arrays_of
from attnc.call.checks import Checks
from attnc.call.narrowing import narrow
from attnc.dsl import reference
from attnc.dsl.errors import InputError
from attnc.dsl.ir import Builtin, Const, DType, Read, Type, Variant, walk
from attnc.verify.own_code import OwnCode

# Pairs for one length, times the heads that differ. Past this, rows are sampled.
_MOST_PAIRS, _AT_ONCE = 2**25, 2**21
_SHORT, _LONG = 257, 33_001
# Relative. The author's function rounds in f32.
_TOLERANCE = 1e-4


@dataclass
class Outcome:
    variant: str
    functions: list[str]
    # `q_len:kv_len`, of those that were tried.
    lengths: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The first pair that differs.
    difference: dict[str, Any] | None = None


def over_pairs(mod: Callable[..., Any], indices: tuple[Tensor, ...], s: Tensor | None) -> Tensor:
    """`mod` at each `[b, h, q_idx, kv_idx]`, as Flex calls it. `s` has the last two axes."""
    scores = () if s is None else (s,)

    def one(*given: Tensor) -> Tensor:
        return torch.as_tensor(mod(*given), device=given[-1].device)

    mapped: Callable[..., Tensor] = one
    for axis in 3, 2, 1, 0:
        dims = [0 if axis > 1 else None for _ in scores]
        mapped = torch.vmap(mapped, (*dims, *(0 if n == axis else None for n in range(4))))
    with TransformGetItemToIndex():
        result = mapped(*scores, *indices)
    return result.reshape(result.shape[:4])


@torch.no_grad()
def compare(variant: Variant, code: OwnCode, seed: int) -> Outcome:
    is_eager = "attention" in code.functions
    if variant.is_indexer or (variant.keys and not is_eager):
        what = "is an indexer" if variant.is_indexer else "lists its keys, so it needs `attention`"
        raise InputError(f"`{variant.name}` cannot be compared with {code.path}: it {what}")
    inputs = code.inputs(variant)
    sizes = dict(_sizes(variant, inputs))
    batch = code.batch or sizes.get("r", 1)
    outcome = Outcome(variant.name, list(code.functions))
    sharing = {"q": 1, "k": 1, "t": batch, "slots": batch}
    fitting = min(sizes.get(name, math.inf) / requests for name, requests in sharing.items())
    longest = _LONG
    if is_eager:
        room = math.isqrt(4 * _MOST_PAIRS // (batch * variant.heads))
        longest = max(min(2 * max(_constants(variant), default=0) + 3, room), _SHORT)
    usual = dict.fromkeys((_SHORT, longest) if fitting == math.inf else [int(fitting)])
    for q_len, kv_len in code.lengths or [(n, n) for n in usual]:
        like = torch.empty(0, device=code.device)
        if variant.slot_sources:
            slots.fill_dense(variant, inputs, like.new_empty(batch, 0, kv_len, 0))
        checks = Checks(variant)
        narrow(checks.ints, inputs, like, True)
        checks.inputs(inputs, checks.required, (), batch * q_len, batch, arrays_of("q", like))
        trial = _Trial(variant, code, inputs, (batch, q_len, kv_len), seed, outcome.notes)
        outcome.lengths.append(f"{q_len}:{kv_len}")
        outcome.difference = trial.pairs() if code.functions.keys() - {"attention"} else None
        outcome.difference = outcome.difference or (trial.outputs() if is_eager else None)
        if outcome.difference:
            break
    if not is_eager and "mask_mod" not in code.functions:
        outcome.notes.append("there is no `mask_mod`, so only the pairs that the spec sees count")
    if not is_eager and "score_mod" not in code.functions and not _is(variant.score, "s"):
        outcome.notes.append("there is no `score_mod`, so the score was not compared")
    outcome.notes[:] = dict.fromkeys(outcome.notes)
    return outcome


def _is(expr: object, name: str) -> bool:
    return isinstance(expr, Builtin) and expr.name == name


def _sizes(variant: Variant, inputs: dict[str, Any]) -> list[tuple[str, int]]:
    """Of the axes that are read at a built-in name, or that hold slots; the least last."""
    found = [
        (index.name if isinstance(index, Builtin) else "slots", inputs[node.input.name].shape[axis])
        for node in walk(*variant.expressions)
        if isinstance(node, Read)
        and getattr(inputs.get(node.input.name), "ndim", 0) == len(node.indices)
        for axis, index in enumerate(node.indices)
        if isinstance(index, Builtin) or axis in node.input.by_slot
    ]
    return sorted(found, reverse=True)


def _constants(variant: Variant) -> Iterator[int]:
    nodes = walk(*variant.expressions)
    return (abs(int(x.value)) for x in nodes if isinstance(x, Const) and x.type is Type.I32)


def _collapsed(x: Tensor) -> Tensor:
    """Without the repeats of a broadcast."""
    return x[tuple(slice(None) if step else slice(1) for step in x.stride())]


def _close(a: Tensor, b: Tensor, size: Tensor | float) -> Tensor:
    near = ((a - b).abs() <= _TOLERANCE * size) & a.isfinite() & b.isfinite()
    return near | (a == b) | (a.isnan() & b.isnan())


@dataclass
class _Trial:
    variant: Variant
    code: OwnCode
    inputs: dict[str, Any]
    # Batch, q_len and kv_len.
    sizes: tuple[int, int, int]
    seed: int
    notes: list[str]

    def _normal(self, *shape: int, stream: int = 0) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed * 4 + stream)
        return torch.randn(shape, generator=generator).to(self.code.device)

    def _found(self, at: list[int], what: str, ours: Any, theirs: Any) -> dict[str, Any]:
        (b, h, q_idx, k), (_, q_len, kv_len) = at, self.sizes
        place = {"r": b, "h": h, "q": q_idx + kv_len - q_len, "k": k, "q_idx": q_idx}
        return place | {
            "q_len": q_len,
            "kv_len": kv_len,
            "what": what,
            "spec": ours,
            "file": theirs,
        }

    def pairs(self) -> dict[str, Any] | None:
        _, q_len, kv_len = self.sizes
        each_row = self._logits(torch.arange(1))[0].numel()
        rows, count = torch.arange(q_len), max(_MOST_PAIRS // each_row, 48)
        if count < q_len:
            near = [n + d - (kv_len - q_len) for n in _constants(self.variant) for d in (-1, 0, 1)]
            drawn = self._normal(q_len).argsort().cpu()[:count]
            chosen = rows[:8], rows[-8:], drawn, torch.tensor(near, dtype=torch.int64)
            rows = torch.cat(chosen).clamp(0, q_len - 1).unique()
            self.notes.append(f"of {q_len} rows, {len(rows)} were compared, each with every key")
        for some in rows.split(max(_AT_ONCE // each_row, 1)):
            ours, theirs, s = self._logits(some)
            size = 1 + ours.abs() + s.abs()
            differs = ~_close(ours, theirs, size)
            if self.variant.sink is None and differs.any():
                gaps = (theirs - ours).nan_to_num(math.nan, math.nan, math.nan)
                shift = gaps.nanmedian(-1, keepdim=True).values
                is_shifted = _close(ours + shift, theirs, size + shift.abs() / 100).all(-1, True)
                if not (differs := differs & ~is_shifted).any():
                    self.notes.append("some rows' scores differ by a constant, which moves the lse")
            if differs.any():
                row, b, h, k = differs.permute(2, 0, 1, 3).nonzero()[0].tolist()
                x, y, at = float(ours[b, h, row, k]), float(theirs[b, h, row, k]), int(some[row])
                if (x == -math.inf) != (y == -math.inf):
                    return self._found([b, h, at, k], "visible", x != -math.inf, y != -math.inf)
                what = f"the score for s = {float(s[row, k]):.7g}"
                return self._found([b, h, at, k], what, f"{x:.7g}", f"{y:.7g}")
        return None

    def _logits(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The spec's and the file's, which are -inf where hidden, and the scores they are of."""
        variant, functions, (batch, q_len, kv_len) = self.variant, self.code.functions, self.sizes
        counts = torch.arange(batch), torch.arange(variant.heads), rows, torch.arange(kv_len)
        indices = tuple(x.to(self.code.device) for x in counts)
        r, h, i, k = (x.view(-1, *[1] * (3 - n)) for n, x in enumerate(indices))
        env: dict[str, Any] = {"r": r, "h": h, "g": h // variant.group, "t": r * q_len + i, "k": k}
        s = 4 * self._normal(len(rows), kv_len, stream=1)
        env |= {"q": i + kv_len - q_len, "q_len": q_len, "kv_len": kv_len, "s": s}
        seen, score = (
            reference.evaluate(x, env, self.inputs) for x in (variant.mask, variant.score)
        )
        their_seen, their_score = seen, score
        if "mask_mod" in functions:
            their_seen = _collapsed(self.code.call("mask_mod", over_pairs, indices, None)) != 0
        if "score_mod" in functions:
            their_score = _collapsed(self.code.call("score_mod", over_pairs, indices, s)).double()
        else:
            seen, score = seen & (score != -math.inf), s
            their_score = s
        ours, theirs = torch.where(seen, score, -math.inf), their_score.where(their_seen, -math.inf)
        ours, theirs, _ = torch.broadcast_tensors(ours, theirs, s[None, None])
        return ours, theirs, s

    def outputs(self) -> dict[str, Any] | None:
        """Values that pick out single keys turn an output into weights."""
        variant, (batch, q_len, kv_len) = self.variant, self.sizes
        plain = replace(variant, latent=False, dtype=DType.F32, kv_dtype=DType.F32, v_format=None)
        q = self._normal(batch, variant.heads, q_len, variant.head_dim)
        k = self._normal(batch, variant.kv_heads, kv_len, variant.head_dim, stream=1)
        v = self._normal(batch, variant.kv_heads, kv_len, variant.value_dim, stream=2)

        def both(v: Tensor) -> tuple[Tensor, Tensor]:
            ours, _ = reference.dense(plain, q, k, v, inputs=self.inputs)
            theirs = self.code.call("attention", lambda own: own(q.clone(), k.clone(), v.clone()))
            theirs = theirs[0] if isinstance(theirs, tuple) else theirs
            if getattr(theirs, "shape", None) != ours.shape:
                raise InputError(f"{self.code.path}: `attention` must give {list(ours.shape)}")
            # A softmax over no key is NaN, where a spec gives zeros.
            is_empty = theirs.isnan().all(-1, True) & (ours == 0).all(-1, True)
            return ours, theirs.double().masked_fill(is_empty, 0)

        ours, theirs = both(v)
        differs = ~_close(ours, theirs, ours.abs().amax(-1, True))
        if not differs.any():
            return None
        row, b, h, channel = differs.permute(2, 0, 1, 3).nonzero()[0].tolist()
        keys, width = torch.arange(kv_len, device=v.device)[:, None], variant.value_dim
        channels = torch.arange(width, device=v.device)
        picks = ((keys == channels + n).float().expand_as(v) for n in range(0, kv_len, width))
        parts = [torch.stack([x[b, h, row] for x in both(pick)]) for pick in picks]
        x, y = torch.cat(parts, 1)[:, :kv_len]
        if len(hidden := ((x == 0) != (y == 0)).nonzero()):
            key = int(hidden[0])
            return self._found([b, h, row, key], "visible", bool(x[key]), bool(y[key]))
        if len(unequal := (~_close(x, y, x)).nonzero()):
            key = int(unequal[0])
            return self._found([b, h, row, key], "the weight", f"{x[key]:.7g}", f"{y[key]:.7g}")
        values = (f"{out[b, h, row, channel]:.7g}" for out in (ours, theirs))
        return self._found([b, h, row, 0], f"with equal weights, channel {channel}", *values)
