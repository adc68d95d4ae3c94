"""Every operator of the language means on each target what it means in the reference."""

import pytest
import torch

from attnc import InputError
from support.random_masks import EXTREMES

pytestmark = pytest.mark.kernels_only

INTS = [*EXTREMES, -100, -33, -7, -2, -1, 0, 1, 2, 5, 31, 32, 33, 64, 1000]
FLOATS = [-3e9, -8.0, -2.5, -1.0, -0.0, 0.0, 1e-4, 0.1, 0.3, 1.0, 2.0, 7.0, 8.0, 1000.0, 3e9]

# Each is an int, of the ints a and b or of the floats x and y.
EXPRESSIONS = [
    ["a + b", "a - b", "a * b", "-a", "abs(a)", "a ** 3", "min(a, b, 7)", "max(a, b)"],
    ["a // b", "a % b", "a // 8", "a % 8", "a // 7", "a % 7", "a // -3", "a % -3"],
    ["a & b", "a | b", "a ^ b", "a << b", "a >> b", "1 << b", "-9 >> b", "a if a < b <= 5 else 3"],
    ["floor(x)", "floor(x / y)", "floor(x * y + 0.1)", "floor(x // y)", "floor(x % y * 64)"],
    ["floor(log2(x))", "floor(log(x) * 100)", "floor(exp(x))", "floor(exp2(x))", "floor(sqrt(x))"],
    ["floor(tanh(x) * 1000)", "floor(x ** y)", "floor(min(x, y))", "floor(a / 3)", "floor(abs(x))"],
    ["floor(sin(x) * 2**30)", "floor(cos(y) * 2**30)", "floor(sigmoid(x) * 2**30)"],
    ["floor(erf(x) * 2**30)", "floor(erf(x / 3 + y) * 2**30)"],
]


@pytest.mark.slow("pallas", "triton", but={"expressions": [EXPRESSIONS[1]]})
@pytest.mark.slow("sycl", but={"expressions": [EXPRESSIONS[1], EXPRESSIONS[3]]})
@pytest.mark.parametrize("expressions", EXPRESSIONS, ids=lambda group: group[0])
def test_ints_and_decisions_are_exact(kit, expressions):
    """Head h sees key n if bit h of expression n is set."""
    chosen = " else ".join([*(f"({e}) if k == {n}" for n, e in enumerate(expressions)), "0"])
    op = kit.op(
        "input i: i32[tokens, 2]; input f: f32[tokens, 2]",
        "let a = i[t, 0]; let b = i[t, 1]; let x = f[t, 0]; let y = f[t, 1]",
        f"mask = (({chosen}) >> h) & 1 == 1",
        heads=32,
        kv_heads=1,
        head_dim=16,
    )
    ints = torch.cartesian_prod(kit.ints(INTS), kit.ints(INTS))
    floats = torch.cartesian_prod(kit.floats(FLOATS), kit.floats(FLOATS)).repeat(2, 1)[: len(ints)]
    kit.call(op, [len(ints)], [len(expressions)], i=ints, f=floats).check()


SCORES = [
    "tanh(s / 1000) * 1000 + tanh(s) - sqrt(k + 1) / (h + 1)",
    "log(exp(s) + 1) + log2(1 + abs(q - k)) * exp2(-h) + (k + 2) ** -0.5",
    "max(s, 0) ** 2 / 8 + (k % 2.5) - k // 7.5",
    "s if k % 3 != 0 else -inf",
    "s - (1e30 if k < 70 else 0)",
    "h * 0.5",
    "max(s, 1e-40) + (0 if k % 5 != 0 else -3.4028235e38)",
    "s + tanh(h // 8 + 1) + min(1 / (h // 8), 2) + floor(h // 8 + 1.5)",
    "4 * sigmoid(s) + erf(s / 2) + sin(q - k) * cos(k / 3 + h) + sigmoid(-100.0 * k)",
]


@pytest.mark.slow("pallas", "sycl", but={"dtype": ["f32"], "score": [SCORES[0], SCORES[2]]})
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("score", SCORES)
def test_scores(kit, score, dtype):
    op = kit.op(f"score = {score}", heads=2, kv_heads=1, head_dim=16, dtype=dtype)
    kit.call(op, [1, 20], [200, 150]).check()


EDGES = [
    "causal or not (h + 1 < 1.5)",  # with one head, its range makes the comparison constant
    "k < (h + 1) << 31 or k < h * h * 2000000000 + 9",
    "k < kv_len // q_len + kv_len % q_len",
]


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.parametrize("mask", EDGES)
@pytest.mark.parametrize("heads", [1, 3])
def test_masks_at_the_edge_of_a_known_range(kit, mask, heads):
    kit.call(kit.op(mask=mask, heads=heads, kv_heads=1), [3, 0, 1], [40, 7, 20]).check()


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_a_scale_that_is_not_positive(kit, scale):
    op = kit.op("input factor: f32; scale = factor")
    kit.call(op, [1, 20], [200, 150], factor=scale).check()


@pytest.mark.slow("pallas", "sycl")
def test_an_i32_input_takes_int64_and_a_value_that_would_wrap_gives_nan(kit):
    op = kit.op("input ids: i32[_]; input n: i32; mask = ids[k] == ids[q] or k < n")
    ids, n = kit.ints(range(40)) // 7 - 2, kit.ints([3])[0]
    call = kit.call(op, [1, 20], [40, 30], ids=ids, n=n)
    expected, _ = call.run()
    for _ in range(2):
        assert torch.equal(call.run(ids=ids.long(), n=n.long())[0], expected)
    assert call.run(ids=ids.long() + 2**32)[0].isnan().all()
    with pytest.raises(InputError, match=r"`n`.*fit in an i32.*4294967299"):
        call.run(n=n.long() + 2**32, check=True)
