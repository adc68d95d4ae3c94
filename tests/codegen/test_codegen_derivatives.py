"""The derivatives of scores, against torch's autograd in float64."""

import numpy as np
import pytest
import torch

from attnc import dsl
from attnc.codegen.backward import lower_backward
from attnc.codegen.ir.evaluate import bind_inputs, run
from attnc.codegen.ir.values import Axis

IN_TORCH = {name: getattr(torch, name) for name in ("exp", "exp2", "log", "log2", "sqrt", "tanh")}
IN_TORCH |= {name: getattr(torch, name) for name in ("sigmoid", "sin", "cos", "erf", "abs")}
IN_TORCH |= {"min": torch.minimum, "max": torch.maximum}


def backward(statements):
    text = f"attention a {{ heads = 2; head_dim = 8; {statements} }}"
    return lower_backward(dsl.parse(text).variant(lenient=True))


def slopes(score, s, x):
    found = backward(f"input x: f32; score = {score}").score
    results = run(found.function, {"s": np.float32(s), "in_x": np.float32(x)})
    by_x = sum(results[use.slope] for use in found.uses)
    return [np.broadcast_to(slope, np.shape(s)) for slope in (results["by_s"], by_x)]


@pytest.mark.parametrize(
    "score",
    [
        *(f"{name}(s * s + x)" for name in IN_TORCH if name not in ("min", "max")),
        *["s / x - x / (s + 9)", "-s * x", "(s + 9) ** x", "s ** 2.0 * x", "s % x + s"],
        *["min(s, x)", "max(s, x) * s", "abs(s - x)", "x * tanh(s / x)"],
    ],
)
def test_each_rule_is_torchs_at_kinks_too(score):
    s = torch.tensor([-2.25, 0.0, 0.75, 1.5, 2.0], dtype=torch.float64, requires_grad=True)
    x = torch.full_like(s, 1.5, requires_grad=True)
    expected = torch.autograd.grad(eval(score, IN_TORCH | {"s": s, "x": x}).sum(), (s, x))
    for got, wanted in zip(slopes(score, s.detach().numpy(), 1.5), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "score", ["sqrt(s * x) if s > 0 else s", "max(s, log(s * x))", "s + sqrt(max(s * x, 0))"]
)
def test_a_branch_that_is_not_taken_adds_no_nan(score):
    assert slopes(score, -1.0, 2.0) == [1.0, 0.0]


def test_only_floats_that_move_a_logit_have_gradients():
    found = backward(
        "input a: f32[heads, _]; input b: f32[_]; input cut: f32; input gain: f32\n"
        "input z: f32[2]; mask = b[k] > cut; scale = gain * gain; sink = z[h]\n"
        "score = s + a[h, q - k] * b[k] + floor(cut)"
    )
    assert [input.name for input in found.inputs] == ["a", "b", "gain", "z"]
    assert [use.axes for use in found.score.uses] == [Axis.ROW | Axis.KEY, Axis.KEY]
    assert [use.axes for use in found.score_along_queries.uses] == [Axis.ROW | Axis.KEY, Axis.ROW]
    names = {"h": np.int32(1), "q": np.int32(3), "k": np.int32([1, 5])}
    place = run(found.score.uses[0].place, names | bind_inputs({"a": np.zeros((2, 4))}))
    assert list(place["inside"]) == [True, False] and place["index1"][0] == 2
