"""The plan that the work rules give, worked out on the host, to hold every target's against."""

from collections import namedtuple

import numpy as np

from attnc.codegen.ir.evaluate import run
from attnc.codegen.program import lower
from attnc.codegen.work.listing import FIELDS

Listing = namedtuple("Listing", FIELDS)
# Each name of codegen/work/machine.py but TILE_ROWS.
Machine = namedtuple(
    "Machine",
    "short_tokens tall_workers short_workers TALL_ROWS SHORT_ROWS TALL_KEYS TALL_WAVES SHORT_WAVES "
    "LEAST_KEYS",
)


def numbers(**values):
    return {name: np.asarray(value, np.int32) for name, value in values.items()}


def by_rules(variant, machine, cu_q_lens, kv_lens, tokens, forced=0, teams=False):
    """A dict for each listing, with all that the rules say of it, in the order of work."""
    work, count = lower(variant).work, len(kv_lens)
    names = numbers(
        **machine._asdict(),
        **{"r": range(count), "start": cu_q_lens[:-1], "stop": cu_q_lens[1:], "length": kv_lens},
        **{"tokens": tokens, "forced": forced, "range_start": 0, "range_stop": 2**31 - 1},
    )
    names |= run(work.rows, names)
    names |= run(work.survey, names)
    for load in work.loads:
        names[load] = np.broadcast_to(names[f"own_{load}"], count).sum(dtype=np.float32)
    tall, short = run(work.split_tall, names), work.split_for_teams if teams else work.split_short
    names |= {key: np.where(names["tall"], tall[key], x) for key, x in run(short, names).items()}
    names |= numbers(earlier_parts=np.cumsum(names["parts"]) - names["parts"])
    found = []
    for second in False, True:
        listed = names | run(work.listing, names | {"second": np.bool_(second)})
        for r in np.flatnonzero(names["listings"] > second):
            found.append({key: np.broadcast_to(x, count)[r].item() for key, x in listed.items()})
    return sorted(found, key=lambda each: each["bucket"])


def assert_same_plan(listings, first_items, expected):
    """`listings` are a plan's records and `first_items` their first items, both in its order."""
    wanted = {Listing(*(int(each[name]) for name in FIELDS)): each for each in expected}
    listings = [Listing(*map(int, each)) for each in listings]
    assert sorted(listings) == sorted(wanted)
    assert [wanted[each]["bucket"] for each in listings] == [each["bucket"] for each in expected]
    counts = [wanted[each]["items"] for each in listings]
    assert list(first_items) == (np.cumsum(counts) - counts).tolist()
