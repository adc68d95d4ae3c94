"""Which specs that read `q_slot` are spared the search for a missing page."""

import pytest

from attnc import dsl
from attnc.call import own_pages

MASKS = {
    "true": True,
    "causal": True,
    "window(64) or first(4)": True,
    "chunk(8) and doc[k_slot] == doc[q_slot]": True,
    "k < q": False,
    "0 <= q - k < 0 or first(4)": False,
    "causal and q - k != 0": False,
    "causal and doc[k_slot] == doc[q_slot + 1]": False,
    "causal and gate[k_slot] == gate[q_slot]": False,
}


@pytest.mark.parametrize("mask", MASKS)
def test_only_a_mask_that_surely_shows_a_row_its_own_key(mask):
    text = f"""attention a {{
      heads = 1; head_dim = 8; input doc: i32[slots]; input gate: f32[slots]
      score = s + gate[q_slot] * doc[k_slot]; mask = {mask}
    }}"""
    variant = dsl.parse(text).variant(lenient=True)
    assert own_pages.are_read(variant) and own_pages.are_seen(variant) == MASKS[mask]
