"""One request's tiles, as the functions that the kernels run judge them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnc.codegen.ir import evaluate
from attnc.codegen.mask import visits
from attnc.codegen.mask.runs import RUN, Runs
from attnc.codegen.program import Program
from attnc.dsl.ir import Variant, walk
from attnc.explain.given import Inputs, at_random
from attnc.targets.base import TileShape
from attnc.verify.case import Request

PIXELS = 384
# A mask of more terms, or a request of more keys, is shown on fewer lines.
_LONG_MASK, _LONG_REQUEST, _FEWEST_LINES = 100, 1 << 15, 24
# Past so many pairs of a row and a key, some masked tiles stand for the others.
_COUNTED_PAIRS, _SAMPLED_PAIRS = 1 << 17, 1 << 19


class Cell(IntEnum):
    """What becomes of one pair of a query and a key."""

    SKIPPED = 0
    UNMASKED = 1
    MASKED = 2  # and visible
    WASTED = 3  # computed, and then hidden


class Sample(NamedTuple):
    """Some masked tiles, as [tiles, rows, keys]."""

    names: dict[str, Any]  # for functions of the IR
    exists: NDArray[np.bool_]  # not where a tile is short of rows or keys


@dataclass(frozen=True)
class Survey:
    request: Request
    tile: TileShape
    runs: Runs | None
    cells: NDArray[np.uint8]  # evenly spaced queries by evenly spaced keys
    # Over the tiles of queries that `cells` samples: tiles of keys, and pairs of a row and a key.
    skipped: int
    unmasked: int
    masked: int
    visible_pairs: int
    computed_pairs: int
    sample: Sample

    @property
    def visited(self) -> float | None:
        """Keys that a row visits for each that it sees. None if it sees none."""
        return self.computed_pairs / self.visible_pairs if self.visible_pairs else None

    @property
    def wasted(self) -> float:
        return 1 - self.visible_pairs / self.computed_pairs if self.computed_pairs else 0.0


def tile_for(shapes: Sequence[TileShape], variant: Variant, request: Request) -> TileShape:
    """The shortest that holds the request's rows, or else the tallest."""
    rows = request.q_len * variant.group
    return next((shape for shape in shapes if rows <= shape.rows), shapes[-1])


def has_one_head(tile: TileShape, request: Request) -> bool:
    return 0 < tile.one_head_from <= request.q_len


