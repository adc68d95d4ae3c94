"""The planner against the work rules, and plans on a GPU's schedule and through the C interface."""

import ctypes
from itertools import accumulate

import pytest
import torch

import attnc
from attnc.targets.sycl import abi, kernels, runtime
from attnc.targets.sycl.schedule import Body
from support.calls import Kit, assert_same_bits
from support.plans import Machine, assert_same_plan, by_rules
from support.plans_sycl import planned

CPU = torch.device("cpu")
SIZES = {"heads": 8, "kv_heads": 2, "head_dim": 16}
LARGE = Machine(2, 24, 96, 64, 8, 64, 4, 2, 256)
BATCHES = {
    "decodes": ([1, 0, 2, 1], [9000, 5, 300, 2000]),
    "a thin last wave": ([208], [9000]),
    "uneven": ([1, 40, 100, 3], [700, 20000, 100, 3000]),
    "more than the planners": ([1, 0, 5] * 100, range(0, 9000, 30)),
}


@pytest.mark.parametrize("body", [Body.CPU, Body.PORTABLE])
@pytest.mark.parametrize("machine", [None, LARGE], ids=["own", "large"])
def test_the_planner_follows_the_rules(icpx, machine, body):
    variant = Kit("reference", CPU).op(**SIZES).variant
    for q_lens, kv_lens in BATCHES.values():
        batch = [0, *accumulate(q_lens)], list(kv_lens), sum(q_lens) + 3
        used, listings, first_items = planned(variant, *batch, machine, body)
        assert machine in (None, used) and listings
        assert_same_plan(listings, first_items, by_rules(variant, used, *batch))


def test_a_stale_plan_and_a_bad_page_on_a_gpu_schedule(gpu_body):
    kit = Kit(gpu_body("portable"), CPU)
    op = kit.op(**SIZES)
    before, call = (kit.call(op, q, [900, 300, 70]) for q in ([1, 1, 40], [30, 2, 10]))
    healthy = call.check(plan=before.plan())
    assert_same_bits(healthy, call.run(splits=1))
    call.table[1, 17] = -1
    out, lse = call.run(splits=2)
    assert out[30:32].isnan().all() and lse[:, 30:32].isnan().all()
    assert out.isnan().flatten(1).any(1).sum() == 2


@pytest.mark.parametrize(
    ("q_lens", "options"), [([1, 2], {}), ([2, 1], {}), ([3], {}), ([1, 2], {"splits": 2})], ids=str
)
def test_a_c_caller_s_one_buffer_holds_plan_and_parts_for_any_batch(icpx, q_lens, options):
    kit = Kit("sycl", CPU)
    op = kit.op()
    sources = attnc.targets.get("sycl").sources(op.variant)
    module = runtime.load(icpx, sources, Body.CPU.flags, CPU, whole=False)
    c = abi.interface(op.variant)

    def packer(call, **keywords):
        lengths = {"cu_q_lens": call.cu_q_lens, "kv_lens": call.kv_lens, "block_table": call.table}
        tensors = {"q": call.q, "k_cache": call.k, "v_cache": call.v}
        return kernels.Packer(keywords, requests=len(call.kv_lens), tokens=3, **lengths, **tensors)

    first, size = packer(kit.call(op, [1, 2], [900, 200]), splits=3), ctypes.c_size_t()
    module.call("attnc_case_plan_bytes", *first(c.batch), ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    module.call("attnc_case_plan", *first(c.batch), buffer)

    call = kit.call(op, q_lens, [333, 1200][: len(q_lens)])
    out, lse = call.new_out(), torch.empty(op.variant.heads, 3)
    then = packer(call, out=out, lse=lse, **{"splits": 3} | options)
    module.call("attnc_case_attention", *then(c.batch), *then(c.call), buffer)
    call.check((out, lse))


@pytest.mark.parametrize("body", ["cpu", "portable"])
@pytest.mark.slow(but={"body": ["portable"]})
def test_heads_that_see_different_keys_take_tiles_of_their_own(gpu_body, body):
    kit = Kit(gpu_body(body), CPU)
    op = kit.op("input wide: bool", mask="window(20 + 50 * h if wide else 9)", **SIZES)
    assert all(tile.one_head_from for tile in kit.target.tile_shapes(op.variant, CPU))
    call = kit.call(op, [150, 1, 20], [400, 700, 20], wide=True)
    call.check(splits=2)
    call.check(plan=kit.call(op, [1, 20, 150], [9, 20, 150]).plan(wide=False))
