"""The work rules, on drawn batches and devices."""

import random
from collections import Counter

import numpy as np
import pytest

from attnc.codegen.ir.evaluate import run
from attnc.codegen.ir.python_forms import on_host
from attnc.codegen.program import lower
from attnc.dsl import parse
from support.plans import Machine, by_rules, numbers

BODIES = {
    "causal": "heads = 32; kv_heads = 8",
    "full": "heads = 6; kv_heads = 2; mask = true; kv_dtype = fp8_e4m3",
    "latent": "heads = 128; kv_heads = 1; mask = window(3000)",
    "by head": "heads = 4; kv_heads = 2; mask = window(100 * (h + 1))",
    "listed": "heads = 96; kv_heads = 1; input picks: i32[tokens, 2048]; keys = picks",
    "invariant": "heads = 8; kv_heads = 2; batch_invariant = true",
}
each_variant = pytest.mark.parametrize("body", BODIES)


def variant_of(body):
    return parse(f"attention a {{ head_dim = 64; {BODIES[body]} }}").variant(None, {})


def draw(rng, variant, most_tokens):
    cores, short_rows = rng.choice([1, 2, 7, 108, 132]), rng.choice([16, 64])
    machine = Machine(
        *(short_rows // variant.group, cores, cores * rng.choice([1, 3, 4])),
        *(
            rng.choice([64, 128, 192]),
            short_rows,
            64,
            rng.choice([1, 3]),
            rng.choice([1, 2, 3]),
            128,
        ),
    )
    count, same = rng.choice([1, 1, 2, 5, 30]), rng.random() < 0.4
    q_lens = [rng.choice([0, 1, 1, 3, rng.randint(1, most_tokens)]) for _ in range(count)]
    cached = [rng.choice([0, 100, 3000, rng.randint(0, 200_000)]) for _ in range(count)]
    if same:
        q_lens, cached = [q_lens[0] or 1] * count, cached[:1] * count
    offsets = np.cumsum([0, *q_lens])
    return machine, offsets, np.add(q_lens, cached), int(offsets[-1]) + rng.choice([0, 0, 9]) or 1


@pytest.mark.lengthy
@each_variant
def test_no_plan_outgrows_its_room(body):
    variant, rng = variant_of(body), random.Random(body)
    room, split = on_host(lower(variant).work.room), 0
    for _ in range(60):
        machine, offsets, kv_lens, tokens = draw(rng, variant, 3000)
        forced, teams = rng.choice([0, 0, 0, 1, 5]), rng.random() < 0.5
        plan = by_rules(variant, machine, offsets, kv_lens, tokens, forced, teams)
        shape = {"tokens": tokens, "requests": len(kv_lens), "forced": forced}
        fits, parts, *items = room(**shape, **machine._asdict())
        assert fits
        assert sum({each["r"]: each["parts"] for each in plan}.values()) <= parts
        for tall, most in enumerate(items):
            assert sum(each["items"] for each in plan if each["tall"] == tall) <= most
        split += not forced and any(each["splits"] > 1 for each in plan)
    assert split > 3


@each_variant
def test_items_cover_each_split_of_each_row_once(body):
    variant, rng = variant_of(body), random.Random(body)
    work = lower(variant).work
    for _ in range(12):
        machine, offsets, kv_lens, tokens = draw(rng, variant, 300)
        shares, parts = Counter(), set()
        for each in by_rules(variant, machine, offsets[:4], kv_lens[:3], tokens):
            rows = machine.TALL_ROWS if each["tall"] else machine.SHORT_ROWS
            names = numbers(**each, index=range(each["items"]), TILE_ROWS=rows)
            names["heavy_first"] = np.bool_(each["heavy_first"])
            item = {"row_step": 1} | run(work.item, names | run(work.tile_count, names))
            columns = np.broadcast_arrays(
                *map(item.get, ["g", "first_row", "rows", "row_step", "split"])
            )
            for g, first, count, step, split in np.stack(columns, 1).tolist():
                assert 0 < count <= rows and 0 <= split < each["all_splits"]
                for token, head in (divmod(first + n * step, variant.group) for n in range(count)):
                    shares[each["first_token"] + token, g, head] += 1 / each["all_splits"]
                    part = each["first_part"] + token * each["all_splits"] + split, g, head
                    assert each["all_splits"] == 1 or (part not in parts and part[0] >= 0)
                    parts |= {part} if each["all_splits"] > 1 else set()
        assert len(shares) == offsets[:4][-1] * variant.heads
        assert np.allclose(list(shares.values()), 1)


def test_a_call_too_large_to_count_does_not_fit():
    room = on_host(lower(variant_of("causal")).work.room)
    machine = Machine(4, 132, 396, 128, 16, 128, 3, 2, 128)._asdict()
    assert room(tokens=2**25, requests=1, forced=0, **machine)[0]
    assert not room(tokens=2**26, requests=1, forced=0, **machine)[0]
    assert not room(tokens=2**20, requests=1, forced=2**16, **machine)[0]