def survey(
    lowered: Program,
    request: Request,
    tile: TileShape,
    inputs: Inputs | None = None,
    lines: int = PIXELS,
) -> Survey:
    """Of the first request and KV head. With no `inputs`, they are random."""
    (q_len, kv_len), variant, rng = request, lowered.variant, np.random.default_rng(0)
    numbers = {"r": 0, "g": 0, "q_len": q_len, "kv_len": kv_len, "k_start": 0, "k_stop": kv_len}
    names = {name: np.int32(n) for name, n in numbers.items()}
    names |= evaluate.bind_inputs(at_random(variant, request) if inputs is None else inputs)
    for summary in lowered.summaries:
        names |= visits.summarise(summary, names)
    runs = None if tile.keys % RUN else lowered.runs
    test = (lowered.block_test if tile.by_blocks else None) or lowered.tile_test
    order = visits.in_order(runs, np.arange(q_len, dtype=np.int32), q_len)

    def of_rows(row: NDArray[Any]) -> dict[str, Any]:
        place, h = np.divmod(row.astype(np.int32), np.int32(variant.group))
        return names | {"q": order[place] + np.int32(kv_len - q_len), "h": h, "t": order[place]}

    def seen(row: NDArray[Any], k: NDArray[Any]) -> NDArray[np.bool_]:
        given = of_rows(row[:, None]) | {"k": k.astype(np.int32)[None, :]}
        mask = evaluate.run(lowered.visible, given)["seen"] if lowered.visible else True
        return np.broadcast_to(mask, (len(row), len(k)))

    load = max(sum(1 for _ in walk(variant.mask)) / _LONG_MASK, 1) * max(kv_len / _LONG_REQUEST, 1)
    lines = min(max(int(PIXELS / load), _FEWEST_LINES), lines)
    if runs and runs.token and lines < q_len:
        lines -= 1 - lines % 2  # or each line could show the same column of an image
    places = np.argsort(order)[_spread(q_len, lines)]
    shown_rows, shown_keys = places * variant.group, _spread(kv_len)
    cells = np.zeros((len(shown_rows), len(shown_keys)), np.uint8)
    skipped = unmasked = masked = visible_pairs = computed_pairs = 0
    edges: list[_Edges] = []
    for row in _row_tiles(tile, request, variant.group, places):
        stages = lowered.walk, lowered.search, test, runs
        keys, whole = visits.tiles(of_rows(row), tile.keys, *stages, align=tile.align)
        by_key = np.zeros(kv_len + 1, np.uint8)  # the last stands for keys that do not exist
        keys = np.where(keys < kv_len, keys, -1)
        by_key[keys[whole]], by_key[keys[~whole]] = Cell.UNMASKED, Cell.MASKED
        cells[np.isin(shown_rows, row)] = by_key[shown_keys]
        lead = -int(keys[0, 0]) % tile.keys if len(keys) and not runs else 0
        skipped += max(-(-(lead + kv_len) // tile.keys) - len(keys), 0)
        inner, outer = int(whole.sum()), int((~whole).sum())
        unmasked, masked = unmasked + inner, masked + outer
        pairs = len(row) * tile.keys
        tried = rng.permutation(keys[~whole])[: max(_COUNTED_PAIRS // pairs, 8)]
        visible_pairs += int(seen(row, tried[tried >= 0]).sum()) * outer // max(len(tried), 1)
        visible_pairs += pairs * inner
        computed_pairs += pairs * len(keys)
        edges += [_Edges(row, tried, outer)] if outer else []
    cells[(cells == Cell.MASKED) & ~seen(shown_rows, shown_keys)] = Cell.WASTED
    rows, some_keys, exists = _sampled(edges, tile, rng)
    sample = Sample(of_rows(rows) | {"k": some_keys}, exists)
    counts = skipped, unmasked, masked, visible_pairs, computed_pairs
    return Survey(request, tile, runs, cells, *counts, sample)


class _Edges(NamedTuple):
    """Of one tile of rows."""

    rows: NDArray[Any]
    some: NDArray[Any]  # of its masked tiles, as [tiles, keys]
    tiles: int


def _sampled(
    edges: Sequence[_Edges], tile: TileShape, rng: np.random.Generator
) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.bool_]]:
    count = min(max(_SAMPLED_PAIRS // (tile.rows * tile.keys), 4), 256) if edges else 0
    rows, keys = (np.full(size, -1, np.int32) for size in ((count, tile.rows), (count, tile.keys)))
    weights = np.array([each.tiles for each in edges])
    for n in range(count):
        own = edges[rng.choice(len(edges), p=weights / weights.sum())]
        rows[n, : len(own.rows)], keys[n] = own.rows, rng.choice(own.some)
    rows, keys = rows[:, :, None], keys[:, None, :]
    return rows.clip(0), keys.clip(0), (rows >= 0) & (keys >= 0)


def _spread(length: int, most: int = PIXELS) -> NDArray[np.int64]:
    count = min(length, most)
    return np.arange(count, dtype=np.int64) * length // count


def _row_tiles(
    tile: TileShape, request: Request, group: int, places: NDArray[np.int64]
) -> Iterator[NDArray[np.int64]]:
    """The rows of at most a tile for the token at each of `places`, among them its first row."""
    rows = request.q_len * group
    step = group if has_one_head(tile, request) else 1
    reach = tile.rows * step
    firsts = np.unique(places * group // reach) * reach
    for head in _spread(step, len(places) // len(firsts)):
        yield from (np.arange(first + head, min(first + reach, rows), step) for first in firsts)
