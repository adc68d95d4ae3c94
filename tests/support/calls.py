"""Small calls, with NaN wherever a kernel must not look, and ways to check their results."""

import math
import mmap
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate

import pytest
import torch

import attnc
from attnc import dsl
from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.dsl import reference
from attnc.verify import layouts, verify
from attnc.verify.picks import judge
from attnc.verify.tolerance import compare, yardsticks

NAN = math.nan
INF = math.inf
SINK = "input sinks: f32[heads]; sink = sinks[h]"


@cache
def compiled(text, target):
    return attnc.compile(text, target=target)


@dataclass(frozen=True)
class Kit:
    """Makes ops and calls for one target on one device."""

    target: str
    device: torch.device

    def op(self, *statements, kind="attention", **fields):
        """Unless told otherwise: one head of 64, pages of 16, bf16, causal."""
        fields = {"heads": 1, "head_dim": 64} | fields
        lines = [*(f"{name} = {value}" for name, value in sorted(fields.items())), *statements]
        return compiled(kind + " case {\n" + "\n".join(lines) + "\n}\n", self.target)

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def floats(self, values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def normal(self, *shape, dtype=torch.float32, seed=0):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return values.to(dtype).to(self.device)

    def untouched(self, shape, dtype=torch.bfloat16):
        """A large tensor. On the CPU only the pages that are written take memory."""
        count = torch.Size(shape).numel()
        if self.device.type == "cuda":
            return torch.zeros(shape, dtype=dtype, device=self.device)
        memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def call(self, op, q_lens, kv_lens, *, values=None, padding=0, paged=True, seed=0, **keywords):
        """Random data in shuffled pages. A request's data depend on `seed` and its index alone.

        With `values(r, k, g)`, V is that in every channel and q is 0: each row's output is then the
        mean over its visible keys, and its lse the log of their number.
        """
        variant = op.variant
        queries, keys, vals = [], [], []
        for r, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens, strict=True)):
            draw = {"generator": torch.Generator().manual_seed(1000 * seed + r)}
            keys.append(torch.randn(kv_len, variant.kv_heads, variant.head_dim, **draw))
            vals.append(torch.randn(kv_len, variant.kv_heads, variant.value_dim, **draw))
            queries.append(torch.randn(q_len, variant.heads, variant.head_dim, **draw))
            if values is not None:
                k, g = torch.arange(kv_len)[:, None, None], torch.arange(variant.kv_heads)[:, None]
                vals[r][...] = values(r, k, g)
                queries[r].zero_()
        queries.append(torch.full((padding, variant.heads, variant.head_dim), NAN))

        slots, size, table, starts = _lay_out(kv_lens, variant.page if paged else None, seed)
        size += -size % variant.page * variant.is_planar

        def store(rows):
            rows = torch.cat(rows)
            stored = torch.full((size, *rows.shape[1:]), NAN)
            stored[slots] = rows
            return stored.unflatten(0, (-1, variant.page)) if paged else stored

        caches = store(keys), None if variant.latent else store(vals)
        if variant.formats:
            caches = layouts.stored(variant, *caches)
        else:
            caches = (x if x is None else x.to(TORCH_DTYPES[variant.kv_dtype]) for x in caches)
        k_cache, v_cache = (x if x is None else x.to(self.device) for x in caches)

        if not paged:
            keywords["kv_starts"] = self.ints(starts)
        return Call(
            op,
            q=torch.cat(queries).to(TORCH_DTYPES[variant.dtype]).to(self.device),
            k=k_cache,
            v=v_cache,
            cu_q_lens=self.ints([0, *accumulate(q_lens)]),
            kv_lens=self.ints(kv_lens),
            table=table.to(self.device) if paged else None,
            keywords=keywords,
        )

    def ramp(self, op, q_lens, kv_lens, **options):
        """q = 0 and V[k] = k: each output is the mean of the visible positions."""
        return self.call(op, q_lens, kv_lens, values=lambda r, k, g: k, **options)


