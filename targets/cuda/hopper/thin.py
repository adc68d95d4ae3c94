"""The Hopper kernel for a list of keys, wide values and few heads, as a shard of sparse MLA has.

A tile is then one token's heads, which would fill a quarter of `wgmma`'s rows. With `mma.sync` the
queries stay in registers, and their room in shared memory holds one more tile of keys.
"""

from collections.abc import Mapping
from dataclasses import replace

from attnc.dsl.ir import Variant
from attnc.targets.cuda.hopper import schedule
from attnc.targets.cuda.hopper.schedule import HopperTiles
from attnc.targets.cuda.tiles import PANEL, buffer_bytes

_ROWS, _KEYS, _WARPS = 16, 64, 4


def _suits(variant: Variant) -> bool:
    return variant.value_dim > 256 and variant.keys is not None and variant.group <= _ROWS


def fit(variant: Variant, knobs: Mapping[str, int]) -> HopperTiles | None:
    """None if the kernel cannot be built so. `stages` is an upper bound."""
    wide = schedule.frame(variant, knobs, box=0) if _suits(variant) else None
    if wide is None or wide.keys != _KEYS:
        return None
    base = replace(wide, rows=_ROWS, parts=_WARPS, width=2 * PANEL, query_stages=0, is_thin=True)
    base = replace(base, registers=(104, 200, 200))
    scores = _ROWS * base.keys * 4
    for stages in range(knobs["stages"], 1, -1):
        found = replace(base, stages=stages, value_stages=stages)
        if fitted := schedule.if_it_fits(variant, found, buffer_bytes(variant, found) + scores):
            return fitted
    return None
