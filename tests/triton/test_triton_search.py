"""What a searched mask costs in Triton: the tiles that it multiplies, and the pages it reads."""

from collections import Counter

import numpy as np
import pytest
import torch

from attnc import TargetError
from attnc.dsl import reference
from support.calls import Kit

DOCUMENTS = "input doc: i32[_]; mask = causal and doc[q] == doc[k]"
IMAGE = "mask = abs(q // 128 - k // 128) <= 8 and abs(q % 128 - k % 128) <= 8"
DILATED = "mask = window(2048) and (q - k) % 4 == 0"
BANDS = "mask = " + " or ".join(f"{800 * n} <= q - k < {800 * n + 64}" for n in range(6))


@pytest.fixture
def kit():
    pytest.importorskip("triton")
    return Kit("triton", torch.device("cpu"))


@pytest.fixture
def cost(kit, monkeypatch):
    """Of a call, in the interpreter: the `pairs` of a row and a key in its tiles, and the table's
    `pages` that it reads."""
    from triton.runtime.interpreter import InterpreterBuilder

    dot, load = InterpreterBuilder.create_dot, InterpreterBuilder.create_masked_load

    def measure(call, run):
        counts, table = Counter(), call.table

        def counted_dot(self, a, b, *rest):
            # An indexer has one product for a tile, and attention two of this size.
            products = 1 if call.op.variant.is_indexer else 2
            counts["pairs"] += a.data.size * b.data.shape[1] / call.q.shape[2] / products
            return dot(self, a, b, *rest)

        def counted_load(self, pointers, mask, *rest):
            at = pointers.data.astype(np.int64) - table.data_ptr()
            counts["pages"] += len(
                np.unique(at[mask.data.astype(bool) & (at >= 0) & (at < table.nbytes)])
            )
            return load(self, pointers, mask, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(InterpreterBuilder, "create_dot", counted_dot)
            patch.setattr(InterpreterBuilder, "create_masked_load", counted_load)
            return run(), counts

    return measure


def documents(length, size=512):
    return {"doc": torch.arange(length, dtype=torch.int32) // size}


def visible_pairs(call):
    q_len, kv_len = len(call.q), int(call.kv_lens[0])
    q, k = torch.arange(kv_len - q_len, kv_len)[:, None], torch.arange(kv_len)
    others = dict.fromkeys(("h", "r", "t", "q_len", "kv_len"), torch.tensor(0))
    seen = reference.visible(call.op.variant, q=q, k=k, **others, inputs=call.keywords)
    return int(seen.sum()) * call.op.variant.heads


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("mask", "q_len", "kv_len", "most"),
    [
        (DOCUMENTS, 128, 4096, 1.1),
        # A box of 8 by 8 sees 24 by 24 keys; each token 17 by 17, or at this edge fewer.
        (IMAGE, 1024, 2048, 2.1),
        (DILATED, 256, 4096, 1.2),
        # 64 rows see 127 keys of each band, where one sees 64.
        (BANDS, 128, 4608, 2.1),
    ],
    ids=["documents", "neighbourhood", "dilated", "bands"],
)
def test_a_mask_costs_about_its_visible_keys(kit, cost, mask, q_len, kv_len, most):
    inputs = documents(kv_len) if mask is DOCUMENTS else {}
    call = kit.call(kit.op(mask, head_dim=16), [q_len], [kv_len], **inputs)
    result, counts = cost(call, lambda: call.run(splits=1))
    call.check(result)
    assert 1 <= counts["pairs"] / visible_pairs(call) <= most


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["attention", "indexer"])
def test_earlier_documents_cost_no_tile_and_no_page(kit, cost, kind):
    op = kit.op(DOCUMENTS, kind=kind, head_dim=16, **{"top": 8} if kind == "indexer" else {})
    costs = []
    for kv_len in 8192, 81920:
        call = kit.call(op, [1], [kv_len], **documents(kv_len))
        result, counts = cost(call, call.index if kind == "indexer" else call.run)
        (call.check_index if kind == "indexer" else call.check)(result)
        costs.append(counts)
    assert costs[0]["pairs"] == costs[1]["pairs"] > 0
    assert 0 < costs[1]["pages"] <= 1.1 * costs[0]["pages"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("mask", [DOCUMENTS, "mask = k % 48 < 40"], ids=["tiles", "grains"])
def test_more_keys_than_a_ring_lists(kit, mask):
    inputs = documents(9000, size=9000) if mask is DOCUMENTS else {}
    kit.call(kit.op(mask, head_dim=16), [2], [9000], **inputs).check(splits=1)


@pytest.mark.lengthy
@pytest.mark.parametrize("mask", [DOCUMENTS, BANDS], ids=["tiles", "grains"])
def test_a_bad_page_counts_only_where_the_row_sees_it(kit, mask):
    inputs = documents(1000, size=920) if mask is DOCUMENTS else {}
    call = kit.call(kit.op(mask, head_dim=16), [1], [1000], **inputs)
    right = call.check()
    call.table[0, 900 // 16] = -1
    assert torch.equal(call.run()[0], right[0])
    call.table[0, 950 // 16] = -1
    assert all(part.isnan().all() for part in call.run())


def test_a_table_that_is_too_large_to_summarise_is_refused(kit):
    op = kit.op("input pairs: bool[_, _]; mask = pairs[q, k]", head_dim=16)
    pairs = torch.ones((), dtype=torch.bool).expand(1 << 20, 1 << 20)
    with pytest.raises(TargetError, match="`pairs` has too many entries"):
        kit.call(op, [1], [1], pairs=pairs).run()


def test_a_table_of_a_fixed_size_is_summarised(kit):
    op = kit.op("input ids: i32[130]", mask="ids[k] == ids[q]")
    kit.call(op, [3], [130], ids=kit.ints(range(130)) // 50).check()