def _lay_out(kv_lens, page, seed):
    """Every key's slot, the number of slots, and the block table or the unpaged starts."""
    if page is None:
        starts = list(accumulate((length + 3 for length in kv_lens), initial=1))
        slots = [start + torch.arange(n) for start, n in zip(starts, kv_lens, strict=False)]
        return torch.cat(slots), starts[-1], None, starts[:-1]
    counts = [-(-length // page) for length in kv_lens]
    # The first and last pages stay NaN: they are where a clamped bad entry would land.
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(seed)) + 1
    table = torch.full((len(kv_lens), max(counts) + 1), -1, dtype=torch.int32)
    slots = []
    for r, pages in enumerate(order.split(counts)):
        table[r, : len(pages)] = pages
        k = torch.arange(kv_lens[r])
        slots.append(pages[k // page] * page + k % page)
    return torch.cat(slots), (sum(counts) + 2) * page, table, None


@dataclass(frozen=True)
class Call:
    op: object
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor | None
    cu_q_lens: torch.Tensor
    kv_lens: torch.Tensor
    table: torch.Tensor | None
    keywords: dict = field(default_factory=dict)

    @property
    def arguments(self):
        return self.q, self.k, self.v, self.cu_q_lens, self.kv_lens, self.table

    def but(self, **changes):
        return replace(self, **changes)

    def new_out(self):
        return self.q.new_full((*self.q.shape[:2], self.op.variant.value_dim), NAN)

    def plan(self, **keywords):
        return self.op.plan(self.cu_q_lens, self.kv_lens, tokens=len(self.q), **keywords)

    def run(self, **keywords):
        """(out, lse), written over NaN."""
        keywords = self.keywords | keywords
        if "out" not in keywords:
            keywords["out"] = self.new_out()
        return self.op(*self.arguments, return_lse=True, **keywords)

    def check(self, result=None, **keywords):
        """Compare `result`, or else a run's, with the reference. Returns it."""
        result = self.run(**keywords) if result is None else result
        variant, given = self.op.variant, self.keywords | keywords
        meaning = {n: given.get(n) for n in ("kv_starts", "k_scale", "v_scale", "key_range")}
        meaning["inputs"] = {
            declared.name: given[declared.name] for declared in variant.declared_inputs
        }

        def attend(q, precision):
            arguments = q, *self.arguments[1:]
            return reference.attention(variant, *arguments, **meaning, precision=precision)

        exact, plain = yardsticks(variant, self.q, attend)
        comparison = compare(variant, result, exact, plain)
        assert comparison.passed, str(comparison)
        return result

    def index(self, **keywords):
        """An indexer's picks."""
        q, k, _, *lengths = self.arguments
        return self.op(q, k, *lengths, **self.keywords | keywords)

    def check_index(self, picks=None, **keywords):
        """Judge `picks`, or else a run's, by the reference. Returns them."""
        picks = self.index(**keywords) if picks is None else picks
        inputs = self.keywords | keywords
        q, k, _, *lengths = self.arguments
        k_scale = inputs.pop("k_scale", None)
        outcome = judge(self.op.variant, picks, q, k, *lengths, k_scale=k_scale, inputs=inputs)
        assert not outcome.fault, outcome.fault
        return picks

    def poison(self, r, keys):
        """Put NaN in the slots of these keys of request `r`."""
        keys, page = torch.as_tensor(list(keys), device=self.q.device), self.op.variant.page
        if self.table is None:
            at = (self.keywords["kv_starts"][r] + keys,)
        else:
            at = (self.table[r, keys // page].long(), keys % page)
        for stored in (self.k, self.v):
            if stored is not None:
                # All ones is NaN in every float format.
                bits(stored)[at] = -1


def check_dense(op, q, k, v, /, **inputs):
    def packed(out, lse):
        return out.transpose(1, 2).flatten(0, 1), lse.transpose(0, 1).flatten(1)

    result = op.dense(q, k, v, return_lse=True, **inputs)
    exact = reference.dense(op.variant, q, k, v, inputs=inputs)
    plain = reference.dense(op.variant, q, k, v, inputs=inputs, precision=q.dtype)
    assert [x.shape for x in result] == [x.shape for x in exact]
    assert [x.dtype for x in result] == [q.dtype, torch.float32]
    comparison = compare(op.variant.for_dense(), packed(*result), packed(*exact), packed(*plain))
    assert comparison.passed, str(comparison)
    return result


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def assert_same_bits(got, expected):
    """Of two tensors, or of two (out, lse) pairs."""
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    for left, right in pairs:
        torch.testing.assert_close(bits(left), bits(right), rtol=0, atol=0)


def assert_rows(result, out, lse=None):
    """Expected values by row, or by row and head: `out` in every channel, to one rounding."""
    got_out, got_lse = (part.double().cpu() for part in result)

    def by_row_and_head(values):
        values = torch.tensor(values, dtype=torch.float64)
        return values.reshape(len(got_out), -1).expand(got_out.shape[:2])

    rounding = max(torch.finfo(result[0].dtype).eps / 2, 1e-5)
    expected = by_row_and_head(out)[..., None].expand_as(got_out)
    torch.testing.assert_close(got_out, expected, rtol=rounding, atol=0)
    if lse is not None:
        torch.testing.assert_close(got_lse.T, by_row_and_head(lse), rtol=1e-5, atol=1e-5)


def guarded(tensor, fill, margin=1024):
    """A copy in the middle of a buffer of `fill`, and a test that the margins still hold it."""
    buffer = torch.full((tensor.numel() + 2 * margin,), fill, device=tensor.device).to(tensor.dtype)
    before = buffer.clone()
    inner = buffer[margin:-margin].view(tensor.shape).copy_(tensor)

    def assert_intact():
        assert_same_bits((buffer[:margin], buffer[-margin:]), (before[:margin], before[-margin:]))

    return inner, assert_intact


def misaligned(tensor):
    """A copy with an odd start and odd strides, among NaN (or -1)."""
    shape = (*tensor.shape[:-1], tensor.shape[-1] + 3)
    buffer = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
    bits(buffer).fill_(-1)
    return buffer[..., 1:-2].copy_(tensor)


def assert_verifies(text, target, device):
    """A TPU has no f16, so there such a spec must be refused, and is then verified in bf16."""
    program, overrides = dsl.parse(text), {}
    if target == "pallas" and "dtype = f16" in text:
        with pytest.raises(attnc.TargetError, match="f16"):
            verify(program, target=target, device=device)
        overrides["dtype"] = "bf16"
    on_gpu = device.type != "cpu"  # the dense call is one more build
    report = verify(program, target=target, device=device, overrides=overrides, dense=on_gpu)
    assert report.passed, report
