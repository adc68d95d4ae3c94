"""Masks whose keys are searched for: by tables, by digits, and past the intervals of a walk."""

import pytest
import torch

from attnc.dsl import reference
from support.calls import assert_same_bits, check_dense

DOCUMENTS = "input doc: i32[requests, _]", "mask = causal and doc[r, q] == doc[r, k]"
IMAGE = "abs(q // 96 - k // 96) <= 2 and abs(q % 96 - k % 96) <= 3"
BANDS = " or ".join(f"{150 * n + 9} <= q - k < {150 * n + 14}" for n in range(6))
# Each mask, and its terms that have a closed form.
DIGITS = {
    "image": (IMAGE, "abs(q // 96 - k // 96) <= 2"),
    "odd_image": ("abs(q // 14 - k // 14) < 2 and abs(q % 14 - k % 14) < 3", "true"),
    "video": ("abs(q // 384 - k // 384) < 2 and abs(q // 48 % 8 - k // 48 % 8) < 2 "
              "and abs(q % 48 - k % 48) < 3", "abs(q // 384 - k // 384) < 2"),
    "dilated": ("window(400) and (q - k) % 3 == 0", "window(400)"),
    "strided": ("causal and (q - k < 9 or (q - k) % 64 == 0)", "causal"),
    "disc": ("sqrt((q // 96 - k // 96) ** 2 + (q % 96 - k % 96) ** 2) <= 2.5", "true"),
    "bands": (BANDS, BANDS),
    "by_head": ("causal and k // 32 % 4 == h", "causal"),
}  # fmt: skip
# A prompt, a few new tokens far along, and a decode.
Q_LENS, KV_LENS = [420, 5, 1], [420, 1300, 1030]


def documents(kit, sizes, names=None):
    ids = torch.arange(len(sizes)) if names is None else torch.tensor(names)
    row = ids.repeat_interleave(torch.tensor(sizes))
    return torch.stack([row, row.flip(0), row]).int().to(kit.device)


def spoil_hidden_keys(kit, call, closed_form):
    """NaN in every slot that these terms hide from all of a request's queries."""
    variant = kit.op(f"mask = {closed_form}").variant
    for r, (q_len, kv_len) in enumerate(zip(Q_LENS, KV_LENS, strict=True)):
        q, k = torch.arange(kv_len - q_len, kv_len)[:, None], torch.arange(kv_len)
        others = dict.fromkeys(("h", "r", "t", "q_len", "kv_len"), torch.tensor(0))
        seen = reference.visible(variant, q=q, k=k, **others, inputs={}).expand(q_len, kv_len)
        if not seen.any(0).all():
            call.poison(r, k[~seen.any(0)].tolist())


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.slow(but={"name": ["image"]})
@pytest.mark.emulated("sm_90a", only={"name": ["image", "dilated"]})
@pytest.mark.parametrize("name", DIGITS)
def test_digits_and_many_intervals(kit, name):
    mask, closed_form = DIGITS[name]
    op = kit.op(f"mask = {mask}", heads=4 if name == "by_head" else 2, kv_heads=1)
    call = kit.call(op, Q_LENS, KV_LENS)
    spoil_hidden_keys(kit, call, closed_form)
    call.check()
    call.check(splits=3, key_range=kit.ints([[3, 401], [0, 1290], [850, 9999]]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["image", "dilated"])
@pytest.mark.parametrize("fields", ["page = 1", "page = 24", "kv_dtype = fp8_e4m3", "dtype = f32",
                                    "head_dim = 256", "score = s - 0.01 * abs(q - k)",
                                    "batch_invariant = true", "latent = true"])  # fmt: skip
def test_runs_are_gathered_from_any_cache(kit, name, fields):
    field, value = fields.split(" = ")
    op = kit.op(f"mask = {DIGITS[name][0]}", **{field: value})
    kit.call(op, Q_LENS, KV_LENS).check()
    kit.call(op, Q_LENS, KV_LENS, paged=False, padding=3).check(splits=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", DIGITS)
def test_the_dense_call_searches_too(kit, name):
    op = kit.op(f"mask = {DIGITS[name][0]}", heads=2, kv_heads=2)
    sizes = enumerate((900, 1003, 1003))
    q, k, v = (kit.normal(2, 2, n, 64, dtype=torch.bfloat16, seed=seed) for seed, n in sizes)
    check_dense(op, q, k, v)


@pytest.mark.emulated("sm_90a")
def test_documents_in_any_order_and_changed_under_a_plan(kit):
    call = kit.call(kit.op(*DOCUMENTS, heads=2, kv_heads=1), [300, 5, 1], [300, 2400, 2400])
    doc = documents(kit, [70, 1, 130, 1900, 299])
    plan = call.plan(doc=doc)
    call.check(doc=doc, plan=plan)
    doc.copy_(documents(kit, [33, 150, 64, 1, 2100, 52], names=[5, -(2**31), 5, 2**31 - 1, 0, 5]))
    call.check(doc=doc, plan=plan)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mask",
    [
        "enter[k] <= enter[q] < leave[k]",
        "0 <= time[q] - time[k] < 2.5",
        "causal and kept[r, h, k]",
        "pairs[q, k]",
        "causal and k - leave[enter[k] // 50] < 20",
        "(time[q] - time[k]) ** 2 / log2(kv_len) < 1 or q | 63 == k | 63",
        "pairs[(q - 5) // 50 * 50, (k - 5) // 50 * 50]",
    ],
)
def test_any_comparison_of_tables(kit, mask):
    positions, draw = torch.arange(1300), torch.Generator().manual_seed(0)
    time = (positions / 40).index_fill(0, torch.tensor([77, 1200]), torch.nan)
    tables = {
        "enter": ("i32[_]", positions.int()),
        "leave": ("i32[_]", (positions + positions % 97 * (positions % 7 == 0) + 1).int()),
        "time": ("f32[_]", time),
        "kept": (
            "bool[requests, heads, _]",
            (torch.rand(3, 2, 13, generator=draw) < 0.4).repeat_interleave(100, 2),
        ),
        "pairs": ("bool[_, _]", (positions[:, None] // 90 == positions // 110).T),
    }
    read = {name: each for name, each in tables.items() if name in mask}
    op = kit.op(
        *(f"input {n}: {kind}" for n, (kind, _) in read.items()),
        f"mask = {mask}",
        heads=2,
        kv_heads=1,
    )
    kit.call(op, Q_LENS, KV_LENS).check(
        **{n: table.to(kit.device) for n, (_, table) in read.items()}
    )


@pytest.mark.slow
def test_what_pads_a_table_changes_no_bit_of_a_batch_invariant_row(kit):
    call = kit.call(kit.op(*DOCUMENTS, batch_invariant="true"), [200, 1, 1], [200, 333, 20])
    doc = documents(kit, [70, 1, 130, 199])
    padded = torch.cat([doc, torch.zeros_like(doc)], 1)
    padded[0, 200:] = padded[1, 333:] = 1
    assert_same_bits(call.check(doc=padded), call.run(doc=doc))


@pytest.mark.slow
@pytest.mark.parametrize("mask", [DOCUMENTS[1], f"mask = {IMAGE} and doc[r, 0] >= 0"])
def test_an_indexer_searches(kit, mask):
    op = kit.op(DOCUMENTS[0], mask, kind="indexer", heads=2, top=24)
    kit.call(op, [40, 5, 1], [300, 2400, 2400]).check_index(doc=documents(kit, [270, 1, 1830, 299]))
