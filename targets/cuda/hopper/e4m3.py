"""The Hopper kernel's tiles and untuned knobs, where its products are of e4m3."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import gcd

from attnc.codegen.program import lower
from attnc.dsl.ir import Variant
from attnc.targets.cuda.hopper import schedule
from attnc.targets.cuda.hopper.schedule import HopperTiles, searches
from attnc.targets.cuda.tiles import reads_tables_by_key, round_up

# The channels in a row of shared memory, and so the most keys of a transposed tile.
_PANEL = 128
# The bytes of one more ring's barriers.
_RING = 128
# Of a tall item, over one with 16-bit products.
_SPEED_UP = 1.4


@dataclass(frozen=True, kw_only=True)
class E4m3Tiles(HopperTiles):
    slice: int  # the channels of one second product
    gathers: bool

    @property
    def can_gather(self) -> bool:
        return self.gathers and super().can_gather

    @property
    def shared_products(self) -> list[int]:
        return []

    @property
    def register_products(self) -> list[int]:
        return []


def _buffer_bytes(variant: Variant, tiles: E4m3Tiles) -> int:
    key_row, value_row = (round_up(dim, _PANEL) for dim in (variant.head_dim, variant.value_dim))
    values = value_row * tiles.keys + tiles.width * _PANEL
    return key_row * (tiles.rows + tiles.stages * tiles.keys) + values * tiles.value_stages


def fit(variant: Variant, knobs: Mapping[str, int]) -> E4m3Tiles | None:
    """None if the kernel cannot be built so. `stages` and `box` are upper bounds."""
    keys, overlap = knobs["keys"], knobs["overlap"]
    box, runs = gcd(variant.page, keys, knobs["box"]), lower(variant).runs
    if keys % 32 or keys > _PANEL or not knobs["box"] or knobs["query_stages"] != 1:
        return None
    # The copy engine must bring every key, so it is only whole boxes that are gathered.
    gathers = bool(runs and runs.stride == 1 and gcd(box, runs.grain) >= 8)
    box = gcd(box, runs.grain) if runs and gathers else box
    base = schedule.frame(variant, knobs, box)
    if base is None:
        return None
    slice = base.width if base.width <= _PANEL else base.width // 2
    # A tile's own sums take the place of its scores, unless the next tile's are under way.
    own = (keys + slice if overlap else max(keys, slice)) // 2
    if base.width // 2 + own + keys // 8 + 16 > base.registers[1]:
        return None
    tiles = E4m3Tiles(**vars(base), slice=slice, gathers=gathers)
    tiles = replace(tiles, short_cost=round(tiles.short_cost * _SPEED_UP, 2))
    for stages, value_stages in (4, 4), (4, 3), (3, 3), (3, 2), (2, 2):
        found = replace(tiles, stages=stages, value_stages=value_stages)
        buffers = max(_buffer_bytes(variant, found), schedule.teams_bytes(variant, found))
        fitted = schedule.if_it_fits(variant, found, buffers + _RING)
        if stages <= knobs["stages"] and fitted:
            return fitted
    return None


def default_knobs(variant: Variant) -> dict[str, int] | None:
    program = lower(variant)
    is_plain = not (program.score or searches(variant))
    is_plain &= bool(program.row_intervals or not program.visible)
    is_narrow = max(variant.head_dim, variant.value_dim) <= _PANEL
    consumers = 3 if is_plain and is_narrow else 2
    knobs = {
        "consumers": consumers,
        "keys": 64 if reads_tables_by_key(variant) else _PANEL,
        "stages": 4,
        "query_stages": 1,
        "turns": int(consumers == 2),
        "box": 32,
        "spare_team": int(consumers == 2 and variant.value_dim <= 128),
    }
    for overlap, team_keys in product((1, 0) if consumers == 2 and is_plain else (0,), (32, 16, 0)):
        if fit(variant, found := knobs | {"overlap": overlap, "team_keys": team_keys}):
            return found
    return None
