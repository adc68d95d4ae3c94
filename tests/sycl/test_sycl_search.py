"""The search: the tiles that kernels really visit, its GPU schedules, and its memory in C."""

import ctypes

import numpy as np
import pytest
import torch

from attnc.codegen.ir.evaluate import bind_inputs, run
from attnc.codegen.mask import visits
from attnc.codegen.program import lower
from attnc.dsl.errors import TargetError
from attnc.targets.sycl import SyclTarget, abi, kernels, runtime, schedule
from attnc.targets.sycl.schedule import Body
from support.calls import NAN, Kit

CPU = torch.device("cpu")
SLOW = pytest.mark.exhaustive
LENGTH = 4096


def near(*digits):
    return " and ".join(f"abs(q {digit} - k {digit}) <= {reach}" for digit, reach in digits)


def documents(*ids, size=300):
    """Each id in turn, for `size` tokens."""
    return {"doc": torch.tensor(ids).int().repeat_interleave(size)[None, :LENGTH]}


def some_blocks():
    drawn = torch.rand(LENGTH // 64, LENGTH // 64, generator=torch.Generator().manual_seed(0))
    return {"blocks": drawn < 0.1}


DOCUMENTS = "input doc: i32[requests, _]; mask = causal and doc[r, q] == doc[r, k]"
IMAGE = "mask = " + near(("// 128", 8), ("% 128", 8))
VIDEO = "mask = " + near(("// 1024", 1), ("// 64 % 16", 3), ("% 64", 8))
DILATED = "mask = window(1024) and (q - k) % 4 == 0"
BANDS = "mask = " + " or ".join(f"{600 * n} <= q - k < {600 * n + 64}" for n in range(6))
BLOCKS = "input blocks: bool[_, _]; mask = causal and blocks[q // 64, k // 64]"

# Each visit to a tile of keys counts itself in the word before `out`.
COUNT = """if (Team::member() == 0) {
    using Count = sycl::atomic_ref<int, sycl::memory_order::relaxed, sycl::memory_scope::device>;
    Count(static_cast<int*>(call.out.data)[-1])++;
}"""


class Counting(SyclTarget):
    def sources(self, variant):
        files = super().sources(variant)
        before, after = files["case.cpp"].split("stage_keys();")
        return files | {"case.cpp": f"{before}{COUNT} stage_keys();{after}"}


def predicted(variant, tiling, inputs):
    """The tiles of keys that the analysis brings to one request's tiles, and each row's keys."""
    program = lower(variant)
    stages = program.walk, program.search, program.tile_test, program.runs
    names = {"r": 0, "k_start": 0}
    names |= dict.fromkeys(("q_len", "kv_len", "k_stop"), LENGTH)
    names = {name: np.int32(x) for name, x in names.items()}
    names |= bind_inputs({name: x.numpy() for name, x in inputs.items()})
    for summary in program.summaries:
        names |= visits.summarise(summary, names)
    keys, tiles, visible = np.arange(LENGTH, dtype=np.int32), 0, np.zeros(LENGTH)
    for places in keys.reshape(-1, tiling.rows):
        q = visits.in_order(program.runs, places, LENGTH)
        visible[q] = run(program.visible, names | {"q": q[:, None], "k": keys})["seen"].sum(1)
        tiles += len(visits.tiles(names | {"q": q}, tiling.keys, *stages).keys)
    return tiles, visible


@pytest.mark.parametrize("body", ["cpu", pytest.param("portable", marks=SLOW)])
@pytest.mark.parametrize(
    ("mask", "inputs", "most"),
    [
        pytest.param(DOCUMENTS, documents(*range(14)), 1.7, id="documents"),
        pytest.param(
            DOCUMENTS, documents(7, 2, 9, 0, 13, 4, 11, 1, 8, 3, 12, 5, 10, 6), 3.3, id="unsorted"
        ),
        pytest.param(IMAGE, {}, 3, id="image"),
        pytest.param(VIDEO, {}, 4.1, id="video", marks=SLOW),
        pytest.param(DILATED, {}, 1.4, id="dilated", marks=SLOW),
        pytest.param(BANDS, {}, 2.2, id="bands", marks=SLOW),
        pytest.param(BLOCKS, some_blocks(), 1.1, id="blocks", marks=SLOW),
    ],
)
def test_a_kernel_visits_the_tiles_that_the_analysis_finds(icpx, body, mask, inputs, most):
    kit = Kit(Counting(Body(body)), CPU)
    op = kit.op(mask, head_dim=16)
    memory = torch.zeros(8 + LENGTH * 16, dtype=torch.bfloat16)
    call = kit.ramp(op, [LENGTH], [LENGTH], **inputs)
    _, lse = call.run(out=memory[8:].view(LENGTH, 1, 16), splits=1)
    visited = memory[6:8].view(torch.int32).item()

    tiling = schedule.tilings(op.variant, Body(body))[-1]
    tiles, visible = predicted(op.variant, tiling, inputs)
    ratio = visited * tiling.rows * tiling.keys / visible.sum()
    print(f"{visited} tiles, {ratio:.2f} times the visible keys")
    assert lse[0].exp().round().tolist() == visible.tolist()
    assert visited == tiles and ratio <= most


TABLES = (
    "input doc: i32[requests, _]; input merit: f32[_]; input kept: bool[_]",
    "mask = doc[r, q] == doc[r, k] and merit[k] <= merit[q] + 0.5 and kept[k]",
)
Q_LENS, KV_LENS = [1, 0, 420, 3], [2500, 5, 700, 1100]


def tables(kit):
    """Documents out of order, in lines of several jobs."""
    positions = torch.arange(2500)
    merit = positions // 500 % 3 + kit.normal(2500) / 9
    merit[[70, 1200]] = NAN
    doc = torch.stack([(positions + 90 * r) // 330 * 5 % 7 for r in range(4)]).int()
    return {"doc": doc, "merit": merit, "kept": positions // 200 % 5 != 3}


def hide_the_unseen(call):
    """NaN in each slot that no row of its request sees, and -1 for each page of only those."""
    visible = lower(call.op.variant).visible
    for r, (q_len, kv_len) in enumerate(zip(Q_LENS, KV_LENS, strict=True)):
        k = np.arange(-(-kv_len // 16) * 16, dtype=np.int32)
        seen = run(visible, {"q": k[kv_len - q_len : kv_len, None], "k": k})["seen"].any(0)
        if not seen[:kv_len].all():
            call.poison(r, np.flatnonzero(~seen[:kv_len]))
        call.table[r, np.flatnonzero(~seen.reshape(-1, 16).any(1))] = -1


@pytest.mark.parametrize(
    ("body", "mask", "head_dim"),
    [
        pytest.param("portable", "mask = " + near(("// 48", 3), ("% 48", 3)), 16, id="boxes"),
        pytest.param("xmx", IMAGE, 16, id="xmx-boxes", marks=SLOW),
        pytest.param("xmx", DILATED, 16, id="xmx-strides", marks=SLOW),
        # Its tiles are narrower than a run, and its bands do not divide the far pass.
        pytest.param("portable", "mask = (q - k) % 3 == 0", 400, id="narrow", marks=SLOW),
    ],
)
def test_runs_on_a_gpu_schedule(gpu_body, body, mask, head_dim):
    kit = Kit(gpu_body(body), CPU)
    call = kit.call(kit.op(mask, heads=2, kv_heads=1, head_dim=head_dim), Q_LENS, KV_LENS)
    assert lower(call.op.variant).runs.token
    hide_the_unseen(call)
    call.check(splits=3)
    call.check(key_range=kit.ints([[2301, 2490], [0, 5], [313, 611], [0, 1]]))
    call.table[0, 2499 // 16] = -1
    assert call.run()[0].isnan().flatten(1).any(1).nonzero().tolist() == [[0]]


@SLOW
@pytest.mark.parametrize("body", ["portable", "xmx"])
def test_tables_on_a_gpu_schedule(gpu_body, body):
    kit = Kit(gpu_body(body), CPU)
    call = kit.call(kit.op(*TABLES, heads=2, head_dim=16), Q_LENS, KV_LENS, **tables(kit))
    call.check()
    call.check(splits=3)


@SLOW
@pytest.mark.parametrize("body", list(Body))
def test_an_indexer_selects_only_what_its_search_wrote(gpu_body, body):
    kit = Kit(gpu_body(body), CPU)
    sums = "input sums: f32[_]; score = sums[k]"
    op = kit.op(*TABLES, sums, kind="indexer", head_dim=16, top=140)
    call = kit.call(op, [1, 0, 150, 3], KV_LENS, sums=kit.normal(2500, seed=1), **tables(kit))
    counts = (call.check_index() >= 0).sum(1)
    assert counts.min() < 140 == counts.max()
    # These share their first digit with the keys that are hidden.
    call.check_index(sums=torch.linspace(-3e38, -2e38, 2500))


@SLOW
@pytest.mark.parametrize("kind", ["attention", "indexer"])
def test_a_c_caller_need_bring_no_memory_for_summaries(icpx, kind):
    kit = Kit("sycl", CPU)
    op = kit.op(*TABLES, kind=kind, head_dim=16, **({"top": 9} if kind == "indexer" else {}))
    flags = *Body.CPU.flags, "-Wall", "-Wextra", "-Werror"
    module = runtime.load(icpx, SyclTarget().sources(op.variant), flags, CPU, whole=True)
    call, c = kit.call(op, Q_LENS, KV_LENS, **tables(kit)), abi.interface(op.variant)
    out, lse, picks = torch.empty_like(call.q), torch.empty(1, 424), torch.empty(424, 9).int()
    tensors = {"q": call.q, "k_cache": call.k, "v_cache": call.v, "block_table": call.table}
    tensors |= {"cu_q_lens": call.cu_q_lens, "kv_lens": call.kv_lens, "requests": 4, "tokens": 424}
    pack = kernels.Packer(call.keywords, **tensors, out=out, lse=lse, picks=picks)
    inputs, size = pack(c.inputs), ctypes.c_size_t()

    def memory(entry, struct):
        module.call(f"attnc_case_{entry}", *struct, ctypes.byref(size))
        return ctypes.create_string_buffer(size.value)

    if kind == "indexer":
        scratch = memory("scratch_bytes", pack(c.index_call))
        module.call("attnc_case_index", *pack(c.index_call), *inputs, scratch)
        call.check_index(picks)
    else:
        plan = memory("plan_bytes", pack(c.batch))
        module.call("attnc_case_plan", *pack(c.batch), *inputs, plan)
        module.call("attnc_case_attention", *pack(c.batch), *pack(c.call), *inputs, plan)
        call.check((out, lse))
    # Six lines of three jobs.
    assert len(memory("summary_bytes", inputs)) == 6 * 3 * 512
    huge = c.inputs(len0_doc=2**20, len1_doc=2**20)
    with pytest.raises(TargetError, match="too large"):
        memory("summary_bytes", [ctypes.byref(huge)])
