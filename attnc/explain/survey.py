"""One request's tiles, as the functions that the kernels run judge them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.codegen.ir import evaluate
from attnc.codegen.program import Program
from attnc.dsl.errors import SpecError
from attnc.dsl.ir import Variant, walk
from attnc.explain import MOST_KEYS
from attnc.targets.base import TileShape
from attnc.verify.analysis import constants
from attnc.verify.case import Case, Request
from attnc.verify.inputs import make_inputs

PIXELS = 384
_MOST_ELEMENTS = 1 << 27
# A mask of more terms is shown on fewer lines, and its waste is estimated from some of the keys.
_LONG_MASK, _FEWEST_LINES, _SAMPLED_KEYS = 100, 24, 1024


class Cell(IntEnum):
    """What becomes of one pair of a query and a key."""

    SKIPPED = 0
    UNMASKED = 1
    MASKED = 2  # and visible
    WASTED = 3  # computed, and then hidden


@dataclass(frozen=True)
class Survey:
    request: Request
    tile: TileShape
    cells: NDArray[np.uint8]  # evenly spaced queries by evenly spaced keys
    # Over the tiles of queries that `cells` samples: tiles of keys, and pairs of a row and a key.
    skipped: int
    unmasked: int
    masked: int
    visible_pairs: int
    computed_pairs: int

    @property
    def wasted(self) -> float:
        return 1 - self.visible_pairs / self.computed_pairs if self.computed_pairs else 0.0


def telling_length(variant: Variant) -> int:
    """Long enough to show the mask's largest constant a few times over, or at least once."""
    reachable = [n for n in constants(variant) if n < MOST_KEYS]
    return min(max(4 * max(reachable, default=0) // 256 * 256, 1024), MOST_KEYS)


def tile_for(shapes: Sequence[TileShape], variant: Variant, request: Request) -> TileShape:
    """The shortest that holds the request's rows, or else the tallest."""
    rows = request.q_len * variant.group
    return next((shape for shape in shapes if rows <= shape.rows), shapes[-1])


def has_one_head(tile: TileShape, request: Request) -> bool:
    return 0 < tile.one_head_from <= request.q_len


def survey(lowered: Program, request: Request, tile: TileShape, seed: int = 0) -> Survey:
    """Of the first KV head. The inputs are random, and fit the way the spec uses them."""
    q_len, kv_len = request
    variant = lowered.variant
    inputs = _inputs(lowered, request, seed)
    numbers = {"r": 0, "g": 0, "q_len": q_len, "kv_len": kv_len, "k_start": 0, "k_stop": kv_len}
    names = {name: np.int32(n) for name, n in {**numbers, "TILE_KEYS": tile.keys}.items()}
    names |= evaluate.bind_inputs(inputs)

    def of_rows(row: NDArray[Any]) -> dict[str, Any]:
        token, h = np.divmod(row.astype(np.int32)[:, None], np.int32(variant.group))
        return names | {"q": token + np.int32(kv_len - q_len), "h": h, "t": token}

    def seen(row: NDArray[Any], k: NDArray[Any]) -> NDArray[np.bool_]:
        given = of_rows(row) | {"k": k.astype(np.int32)[None, :]}
        mask = evaluate.run(lowered.visible, given)["seen"] if lowered.visible else True
        return np.broadcast_to(mask, (len(row), len(k)))

    terms, rng = sum(1 for _ in walk(variant.mask)), np.random.default_rng(seed)
    tokens = _spread(q_len, min(max(PIXELS * _LONG_MASK // terms, _FEWEST_LINES), PIXELS))
    shown_rows = tokens * variant.group
    shown_keys = _spread(kv_len)
    cells = np.zeros((len(shown_rows), len(shown_keys)), np.uint8)
    counts = np.zeros(3, np.int64)
    visible_pairs = computed_pairs = 0
    for row in _row_tiles(tile, request, variant.group, tokens):
        states, lead = _key_tiles(lowered, of_rows(row), tile, kv_len)
        by_key = np.repeat(states, tile.keys)[lead : lead + kv_len]
        cells[np.isin(shown_rows, row)] = by_key[shown_keys]
        counts += np.bincount(states, minlength=3)
        edges = np.flatnonzero(by_key == Cell.MASKED)
        whole = int((states == Cell.UNMASKED).sum()) * tile.keys
        tried = rng.permutation(edges)[:_SAMPLED_KEYS] if terms > _LONG_MASK else edges
        visible_pairs += int(seen(row, tried).sum()) * len(edges) // max(len(tried), 1)
        visible_pairs += len(row) * whole
        computed_pairs += len(row) * tile.keys * int((states != Cell.SKIPPED).sum())
    cells[(cells == Cell.MASKED) & ~seen(shown_rows, shown_keys)] = Cell.WASTED
    skipped, unmasked, masked = map(int, counts)
    return Survey(request, tile, cells, skipped, unmasked, masked, visible_pairs, computed_pairs)


def _inputs(lowered: Program, request: Request, seed: int) -> dict[str, NDArray[Any]]:
    read = lowered.inputs_of(lowered.visible, lowered.walk.bounds, lowered.tile_test)
    for input in read:
        sizes = (request.q_len if dim == "tokens" else dim for dim in input.dims)
        if math.prod(size for size in sizes if isinstance(size, int)) > _MOST_ELEMENTS:
            message = f"`{input.name}` is too large to fill with random values"
            remedy = "write `_` for a size that the call decides, or ask for fewer --tokens"
            raise SpecError(message, input.span, remedy)
    variant = replace(lowered.variant, inputs=read)
    return make_inputs(variant, Case((request,)), np.random.default_rng(seed))


def _spread(length: int, most: int = PIXELS) -> NDArray[np.int64]:
    count = min(length, most)
    return np.arange(count, dtype=np.int64) * length // count


def _row_tiles(
    tile: TileShape, request: Request, group: int, tokens: NDArray[np.int64]
) -> Iterator[NDArray[np.int64]]:
    """The rows of at most a tile for each of `tokens`, among them those tokens' first rows."""
    rows = request.q_len * group
    step = group if has_one_head(tile, request) else 1
    reach = tile.rows * step
    firsts = np.unique(tokens * group // reach) * reach
    for head in _spread(step, len(tokens) // len(firsts)):
        yield from (np.arange(first + head, min(first + reach, rows), step) for first in firsts)


def _key_tiles(
    lowered: Program, names: dict[str, Any], tile: TileShape, kv_len: int
) -> tuple[NDArray[Any], int]:
    """What becomes of each tile of keys, and how far before key 0 the first of them starts."""
    width = tile.keys
    bounds = {name: np.ravel(x)[0] for name, x in evaluate.run(lowered.walk.bounds, names).items()}
    origin = np.int32(bounds["may_lo0"] // tile.align * tile.align if tile.align else 0)
    moved = {name: end - origin for name, end in bounds.items()}
    steps = evaluate.run(lowered.walk.steps, names | moved)
    each_step = {"step": np.arange(steps["steps"], dtype=np.int32)}
    firsts = origin + evaluate.run(lowered.walk.tile_start, names | steps | each_step)["k_first"]
    wanted, whole = _verdicts(lowered, names | bounds | {"k_first": firsts[None, :]}, tile)
    visited = np.where(wanted, np.where(whole, Cell.UNMASKED, Cell.MASKED), Cell.SKIPPED)
    lead = -int(origin) % width
    states = np.zeros(-(-(lead + kv_len) // width), np.uint8)
    states[(lead + firsts) // width] = np.broadcast_to(visited, (1, len(firsts)))[0]
    return states, lead


def _verdicts(lowered: Program, names: dict[str, Any], tile: TileShape) -> tuple[Any, Any]:
    """Whether each tile of the walk is wanted, and whether it is whole."""
    if tile.by_blocks and (test := lowered.block_test):
        some, every = map(np.atleast_2d, evaluate.run(test.blocks, names).values())
        wanted, whole = evaluate.run(test.rest, names).values()
        return some.any(0) & wanted, every.all(0) & whole
    if lowered.tile_test:
        wanted, whole = evaluate.run(lowered.tile_test, names).values()
        return wanted, whole
    return True, evaluate.run(lowered.walk.interior, names)["interior"]
