"""The tolerance is neither flaky nor blind."""

import math

import pytest
import torch

import attnc
from attnc.dsl import parse
from attnc.verify.attention import check_batch
from attnc.verify.batch import Batch
from attnc.verify.case import parse_case
from attnc.verify.tolerance import compare_lse, compare_out, lse_slack


def values(tokens=6):
    random = torch.Generator().manual_seed(0)
    return torch.randn(tokens, 2, 64, generator=random, dtype=torch.float64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_bound_is_twice_plains_error_and_one_rounding(dtype):
    exact = torch.ones(3, 2, 8, dtype=torch.float64)
    rounding = torch.finfo(dtype).eps / 2 + (1e-5 if dtype is torch.float32 else 0)
    result = compare_out(exact.to(dtype), exact, exact + 0.01)
    assert result.bound == pytest.approx(0.02 + rounding, rel=1e-9)
    assert compare_out((exact + 0.016).to(dtype), exact, exact + 0.01).passed
    assert not compare_out((exact + 0.03).to(dtype), exact, exact + 0.01).passed


def test_one_large_token_does_not_excuse_the_others():
    exact = values()
    exact[0] *= 1000
    got = exact.bfloat16()
    assert compare_out(got, exact, got).passed
    wrong = got.clone()
    wrong[3, 1, 7] += 0.25
    result = compare_out(wrong, exact, got)
    assert not result.passed and result.index == (3, 1, 7)
    assert str(result).startswith("out[3, 1, 7] is ")


def test_a_token_where_plain_was_lucky_gets_the_typical_error():
    exact = values()
    plain = exact * 1.02
    plain[2] = exact[2]
    assert compare_out((exact * 1.015).bfloat16(), exact, plain).passed
    assert not compare_out((exact * 1.06).bfloat16(), exact, plain).passed


def test_an_exact_plain_result_leaves_one_rounding():
    exact = torch.ones(1, 1, 8, dtype=torch.float64)
    assert compare_out(exact.bfloat16(), exact, exact).bound == 2.0**-8
    assert not compare_out((exact + 2.0**-7).bfloat16(), exact, exact).passed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("luck", [0, 0.1, 1, 10])
def test_no_token_is_allowed_more_than_the_whole_batch(dtype, luck):
    exact = values() * torch.tensor([1, 1, 0.9, 0.5, 1e-3, 0])[:, None, None]
    plain = exact + luck * (exact.to(dtype) - exact)
    rounding = torch.finfo(dtype).eps / 2 + (1e-5 if dtype is torch.float32 else 0)
    limit = 2 * (plain - exact).abs().max() + rounding * exact.abs().max()
    for token in range(len(exact)):
        got = exact.to(dtype)
        got[token] += 100
        result = compare_out(got, exact, plain)
        assert result.index[0] == token and result.bound <= limit


@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e-6])
def test_a_row_of_zeros_must_be_zeros(junk):
    exact = values()
    exact[1] = 0
    got = exact.bfloat16()
    got[1, 0, 0] = junk
    assert not compare_out(got, exact, exact.bfloat16()).passed


def test_a_nan_in_plain_excuses_nothing():
    exact = values()
    assert not compare_out((exact + 1).bfloat16(), exact, exact * math.nan).passed


def test_infinities_of_lse_must_match():
    exact = torch.tensor([[-math.inf, 3.0]], dtype=torch.float64)
    assert compare_lse(torch.tensor([[-math.inf, 3.00007]]), exact, exact).passed
    for got in [-1e30, 3], [math.inf, 3], [math.nan, 3], [-math.inf] * 2, [-math.inf, 3.0001]:
        assert not compare_lse(torch.tensor([got]), exact, exact).passed


def test_only_a_16_bit_score_may_approximate_lse():
    def slack(fields):
        return lse_slack(parse(f"attention a {{ heads = 1; head_dim = 8; {fields} }}").variant())

    assert slack("score = softcap(s, 5.0)") == 2.0**-9
    assert slack("score = softcap(s, 5.0); dtype = f32") == slack("score = s") == 2e-5


@pytest.mark.parametrize("error", [0, 0.01])
def test_the_rounding_of_keys_is_allowed_even_where_plain_pytorch_cancels_it(error):
    """The dot product is 1, which bf16 holds. With rounded keys it is 1 - 2**-9, rounded to 1."""
    op = attnc.compile(
        "attention a { heads = 1; head_dim = 16; kv_dtype = f16; scale = 1 }", target="triton"
    )
    batch = Batch(op.variant, parse_case("1:1"), 0, torch.device("cpu"))
    q, k = (x.zero_() for x in batch.clean.positional[:2])
    q[..., :2], k[..., 0], k[..., 1] = 1, 1 + 2**-9, -(2**-9)
    hostile = batch.hostile()
    hostile.positional[1][..., 1] += error
    batch.hostile = lambda: hostile
    assert bool(check_batch(op, batch).fault) == bool(error)


def test_shapes_must_match_and_may_be_empty():
    with pytest.raises(ValueError, match="has shape"):
        compare_out(values(1).float(), values(), values())
    assert compare_out(values(0).float(), values(0), values(0)).passed
