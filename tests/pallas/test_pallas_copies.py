"""What the kernel fetches from HBM, with the block sizes that a device uses."""

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from attnc.verify.layouts import pack
from support.pallas import KIT, module_of, run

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


def fused_call(op, *lengths, **options):
    call = KIT.call(op, *lengths, **options)
    k, v = pack(op.variant, call.k, call.v)
    return call.but(k=k, v=v)


def device_module(op):
    module = module_of(op.variant)
    module.SETTINGS = module.ON_DEVICE._replace(interpret=True)
    return module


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


def test_a_mixed_batch_is_right_with_a_device_s_blocks():
    op = KIT.op(heads=8, kv_heads=2, head_dim=128, layout="interleaved")
    call = fused_call(op, [1, 150, 0, 3, 1], [2100, 1300, 7, 513, 1024], padding=2)
    call.check(run(device_module(op), call))
