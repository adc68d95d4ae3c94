"""The Hopper kernel for latent heads so wide that only two tiles fit beside the queries.

Of the two consumers that divide the values' channels, the second sums a tile late, while the first
is on the next one's softmax. Its channels then need a third buffer. The first consumer keeps
those channels of the queries in registers, which frees their place.
"""

from dataclasses import replace

from attnc.codegen.program import lower
from attnc.dsl.ir import Variant
from attnc.targets.cuda.hopper.schedule import HopperTiles


def _spares_registers(variant: Variant) -> bool:
    """Converting, scores and masks beyond intervals each need those that the queries take."""
    program = lower(variant)
    return variant.kv_dtype is variant.dtype and program.reach_is_seen and not program.score


def if_it_can(variant: Variant, tiles: HopperTiles) -> HopperTiles:
    """The same tiles, lagging where the variant and their buffers allow it."""
    is_wide = variant.latent and tiles.parts == 2 and not tiles.box
    has_three_alike = (tiles.keys, tiles.stages, tiles.query_stages) == (tiles.rows, 2, 1)
    if is_wide and has_three_alike and _spares_registers(variant):
        return replace(tiles, lags=True, registers=(72, 256, 176))
    return tiles
