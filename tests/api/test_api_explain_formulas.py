"""What `attnc explain` says of masks with run-time bounds and long windows."""

import itertools

import pytest

from attnc import dsl
from attnc.dsl.reference import visible
from attnc.explain.formulas import formulas
from attnc.explain.lengths import telling_length


def variant(statements):
    return dsl.parse(f"attention a {{ heads = 1; head_dim = 8\n{statements} }}").variant()


@pytest.mark.parametrize(
    ("mask", "lines"),
    [
        ("causal and first(4)", ["0 <= k < min(q + 1, 4)"]),
        ("window(w[r])", ["q - w[r] + 1 <= k < q + 1"]),
        ("k < floor(q / 3) + w[r]", ["0 <= k < floor(q / 3.0) + w[r]"]),
        ("causal or h < w[r]", ["0 <= k < max(q + 1, (kv_len if h < w[r] else 0))"]),
    ],
)
def test_a_formula_has_no_needless_guard(mask, lines):
    assert formulas(variant(f"input w: i32[requests]; mask = {mask}"))["may"] == lines


@pytest.mark.parametrize(
    "mask", ["chunk(w[r])", "k < 2147483647 - 2147483640 * w[r]", "k < q * 0.5", "k > w[r] * q"]
)
def test_the_largest_int_stands_for_kv_len_only_where_it_is_an_end(mask):
    declared = "input w: i32[requests]"
    original = variant(f"{declared}; mask = {mask}")
    lines = formulas(original)["must"]
    lets = [line.replace("where", "let") for line in lines if line.startswith("where")]
    parts = [line for line in lines if not line.startswith("where")]
    rewritten = variant("\n".join([declared, *lets, "mask = " + " or ".join(parts)]))
    place = {"r": 0, "t": 0, "h": 0, "q_len": 20, "kv_len": 20}
    for w, q, k in itertools.product((1, 3), (0, 7, 19), range(20)):
        given = place | {"q": q, "k": k, "inputs": {"w": [w]}}
        assert bool(visible(rewritten, **given)) == bool(visible(original, **given)), (w, q, k)


def test_a_long_window_is_shown_past_its_end():
    assert telling_length(variant("mask = window(65536)")) == 131072
