"""Hopper's kernel for wide latent heads, whose second consumer sums a tile late."""

import pytest

from support.calls import SINK, assert_same_bits
from support.hopper import PATH, hopper_kit, picks_with_holes, tiles_of

pytestmark = pytest.mark.parametrize("target", [PATH], indirect=True)

MLA = {"heads": 24, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "latent": "true"}
CHANGES = {
    "deepseek": {},
    "v4": {"head_dim": 512, "mask": "window(150)", "dtype": "f16", "scale": -0.05},
    "ragged": {"head_dim": 520, "value_dim": 456, "page": 3},
    "narrow values": {"value_dim": 384},
}


@pytest.fixture
def kit(target, device):
    return hopper_kit(target, device)


@pytest.mark.slow(but={"name": ["deepseek"]})
@pytest.mark.parametrize("name", CHANGES)
def test_items_may_start_and_end_in_any_of_the_three_buffers(kit, name):
    op = kit.op(SINK, **MLA | CHANGES[name])
    assert tiles_of(op).lags
    kv_lens = [1, 64, 65, 0, 130, 200, 270, 5] * (40 if kit.device.type == "cuda" else 1)
    call = kit.call(op, [1] * len(kv_lens), kv_lens, sinks=kit.normal(op.variant.heads))
    assert_same_bits(call.check(), call.run())
    call.check(splits=2)


@pytest.mark.slow
def test_listed_keys_with_holes(kit):
    op = kit.op("input picks: i32[tokens, _]; keys = picks", **MLA)
    assert tiles_of(op).lags
    tokens = 300 if kit.device.type == "cuda" else 7
    kit.call(op, [tokens], [400], picks=picks_with_holes(tokens, kit.device)).check()


@pytest.mark.parametrize(
    "change", [{"kv_dtype": "fp8_e4m3"}, {"score": "tanh(s)"}, {"mask": "k % 5 != h % 5"}]
)
def test_what_needs_the_registers_keeps_its_queries_in_shared_memory(kit, change):
    assert not tiles_of(kit.op(**MLA | change)).lags
