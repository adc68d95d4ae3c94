"""Every bundled variant at its full size, and MLA prefill in chunks, on the CPU device."""

from itertools import accumulate

import pytest
import torch

import attnc
from attnc import dsl, targets
from attnc.specs import bundled
from attnc.verify import suite
from attnc.verify.attention import check_batch
from attnc.verify.batch import Batch
from attnc.verify.operations import check_append
from support.calls import INF, SINK, Kit

CPU = torch.device("cpu")
# Windows, blocks and a latent cache. The contract's tests have other masks, scores and lists.
UNLIKE = ["gpt_oss_local", "gemma3_local", "mimo_local", "block_sparse", "deepseek_v3_mla"]


@pytest.mark.slow(but={"name": UNLIKE})
@pytest.mark.parametrize("name", bundled())
def test_a_bundled_variant_passes_with_all_its_heads(icpx, name):
    """The cases of `attnc verify`, which would build the variant again with fewer heads."""
    op = attnc.Op(dsl.parse_file(bundled()[name]).variant(name), "sycl")
    tiles = targets.get("sycl").tile_shapes(op.variant, CPU)
    for case in suite.make_cases(op.variant, tiles, suite.CPU, seed=0, drop_heads=False):
        fault = check_batch(op, Batch(op.variant, case, 0, CPU)).fault
        assert not fault, f"{case}: {fault}"
    assert not (fault := check_append(op, 0, CPU).fault), fault


@pytest.mark.slow(but={"dtype": ["f32"], "sink": [True]})
@pytest.mark.parametrize(("dtype", "sink"), [("f32", False), ("f32", True), ("bf16", True)])
def test_chunked_mla_prefill_equals_one_pass(icpx, dtype, sink):
    """As vLLM does it. Each piece of context is expanded to heads in a workspace of its own, and
    is seen whole; the new tokens see each other causally, and hold the sink; merges join them.
    """
    kit = Kit("sycl", CPU)
    sizes = {"heads": 4, "head_dim": 192, "value_dim": 128, "dtype": dtype}
    causal, unmasked = kit.op(*[SINK] * sink, **sizes), kit.op(mask="true", **sizes)
    inputs = {"sinks": kit.floats([4, -1, 0.5, -INF])} if sink else {}
    # No context at all, and contexts that end in different pieces. The last piece is all empty.
    q_lens, contexts, piece = [5, 70, 1, 33], [0, 150, 64, 10], 64
    kv_lens = [context + n for context, n in zip(contexts, q_lens, strict=True)]
    whole = kit.call(causal, q_lens, kv_lens, paged=False, **inputs)
    starts = whole.keywords["kv_starts"].tolist()

    def over(op, spans, **inputs):
        rows = [start + torch.arange(*span) for start, span in zip(starts, spans, strict=True)]
        lengths = [len(each) for each in rows]
        workspace = whole.k[torch.cat(rows)], whole.v[torch.cat(rows)]
        offsets = kit.ints([0, *accumulate(lengths)][:-1])
        arguments = whole.q, *workspace, whole.cu_q_lens, kit.ints(lengths), None
        return op(*arguments, kv_starts=offsets, return_lse=True, **inputs)

    parts = [
        over(unmasked, [(min(first, n), min(first + piece, n)) for n in contexts])
        for first in range(0, max(contexts) + piece, piece)
    ]
    assert (parts[-1][1] == -INF).all() and (parts[1][1] == -INF).any()
    out, lse = parts[0]
    for part in (*parts[1:], over(causal, list(zip(contexts, kv_lens, strict=True)), **inputs)):
        attnc.merge_states(out, lse, *part, target="sycl", out=out, lse_out=lse)

    one_out, one_lse = whole.check()
    if dtype == "f32":
        whole.check((out, lse))
    # Each part and each merge rounds its result once, as does the one pass.
    roundings = (2 * len(parts) + 2) * torch.finfo(out.dtype).eps / 2
    atol = max(roundings, 1e-5) * float(one_out.abs().amax((1, 2)).median())
    torch.testing.assert_close(out, one_out, rtol=roundings, atol=atol)
    torch.testing.assert_close(lse, one_lse, rtol=1e-5, atol=1e-5)
