"""Keys that have no effect whatever their slots hold, and rows that belong to no request."""

from math import log

import pytest
import torch

from support.calls import INF, NAN, assert_rows, assert_same_bits


@pytest.mark.parametrize("junk", [NAN, INF])
def test_unwritten_slots_of_the_last_page(kit, junk):
    call = kit.ramp(kit.op(), [1], [13])

    def run_with(filler):
        k, v = (cache.masked_fill(cache.isnan(), filler) for cache in (call.k, call.v))
        return call.but(k=k, v=v).run()

    result = run_with(junk)
    assert_rows(result, [6], [log(13)])
    assert_same_bits(result, run_with(0))


@pytest.mark.parametrize("splits", [None, 3])
def test_an_empty_request_on_the_null_page(kit, splits):
    call = kit.ramp(kit.op(), [1, 1, 1, 1], [5, 3, 7, 0])
    call.table[3] = 0
    assert_rows(call.run(splits=splits), [2, 1, 3, 0], [log(5), log(3), log(7), -INF])


@pytest.mark.parametrize("max_q_len", [None, 1])
@pytest.mark.parametrize("padding", [1, 150])
def test_rows_past_the_last_request(kit, padding, max_q_len):
    result = kit.ramp(kit.op(), [1, 1], [5, 3], padding=padding).run(max_q_len=max_q_len)
    assert_rows(result, [2, 1] + [0] * padding, [log(5), log(3)] + [-INF] * padding)


def test_a_batch_of_nothing_but_padding(kit):
    assert_rows(kit.ramp(kit.op(), [0, 0], [5, 0], padding=3).run(), [0] * 3, [-INF] * 3)


def test_a_batch_of_no_rows(kit):
    out, lse = kit.ramp(kit.op(), [0], [5]).run()
    assert (out.shape, lse.shape) == ((0, 1, 64), (1, 0))


def assert_no_effect(call, hidden, **keywords):
    """NaN in the hidden keys of request 0, then bad entries for the pages that hold no other."""
    expected = call.check(**keywords)
    call.poison(0, hidden)
    assert_same_bits(call.run(**keywords), expected)
    if call.table is None:
        return
    needed = {k // 16 for k in set(range(call.kv_lens[0])) - set(hidden)}
    freed = [column for column in range(call.table.shape[1]) if column not in needed]
    for entry in (-1, 0, 2**31 - 1):
        call.table[0, freed] = entry
        assert_same_bits(call.run(check=True, **keywords), expected)


@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("paged", [True, False], ids=["paged", "unpaged"])
def test_keys_behind_a_window(kit, q_len, paged):
    call = kit.call(kit.op(mask="window(20)"), [q_len, 1], [300, 30], paged=paged)
    assert_no_effect(call, range(300 - q_len - 19))


@pytest.mark.slow("sycl")
@pytest.mark.parametrize("q_len", [1, 40])
def test_keys_of_earlier_chunks(kit, q_len):
    call = kit.call(kit.op(mask="chunk(50)"), [q_len, 1], [270, 30])
    assert_no_effect(call, range((270 - q_len) // 50 * 50))


@pytest.mark.slow("sycl")
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 300), (40, 300), (1, 30), (3, 30)])
def test_keys_between_the_first_few_and_a_window(kit, q_len, kv_len):
    call = kit.call(kit.op(mask="window(20) or first(4)"), [q_len, 1], [kv_len, 30])
    assert_no_effect(call, range(4, kv_len - q_len - 19))


@pytest.mark.parametrize("q_len", [1, 40])
def test_keys_outside_the_key_range(kit, q_len):
    call = kit.call(kit.op(), [q_len, 1], [300, 30], key_range=kit.ints([[37, 275], [0, 30]]))
    assert_no_effect(call, [*range(37), *range(275, 300)])


def test_keys_that_are_not_listed(kit):
    picks = [[5, 290, -1, 100], [299, 5, 17, 300]]
    op = kit.op("input picks: i32[tokens, 4]", keys="picks")
    call = kit.call(op, [2], [300], picks=kit.ints(picks))
    assert_no_effect(call, sorted(set(range(300)) - {*picks[0], *picks[1]}))


@pytest.mark.slow("sycl")
def test_the_hidden_slots_of_an_fp8_cache(kit):
    call = kit.call(kit.op(mask="window(20)", kv_dtype="fp8_e4m3"), [3, 1], [300, 30])
    assert_no_effect(call, range(300 - 3 - 19))


def test_nan_in_one_request_stays_there(kit):
    call = kit.call(kit.op(), [1, 3, 1], [70, 20, 9])
    out, lse = call.check()
    call.q[1:4] = NAN
    call.poison(1, range(20))
    spoiled_out, spoiled_lse = call.run()
    assert torch.isnan(spoiled_out[1:4]).all()
    assert_same_bits((spoiled_out[::4], spoiled_lse[:, ::4]), (out[::4], lse[:, ::4]))
