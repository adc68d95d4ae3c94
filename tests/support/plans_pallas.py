"""The plan of the Pallas target, as listings.

A TPU core is one worker. Its items are aligned blocks of tokens for every head, and not the rules'
tiles, so it has no first items to compare, and no use for `heavy_first`: both are None.
"""

import numpy as np

from support.pallas import module_of
from support.plans import Listing, Machine


def planned(variant, cu_q_lens, kv_lens, tokens, machine=None):
    """Of a `machine` it takes only `short_tokens`."""
    module = module_of(variant)
    *shorter, tall = module.ON_DEVICE.tilings
    if shorter and machine:
        shorter = [shorter[0]._replace(tokens=machine.short_tokens)]
    module.SETTINGS = module.INTERPRETED._replace(tilings=(*shorter, tall))
    plan = module.plan(np.int32(cu_q_lens), np.int32(kv_lens), tokens=tokens)

    rows, listings = np.asarray(plan.rows), []
    for work in reversed(plan.works):  # the order of launches
        requests, item_of = np.asarray(work.r), np.asarray(work.item_of)
        for r in dict.fromkeys(requests[: int(work.count)].tolist()):
            own = np.flatnonzero((item_of >= 0) & (requests[item_of] == r))
            first_token, q_len, is_cut = rows[:, r].tolist()
            listed = len(own), int(own[0]) - first_token
            listings.append(Listing(r, first_token, q_len, is_cut, None, 0, *listed, 1, 0, 1, 0))

    # A variant that lists its keys has one tiling, so all its requests are short.
    short, most = (shorter[-1], shorter[-1].tokens) if shorter else (tall, 2**31 - 1)
    tile_rows = (min(tiling.tokens * variant.group, 1024) for tiling in (tall, short))
    return Machine(most, 1, 1, *tile_rows, tall.keys, 1, 1, short.keys), listings, None
