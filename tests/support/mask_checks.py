"""Drawn masks and tiles, and checks of their analysis against the reference."""

import random
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from attnc import dsl
from attnc.codegen.ir.evaluate import bind_inputs, run
from attnc.codegen.mask import visits
from attnc.codegen.program import lower
from attnc.codegen.work.machine import MOST
from attnc.dsl import reference
from support.random_masks import HEADER, HEADS, KV_HEADS, SEARCHED, Grammar, input_values

SEEDED = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    phases=["generate"],
    suppress_health_check=list(HealthCheck),
)
SEEDS = st.integers(0, 2**32 - 1)
BY_BLOCKS = {
    "by_blocks": (["{coarse}", "{coarse} and {term}", "{mask} and {coarse} and {coarse}"], []),
    "coarse": (
        [
            *["blocks[{block}, k // {divisor}]", "blocks[{block} + h, k // 32]"] * 2,
            *["blocks[h, k // 16]", "((k // 32 + {block}) % 3 == 0)", "(ids[k] > {block})"],
            # These only look as if they went by blocks.
            *["blocks[(q + 5) // 32, k // 32]", "blocks[t // 32, k // 32]", "flag[k + 64 // q]"],
        ],
        ["({coarse} or {coarse})", "(not {coarse})"],
    ),
    "block": (["q // 16", "q // 20", "q // 32", "q // 48", "q // 64", "(q >> 5)"], []),
}


def drawn(count, *strategies):
    """A test of so many examples, and an exhaustive one of four times as many."""

    def as_test(check):
        @pytest.mark.lengthy
        @pytest.mark.parametrize(
            "examples", [count, pytest.param(4 * count, marks=pytest.mark.exhaustive)]
        )
        def test(examples):
            settings(SEEDED, max_examples=examples)(given(*strategies)(check))()

        return test

    return as_test


def masks(**kind):
    return SEEDS.map(lambda seed: Grammar(random.Random(seed), **kind)["mask"])


def block_masks(**kind):
    """Terms that go by blocks of queries, beside any others."""
    return SEEDS.map(lambda seed: Grammar(random.Random(seed), BY_BLOCKS, **kind)["by_blocks"])


def searched_masks(**kind):
    return SEEDS.map(lambda seed: Grammar(random.Random(seed), SEARCHED, **kind)["searched"])


@lru_cache(maxsize=1)
def lowered_mask(mask):
    return lower(dsl.parse(f"attention drawn {{{HEADER}  mask = {mask}\n}}").variant(lenient=True))


@dataclass
class Tile:
    """The rows of one tile of a request, and a range of its keys."""

    names: dict
    keys: np.ndarray
    seen: np.ndarray  # [rows, keys], by the reference

    @property
    def by_key(self):
        rows = {name: self.names[name][:, None] for name in "qht"}
        return self.names | rows | {"k": self.keys[None, :]}


