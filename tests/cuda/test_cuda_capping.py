"""The fast kernels fold a soft cap's factors into their scales."""

import pytest

import attnc
from attnc.codegen.ir.capping import Cap, cap_of
from attnc.codegen.program import lower
from support.calls import SINK, Kit


@pytest.mark.parametrize(
    ("score", "cap"),
    [
        ("softcap(s, 32)", Cap(32.0, 1 / 32)),
        ("tanh(0.25 * s) * 3", Cap(3.0, 0.25)),
        ("softcap(s, 1)", Cap(1.0, 1.0)),
        ("s", None),
        ("2 * s", None),
        ("softcap(s, -4)", None),
        ("softcap(s, 1e9)", None),
        ("softcap(s, x)", None),
        ("softcap(s, 4) + 1", None),
        ("softcap(s + 1, 4)", None),
        ("softcap(s * s, 4)", None),
        ("softcap(s * k, 4)", None),
        ("softcap(x, 4)", None),
    ],
)
def test_only_moderate_constant_factors_around_a_tanh_are_a_cap(score, cap):
    text = f"attention a {{ heads = 1; head_dim = 64; input x: f32; score = {score} }}"
    assert cap_of(lower(attnc.compile(text, target="reference").variant).score) == cap


@pytest.mark.cuda_only
@pytest.mark.parametrize("scale", [-3.0, 0.0, 0.2])
def test_a_folded_cap_keeps_the_scales_the_sink_and_the_lse(target, device, scale):
    """Tall and short items, whole and split. The first scale saturates most scores."""
    kit = Kit(target, device)
    fields = {"heads": 4, "kv_heads": 1, "score": "6 * tanh(s / 4)", "scale": "given"}
    op = kit.op(SINK, "input given: f32", **fields)
    call = kit.call(op, [1, 40, 2], [300, 290, 1], sinks=kit.normal(4) + 6, given=scale)
    for splits in 1, 2:
        call.check(splits=splits, k_scale=0.5)
