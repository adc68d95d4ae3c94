"""All four planners print the same rules, so from the same tile sizes they make the same plan."""

import re
from itertools import accumulate
from pathlib import Path

import pytest

from attnc import targets, templates
from attnc.dsl import parse
from support import plans_cuda, plans_pallas, plans_sycl, plans_triton
from support.emulator import EmulatedCuda
from support.plans import assert_same_plan, by_rules
from support.toolchains import require

VARIANT = parse("attention a { heads = 4; kv_heads = 1; head_dim = 64 }").variant()
# Rows and lengths, and the rule that each reaches on 12 cores.
BATCHES = {
    "decodes": ([1, 1, 0, 3], [9000, 70, 5, 2500], "all_splits"),
    "thin last wave": ([448], [40000], "skipped_tokens"),
    "one long tile": ([17] * 32, [2800] + [300] * 31, "piece"),
    "mixed": ([1, 300, 0, 2, 40, 1], [5000, 300, 0, 90, 2000, 800], "all_splits"),
}


@pytest.mark.sycl
@pytest.mark.parametrize("cores", [12, 1])
@pytest.mark.parametrize("batch", BATCHES)
def test_the_targets_make_the_same_plan(batch, cores):
    """A TPU core is one worker, so Pallas joins where the others are given one too."""
    require(targets.get("sycl").toolchain)
    q_lens, kv_lens, field = BATCHES[batch]
    call = VARIANT, [0, *accumulate(q_lens)], kv_lens, sum(q_lens) + 2
    machine, *of_cuda = plans_cuda.planned(*call, cores)
    expected = by_rules(VARIANT, machine, *call[1:])
    assert any(each[field] > 1 for each in expected) == (cores > 1)

    assert_same_plan(*of_cuda, expected)
    for planner in plans_triton, plans_sycl:
        used, *plan = planner.planned(*call, machine)
        assert used == machine
        assert_same_plan(*plan, expected)
    if cores == 1:
        _, listings, _ = plans_pallas.planned(*call, machine)
        # Its items are blocks of tokens, which it takes in their own order.
        wanted = [each | {"heavy_first": None} for each in expected]
        assert listings == [tuple(each[name] for name in listings[0]._fields) for each in wanted]


@pytest.mark.parametrize("requests", [256, 257, 2800])
def test_cuda_plans_more_requests_than_it_keeps_in_registers_or_shared_memory(requests):
    require(EmulatedCuda("sm_80").toolchain)
    q_lens = [(0, 1, 1, 2, 1)[r % 5] if r % 100 else 70 for r in range(requests)]
    kv_lens = [80 + r * 37 % 900 for r in range(requests - 1)] + [300_000]
    q_lens[-1] = 1
    call = VARIANT, [0, *accumulate(q_lens)], kv_lens, sum(q_lens)
    machine, *plan = plans_cuda.planned(*call, 12)
    expected = by_rules(VARIANT, machine, *call[1:])
    assert len(expected) > 0.8 * requests and any(each["all_splits"] > 1 for each in expected)
    assert_same_plan(*plan, expected)


def test_no_template_looks_into_a_function():
    # A staged score's `tables` are terms that Python has chosen.
    looks = re.compile(r"\{[{%][^}]*(?<!staged)\.(names|results|params|tables|values)\b(?!\()")
    files = sorted(Path(templates.__file__).parent.rglob("*.j2"))
    assert files and [path.name for path in files if looks.search(path.read_text())] == []
