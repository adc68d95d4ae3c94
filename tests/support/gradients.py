"""Gradients of small calls by torch's autograd, and ways to check them."""

from dataclasses import replace
from functools import partial

import torch

from attnc.dsl import reference
from attnc.dsl.ir import Type
from attnc.verify.tolerance import compare_gradients

_MEANING = "kv_starts", "k_scale", "v_scale", "key_range"


def noise_like(x, seed):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).to(x)


def differentiate(run, variant, tensors, keywords, d_out=None, d_lse=True):
    """Of `run(q, k, v, **keywords)`, with every float input a leaf. Also gives the cotangents.

    `d_out` and `d_lse` are random unless given. With `d_lse=None` the lse is not used.
    """
    floats = [each.name for each in variant.read_inputs if each.type is Type.F32]
    named = {
        n: keywords[n].detach().requires_grad_() for n in floats if torch.is_tensor(keywords[n])
    }
    q, k, v = (x if x is None else x.detach().requires_grad_() for x in tensors)
    out, lse = run(q, k, v, **keywords | named, return_lse=True)
    d_out = noise_like(out, 7) if d_out is None else d_out
    d_lse = noise_like(lse, 8) if d_lse is True else d_lse
    used = 1 if d_lse is None else 2
    leaves = [x for x in (q, k, v, *named.values()) if x is not None]
    found = torch.autograd.grad((out, lse)[:used], leaves, (d_out, d_lse)[:used], allow_unused=True)
    d_q, d_k, *rest = (torch.zeros_like(x) if d is None else d for d, x in zip(found, leaves))  # noqa: B905
    d_v = None if v is None else rest.pop(0)
    got = reference.Gradients(d_q, d_k, d_v, dict(zip(named, rest, strict=True)))
    return got, {"d_out": d_out, "d_lse": d_lse}


def gradients(call, **cotangents):
    """Of a `Call` on unpaged keys."""
    return _of_call(call, cotangents)[0]


def _of_call(call, cotangents):
    def run(q, k, v, **keywords):
        return call.op(q, k, v, call.cu_q_lens, call.kv_lens, **keywords)

    return differentiate(run, call.op.variant, call.arguments[:3], call.keywords, **cotangents)


def check_gradients(call, **cotangents):
    got, cotangents = _of_call(call, cotangents)
    meaning = {name: call.keywords.get(name) for name in _MEANING}
    arguments = call.op.variant, *call.arguments
    expected = partial(reference.gradients, *arguments, **meaning, inputs=call.keywords)
    return _checked(got, partial(expected, **cotangents))


def check_dense_gradients(op, q, k, v, /, d_out=None, d_lse=True, **inputs):
    got, cotangents = differentiate(op.dense, op.variant, (q, k, v), inputs, d_out, d_lse)
    expected = partial(reference.dense_gradients, op.variant, q, k, v, inputs=inputs)
    return _checked(got, partial(expected, **cotangents))


def _checked(got, expected):
    dtype = got.q.dtype
    yardsticks = expected(), expected(precision=dtype), expected(sizes=True)
    comparison = compare_gradients(dtype, got, *yardsticks)
    assert comparison.passed, str(comparison)
    return got


def flat(found):
    return tuple(x for x in (found.q, found.k, found.v, *found.inputs.values()) if x is not None)


def with_keywords(call, **keywords):
    return replace(call, keywords=call.keywords | keywords)
