"""A search as kernels make it, run on the CPU: the keys that it brings to one tile of rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnc.codegen.ir.evaluate import bind_inputs, run
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Axis
from attnc.codegen.mask.blocks import BlockTest
from attnc.codegen.mask.runs import RUN, Runs
from attnc.codegen.mask.search import Search
from attnc.codegen.mask.summaries import JOB_WORDS, Summary
from attnc.codegen.mask.walk import Walk

Names = Mapping[str, Any]


class Tiles(NamedTuple):
    keys: NDArray[np.int64]  # [tiles, width]; -1 where a gathered tile lacks a run
    whole: NDArray[np.bool_]  # [tiles]: whether it goes unmasked


def summarise(summary: Summary, names: Names) -> dict[str, Any]:
    """Its words, under the names that functions read them by."""
    jobs = np.arange(run(summary.jobs, names)["jobs"], dtype=np.int32)
    leaves = np.arange(JOB_WORDS // 4, dtype=np.int32)
    found = run(summary.leaf, {**names, "job": jobs[:, None], "leaf": leaves[None, :]})
    words = np.zeros((len(jobs), JOB_WORDS // 2, 2), summary.words.type.element)
    words[:, len(leaves) :] = np.stack(list(found.values()), -1)
    level = len(leaves)
    while level := level // 2:
        left, right = (words[:, 2 * level + side : 4 * level : 2] for side in (0, 1))
        words[:, level : 2 * level, 0] = np.minimum(left, right)[..., 0]
        words[:, level : 2 * level, 1] = np.maximum(left, right)[..., 1]
    return bind_inputs({summary.words.name: words.ravel()})


def in_order(runs: Runs | None, places: Any, count: int) -> Any:
    """The tokens that tiles hold at these places."""
    token = runs and runs.token
    return run(token, {"place": places, "count": np.int32(count)})["token"] if token else places


def with_extremes(search: Search, names: Names) -> Names:
    return {**names, **run(search.extremes, names)} if search.extremes else names


def gathered(search: Search, runs: Runs, names: Names) -> tuple[list[int], list[bool]]:
    """The first key of each run, and whether all rows see it all. `names` has the rows' bounds."""
    lo = min(int(x) for name, x in names.items() if name.startswith("may_lo"))
    hi = max(int(x) for name, x in names.items() if name.startswith("may_hi"))
    lo = max(lo, int(names["k_start"]))
    start, stop = lo // runs.band * runs.band, -(-hi // runs.band) * runs.band
    firsts = np.arange(start, stop + RUN - runs.grain, runs.grain).astype(np.int32)
    if runs.first_key:
        firsts = run(runs.first_key, {"place": firsts})["k_first"]
    ends = {"k_first": firsts, "k_last": firsts + np.int32((runs.grain - 1) * runs.stride)}
    verdicts = run(search.strided_test or search.test, {**with_extremes(search, names), **ends})
    wanted, whole = (np.broadcast_to(x, firsts.shape) for x in verdicts.values())
    grains, taken = RUN // runs.grain, list[int]()
    for at in np.flatnonzero(wanted):
        if not taken or at >= taken[-1] + grains:
            taken.append(int(at))
    are_whole = [bool(whole[at : at + grains].all()) for at in taken]
    return [int(firsts[at]) for at in taken], are_whole


def tiles(
    names: Names,
    width: int,
    walk: Walk,
    search: Search | None = None,
    test: Function | BlockTest | None = None,
    runs: Runs | None = None,
    align: int = 0,
) -> Tiles:
    """Those that one tile of rows visits, through the stages given.

    `names` has the rows as vectors, the request, the inputs and their summaries. With `align`, the
    walk starts at its first key, rounded down to a multiple of that.
    """
    names = {**names, **run(walk.bounds, names), "TILE_KEYS": np.int32(width)}
    if search and runs:
        return _of_runs(*gathered(search, runs, names), runs.stride, max(width // RUN, 1))
    origin = np.int32(names["may_lo0"] // align * align if align else 0)
    moved = {name: names[name] - origin for name in walk.bounds.results}
    steps = run(walk.steps, names | moved)
    steps["step"] = np.arange(steps["steps"], dtype=np.int32)
    firsts = origin + run(walk.tile_start, names | steps)["k_first"]
    names |= {"k_first": firsts, "k_last": firsts + np.int32(width - 1)}
    wanted = np.ones(len(firsts), bool)
    whole = wanted & run(walk.interior, names)["interior"]
    if search:
        some, every = run(search.test, with_extremes(search, names)).values()
        wanted, whole = wanted & some, whole | every
    if test and (asked := wanted & ~whole).any():
        wanted[asked], whole[asked] = _by_row(test, names | {"k_first": firsts[asked]})
    return Tiles(firsts[wanted, None] + np.arange(width, dtype=np.int64), whole[wanted])


def _of_runs(firsts: list[int], whole: list[bool], stride: int, each: int) -> Tiles:
    lacking = -len(firsts) % each
    keys = np.array(firsts, np.int64)[:, None] + stride * np.arange(RUN)
    keys = np.pad(keys, ((0, lacking), (0, 0)), constant_values=-1)
    are_whole = np.array(whole + [False] * lacking, bool).reshape(-1, each).all(1)
    return Tiles(keys.reshape(-1, each * RUN), np.asarray(are_whole))


def _by_row(test: Function | BlockTest, names: Names) -> tuple[Any, Any]:
    if isinstance(test, BlockTest):
        (some, every), (wanted, whole) = _by_row(test.blocks, names), _by_row(test.rest, names)
        return some & wanted, every & whole
    rows = (str(param.data) for param in test.params if Axis.ROW in param.axes)
    names = {**names, **{name: np.reshape(names[name], (-1, 1)) for name in rows}}
    some, every = map(np.atleast_2d, run(test, names).values())
    return some.any(0), every.all(0)