def draw_tile(lowered, rng, extreme=False):
    kv_len, q_len = int(rng.integers(0, 300)), int(rng.choice([1, 3, 40, 200]))
    k_start, k_stop = 0, kv_len
    if extreme and rng.random() < 0.6:
        kv_len = int(rng.choice([2**24 + 100, 2**30 + 100, 2**31 - 1]))
        k_start = int(rng.choice([0, kv_len - 300, rng.integers(kv_len - 300)]))
        k_stop = k_start + 300
    elif rng.random() < 0.3:
        k_start, k_stop = int(rng.integers(0, 200)), int(rng.integers(0, kv_len + 1))
    group, g = HEADS // KV_HEADS, int(rng.integers(KV_HEADS))
    row = np.minimum(
        rng.integers(q_len * group) + np.arange(rng.choice([1, 16, 64])), q_len * group - 1
    )
    tokens = visits.in_order(lowered.runs, np.int32(row // group), q_len).astype(np.int64)
    given = {
        "q": kv_len - q_len + tokens,
        "h": g * group + row % group,
        "t": rng.integers(5) + tokens,
        "r": rng.integers(3),
        "q_len": q_len,
        "kv_len": kv_len,
    }
    inputs = input_values(rng, extreme)
    keys = np.arange(k_start, k_stop, dtype=np.int32)
    seen = reference.visible(
        lowered.variant,
        **{name: torch.tensor(value).reshape(-1, 1) for name, value in given.items()},
        k=torch.tensor(keys)[None, :],
        inputs={name: torch.tensor(value) for name, value in inputs.items()},
    )
    given |= {"g": g, "k_start": k_start, "k_stop": k_stop, "TILE_KEYS": rng.choice([16, 64])}
    names = {name: np.int32(value) for name, value in given.items()} | bind_inputs(inputs)
    for summary in lowered.summaries:
        names |= visits.summarise(summary, names)
    return Tile(names, keys, np.broadcast_to(seen.numpy(), (len(row), len(keys))))


def walk(lowered, tile):
    """The first key of each key tile visited, which keys are read, and which tiles go unmasked."""
    names = tile.names | run(lowered.walk.bounds, tile.names)
    names |= run(lowered.walk.steps, names)
    steps = np.arange(names["steps"], dtype=np.int32)
    firsts = run(lowered.walk.tile_start, names | {"step": steps})["k_first"]
    unmasked = run(lowered.walk.interior, names | {"k_first": firsts})["interior"]
    keys = firsts[:, None] + np.arange(names["TILE_KEYS"], dtype=np.int32)
    live = run(lowered.walk.reached, names | {"k": keys})["live"]
    return firsts, keys[np.broadcast_to(live, keys.shape)], np.broadcast_to(unmasked, firsts.shape)


def judged_by_blocks(test, tile, firsts):
    """Which tiles are wanted, and which whole, when one row speaks for each block and head."""
    names = tile.by_key | {"k_first": firsts[None, :]}
    shape = len(tile.seen), len(firsts)
    some, every = (np.broadcast_to(v, shape) for v in run(test.blocks, names).values())
    heads = tile.names["h"] * ("h" in test.blocks.names)
    blocks = np.stack([tile.names["q"] // test.grain, heads], 1)
    _, speakers, own = np.unique(blocks, axis=0, return_index=True, return_inverse=True)
    for verdict in some, every:
        assert (verdict == verdict[speakers[own.ravel()]]).all(), "the rows of a block disagree"
    wanted, whole = (
        np.broadcast_to(v, (1, len(firsts)))[0] for v in run(test.rest, names).values()
    )
    return some[speakers].any(0) & wanted, every[speakers].all(0) & whole


def columns(tile, keys):
    """Whether each row sees these keys, [rows, *keys.shape]. None sees one that is no candidate."""
    at = keys.astype(np.int64) - tile.names["k_start"]
    padded = np.pad(tile.seen, ((0, 0), (0, 1)))
    return padded[:, np.where((at >= 0) & (at < len(tile.keys)), at, -1)]


def check_search(lowered, tile, bounds):
    search, runs = lowered.search, lowered.runs
    if not search or not len(tile.keys):
        return
    names = visits.with_extremes(search, tile.names | bounds)
    for width in 1, 8, 100, 1024:
        firsts = np.clip(tile.keys[::7].astype(np.int64) - width // 2, 0, 2**31 - 1 - width)
        ends = {"k_first": np.int32(firsts), "k_last": np.int32(firsts + width - 1)}
        wanted, whole = run(search.test, names | ends).values()
        seen = columns(tile, firsts[:, None] + np.arange(width))
        assert (wanted | ~seen.any((0, 2))).all(), "the search passes a visible key"
        assert (~whole | seen.all((0, 2))).all(), "a range that is called whole has a hidden key"
    if runs and tile.names["k_stop"] <= MOST:
        firsts, whole = map(np.array, visits.gathered(search, runs, tile.names | bounds))
        keys = firsts.reshape(-1, 1) + runs.stride * np.arange(runs.keys)
        assert len(np.unique(keys)) == keys.size, "a key is in two runs"
        assert np.isin(tile.keys[tile.seen.any(0)], keys).all(), "no run has a visible key"
        assert columns(tile, keys[whole.astype(bool)].astype(int)).all(), "a run is not whole"


def check_bits(lowered, tile):
    for stride, row_bits in lowered.row_bits.items():
        firsts = np.clip(tile.keys[::9].astype(np.int64) - 5, 0, 2**31 - 1 - 32 * stride)
        found = run(row_bits, tile.by_key | {"k_first": np.int32(firsts)[None, :]})
        seen = columns(tile, firsts[:, None] + stride * np.arange(32))
        bits = (np.asarray(found["bits"])[..., None] >> np.arange(32) & 1).astype(bool)
        assert (bits | ~seen).all(), "a row's bits lack a key that it sees"
        assert (~found["decided"] | (bits == seen).all(-1)).all(), "decided bits have a hidden key"


def check_tile(lowered, tile):
    some_row, every_row = tile.keys[tile.seen.any(0)], tile.keys[tile.seen.all(0)]
    width = tile.names["TILE_KEYS"]

    def whole(firsts):
        return np.isin(firsts[:, None].astype(np.int64) + np.arange(width), every_row).all()

    if lowered.visible:
        assert (run(lowered.visible, tile.by_key)["seen"] == tile.seen).all()
    else:
        assert tile.seen.all()

    firsts, read, unmasked = walk(lowered, tile)
    assert len(set(read)) == len(read), "a key is visited twice"
    assert np.isin(some_row, read).all(), "a visible key is missed"
    assert np.isin(read, tile.keys).all(), "a key outside the candidates is read"
    assert whole(firsts[unmasked]), "an unmasked tile holds a hidden key"

    bounds = run(lowered.walk.bounds, tile.names)
    for name in (name for name in bounds if name.startswith("must_lo")):
        must = np.arange(int(bounds[name]), max(int(bounds[name.replace("lo", "hi")]), 0))
        assert np.isin(must, every_row).all(), "a must interval holds a hidden key"

    if lowered.tile_test and len(firsts):
        verdict = run(lowered.tile_test, tile.by_key | {"k_first": firsts[None, :]})
        wanted, unmasked = (np.broadcast_to(v, (1, len(firsts)))[0] for v in verdict.values())
        assert np.isin(some_row // width * width, firsts[wanted]).all(), "a wanted tile is skipped"
        assert whole(firsts[unmasked]), "a tile that the test calls whole holds a hidden key"

    if lowered.block_test and len(firsts):
        wanted, unmasked = judged_by_blocks(lowered.block_test, tile, firsts)
        assert np.isin(some_row // width * width, firsts[wanted]).all(), "blocks skip a wanted tile"
        assert whole(firsts[unmasked]), "a tile that is whole by blocks holds a hidden key"

    check_search(lowered, tile, bounds)
    check_bits(lowered, tile)
    if tile.names["k_stop"] <= MOST:
        stages = lowered.walk, lowered.search, lowered.tile_test, lowered.runs
        keys, unmasked = visits.tiles(tile.names, int(width), *stages)
        assert len(np.unique(keys[keys >= 0])) == (keys >= 0).sum(), "a key is in two tiles"
        assert np.isin(some_row, keys).all(), "the stages together miss a visible key"
        assert np.isin(keys[unmasked], every_row).all(), "they leave a hidden key unmasked"

    if lowered.row_intervals:
        ends = list(run(lowered.row_intervals, tile.by_key).values())
        inside = np.zeros(tile.seen.shape, bool)
        for lo, hi in zip(ends[::2], ends[1::2], strict=True):
            inside |= (lo <= tile.keys) & (tile.keys < hi)
            candidates = (tile.names["k_start"] <= lo) & (hi <= tile.names["k_stop"])
            assert np.all(candidates | (lo >= hi)), "a row's interval leaves the candidates"
        assert (inside == tile.seen).all(), "a row's own intervals are not what it sees"
