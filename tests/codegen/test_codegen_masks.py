"""The mask analysis against brute force: the reference, asked about every row and key."""

import cProfile
import random

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from attnc import dsl
from attnc.codegen.ir import build as b
from attnc.codegen.ir.evaluate import bind_inputs, run
from attnc.codegen.ir.statements import function
from attnc.codegen.mask import visits
from attnc.codegen.program import lower
from attnc.dsl import reference
from support.mask_checks import (
    SEEDED,
    SEEDS,
    block_masks,
    check_tile,
    columns,
    draw_tile,
    drawn,
    lowered_mask,
    masks,
    searched_masks,
    walk,
)
from support.plans import numbers
from support.random_masks import CURVED, HEADS, SEARCHED, Grammar, input_values


@drawn(50, masks(), SEEDS)
def test_no_key_is_missed_repeated_or_wrongly_unmasked(mask, seed):
    lowered, rng = lowered_mask(mask), np.random.default_rng(seed)
    for _ in range(6):
        check_tile(lowered, draw_tile(lowered, rng))


@drawn(40, masks(extreme=True), SEEDS)
def test_the_same_where_ints_wrap(mask, seed):
    lowered, rng = lowered_mask(mask), np.random.default_rng(seed)
    for _ in range(6):
        check_tile(lowered, draw_tile(lowered, rng, extreme=True))


@drawn(20, block_masks() | block_masks(extreme=True), SEEDS)
def test_one_row_speaks_for_its_block_of_queries(mask, seed):
    lowered, rng = lowered_mask(mask), np.random.default_rng(seed)
    assume(lowered.block_test)
    for draw in range(6):
        check_tile(lowered, draw_tile(lowered, rng, extreme=draw > 3))


@drawn(60, searched_masks() | searched_masks(extreme=True), SEEDS)
def test_the_same_for_digits_and_comparisons_of_tables(mask, seed):
    lowered, rng = lowered_mask(mask), np.random.default_rng(seed)
    for draw in range(6):
        check_tile(lowered, draw_tile(lowered, rng, extreme=draw > 3))


@drawn(40, masks(closed_form=True), SEEDS)
def test_a_closed_form_without_gaps_reads_only_visible_keys(mask, seed):
    lowered, rng = lowered_mask(mask), np.random.default_rng(seed)
    for _ in range(6):
        tile = draw_tile(lowered, rng)
        if lowered.row_intervals:
            check_tile(lowered, tile)
        _, read, _ = walk(lowered, tile)
        visible = tile.keys[tile.seen.any(0)]
        assert set(visible) <= set(read) if lowered.has_gaps else set(visible) == set(read)


