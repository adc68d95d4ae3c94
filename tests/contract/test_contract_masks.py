"""Which keys a row sees, at the places where hand-written kernels have got it wrong."""

from math import exp, log, tanh

import pytest
import torch

from support.calls import INF, NAN, SINK, assert_rows, assert_same_bits


def ones(r, k, g):
    return 1


def test_a_row_stands_at_the_end_of_its_request(kit):
    result = kit.ramp(kit.op(), [3, 0, 1, 2], [10, 7, 5, 2]).run()
    assert_rows(result, [3.5, 4, 4.5, 2, 0, 0.5], [log(n) for n in (8, 9, 10, 5, 1, 2)])


def test_rows_that_see_no_key_have_no_mass(kit):
    assert_rows(kit.ramp(kit.op(), [4], [2]).run(), [0, 0, 0, 0.5], [-INF, -INF, 0, log(2)])


@pytest.mark.slow("pallas")
def test_tile_padding_stays_out_of_an_unmasked_softmax(kit):
    result = kit.call(kit.op(mask="true"), [2, 5], [16, 3], values=ones).run()
    assert_rows(result, [1] * 7, [log(16)] * 2 + [log(3)] * 5)


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.filterwarnings("ignore::attnc.SpecWarning")
def test_a_mask_that_hides_nothing_though_a_term_needs_a_search(kit):
    op = kit.op(mask="abs(q % 96 // 24 - k % 96 // 3) <= 5 or k > -800")
    assert_rows(kit.ramp(op, [2], [71]).run(), [35, 35], [log(71)] * 2)


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.parametrize(
    ("span", "kv_len", "mean"), [(4, 10, 7.5), (1, 10, 9), (20, 34, 23.5)], ids=["4", "1", "20"]
)
def test_a_window_counts_its_own_token_and_ignores_page_edges(kit, span, kv_len, mean):
    result = kit.ramp(kit.op(mask=f"window({span})"), [1], [kv_len]).run()
    assert_rows(result, [mean], [log(span)])


@pytest.mark.slow("pallas")
def test_a_window_far_from_the_first_page(kit):
    op = kit.op(mask="window(20)")
    result = kit.call(op, [1, 1], [4096, 4096], values=lambda r, k, g: r + 1).run()
    assert_rows(result, [1, 2], [log(20)] * 2)


