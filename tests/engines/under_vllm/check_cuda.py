"""Hopper's kernels, emulated, on the views and masks that the backend makes."""

import pytest
import torch

import attnc
from attnc.integrations.serving import Builds
from attnc.integrations.vllm.caches import Cache
from attnc.integrations.vllm.context import INPUT, Share
from support.emulator import EmulatedCuda, EmulatedModule

pytestmark = pytest.mark.exhaustive
HEADS, DIM, PAGE = 8, 128, 64
EDGES, LENGTHS = torch.tensor([0, 1, 41]).int(), torch.tensor([100, 90]).int()
TABLE = torch.tensor([[3, 0], [1, 2]]).int()


def assert_fast_and_right(statements, cache, stored, monkeypatch, **inputs):
    launched, launch = set(), EmulatedModule.launch

    def watched(module, arguments, launches):
        launched.update(run.__name__ for (run, *_), _ in launches)
        launch(module, arguments, launches)

    monkeypatch.setattr(EmulatedModule, "launch", watched)
    text = f"attention a {{ heads = {HEADS}; head_dim = {DIM}; page = {PAGE}; {statements} }}"
    op, exact = (attnc.compile(text, target=x) for x in (EmulatedCuda("sm_90a"), "reference"))
    torch.manual_seed(0)
    caches, rows = cache.halves(stored), torch.randn(2, 4 * PAGE, op.variant.kv_heads, DIM)
    op.append(*rows.bfloat16(), *caches, torch.arange(4 * PAGE))
    call = torch.randn(41, HEADS, DIM).bfloat16(), *caches, EDGES, LENGTHS, TABLE
    torch.testing.assert_close(op(*call, **inputs), exact(*call, **inputs), atol=2**-7, rtol=2**-7)
    assert any("attend" in name for name in launched)
    assert not any("plain" in name for name in launched)


@pytest.mark.parametrize(
    ("name", "row"),
    [("fp8_e5m2", 256), ("int8_per_token_head", 264), ("fp8_per_token_head", 264), ("nvfp4", 144)],
)
def test_a_quantised_cache_is_aligned_enough_for_tensor_cores(name, row, monkeypatch):
    stored = torch.zeros(4, PAGE, 2, row, dtype=torch.uint8).transpose(1, 2)
    assert_fast_and_right(f"kv_heads = 2; kv_dtype = {name}", Cache(name, DIM), stored, monkeypatch)


def test_a_rank_s_share_of_a_context(monkeypatch):
    statements = f"kv_heads = 1; {INPUT}; mask = {Share(1, 2, 16, False).causal}"
    stored = torch.zeros(4, 1, PAGE, 2 * DIM).bfloat16()
    length = torch.tensor([212, 186]).int()
    assert_fast_and_right(statements, Cache("auto", DIM), stored, monkeypatch, length=length)


def test_the_kernels_for_shared_prefixes_are_built_ahead(monkeypatch):
    sizes = f"heads = {HEADS}; kv_heads = 2; head_dim = {DIM}; page = {PAGE}"
    op = attnc.compile(f"attention a {{ {sizes} }}", target=EmulatedCuda("sm_90a"))
    Builds(torch.device("cpu"), shares=True).add(op, torch.bfloat16, torch.bfloat16)
    monkeypatch.setattr(EmulatedCuda, "module", None)  # which would build
    assert op.plan(EDGES, LENGTHS, tokens=41, block_table=TABLE).work.room.shares
