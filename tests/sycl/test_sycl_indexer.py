"""Indexers: the GPU's schedules on the CPU device, the self-check, and the size of the scratch."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

import attnc
from attnc.targets.sycl import abi, runtime, self_check
from attnc.targets.sycl.schedule import Body
from attnc.verify import verify
from support.calls import Kit, assert_same_bits

CPU = torch.device("cpu")
RELU = "input weight: f32[tokens, heads]; score = weight[t, h] * max(s, 0)"
GAPPED = "mask = window(700) and (k // 64) % 3 != 1 or first(3)"

# On a GPU's schedule, one token's heads take two passes; several tokens share a tile.
MANY_HEADS = {"heads": 140, "head_dim": 40, "page": 5, "top": 70, "kv_dtype": "fp8_ds_index"}
FEW_HEADS = {"heads": 5, "head_dim": 64, "top": 70, "dtype": "f16"}
SLOW = pytest.mark.exhaustive


def indexer(kit, fields):
    return kit.op(RELU, GAPPED, kind="indexer", **fields)


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        pytest.param("portable", MANY_HEADS, id="portable-many"),
        pytest.param("xmx", FEW_HEADS, id="xmx-few"),
        pytest.param("portable", FEW_HEADS, id="portable-few", marks=SLOW),
        pytest.param("xmx", MANY_HEADS, id="xmx-many", marks=SLOW),
    ],
)
def test_picks_on_a_gpu_schedule(gpu_body, body, fields):
    kit = Kit(gpu_body(body), CPU)
    op = indexer(kit, fields)
    # A decode of several splits, then more tokens than the planner's work-group has members.
    q_lens, kv_lens = [1, 0, 30, 2, 260, 1], [1500, 5, 130, 60, 3, 200]
    call = kit.call(op, q_lens, kv_lens, padding=1, weight=kit.normal(295, fields["heads"]))
    picks = call.check_index()
    assert (picks[[0, 30, 32, 289, 292, 293, 294]] >= 0).sum(1).tolist() == [
        70,
        66,
        60,
        0,
        3,
        70,
        0,
    ]
    # With no weights every sum ties, in the shares of all the sub-groups.
    tied = call.check_index(weight=torch.zeros(295, fields["heads"]))
    assert tied[0].tolist() == [0, 1, 2, *range(800, 832), *range(896, 931)]


@SLOW
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_ds_index"])
@pytest.mark.parametrize("body", list(Body))
def test_the_bundled_indexer_verifies(gpu_body, body, kv_dtype):
    fields = {"kv_dtype": kv_dtype}
    report = verify("deepseek_v32_index", target=gpu_body(body), device="cpu", overrides=fields)
    assert report.passed, report


def test_a_tile_of_tokens_may_straddle_slices(icpx):
    kit = Kit("sycl", CPU)
    op = kit.op("input sums: f32[_]", kind="indexer", top=4, score="sums[k]")
    call = kit.call(op, [2, 9], [50, 700], sums=kit.normal(700))
    # Rows of 64 MiB, so slices of three tokens.
    wide = torch.nn.functional.pad(call.table, (0, 2**20), value=-1)
    assert_same_bits(call.but(table=wide).index(), call.check_index())


@pytest.mark.parametrize(
    ("tokens", "keys", "least", "most"),
    [
        (3, 1024, 3 * 4096, 4 * 4096),
        # 510 rows fit, so there are 17 slices, which are made alike.
        (8192, 2**17, 482 << 19, (482 << 19) + 482 * 20),
        (8192, 2**28, 2**30, 2**30 + 64),
    ],
)
def test_scratch_is_within_256_mib_or_one_row(icpx, tokens, keys, least, most):
    op = Kit("sycl", CPU).op("input sums: f32[_]", kind="indexer", top=4, score="sums[k]")
    sources = attnc.targets.get("sycl").sources(op.variant)
    module = runtime.load(icpx, sources, Body.CPU.flags, CPU, whole=False)
    struct = abi.interface(op.variant).index_call
    call = struct(1, tokens, k_cache=abi.CACHE(pages=1), table_columns=keys // 16)
    size = ctypes.c_size_t()
    module.call("attnc_case_scratch_bytes", ctypes.byref(call), ctypes.byref(size))
    assert least <= size.value <= most


def on_the_reference(*statements, **fields):
    variant = Kit("reference", CPU).op(*statements, kind="indexer", **fields).variant
    return variant, attnc.targets.get("reference").kernels(variant, CPU)


@SLOW
@pytest.mark.parametrize("fields", [FEW_HEADS, MANY_HEADS], ids=["few", "many"])
def test_the_self_check_takes_an_xmx_indexer_that_matches(gpu_body, fields, recwarn):
    variant, _ = on_the_reference(RELU, GAPPED, **fields)
    portable, xmx = (gpu_body(body).kernels(variant, CPU) for body in ("portable", "xmx"))
    assert self_check.trusted(variant, portable, lambda: xmx, CPU) is xmx
    assert not recwarn


@SLOW
def test_the_self_check_refuses_an_xmx_indexer_that_misreads_an_operand(gpu_body):
    variant, _ = on_the_reference(RELU, GAPPED, **FEW_HEADS)
    portable = gpu_body("portable").kernels(variant, CPU)
    faulty = gpu_body("xmx", "-DMODEL_UNPACKED").kernels(variant, CPU)
    with pytest.warns(RuntimeWarning, match="runs without XMX.*picks differed"):
        assert self_check.trusted(variant, portable, lambda: faulty, CPU) is portable


def test_the_self_check_refuses_one_wrong_pick(recwarn):
    variant, right = on_the_reference(RELU, **FEW_HEADS)

    def index(*arguments, **keywords):
        picks = right.index(*arguments, **keywords)
        picks[40, 5] += 1
        return picks

    same = SimpleNamespace(index=right.index)
    assert self_check.trusted(variant, right, lambda: same, CPU) is same
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="runs without XMX.*picks differed"):
        assert (
            self_check.trusted(variant, right, lambda: SimpleNamespace(index=index), CPU) is right
        )


def test_the_self_check_proves_nothing_when_every_visible_key_is_picked():
    variant, same = on_the_reference(top=8, mask="window(8)")
    with pytest.warns(RuntimeWarning, match="no inputs under which the picks depend"):
        self_check.trusted(variant, same, lambda: same, CPU)