@pytest.mark.slow("sycl")
def test_queries_on_both_sides_of_a_chunk_edge(kit):
    op = kit.op(mask="chunk(16)")
    assert_rows(kit.ramp(op, [4], [18]).run(), [7, 7.5, 16, 16.5])
    means = [(q // 16 * 16 + q) / 2 for q in range(40)]
    assert_rows(kit.ramp(op, [40], [40]).run(), means, [log(q % 16 + 1) for q in range(40)])


@pytest.mark.slow("sycl")
@pytest.mark.parametrize("splits", [None, 1, 2, 4, 7])
def test_a_sink_counts_once_however_the_keys_are_split(kit, splits):
    op = kit.op(SINK, mask="window(3)")
    result = kit.call(op, [1], [1024], values=ones).run(sinks=kit.floats([0]), splits=splits)
    assert_rows(result, [3 / 4], [log(4)])


@pytest.mark.parametrize("splits", [None, 1, 4])
def test_a_sink_counts_once_when_every_split_has_keys(kit, splits):
    call = kit.call(kit.op(SINK), [1], [1024], values=ones, sinks=kit.floats([log(1024)]))
    assert_rows(call.run(splits=splits), [1 / 2], [log(2048)])


@pytest.mark.parametrize("splits", [None, 4])
def test_a_sink_counts_with_no_keys_but_not_in_padding(kit, splits):
    call = kit.call(kit.op(SINK), [1, 1], [0, 1], values=ones, padding=1, sinks=kit.floats([1.5]))
    total = 1 + exp(1.5)
    assert_rows(call.run(splits=splits), [0, 1 / total, 0], [1.5, log(total), -INF])


def test_a_sink_of_minus_infinity_is_no_sink(kit):
    result = kit.ramp(kit.op(SINK), [1, 1], [5, 0]).run(sinks=kit.floats([-INF]))
    assert_rows(result, [2, 0], [log(5), -INF])


@pytest.mark.slow("pallas")
def test_a_sink_is_neither_scaled_nor_capped(kit):
    op = kit.op(SINK, score="softcap(s, 2)", scale=0.25)
    call = kit.call(op, [1], [3], values=ones, sinks=kit.floats([3]))
    total = 3 + exp(3)
    assert_rows(call.run(), [3 / total], [log(total)])


def test_the_scale_comes_before_the_score(kit):
    op = kit.op(SINK, score="softcap(s, 2)", scale=0.25)
    call = kit.ramp(op, [1], [2], sinks=kit.floats([-INF]))
    call.q[0, 0, 0] = 1
    call.k[call.table[0, 0], :2, 0, 0] = kit.floats([0, 8], torch.bfloat16)
    out, _ = call.check()
    weight = exp(2 * tanh(1))
    assert out[0, 0, 0].item() == pytest.approx(weight / (1 + weight), rel=2**-7)


def test_a_score_of_minus_infinity_hides_its_key(kit):
    op = kit.op("input bias: f32[_, _]", score="s + bias[t, k]")
    bias = kit.floats([[-INF] * 200 + [0, -INF, 0], [-INF] * 203])
    result = kit.ramp(op, [1, 1], [203, 150]).run(bias=bias)
    assert_rows(result, [201, 0], [log(2), -INF])


def test_a_masked_score_is_dropped_even_if_it_is_nan(kit):
    op = kit.op("input bias: f32[_, _]", score="s + bias[t, k]")
    bias = kit.floats([[0, NAN, INF], [0, 0, NAN], [0, 0, 0]])
    assert_rows(kit.ramp(op, [3], [3]).run(bias=bias), [0, 0.5, 1], [0, log(2), log(3)])


def test_sums_are_kept_in_f32(kit):
    """A bf16 sum of ones stops growing at 256."""
    result = kit.call(kit.op(), [1], [3000], values=lambda r, k, g: k % 2).run(splits=1)
    assert_rows(result, [0.5], [log(3000)])


def test_large_logits_do_not_overflow(kit):
    call = kit.call(kit.op(), [1, 5], [300, 40])
    call.but(q=call.q * 256).check()


def test_listed_keys_skip_holes_and_count_repeats(kit):
    op = kit.op("input picks: i32[tokens, 6]", keys="picks", mask="true")
    picks = [[1, -1, 40, 1, 10, 2**31 - 1], [-1, -5, 40, 41, -(2**31), 99], [0, 2, 3, 4, 39, -1]]
    result = kit.ramp(op, [2, 1], [40, 3]).run(picks=kit.ints(picks))
    assert_rows(result, [4, 0, 1], [log(3), -INF, log(2)])


@pytest.mark.slow("sycl")
def test_listed_keys_still_pass_through_the_mask(kit):
    op = kit.op("input picks: i32[tokens, 4]", keys="picks", mask="causal and k != 35")
    result = kit.ramp(op, [2], [10]).run(picks=kit.ints([[9, 8, 0, -1]] * 2))
    assert_rows(result, [4, 17 / 3], [log(2), log(3)])


@pytest.mark.slow("pallas")
def test_an_input_read_outside_its_shape_is_zero(kit):
    op = kit.op("input seen: bool[_]", mask="seen[k - 2]")
    seen = torch.ones(16, dtype=torch.bool, device=kit.device)[4:7]
    assert_rows(kit.ramp(op, [1], [9]).run(seen=seen), [3], [log(3)])


@pytest.mark.slow("sycl")
def test_scalar_inputs_may_be_numbers_or_device_tensors(kit):
    op = kit.op(
        "input span: i32; input gain: f32; input local: bool",
        mask="window(span) if local else causal",
        scale="gain",
    )
    call = kit.call(op, [1, 3], [70, 20])
    for span, gain, local in [(1, 1.0, True), (16, 0.25, True), (5, -0.5, False), (0, 0.5, True)]:
        tensors = {
            "span": kit.ints(span),
            "gain": kit.floats([gain]),
            "local": torch.tensor(local, device=kit.device),
        }
        assert_same_bits(call.run(**tensors), call.check(span=span, gain=gain, local=local))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_float_input_may_have_16_bits(kit, dtype):
    call = kit.call(kit.op(SINK), [1], [2], values=ones)
    total = 2 + exp(0.5)
    assert_rows(call.run(sinks=kit.floats([0.5], dtype)), [2 / total], [log(total)])