@pytest.mark.parametrize(
    "mask",
    [
        "causal",
        "window(40)",
        "window(n)",
        "chunk(50)",
        "window(40) and chunk(64)",
        "window(40) or first(4)",
        "causal or k < prefix[r]",
        "abs(q - k) <= 20",
        "k + 30 > q and not k > q",
    ],
)
def test_common_masks_cost_only_their_visible_keys(mask):
    lowered, rng = lowered_mask(mask), np.random.default_rng(0)
    assert not lowered.has_gaps
    assert lowered.tile_test is None and lowered.search is None
    assert lowered.row_intervals or "k + 30" in mask  # which may wrap
    for _ in range(30):
        tile = draw_tile(lowered, rng)
        firsts, read, unmasked = walk(lowered, tile)
        width = tile.names["TILE_KEYS"]
        assert list(read) == list(tile.keys[tile.seen.any(0)])
        assert list(firsts) == sorted(set(read // width * width))
        shared = tile.keys[tile.seen.all(0)]
        if " or first" not in mask:  # whose two intervals may share a tile
            assert unmasked.sum() == (np.bincount(shared // width) == width).sum()


@pytest.mark.parametrize(
    "mask",
    [
        "blocks[q // 64, k // 64]",
        "blocks[h, k // 20]",
        "(k // 64) % 2 == 0",
        "(k // 64) ^ (h + 1) == 0 or k // 64 == h",
        "flag[k]",
        "merit[k // 32] > 0.5",
    ],
)
def test_tile_tests_decide_what_has_no_closed_form(mask):
    lowered, rng = lowered_mask(mask), np.random.default_rng(0)
    for _ in range(20):
        tile = draw_tile(lowered, rng)
        width = tile.names["TILE_KEYS"]
        firsts = (
            np.arange(-(-tile.names["k_start"] // width), tile.names["k_stop"] // width) * width
        )
        names = tile.names | run(lowered.walk.bounds, tile.names)
        names = visits.with_extremes(lowered.search, names) if lowered.search else names
        ends = {"k_first": np.int32(firsts)[None, :], "k_last": np.int32(firsts + width - 1)}
        verdict = run(lowered.tile_test or lowered.search.test, names | tile.by_key | ends)
        seen = columns(tile, firsts[:, None] + np.arange(width))
        if width >= 32 or not lowered.summaries:  # which tell no finer
            assert list(verdict["wanted"].ravel()) == list(seen.any((0, 2)))
            assert list(verdict["whole"].ravel()) == list(seen.all((0, 2))) or lowered.summaries


def test_cost_grows_with_the_length_of_a_mask_not_with_its_normal_form():
    def size(clauses):
        mask = " and ".join(f"(k < q - {9 * n} or k > start[t + {n}])" for n in range(clauses))
        return len(lowered_mask(mask).walk.bounds.values)

    assert size(100) < 13 * size(10)


@pytest.mark.parametrize("part", ["k // 48", "k % 48"])
def test_the_bits_of_terms_that_share_a_long_let_cost_in_proportion(part):
    def calls(count):
        shared = ", ".join(f"{part} * {n + 2}" for n in range(count))
        mask = " or ".join(f"(m ^ {n}) == q" for n in range(count))
        lowered = lowered_mask(f"{mask}\nlet m = max({shared})")
        with cProfile.Profile() as profile:
            assert lowered.row_bits
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(50) < 14 * calls(5)


@pytest.mark.parametrize("read", ["ids[k]", "merit[k]", "blocks[h, k]", "blocks[k, h]"])
def test_a_summary_bounds_any_stretch_of_a_table_of_several_trees(read):
    (summary,) = lowered_mask(read if "blocks" in read else f"{read} > 0").summaries
    rng, name = np.random.default_rng(0), summary.table.name
    lines = np.repeat(rng.normal(size=(3, 50)) * 100, 61, 1)
    lines[:, 1500] = np.nan if name == "merit" else 7
    lines = lines > 0 if name == "blocks" else lines.astype(summary.table.type.element)
    table = np.moveaxis(lines, 1, summary.axis) if name == "blocks" else lines[2]
    names = bind_inputs({name: table})
    names |= visits.summarise(summary, names)
    indices = [b.const(2)] * table.ndim
    indices[summary.axis] = b.param("first")
    found = summary.between(indices, b.param("last"))
    between = function("between", "", **dict(zip(("lo", "hi", "holds"), found, strict=True)))
    aligned = [(first, n) for n in (32, 256, 1024) for first in range(0, 3050 - n, n)]
    first, size = np.int32([*aligned, *rng.integers((-50, 1), (3100, 2500), (200, 2))]).T
    lo, hi, holds = run(between, names | {"first": first, "last": first + size - 1}).values()
    assert holds[size <= 1024].all()
    padded = np.pad(lines[2], (50, 2600))
    for n in np.flatnonzero(holds):
        part = padded[first[n] + 50 :][: size[n]]
        least, most = (-np.inf, np.inf) if np.isnan(part).any() else (part.min(), part.max())
        assert (
            (lo[n], hi[n]) == (least, most) if n < len(aligned) else lo[n] <= least <= most <= hi[n]
        )


@SEEDED
@given(st.integers(0, 2**31 - 1), st.integers(1, 300))
def test_splits_share_a_walk_evenly(steps, splits):
    names = {"steps": np.int32(steps), "splits": np.int32(splits)}
    names["split"] = np.arange(splits, dtype=np.int32)
    begin, end = run(
        lowered_mask("causal").work.share, names | {"piece": 0, "TILE_KEYS": 64}
    ).values()
    assert [*begin, steps] == [0, *end]
    assert np.ptp(end - begin) <= 1


def test_work_is_counted_in_visible_keys():
    survey = lowered_mask("window(100) or first(4)").work.survey
    given = numbers(length=[50, 1000, 10**9], q_len=1, range_start=0, range_stop=2**31 - 1)
    found = run(survey, given | numbers(short_tokens=1, TALL_ROWS=64, SHORT_ROWS=16))
    assert list(found["keys"]) == [50, 104, 104]


@drawn(60, masks() | searched_masks(), SEEDS)
def test_a_walk_along_queries_finds_every_token_that_sees_a_tile_of_keys(mask, seed):
    variant, rng = lowered_mask(mask).variant, np.random.default_rng(seed)
    lowered = lower(variant, along="q")
    analysis = lowered.analysis
    found, search, test = analysis.walk, analysis.search, analysis.tile_test
    q_len, kv_len, h = int(rng.choice([1, 40, 200])), int(rng.integers(1, 300)), rng.integers(HEADS)
    keys = np.minimum(rng.integers(kv_len) + np.arange(rng.choice([1, 16, 64])), kv_len - 1)
    tokens, inputs = np.arange(q_len), input_values(rng, False)
    given = {"h": h, "r": rng.integers(3), "q_len": q_len, "kv_len": kv_len}
    moving = {"q": kv_len - q_len + tokens, "t": 3 + tokens, "k": keys[:, None]}
    seen = reference.visible(
        variant,
        **{name: torch.tensor(value) for name, value in (given | moving).items()},
        inputs={name: torch.tensor(value) for name, value in inputs.items()},
    ).numpy()
    given |= {"k": keys, "g": h // variant.group, "first_token": 3, "TILE_KEYS": 16}
    given |= {"k_start": 0, "k_stop": q_len}
    names = {name: np.int32(value) for name, value in given.items()} | bind_inputs(inputs)
    names |= run(found.bounds, names)
    for summary in analysis.summaries.values():
        names |= visits.summarise(summary, names)
    if analysis.runs:
        runs = np.array(visits.gathered(search, analysis.runs, names)[0]).reshape(-1, 1)
        assert np.isin(tokens[seen.any(0)], runs + analysis.runs.stride * np.arange(32)).all()
    live = np.broadcast_to(run(found.reached, names | {"token": np.int32(tokens)})["live"], q_len)
    assert live[seen.any(0)].all()

    for stride, row_bits in lowered.row_bits.items():
        starts = np.arange(0, q_len, 24, dtype=np.int32)
        words = run(row_bits, names | {"k": names["k"][:, None], "k_first": starts[None, :]})
        padded = np.pad(seen, ((0, 0), (0, 32 * stride)))
        wanted = padded[:, starts[:, None] + stride * np.arange(32)]
        bits = (np.asarray(words["bits"])[..., None] >> np.arange(32) & 1).astype(bool)
        assert (bits | ~wanted).all() and (~words["decided"] | (bits == wanted).all(-1)).all()

    firsts = np.arange(0, q_len, 16, dtype=np.int32)
    names = visits.with_extremes(search, names) if search else names
    names |= {"k": names["k"][:, None], "k_first": firsts[None, :], "k_last": firsts[None, :] + 15}
    stages = [run(each, names).values() for each in (search and search.test, test) if each]
    for verdicts in (True, run(found.interior, names)["interior"]), *stages:
        judged = np.broadcast_arrays(firsts, *map(np.ravel, verdicts))
        for first, wanted, whole in zip(*judged, strict=True):
            tile = seen[:, first : first + 16]
            assert wanted or not tile.any()
            assert not whole or (tile.all() and tile.shape[1] == 16)


@pytest.mark.parametrize(
    ("mask", "tokens"),
    [("causal", (200, 900)), ("window(50)", (200, 250)), ("chunk(128)", (200, 284))],
)
def test_a_walk_along_queries_is_tight(mask, tokens):
    """Key 300, of a request whose 900 tokens follow 100 cached ones."""
    found = lower(lowered_mask(mask).variant, along="q").analysis
    given = {"k": [300], "q_len": 900, "kv_len": 1000, "k_start": 0, "k_stop": 900}
    bounds = run(found.walk.bounds, {name: np.int32(value) for name, value in given.items()})
    assert tuple(bounds.values()) == tokens * 2 and not found.open_terms


def moved_inwards(x, y, side):
    return f"abs(min(max({x}, 8), {side - 9}) - {y}) <= 8"


IMAGE = f"{moved_inwards('q // 96', 'k // 96', 96)} and {moved_inwards('q % 96', 'k % 96', 96)}"
HALVES = "(q < 4608 and k < 4608 and q // 16 == k // 16) or (k >= 4608 and k % 4608 < q % 4608)"


@pytest.mark.lengthy
@pytest.mark.parametrize("along", ["k", "q"])
@pytest.mark.parametrize(("mask", "most"), [(IMAGE, 5), (HALVES, 1.2)], ids=["image", "halves"])
def test_digits_skip_as_much_along_queries_as_along_keys(mask, most, along):
    """A clamped digit is solved in part, and a period may be half of the request."""
    variant = dsl.parse(f"attention a {{ heads = 1; head_dim = 64; mask = {mask} }}").variant()
    lowered, length, visited, visible = lower(variant, along=along), 96 * 96, 0, 0
    given = {"q_len": length, "kv_len": length, "k_start": 0, "k_stop": length}
    given = {name: np.int32(value) for name, value in given.items()}
    rows_name, everyone = "q" if along == "k" else "k", np.arange(length, dtype=np.int32)
    for first in range(0, length, 7 * 128):
        rows = visits.in_order(lowered.runs, everyone[first : first + 128], length)
        stages = lowered.walk, lowered.search, lowered.tile_test, lowered.runs
        visited += 128 * visits.tiles(given | {rows_name: rows}, 64, *stages).keys.size
        pairs = {rows_name: rows[:, None], along: everyone}
        visible += run(lower(variant).visible, given | pairs)["seen"].sum()
    assert visible <= visited <= most * visible


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.exhaustive)]
)
def test_no_key_is_missed_through_products_roots_and_quotients(seeds):
    for seed in seeds:
        mask = Grammar(random.Random(seed), SEARCHED, CURVED, extreme=seed % 3 == 0)["curved"]
        lowered, rng = lowered_mask(mask), np.random.default_rng(seed)
        for draw in range(6):
            check_tile(lowered, draw_tile(lowered, rng, extreme=draw > 3))


@pytest.mark.parametrize("along", ["k", "q"])
@pytest.mark.parametrize(
    "mask",
    [
        "sqrt((q // 64 - k // 64) ** 2 + (q % 64 - k % 64) ** 2) <= 3",
        "(q - k) * (q - k) < 10000",
        "(merit[q] - merit[k]) ** 2 < 50",
        "abs(q / q_len - k / kv_len) < 0.01",
        "causal and (q - k) * x < 50 and log2(q - k + 1) < 7",
        "(0.0 if window(100) else -inf) > -1",
        "q & -128 == k & -128",
        "blocks[q // n, k // n]",
        "blocks[(q - 26) // 150, (k - 26) // 150]",
        "start[ids[q]] <= k < start[ids[q] + 1]",
    ],
)
def test_a_mask_visits_only_the_tiles_that_it_sees_however_it_is_written(mask, along):
    variant, everyone = lowered_mask(mask).variant, np.arange(6144, dtype=np.int32)
    lowered, inputs = lower(variant, along=along), {"n": np.int32(150), "x": np.float32(0.5)}
    inputs |= {"ids": everyone // 150, "start": everyone[:42] * 150, "blocks": np.eye(41) > 0}
    inputs["merit"] = np.float32(everyone / 16)
    given = {"q_len": 6144, "kv_len": 6144, "k_start": 0, "k_stop": 6144}
    names = {name: np.int32(value) for name, value in given.items()} | bind_inputs(inputs)
    for summary in lowered.summaries:
        names |= visits.summarise(summary, names)
    rows, name = visits.in_order(lowered.runs, everyone[2944:3072], 6144), "qk"[along == "q"]
    stages = lowered.walk, lowered.search, lowered.tile_test, lowered.runs
    visited = visits.tiles(names | {name: rows}, 64, *stages).keys
    seen = run(lower(variant).visible, names | {name: rows[:, None], along: everyone})["seen"]
    assert np.isin(everyone[seen.any(0)], visited).all()
    assert len(visited) <= seen.any(0).reshape(-1, 64).any(1).sum() + 1 < 20


def test_the_evaluator_floors_a_quotient_by_a_whole_difference():
    visible = lowered_mask("12.0 // (x - k) == 3").visible
    seen = run(visible, {"in_x": np.float32(6), "k": np.arange(4, dtype=np.int32)})["seen"]
    assert list(seen) == [False, False, True, False]
