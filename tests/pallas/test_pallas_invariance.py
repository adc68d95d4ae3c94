"""Earlier requests move a request's rows within their tiles, and its keys in an unpaged cache."""

import pytest
import torch

from support.calls import assert_same_bits
from support.pallas import KIT, device_module, run

LISTED = "input picks: i32[tokens, 9]; keys = picks; key_block = 24"


@pytest.mark.slow(but={"paged": [False], "listed": [""]})
@pytest.mark.parametrize(
    ("paged", "head_dim", "listed"),
    [(True, 64, ""), (True, 128, ""), (False, 128, ""), (False, 128, LISTED)],
    ids=["lines", "matrix", "unpaged-matrix", "unpaged-blocks"],
)
def test_a_request_keeps_its_bits_behind_others(paged, head_dim, listed):
    """Its rows lie on both sides of key 1024, so some tiles hold a block that they all see."""
    op = KIT.op(listed, heads=32, kv_heads=1, head_dim=head_dim, batch_invariant="true")
    module, results = device_module(op), []
    picks = {"picks": KIT.ints([[42, 0, 3, 41, 7, -1, 20, 21, 43]] * 40)} if listed else {}
    roomy = KIT.call(op, [13, 20], [77, 1034], padding=7, paged=paged, **picks)
    for before in 13, 4:
        # The same arrays, with the first request shorter by as many rows and keys.
        gone = 13 - before
        call = roomy.but(q=roomy.q.roll(-gone, 0), cu_q_lens=KIT.ints([0, before, before + 20]))
        if not paged:
            starts = (roomy.keywords["kv_starts"] - gone).clamp(min=1)
            call = call.but(kv_lens=KIT.ints([60, 1034]), keywords=picks | {"kv_starts": starts})
            k, v = (torch.cat([x[:1], x[1 + gone :], x[:gone]]) for x in (call.k, call.v))
            call = call.but(k=k, v=v)
        out, lse = call.check(run(module, call))
        results.append((out[before : before + 20], lse[:, before : before + 20].contiguous()))
    assert_same_bits(*results)
