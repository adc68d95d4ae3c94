"""The fast kernels take a score in stages."""

import pytest

from support.calls import SINK, Kit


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
