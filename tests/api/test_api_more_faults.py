"""Faults that were planted once verify's cases were fixed, with no look at those cases."""

import re

import pytest

from attnc.verify import verify
from support.planted import Planted

pytestmark = [pytest.mark.triton, pytest.mark.exhaustive]

# The spec, a pattern in its source, and what replaces that.
FAULTS = {
    "the last KV head reads the first's values": (
        "llama3",
        r"v_cache \+= g\b",
        "v_cache += (g % (KV_HEADS - 1))",
    ),
    "the table's row wraps at 256 requests": (
        "llama3",
        r"block_table \+ r\b",
        "block_table + (r % 256)",
    ),
    "a page id is cut to 16 bits": ("llama3", r"= _inside\(page,", "= _inside(page & 65535,"),
    "a page's offset wraps in 32 bits": (
        "llama3",
        r"k_rows = _rows\(k_cache, page,",
        "k_rows = _rows(k_cache, page.to(tl.int64) % (2**32 // k_page_stride.to(tl.int64)),",
    ),
    "values take the keys' stride of pages": (
        "mimo_global",
        r"page, v_page_stride",
        "page, k_page_stride",
    ),
    "the first head's scale serves all": (
        "llama3",
        r"v_scales, g \* v_scale_stride",
        "v_scales, 0",
    ),
    "a position is cut to 16 bits": (
        "mistral",
        r"q = kv_len - q_len \+ token",
        "q = (kv_len - q_len + token) & 65535",
    ),
    "the seventh head of a group takes the first's query": (
        "qwen2",
        r"\+ h\.to\(tl\.int64\) \* q_head_stride",
        "+ (h - h % GROUP + h % GROUP % 6).to(tl.int64) * q_head_stride",
    ),
    "a query's row wraps at 512 tokens": ("llama3", r"queries \+ t\b", "queries + (t % 512)"),
    "every range holds the sink": ("gpt_oss_full", r"\(split == 0\) & holds_sink", "split == 0"),
    "a range's start is rounded down": (
        "llama3",
        r"capacity, is_cut, length, range_start, range_stop\n    \)",
        "capacity, is_cut, length, range_start // 16 * 16, range_stop)",
    ),
    "sums never fade after the 32nd tile": (
        "llama3",
        r"acc0 \* decay\[:, None\]",
        "acc0 * tl.where(turn < 32, decay, 1.0)[:, None]",
    ),
    "a split's total is left out": (
        "llama3",
        r"2 \* h \+ 1, total,",
        "2 * h + 1, tl.minimum(total, 1.0),",
    ),
    "an unpaged start is rounded down": (
        "llama3",
        r"kv_start = tl\.load\(kv_starts \+ r\)",
        "kv_start = tl.load(kv_starts + r) // 2 * 2",
    ),
    "a slope is that of head h % 8": (
        "bloom",
        r"= _score_steady0\(g\b",
        "= _score_steady0(g % 8",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_finds(fault):
    name, *edit = FAULTS[fault]
    report = verify(name, target=Planted(edit))
    assert not report.passed
    # The fault must show in the numbers: a patch that broke the source would fail too.
    assert re.match(r"(out|lse)\[", report.failure.message), report.failure
