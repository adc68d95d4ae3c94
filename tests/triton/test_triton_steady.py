"""Runs of whole tiles, whose weights take no new maximum, and programs that take several items."""

import pytest
import torch

from support.calls import SINK, Kit

SHAPES = {
    "causal": {"heads": 8, "kv_heads": 1, "head_dim": 16},
    "capped": {"heads": 8, "kv_heads": 1, "head_dim": 160, "score": "softcap(s, 300.0)"},
    "latent": {"heads": 64, "kv_heads": 1, "head_dim": 400, "value_dim": 384, "latent": "true"},
}
CHEAP = [("causal", 20), ("causal", 200), ("capped", 60), ("latent", 60)]
KEYS, NEEDLE = 330, 200


@pytest.fixture
def kit(device):
    pytest.importorskip("triton")
    return Kit("triton", device)


def with_needle(kit, op, logit, **keywords):
    """Every row gives one key, in the midst of whole tiles, about that logit."""
    call = kit.call(op, [1 if op.variant.latent else 5], [KEYS], **keywords)
    call.q[..., -1], call.k[..., -1] = 4, 0
    page = op.variant.page
    at = call.table[0, NEEDLE // page], NEEDLE % page
    call.k[at][..., -1] = logit * op.variant.head_dim**0.5 / 4
    return call, at


@pytest.mark.parametrize(
    ("shape", "logit"),
    [
        pytest.param(shape, logit, marks=() if (shape, logit) in CHEAP else pytest.mark.exhaustive)
        for shape in SHAPES
        for logit in (3, 20, 40, 44, 60, 90, 200)
    ],
)
def test_a_key_far_above_the_others(kit, shape, logit):
    with_needle(kit, kit.op(**SHAPES[shape]), logit)[0].check(splits=1)


def test_a_lone_key_gives_its_value_exactly(kit):
    call, at = with_needle(kit, kit.op(**SHAPES["causal"]), 30)
    out, _ = call.run(splits=1)
    assert torch.equal(out, call.v[at].expand_as(out))


@pytest.mark.parametrize("splits", [1, 2])
def test_a_great_weight_does_not_overflow_a_great_value(kit, splits):
    op = kit.op(SINK, **SHAPES["causal"])
    call, _ = with_needle(kit, op, 35, sinks=kit.normal(8))
    call.v.mul_(2.0**90)
    call.check(splits=splits)


@pytest.mark.parametrize(
    "mask", ["window(290)", "first(200) or window(9)", "first(3) or window(220)"]
)
def test_the_tiles_on_each_side_of_a_run_count_once(kit, mask):
    kit.ramp(kit.op(mask=mask, **SHAPES["causal"]), [5], [430]).check(splits=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("holes", [0, 70, 384])
@pytest.mark.parametrize("logit", [20, 200])
def test_a_list_that_begins_with_holes(kit, holes, logit):
    op = kit.op("input picks: i32[tokens, 384]", keys="picks", **SHAPES["latent"])
    picks = kit.ints([[-1 if n < holes else n - 70 for n in range(384)]])
    with_needle(kit, op, logit, picks=picks)[0].check(splits=1)


def test_tall_tiles_beside_long_decodes_are_all_taken(kit):
    """In the interpreter's device of four cores, each program takes several."""
    if kit.device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper's tilings share the device")
    op = kit.op(heads=32, kv_heads=2, head_dim=16, mask="causal")
    scale = 40 if kit.device.type == "cuda" else 1
    call = kit.call(op, [1, 30 * scale], [500 * scale**2, 30 * scale])
    plan = call.plan()
    tall_items, lanes = plan.work.memory[[2, 5]].tolist()
    assert lanes < tall_items
    call.check(plan=plan)
