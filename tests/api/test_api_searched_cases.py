"""The cases of `attnc verify` reach the search, summaries and runs."""

from dataclasses import replace

import numpy as np
import pytest

from attnc import dsl
from attnc.codegen.program import lower
from attnc.specs import bundled
from attnc.targets.base import TileShape
from attnc.verify.analysis import is_searched
from attnc.verify.case import parse_case
from attnc.verify.inputs import make_inputs
from attnc.verify.suite import CPU, DEVICE, make_cases

IMAGE = "abs(q // 48 - k // 48) <= 8 and abs(q % 48 - k % 48) <= 8"
DOCUMENTS = "input doc: i32[requests, _]; mask = causal and doc[r, q] == doc[r, k]"


def variant(statements):
    return dsl.parse(f"attention a {{ heads = 1; head_dim = 8; {statements} }}").variant()


def cases(spec, budget=CPU):
    return make_cases(spec, [TileShape(128, 64)], budget, seed=0, drop_heads=True)


def test_every_mask_with_a_search_or_a_tile_test_is_known_to_be_searched():
    bands = " or ".join(f"k == q - {50 * n}" for n in range(5))
    specs = [dsl.parse_file(path).variant(name) for name, path in bundled().items()]
    specs += map(variant, (f"mask = {IMAGE}", DOCUMENTS, f"mask = {bands}"))
    for spec in specs:
        assert is_searched(spec) or not (lower(spec).search or lower(spec).tile_test), spec.name
    assert not is_searched(variant("mask = window(100) or first(4)"))


@pytest.mark.parametrize("budget", [CPU, DEVICE], ids=["cpu", "device"])
@pytest.mark.parametrize("mask", [IMAGE, "window(2048) and (q - k) % 4 == 0"])
def test_a_request_has_a_whole_box_a_lower_one_and_a_part_of_a_line(mask, budget):
    spec = variant(f"mask = {mask}")
    runs = lower(spec).runs
    band = runs.period * runs.height
    tokens = (request.q_len for case in cases(spec, budget) for request in case.requests)
    assert any(
        n > band > runs.period and n % band > 2 * runs.period and n % runs.period for n in tokens
    )


def test_tables_are_also_sorted_and_in_runs_at_lengths_of_several_trees():
    spec = variant(DOCUMENTS)
    by_tables = {case.tables: case for case in cases(spec)}
    case, changes = by_tables["sorted"], {}
    assert case.longest > 2048 and parse_case(str(case)) == case
    for tables in by_tables:
        doc = make_inputs(spec, replace(case, tables=tables), np.random.default_rng(0))["doc"]
        changes[tables] = np.diff(doc[0])[np.diff(doc[0]) != 0]
    assert list(changes["sorted"]) == [1, 1, 1]
    assert 0 < len(changes["runs"]) < 20 < len(changes["random"])
