"""Triton's planner follows the work rules, and its workers find their items in any plan."""

import re

import numpy as np
import pytest
import torch

from attnc import dsl
from attnc.targets.triton import TARGET, TritonTarget
from support.calls import SINK, Kit
from support.plans import Machine, assert_same_plan, by_rules
from support.plans_triton import planned

pytestmark = pytest.mark.triton

H100 = Machine(4, 264, 264, 128, 16, 64, 1, 4, 128)
RANDOM = np.random.default_rng(0)
BATCHES = {
    "decodes": ([1] * 9, [40, 9000, 300, 0, 70000, 5, 5, 800, 2]),
    "a thin last wave": ([1120], [30000]),
    "a long prompt among short ones": ([200, 0, 1, 90, 3], [60000, 7, 900, 90, 4000]),
    "several runs of requests": (RANDOM.choice([0, 1, 3, 40], 300), RANDOM.integers(0, 9000, 300)),
}


def variant(fields):
    return dsl.parse(
        f"attention a {{ heads = 32; kv_heads = 8; head_dim = 16; {fields} }}"
    ).variant()


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("fields", "machine"),
    [
        ("mask = causal", None),
        ("mask = causal", H100),
        ("mask = h > 0 and window(300 * h)", H100),
        ("mask = chunk(8192); batch_invariant = true", H100),
        ("input picks: i32[tokens, 2048]; keys = picks", H100),
    ],
)
def test_the_plan_is_that_of_the_rules(batch, fields, machine):
    q_lens, kv_lens = BATCHES[batch]
    lengths = np.cumsum([0, *q_lens]).tolist(), list(kv_lens), int(sum(q_lens)) + 2
    machine, *plan = planned(variant(fields), *lengths, machine)
    assert_same_plan(*plan, by_rules(variant(fields), machine, *lengths))


def test_a_misordered_batch_lists_nothing():
    assert planned(variant("mask = causal"), [0, 5, 3], [9, 9], 5)[1:] == ([], [])


class Told(TritonTarget):
    """Its planner takes some of a machine's values from here."""

    def __init__(self, **values):
        self.values = values

    def sources(self, variant):
        ((name, text),) = super().sources(variant).items()
        return {name: f"{text}\n_machine = lambda *x, own=_machine: own(*x) | {self.values}\n"}


@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "field"),
    [([300], [2500], "skipped_tokens"), ([20] * 4, [3000, 1500, 1200, 1200], "piece")],
)
def test_a_request_that_is_listed_twice(device, q_lens, kv_lens, field):
    kit = Kit(Told(tall_workers=4, short_workers=8, TALL_WAVES=4), device)
    op = kit.op(SINK, heads=1, kv_heads=1, head_dim=16)
    machine = Machine(16, 4, 8, 64, 16, 64, 4, 3, 128)
    listed = by_rules(op.variant, machine, np.cumsum([0, *q_lens]), kv_lens, sum(q_lens))
    assert any(each[field] for each in listed)
    kit.call(op, q_lens, kv_lens, sinks=kit.floats([1])).check()


def test_more_requests_than_a_program_looks_through_at_once(device):
    kit = Kit(TARGET, device)
    op = kit.op(heads=1, kv_heads=1, head_dim=16)
    one, other = (np.bincount(at, minlength=300).tolist() for at in ([3, 150, 299], [0, 280, 280]))
    plan = kit.call(op, one, [20] * 300).plan(splits=2)
    for q_lens in one, other:
        kit.call(op, q_lens, [20] * 300).check(plan=plan)


def test_heads_that_skip_different_keys_have_their_own_tiles(device):
    kit = Kit(TARGET, device)
    op = kit.op(heads=2, kv_heads=1, head_dim=16, mask="window(10 + 70 * h)")
    tall = TARGET.tile_shapes(op.variant, device)[-1]
    assert tall.one_head_from == 2 * tall.rows
    kit.call(op, [tall.one_head_from + 3, 1], [tall.one_head_from + 30, 99]).check()


@pytest.mark.parametrize("dot", [3e8, -3e8, 1e30])
def test_products_whose_rounding_could_overflow_a_weight(device, dot):
    kit = Kit(TARGET, device)
    op = kit.op(scale=0.9, mask="true", dtype="bf16")
    call = kit.call(op, [1], [300], values=lambda r, k, g: k // 100)
    call.q[..., 0], call.k[..., 0] = 1, dot
    logit = 0.9 * torch.tensor(dot).bfloat16().float().item()
    for splits in 1, 3:
        out, lse = call.run(splits=splits)
        assert (out == 1).all()
        torch.testing.assert_close(lse, torch.full_like(lse, logit))


LISTED = "input picks: i32[tokens, 256]; keys = picks"


@pytest.mark.compiles
@pytest.mark.slow(but={"fields": [LISTED]})
@pytest.mark.parametrize(
    "fields", ["mask = causal", "input doc: i32[_]; mask = causal and doc[q] == doc[k]", LISTED]
)
def test_keys_are_loaded_ahead_of_their_products(fields):
    attends = [each for each in TARGET.build(variant(fields), "sm_90") if each.kernel == "_attend"]
    # A thread whose share of a tile is under 16 bytes copies with `.ca`, and others with `.cg`.
    assert attends and all(re.search(r"cp\.async\.c[ag]\.", x.assembly) for x in attends)
