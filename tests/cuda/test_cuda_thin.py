"""Hopper's tiles of 16 rows, for a list of keys with wide values and few heads."""

import pytest

from support.calls import SINK, Kit, assert_same_bits
from support.hopper import PATH, hopper_kit, picks_with_holes, tiles_of, tuned

pytestmark = pytest.mark.parametrize("target", [PATH], indirect=True)

LISTED = "input picks: i32[tokens, _]; keys = picks"
MLA = {"heads": 16, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "latent": "true"}
APART = {"heads": 6, "kv_heads": 2, "head_dim": 72, "value_dim": 328, "latent": "false"}
SCORED = {"score": "tanh(s) * 3 - 0.01 * h * (q - k)", "mask": "causal and k % 5 != h % 5"}
CHANGES = {
    "deepseek": {},
    "v4": {"heads": 8, "head_dim": 512, "kv_dtype": "fp8_ds_v4"},
    "fp8": {"kv_dtype": "fp8_e4m3", "dtype": "f16", "scale": -0.05},
    "scored": SCORED | {"heads": 11},
    "two caches": APART,
    "blocks": {"key_block": 3, "batch_invariant": "true"},
}


@pytest.fixture
def kit(target, device):
    return hopper_kit(target, device)


def listed_call(kit, op):
    """Items of more tiles than stages, more items than blocks, holes, and a list of no key."""
    tokens = 140 if kit.device.type == "cuda" else 9
    picks = picks_with_holes(tokens + 3, kit.device)
    inputs = {"picks": picks, "sinks": kit.normal(op.variant.heads)}
    return kit.call(op, [tokens, 0, 1, 1], [400, 5, 30, 333], padding=1, **inputs)


@pytest.mark.slow(but={"name": ["deepseek", "two caches"]})
@pytest.mark.parametrize("name", CHANGES)
def test_thin_tiles_match_the_reference(kit, name):
    op = kit.op(LISTED, SINK, **MLA | CHANGES[name])
    assert tiles_of(op).is_thin
    call = listed_call(kit, op)
    assert_same_bits(call.check(), call.run())
    call.check(splits=3)


def test_the_queries_leave_their_room_to_a_third_tile(kit):
    thin, wide = (tiles_of(kit.op(LISTED, **MLA | {"heads": n})) for n in (16, 17))
    assert (thin.rows, thin.keys, thin.stages) == (16, 64, 3)
    assert (wide.rows, wide.keys, wide.stages) == (64, 64, 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("knob", "value", "is_thin"), [("stages", 2, True), ("keys", 32, False)])
def test_what_tuning_stored_still_builds(kit, knob, value, is_thin):
    other = Kit(tuned((knob, value)), kit.device)
    op = other.op(LISTED, SINK, **MLA)
    assert tiles_of(op, (knob, value)).is_thin == is_thin
    listed_call(other, op).check()
