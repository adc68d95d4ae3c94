"""The indexer's splits, slices and radix select."""

import pytest
import torch

from attnc import dsl
from attnc.codegen.ir.python_forms import on_host
from attnc.codegen.program import lower
from attnc.targets.cuda.index_schedule import index_tiles, items_wanted
from support.calls import Kit

pytestmark = pytest.mark.slow("emulated_sm_90a")  # both architectures share this code


@pytest.fixture
def kit(target, device):
    return Kit(target, device)


def by_position(kit, top):
    return kit.op("input sums: f32[_]", kind="indexer", top=top, score="sums[k]", head_dim=16)


@pytest.mark.cuda_only
@pytest.mark.parametrize("digits", [0, 5, 15, 24], ids="{}_bits_differ".format)
def test_the_cut_falls_in_any_digit_of_a_long_row(kit, digits):
    """Rows of several splits, and of more keys than a block takes at once."""
    keys, top = 9000, 3000
    low = torch.randint(1 << digits, (keys,), generator=torch.Generator().manual_seed(digits))
    sums = -(low.int() + 0x3F000000).view(torch.float32)
    picks = kit.call(by_position(kit, top), [2], [keys]).index(sums=sums.to(kit.device))
    for row, seen in zip(picks, (keys - 1, keys), strict=True):
        best = sums[:seen].sort(descending=True, stable=True).indices[:top]
        assert row.tolist() == sorted(best.tolist())


def long_rows(keys):
    generator, k = torch.Generator().manual_seed(0), torch.arange(keys)
    normal, lowest = torch.randn(keys, generator=generator), torch.finfo(torch.float32).min
    odd = torch.tensor([torch.inf, -torch.inf, torch.nan, lowest, -0.0, 1e-40])
    return {
        "random": normal,
        "negative": normal - 10,
        "rising": k.float(),
        "ties at the cut": (8 * normal).round(),
        "more ties than the shortlist holds": normal.clamp(min=2),
        "the best in few groups": normal + 10 * (k % 4 == 0),
        "too few to pick": torch.where(k % 23 == 0, normal.clamp(max=0) * 1e38, -torch.inf),
        "odd values": odd[torch.randint(len(odd), (keys,), generator=generator)],
        "the lowest float": torch.where(k % 7 == 0, lowest, torch.nan),
    }


@pytest.mark.cuda_only
@pytest.mark.parametrize(
    ("top", "mask", "sees"),
    [
        (2048, "causal", lambda q, k: k <= q),
        (37, "window(5000) or first(70)", lambda q, k: (k <= q) & ((q - k < 5000) | (k < 70))),
        (900, "causal and k % 3 != 1", lambda q, k: (k <= q) & (k % 3 != 1)),
    ],
    ids=["causal", "two_intervals", "periodic"],
)
def test_a_long_row_s_shortlist_loses_no_pick(kit, top, mask, sees):
    """The keys take two rounds of fetches, of which the second ends early."""
    keys = 17003
    fields = {"kind": "indexer", "top": top, "mask": mask, "score": "sums[k]", "head_dim": 16}
    call = kit.call(kit.op("input sums: f32[_]", heads=1, **fields), [1], [keys])
    seen = sees(keys - 1, torch.arange(keys))
    for name, sums in long_rows(keys).items():
        (row,) = call.index(sums=sums.to(kit.device))
        best = torch.where(seen & ~sums.isnan(), sums, -torch.inf).sort(
            descending=True, stable=True
        )
        picks = sorted(best.indices[best.values > -torch.inf][:top].tolist())
        assert row.tolist() == picks + [-1] * (top - len(picks)), name


def test_few_tokens_get_few_waves_of_items():
    waves = [items_wanted(tokens, cores=100) / 200 for tokens in (1, 12, 13, 99, 2**31 - 1)]
    assert waves == [1, 1, 1, 4, 8]


@pytest.mark.cuda_only
def test_more_requests_than_the_indexer_s_planner_has_threads(kit):
    q_lens = [0 if r % 50 else 1 + r // 100 for r in range(601)]
    kv_lens = [1 + r * 7 % 90 for r in range(601)]
    call = kit.call(by_position(kit, 3000), q_lens, kv_lens, padding=1)
    call.check_index(sums=kit.normal(90))


@pytest.mark.parametrize(
    ("tokens", "requests", "table_width", "expected"),
    [
        (32, 32, 512, 32),
        (2048, 1, 512, 1024),
        (8192, 65536, 2048, 482),
        (3, 1, 2**20, 1),
        (3, 1, 2**31 - 1, 1),
    ],
)
def test_scratch_is_256_mib_or_one_row(tokens, requests, table_width, expected):
    variant = dsl.parse("indexer a { heads = 1; head_dim = 64; page = 64; top = 9 }").variant()
    work, keys = lower(variant).work, index_tiles(variant).keys
    capacity = on_host(work.paged_capacity)(pages=1, table_width=table_width)
    width, each = on_host(work.slices)(tokens=tokens, capacity=capacity, TILE_KEYS=keys)
    size = 4 * (width * each + requests + 1)
    assert each == expected
    assert size <= max(256 << 20, 4 * min(64 * table_width, 2**31) + 256)
