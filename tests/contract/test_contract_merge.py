"""`merge_states`, and attention over part of the keys with `key_range`."""

from itertools import pairwise
from math import exp, log

import pytest
import torch

import attnc
from attnc import targets
from attnc.call import dispatch
from support.calls import INF, NAN, SINK, Kit, assert_rows, assert_same_bits, misaligned
from support.toolchains import require

pytestmark = pytest.mark.emulated


def state(kit, out, lse):
    return kit.floats(out, torch.bfloat16).expand(1, 1, 64).contiguous(), kit.floats([[lse]])


def random_states(kit, dtype, width=72):
    tokens, heads = 5, 3
    return (
        kit.normal(tokens, heads, width, dtype=dtype, seed=1),
        4 * kit.normal(heads, tokens, seed=2),
        kit.normal(tokens, heads, width, dtype=dtype, seed=3),
        4 * kit.normal(heads, tokens, seed=4),
    )


def assert_merged(result, out_a, lse_a, out_b, lse_b):
    lse = torch.logaddexp(lse_a.double(), lse_b.double())
    out = sum(
        part.double() * (weight - lse).exp().T[..., None]
        for part, weight in ((out_a, lse_a), (out_b, lse_b))
    )
    rounding = torch.finfo(out_a.dtype).eps / 2
    torch.testing.assert_close(result[0].double(), out, rtol=rounding, atol=1e-5)
    torch.testing.assert_close(result[1].double(), lse, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("lses", [(-INF, -INF), (INF, INF), (INF, -INF)], ids=str)
@pytest.mark.parametrize("junk", [0, NAN])
def test_two_empty_parts(kit, lses, junk):
    parts = (*state(kit, junk, lses[0]), *state(kit, junk, lses[1]))
    assert_rows(attnc.merge_states(*parts, target=kit.target), [0], [-INF])


@pytest.mark.parametrize("empty", [INF, -INF])
@pytest.mark.parametrize("junk", [0, NAN])
def test_one_empty_part(kit, empty, junk):
    nothing, something = state(kit, junk, empty), state(kit, 3, 0)
    for parts in ((*nothing, *something), (*something, *nothing)):
        assert_rows(attnc.merge_states(*parts, target=kit.target), [3], [0])


def test_parts_of_very_different_mass(kit):
    parts = (*state(kit, 1, 5000), *state(kit, 3, -5000))
    assert_rows(attnc.merge_states(*parts, target=kit.target), [1], [5000])


@pytest.mark.parametrize(
    "producer",
    [
        name if name == "reference" else pytest.param(name, marks=getattr(pytest.mark, name))
        for name in targets.names()
    ],
)
def test_every_target_means_the_same_by_lse(kit, producer):
    if kit.device.type == "cpu" and dispatch.built_instead(targets.get(producer)):
        pytest.skip("needs a GPU")
    if kit.device.type != "cpu" and not dispatch.takes_gpu_tensors(targets.get(producer)):
        pytest.skip("takes no GPU tensors")
    require(targets.get(producer).toolchain)
    other = Kit(producer, kit.device)
    few = other.call(other.op(), [1], [2], values=lambda r, k, g: 0).run()
    many = kit.call(kit.op(), [1], [8], values=lambda r, k, g: 1).run()
    for merger in (producer, kit.target):
        assert_rows(attnc.merge_states(*few, *many, target=merger), [0.8], [log(10)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [8, 72, 512])
def test_random_parts(kit, dtype, width):
    parts = random_states(kit, dtype, width)
    assert_merged(attnc.merge_states(*parts, target=kit.target), *parts)


def test_each_argument_has_its_own_strides(kit):
    out_a, lse_a, out_b, lse_b = parts = random_states(kit, torch.bfloat16)
    out = torch.full_like(out_a.repeat(1, 2, 1), 7)
    lse_out = torch.full_like(lse_a.repeat(1, 2), 7)
    result = attnc.merge_states(
        misaligned(out_a),
        lse_a.T.contiguous().T,
        out_b.transpose(0, 1).contiguous().transpose(0, 1),
        misaligned(lse_b),
        target=kit.target,
        out=out[:, ::2],
        lse_out=lse_out[:, ::2],
    )
    assert_merged(result, *parts)
    assert_same_bits(result, (out[:, ::2], lse_out[:, ::2]))
    assert (out[:, 1::2] == 7).all() and (lse_out[:, 1::2] == 7).all()


def test_channels_may_be_strided_too(kit):
    out_a, lse_a, out_b, lse_b = parts = random_states(kit, torch.bfloat16)
    both = torch.stack([out_a, torch.full_like(out_a, 7)], dim=-1)
    out = both[..., 0]
    given = out, lse_a, out_b.mT.contiguous().mT, lse_b
    assert_merged(attnc.merge_states(*given, target=kit.target), *parts)
    result = attnc.merge_states(*given, target=kit.target, out=out)
    assert_merged(result, *parts)
    assert result[0] is out and (both[..., 1] == 7).all()


@pytest.mark.parametrize("out_at", [0, 2], ids=["out_a", "out_b"])
@pytest.mark.parametrize("lse_at", [1, 3], ids=["lse_a", "lse_b"])
def test_the_result_may_overwrite_an_input(kit, out_at, lse_at):
    parts = random_states(kit, torch.bfloat16, width=512)
    expected = attnc.merge_states(*parts, target=kit.target)
    attnc.merge_states(*parts, target=kit.target, out=parts[out_at], lse_out=parts[lse_at])
    assert_same_bits((parts[out_at], parts[lse_at]), expected)


def test_a_key_range_leaves_positions_unchanged(kit):
    ranges = [[10, 32], [-7, 2**31 - 1], [9, 3], [50, 60]]
    call = kit.ramp(kit.op(mask="window(20)"), [1] * 4, [34] * 4, key_range=kit.ints(ranges))
    assert_rows(call.run(), [22.5, 23.5, 0, 0], [log(18), log(20), -INF, -INF])


def test_the_sink_belongs_to_the_range_that_holds_key_zero(kit):
    ranges = [[0, 4], [-3, 4], [1, 5], [0, 0], [-3, 0], [0, 4]]
    call = kit.call(kit.op(SINK), [1] * 6, [9] * 5 + [0], values=lambda r, k, g: 1)
    result = call.run(sinks=kit.floats([1]), key_range=kit.ints(ranges))
    total = 4 + exp(1)
    assert_rows(result, [4 / total] * 2 + [1, 0, 0, 0], [log(total)] * 2 + [log(4), -INF, -INF, 1])


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.slow("triton", but={"mask": ["window(40)"]})
@pytest.mark.parametrize("mask", ["causal", "window(40)"])
@pytest.mark.parametrize("splits", [None, 3])
def test_merged_ranges_hold_the_sink_once(kit, mask, splits):
    # In f32, so that rounding each part does not use up the tolerance.
    op = kit.op(SINK, heads=2, kv_heads=1, dtype="f32", mask=mask)
    call = kit.call(op, [1, 30, 2], [200, 90, 1], padding=1, sinks=kit.floats([3, -1]))
    merged = None
    for cut in pairwise([0, 0, 17, 75, 200]):
        part = call.check(key_range=kit.ints([cut] * 3), splits=splits)
        merged = part if merged is None else attnc.merge_states(*merged, *part, target=kit.target)
    call.check(merged)
