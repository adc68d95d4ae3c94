"""The Hopper kernel for latent heads so wide that only two tiles fit beside the queries.

Of the two consumers that divide the values' channels, the second sums a tile late, while the first
is on the next one's softmax. Its channels then need a third buffer. The first consumer keeps
those channels of the queries in registers, which frees their place.
"""

from collections.abc import Mapping
from dataclasses import replace

from attnc.codegen.program import lower
from attnc.dsl.ir import Variant
from attnc.targets.cuda.hopper import schedule
from attnc.targets.cuda.hopper.schedule import HopperTiles


def _spares_registers(variant: Variant) -> bool:
    """Converting, scores and masks beyond intervals each need those that the queries take."""
    program = lower(variant)
    return variant.kv_dtype is variant.dtype and program.reach_is_seen and not program.score


def fit(variant: Variant, knobs: Mapping[str, int]) -> HopperTiles | None:
    """None if the kernel cannot be built so."""
    wide = schedule.fit(variant, knobs) if variant.latent and _spares_registers(variant) else None
    if wide is None or wide.parts != 2 or wide.box:
        return None
    has_three_alike = (wide.keys, wide.stages, wide.query_stages) == (wide.rows, 2, 1)
    return replace(wide, lags=True, registers=(72, 256, 176)) if has_three_alike else None
