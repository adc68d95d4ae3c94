"""The reference's gradients, against torch's autograd on plain attention in float64."""

import math

import pytest
import torch

from attnc import dsl
from attnc.dsl import reference
from attnc.verify.tolerance import compare_gradients

FUNCTIONS = "exp", "exp2", "log", "log2", "sqrt", "tanh", "sigmoid", "sin", "cos", "erf", "abs"
IN_TORCH = {name: getattr(torch, name) for name in FUNCTIONS}
IN_TORCH |= {"min": torch.minimum, "max": torch.maximum}
SPEC = """attention a {{
  heads = 4; kv_heads = 2; head_dim = 16; value_dim = 8; latent = {latent}; dtype = f32
  input x: f32[heads, _]; input c: f32; input sinks: f32[heads]
  mask = window(5); scale = c * c; sink = sinks[h] * c; score = {score}
}}"""


def problem(score, latent=False, q_len=7, kv_len=9):
    variant = dsl.parse(SPEC.format(latent=str(latent).lower(), score=score))
    random = torch.Generator().manual_seed(0)
    shapes = (2, 4, q_len, 16), (2, 2, kv_len, 16), (2, 2, kv_len, 8), (4, kv_len), (4,)
    shapes += (2, 4, q_len, 8), (2, 4, q_len)
    q, k, v, x, sinks, d_out, d_lse = (torch.randn(s, generator=random).double() for s in shapes)
    q[:, :, 0] = x[:, 1] = 0  # for the kinks
    inputs = {"x": x, "c": torch.tensor(0.5).double(), "sinks": sinks}
    keywords = {"d_out": d_out, "d_lse": d_lse, "inputs": inputs}
    return (variant.variant(lenient=True), q, k, None if latent else v), keywords


@pytest.mark.parametrize(
    ("score", "latent"),
    [
        *((f"{name}(s * s / 9 + x[h, k] ** 2.0 + c)", False) for name in FUNCTIONS),
        ("s / c - x[h, k] / (s + 99) + -s * x[h, q]", True),
        ("(s * s + 1) ** x[h, k] / 99 + s % c", False),
        ("min(s, x[h, k]) + 3 * max(s, x[h, k]) + 5 * abs(s - x[h, k])", False),
    ],
)
def test_gradients_are_autograds(score, latent, monkeypatch):
    monkeypatch.setattr("attnc.dsl.reference.paged.STEP_ROWS", 3)
    monkeypatch.setattr("attnc.dsl.reference.paged.STEP_ELEMENTS", 64)
    (variant, *tensors), keywords = problem(score, latent, q_len=9)
    found = reference.dense_gradients(variant, *tensors, **keywords)

    leaves = [x.requires_grad_() for x in (*tensors, *keywords["inputs"].values()) if x is not None]
    (x, c, sinks), queries = leaves[-3:], tensors[0]
    keys = tensors[1].repeat_interleave(2, 1)
    values = keys[..., :8] if latent else tensors[2].repeat_interleave(2, 1)
    h, q, k = torch.arange(4)[:, None, None], torch.arange(9)[:, None], torch.arange(9)
    names = {"s": queries @ keys.mT * c * c, "x": x, "c": c, "h": h, "q": q, "k": k}
    logits = eval(score, IN_TORCH | names).masked_fill((k > q) | (q - k >= 5), -math.inf)
    logits = torch.cat([logits, (sinks[h] * c).expand(2, 4, 9, 1)], -1)
    results = logits.softmax(-1)[..., :-1] @ values, logits.logsumexp(-1)
    expected = torch.autograd.grad(results, leaves, (keywords["d_out"], keywords["d_lse"]))
    got = [x for x in (*found[:3], *found.inputs.values()) if x is not None]
    torch.testing.assert_close(got, list(expected), rtol=1e-10, atol=1e-11)


def test_the_gradients_of_some_rows_are_those_with_no_other_cotangents():
    arguments, keywords = problem("s + x[h, k]")
    found = reference.dense_gradients(*arguments, **keywords, rows=torch.tensor([9, 2, 13]))
    for name in "d_out", "d_lse":
        keywords[name][0, :, [0, 1, 3, 4, 5, 6]] = keywords[name][1, :, [0, 1, 3, 4, 5]] = 0
    torch.testing.assert_close(found, reference.dense_gradients(*arguments, **keywords))


def test_listing_every_key_many_times_changes_no_gradient_and_no_term_s_size():
    text = "attention a { heads = 4; kv_heads = 2; head_dim = 16; value_dim = 8; dtype = f32\n"
    variant = dsl.parse(text + "input picks: i32[tokens, _]; keys = picks }").variant()
    (_, *tensors), keywords = problem("s")
    for sizes in False, True:
        once, often = (
            reference.dense_gradients(
                variant,
                *tensors,
                **keywords | {"inputs": {"picks": torch.arange(9).repeat(14, times)}},
                sizes=sizes,
            )
            for times in (1, 50)
        )
        torch.testing.assert_close(often, once)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["q", "k", "v", "x", "sinks"])
def test_the_tolerance_lets_rounding_pass_and_no_more(dtype, name):
    arguments, keywords = problem("s + x[h, k]")
    exact, plain, sizes = (
        reference.dense_gradients(*arguments, **keywords, **more)
        for more in ({}, {"precision": dtype}, {"sizes": True})
    )
    assert compare_gradients(dtype, plain, exact, plain, sizes).passed
    off = 1.1 if dtype is torch.bfloat16 else 1.0001
    if name in exact.inputs:
        wrong = exact._replace(inputs=exact.inputs | {name: exact.inputs[name] * off})
    else:
        wrong = exact._replace(**{name: getattr(exact, name) * off})
    worst = compare_gradients(dtype, wrong, exact, plain, sizes)
    assert not worst.passed and worst.name == f"d_{name}"
