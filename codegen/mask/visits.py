"""A search as kernels make it, run on the CPU: the keys that it brings to one tile of rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from attnc.codegen.ir.evaluate import bind_inputs, run
from attnc.codegen.mask.runs import RUN, Runs
from attnc.codegen.mask.search import Search
from attnc.codegen.mask.summaries import JOB_WORDS, Summary

Names = Mapping[str, Any]


def summarise(summary: Summary, names: Names) -> dict[str, Any]:
    """Its words, under the names that functions read them by."""
    jobs = np.arange(run(summary.jobs, names)["jobs"], dtype=np.int32)
    leaves = np.arange(JOB_WORDS // 4, dtype=np.int32)
    found = run(summary.leaf, {**names, "job": jobs[:, None], "leaf": leaves[None, :]})
    words = np.zeros((len(jobs), JOB_WORDS // 2, 2), summary.words.type.element)
    words[:, len(leaves) :] = np.stack(list(found.values()), -1)
    for node in reversed(leaves[1:]):
        below = words[:, 2 * node : 2 * node + 2]
        words[:, node, 0], words[:, node, 1] = below[..., 0].min(1), below[..., 1].max(1)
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
    grains, taken = RUN // runs.grain, []
    for at in np.flatnonzero(wanted):
        if not taken or at >= taken[-1] + grains:
            taken.append(at)
    return [int(firsts[at]) for at in taken], [whole[at : at + grains].all() for at in taken]
