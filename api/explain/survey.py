"""One request's tiles, as the functions that the kernels run judge them."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.codegen import evaluate
from attnc.codegen.lower import Lowered
from attnc.dsl.errors import SpecError
from attnc.dsl.ir import Variant
from attnc.targets.base import TileShape
from attnc.verify.analysis import constants
from attnc.verify.case import Case, Request
from attnc.verify.inputs import make_inputs

PIXELS = 384
MOST_KEYS = 1 << 17
_MOST_ELEMENTS = 1 << 27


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
    """Long enough to show the mask's largest constant a few times over."""
    reachable = [n for n in constants(variant) if n <= MOST_KEYS // 4]
    return max(4 * max(reachable, default=0) // 256 * 256, 1024)


def survey(lowered: Lowered, request: Request, tile: TileShape, seed: int = 0) -> Survey:
    """Of the first KV head. The inputs are random, and fit the way the spec uses them."""
    q_len, kv_len = request
    variant, rows = lowered.variant, q_len * lowered.variant.group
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

    shown_rows = _spread(q_len) * variant.group
    shown_keys = _spread(kv_len)
    cells = np.zeros((len(shown_rows), len(shown_keys)), np.uint8)
    counts = np.zeros(3, np.int64)
    visible_pairs = computed_pairs = 0
    for index in np.unique(shown_rows // tile.rows):
        row = np.arange(index * tile.rows, min((index + 1) * tile.rows, rows))
        states = _key_tiles(lowered, of_rows(row), -(-kv_len // tile.keys), tile.keys)
        cells[shown_rows // tile.rows == index] = states[shown_keys // tile.keys]
        counts += np.bincount(states, minlength=3)
        edges = np.flatnonzero(np.repeat(states, tile.keys)[:kv_len] == Cell.MASKED)
        whole = int((states == Cell.UNMASKED).sum()) * tile.keys
        visible_pairs += int(seen(row, edges).sum()) + len(row) * whole
        computed_pairs += len(row) * tile.keys * int((states != Cell.SKIPPED).sum())
    cells[(cells == Cell.MASKED) & ~seen(shown_rows, shown_keys)] = Cell.WASTED
    skipped, unmasked, masked = map(int, counts)
    return Survey(request, tile, cells, skipped, unmasked, masked, visible_pairs, computed_pairs)


def _inputs(lowered: Lowered, request: Request, seed: int) -> dict[str, NDArray[Any]]:
    read = lowered.inputs_of(lowered.visible, lowered.walk.bounds, lowered.tile_test)
    for input in read:
        sizes = (
            {"tokens": request.q_len}.get(d, 1) if isinstance(d, str) else d for d in input.dims
        )
        if math.prod(sizes) > _MOST_ELEMENTS:
            raise SpecError(
                f"`{input.name}` is too large to fill with random values",
                input.span,
                "write `_` for a size that the call decides, or ask for fewer --tokens",
            )
    variant = replace(lowered.variant, inputs=read)
    return make_inputs(variant, Case((request,)), np.random.default_rng(seed))


def _spread(length: int) -> NDArray[np.int64]:
    count = min(length, PIXELS)
    return np.arange(count, dtype=np.int64) * length // count


def _key_tiles(lowered: Lowered, names: dict[str, Any], count: int, width: int) -> NDArray[Any]:
    walk = lowered.walk
    names = names | {name: np.ravel(x)[0] for name, x in evaluate.run(walk.bounds, names).items()}
    names |= evaluate.run(walk.steps, names)
    steps = np.arange(names["steps"], dtype=np.int32)
    firsts = evaluate.run(walk.tile_start, names | {"step": steps})["k_first"]
    names["k_first"] = firsts[None, :]
    if lowered.tile_test:
        wanted, whole = evaluate.run(lowered.tile_test, names).values()
    else:
        wanted, whole = True, evaluate.run(walk.interior, names)["interior"]
    visited = np.where(wanted, np.where(whole, Cell.UNMASKED, Cell.MASKED), Cell.SKIPPED)
    states = np.zeros(count, np.uint8)
    states[firsts // width] = np.broadcast_to(visited, (1, len(firsts)))[0]
    return states
