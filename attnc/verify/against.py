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
from attnc.dsl.overruns import position_of
from attnc.verify.own_code import OwnCode, WrongResult

# Pairs for one length, times the heads that differ. Past this, rows are sampled.
_MOST_PAIRS, _AT_ONCE = 2**25, 2**21
_SHORT, _LONG = 257, 33_001
# A constant up to the first is reached by default. One past the second is no count of keys.
_REACHED, _COUNTS = 2**18, 2**24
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


def _mapped(mod: Callable[..., Any], indices: tuple[Tensor, ...], s: Tensor | None) -> Tensor:
    """An additive mask, or a mask taken for a score, would only be reported as a difference."""
    kind, expected = ("mask_mod", "a bool") if s is None else ("score_mod", "a float")

    def checked(*given: Tensor) -> Any:
        result = mod(*given)
        if isinstance(result, Tensor | int | float):
            x = torch.as_tensor(result)
            is_other = x.is_floating_point() if s is None else x.dtype is torch.bool
            if x.numel() == 1 and not is_other:
                return result
        raise WrongResult(kind, expected, result)

    return _collapsed(over_pairs(checked, indices, s))


def _attended(own: Callable[..., Any], operands: tuple[Tensor, ...], shape: torch.Size) -> Tensor:
    out = own(*(x.clone() for x in operands))
    out = out[0] if isinstance(out, tuple) else out
    if not isinstance(out, Tensor) or out.shape != shape or out.itemsize < 4:
        expected = f"f32 of [batch, heads, q_len, value_dim], here {list(shape)}"
        raise WrongResult("attention", expected, out)
    return out


@torch.no_grad()
def compare(variant: Variant, code: OwnCode, seed: int) -> Outcome:
    is_eager = "attention" in code.functions
    if variant.is_indexer or (variant.keys and not is_eager):
        what = "is an indexer" if variant.is_indexer else "lists its keys, so it needs `attention`"
        raise InputError(f"`{variant.name}` cannot be compared with {code.path}: it {what}")
    outcome, unseen = Outcome(variant.name, list(code.functions)), []
    if not is_eager:
        unseen, variant = list(_not_compared(variant, code)), _as_mods_see_it(variant, code)
    inputs = code.inputs(variant)
    sizes = dict(_sizes(variant, inputs))
    batch = code.batch or sizes.get("r", 1)
    sharing = {"q": 1, "k": 1, "t": batch, "slots": batch}
    fitting = min(sizes.get(name, math.inf) / requests for name, requests in sharing.items())
    longest = max([_LONG, *(n + _SHORT for n in _constants(variant) if n <= _REACHED)])
    if is_eager:
        room = math.isqrt(4 * _MOST_PAIRS // (batch * variant.heads))
        longest = max(min(2 * max(_constants(variant), default=0) + 3, room), _SHORT)
    usual = dict.fromkeys((_SHORT, longest) if fitting == math.inf else [int(fitting)])
    lengths = code.lengths or [(n, n) for n in usual]
    for q_len, kv_len in lengths:
        like = torch.empty(0, device=code.device)
        if variant.slot_sources:
            slots.fill_dense(variant, inputs, like.new_empty(batch, 0, kv_len, 0))
        checks = Checks(variant)
        try:
            narrow(checks.ints, inputs, like, True)
            checks.inputs(inputs, checks.required, (), batch * q_len, batch, arrays_of("q", like))
        except InputError as error:
            raise InputError(f"{code.path}: the input {error}") from None
        trial = _Trial(variant, code, inputs, (batch, q_len, kv_len), seed, outcome.notes)
        outcome.lengths.append(f"{q_len}:{kv_len}")
        outcome.difference = trial.pairs() if code.functions.keys() - {"attention"} else None
        outcome.difference = outcome.difference or (trial.outputs() if is_eager else None)
        if outcome.difference:
            break
    else:
        unseen += _not_reached(variant, code, max(kv_len for _, kv_len in lengths), fitting)
    outcome.notes[:] = dict.fromkeys(outcome.notes + unseen)
    return outcome


def _as_mods_see_it(variant: Variant, code: OwnCode) -> Variant:
    """So that the file need not give the inputs of a field that is not compared."""
    one, score = Const(Type.F32, variant.mask.span, 1.0, 1.0), variant.score
    read = (node.input for node in walk(score) if isinstance(node, Read))
    is_given = all(code.gives(x.name) or x in variant.slot_sources for x in read)
    if "score_mod" not in code.functions and not is_given:
        score = Builtin(Type.F32, score.span, "s")
    return replace(variant, scale=one, sink=variant.sink and one, score=score)


def _not_compared(variant: Variant, code: OwnCode) -> Iterator[str]:
    if "mask_mod" not in code.functions:
        yield "there is no `mask_mod`, so only the pairs that the spec sees count"
    if "score_mod" not in code.functions and not _is(variant.score, "s"):
        yield "there is no `score_mod`, so the score was not compared"
    scale = variant.scale.value if isinstance(variant.scale, Const) else math.nan
    if not math.isclose(scale, variant.head_dim**-0.5, rel_tol=_TOLERANCE):
        yield "there is no `attention`, so the scale was not compared"
    if variant.sink is not None:
        yield "there is no `attention`, so the sink was not compared"


def _not_reached(variant: Variant, code: OwnCode, keys: int, fitting: float) -> Iterator[str]:
    if keys < fitting < math.inf and code.lengths:
        yield f"the inputs cover {int(fitting):,} keys, and the file's `lengths` only {keys:,}"
    if beyond := [n for n in _constants(variant) if keys <= n <= _COUNTS]:
        yield f"no length passes the spec's constant {min(beyond):,}; add one to `lengths`"


def _is(expr: object, name: str) -> bool:
    return isinstance(expr, Builtin) and expr.name == name


def _sizes(variant: Variant, inputs: dict[str, Any]) -> list[tuple[str, int]]:
    """What the axes cover that are read at a built-in name or its block; the least last."""
    found = []
    for node in (node for node in walk(*variant.expressions) if isinstance(node, Read)):
        shape = getattr(inputs.get(node.input.name), "shape", ())
        for axis, index in enumerate(node.indices if len(shape) == len(node.indices) else ()):
            if position := position_of(index):
                found.append((position[0], shape[axis] * position[1]))
            elif isinstance(index, Builtin) or axis in node.input.by_slot:
                found.append((index.name if isinstance(index, Builtin) else "slots", shape[axis]))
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
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(self.code.device)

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
            their_seen = self.code.call("mask_mod", _mapped, indices, None) != 0
        if "score_mod" in functions:
            their_score = self.code.call("score_mod", _mapped, indices, s).double()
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
            theirs = self.code.call("attention", _attended, (q, k, v), ours.shape)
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
