"""What the kernel fetches from HBM, with the block sizes that a device uses."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from support.pallas import KIT, device_module, fused_call, run, run_index

PAGE = 16


@pytest.fixture
def fetched(monkeypatch):
    """The number of keys in each DMA that is started. A fused cache takes one DMA a page."""
    sizes, stock = [], pltpu.make_async_copy

    class Counted:
        def __init__(self, source, place, semaphore):
            self.copy, self.keys = stock(source, place, semaphore), source.shape[0]
            self.wait = self.copy.wait

        def start(self):
            jax.debug.callback(lambda: sizes.append(self.keys))
            self.copy.start()

    monkeypatch.setattr(pltpu, "make_async_copy", Counted)
    return sizes


@pytest.mark.slow(but={"mask": ["window(128)", "chunk(200)"]})
@pytest.mark.parametrize(
    ("mask", "sees"),
    [
        ("window(128)", lambda q: range(q - 127, q + 1)),
        ("chunk(200)", lambda q: range(q // 200 * 200, q + 1)),
        ("window(128) or first(4)", lambda q: [*range(4), *range(q - 127, q + 1)]),
    ],
    ids=["window", "chunk", "two intervals"],
)
def test_a_decode_fetches_only_the_pages_that_it_sees(fetched, mask, sees):
    op = KIT.op(mask=mask, layout="concat")
    module, longest = device_module(op), fused_call(op, [1], [32768 + 40])
    for context in 1024, 1024 + 39, 32768, 32768 + 39:
        fetched.clear()
        call = longest.but(kv_lens=KIT.ints([context]))
        call.check(run(module, call))
        assert fetched == [PAGE] * len({k // PAGE for k in sees(context - 1)})


def test_listed_keys_are_fetched_one_by_one_and_holes_are_not(fetched):
    op = KIT.op("input picks: i32[tokens, 5]", keys="picks", layout="concat")
    call = fused_call(op, [2], [900], picks=KIT.ints([[5, 800, -1, 899, 900], [899, 5, 5, -1, -1]]))
    call.check(run(device_module(op), call))
    # The first row is at 898, so the mask hides 899 from it.
    assert fetched == [1] * 5


@pytest.mark.slow(but={"key_block": [7]})
@pytest.mark.parametrize(
    ("key_block", "page"), [(64, 64), (64, 16), (16, 64), (48, 48), (7, 5), (3, 16), (48, 64)]
)
def test_a_listed_block_takes_one_copy_for_each_of_its_pages(fetched, key_block, page):
    op = KIT.op(
        "input picks: i32[tokens, kv_heads, 4]; keys = picks",
        **{"heads": 2, "layout": "concat", "key_block": key_block, "page": page},
    )
    call = fused_call(op, [1], [500], picks=KIT.ints([[[0, 5, -1, 1], [2, 500, 5, 5]]]))
    call.check(run(device_module(op), call))
    keys = [range(block * key_block, (block + 1) * key_block) for block in (0, 5, 1, 2, 5, 5)]
    assert fetched == [min(key_block, page)] * sum(len({k // page for k in own}) for own in keys)


def test_an_indexer_fetches_only_the_pages_that_it_sees(fetched):
    op = KIT.op(kind="indexer", head_dim=128, top=9, mask="window(128) or first(4)")
    call = KIT.call(op, [1], [5000])
    call.check_index(run_index(device_module(op).index, call))
    assert fetched == [PAGE] * len({k // PAGE for k in [0, *range(5000 - 128, 5000)]})


@pytest.mark.exhaustive
def test_a_mixed_batch_is_right_with_a_device_s_blocks():
    op = KIT.op(heads=16, kv_heads=4, head_dim=256, layout="interleaved")
    module = device_module(op)
    assert [tiling.tokens for tiling in module.SETTINGS.tilings] == [1, 8, 128]
    q_lens, kv_lens = [1, 150, 0, 3, 1, 8, 9], [1100, 700, 7, 513, 1024, 1100, 9]
    call = fused_call(op, q_lens, kv_lens, padding=2)
    call.check(run(module, call))


def test_the_parts_of_a_block_between_two_intervals_have_no_effect():
    op = KIT.op(mask="window(100) or first(4)", heads=3, kv_heads=1, head_dim=128)
    call = KIT.call(op, [1, 5, 1], [1000, 1090, 300])
    call.poison(0, range(4, 900))
    call.check(run(device_module(op), call, max_q_len=5))


@pytest.mark.parametrize(("max_q_len", "launches"), [(1, 1), (2, 2), (8, 2), (9, 3), (None, 3)])
def test_a_bound_on_new_tokens_leaves_out_the_taller_tilings(max_q_len, launches):
    plan = partial(device_module(KIT.op()).plan, tokens=64, max_q_len=max_q_len)
    assert len(jax.eval_shape(plan, np.zeros(5, np.int32), np.zeros(4, np.int32)).works) == launches
