"""The Hopper kernel's knobs, and the tiles that a setting of them gives."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import gcd
from typing import TypeVar

from attnc.codegen.program import lower
from attnc.dsl.ir import DType, Variant
from attnc.targets.cuda.formats import staged, team_shares, tile_share
from attnc.targets.cuda.tiles import (
    PANEL,
    Tiles,
    bookkeeping_bytes,
    buffer_bytes,
    round_up,
    suits_tensor_cores,
)

ARCHITECTURE = "sm_90a"
# The shared memory that a block may use.
SHARED = 232448
KNOBS = {
    "consumers": (2, 3),
    "keys": (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192),
    "stages": (2, 3, 4),
    "query_stages": (1, 2),
    "overlap": (0, 1, 2),
    "turns": (0, 1),
    "box": (0, 8, 16, 32),
    "team_keys": (0, 16, 32),
    "spare_team": (0, 1),
}
_TEAM_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class HopperTiles(Tiles):
    # Of a thread of the warpgroup that copies, then of those that multiply.
    registers: tuple[int, ...]
    overlap: int  # 1 starts two products together, and 2 also keeps the softmax between waits
    turns: bool
    staged_bytes: int = 0  # where formatted rows wait to be converted; 0 if they are loaded
    is_thin: bool = False  # see thin.py
    lags: bool = False  # see lagging.py

    def runs_on(self, architecture: str) -> bool:
        return architecture == ARCHITECTURE

    @property
    def shared_products(self) -> list[int]:
        """The widths of those whose operands are both in shared memory."""
        return [self.keys]

    @property
    def register_products(self) -> list[int]:
        return [self.keys, self.width] if self.lags else [self.width]

    @property
    def even_registers(self) -> int:
        """What each thread of a core's only block starts with."""
        return 65536 // self.threads // 8 * 8


_Own = TypeVar("_Own", bound=HopperTiles)


def _parts(variant: Variant) -> int:
    """A thread has registers for the sums of 256 channels. 0 if they cannot be divided so."""
    width = round_up(variant.value_dim, PANEL)
    parts = 1 if width <= 256 else 2
    return 0 if width > 512 or width % (parts * PANEL) else parts


def _team_row(variant: Variant) -> int:
    """The bytes that a key and its value take in a team's tile."""
    if formats := lower(variant).formats:
        return sum(plane.stride for x in "kv" for plane in staged(formats[x]))
    return sum(round_up(variant.row_bytes(x), 128) for x in "kv")


def _team_bytes(variant: Variant, keys: int, width: int) -> int:
    queries = round_up(variant.head_dim, 16) * _TEAM_ROWS * 2
    return 4 * max(keys * _team_row(variant), _TEAM_ROWS * (width + 8) * 4) + queries + 1024


def _staged_bytes(variant: Variant, tiles: Tiles) -> int:
    """Of a tile's rows, if each warp that copies can bring its quarter as a team's would."""
    formats = lower(variant).formats
    if variant.kv_dtype is variant.dtype or tiles.keys > 4 * tiles.team_keys:
        return 0
    if formats and not all(map(tile_share, formats.distinct)):
        return 0
    return 4 * tiles.team_keys * _team_row(variant)


def _can_team(variant: Variant) -> bool:
    if variant.keys or variant.latent or _parts(variant) != 1:
        return False
    if variant.formats:
        return team_shares(variant) is not None
    if variant.kv_dtype is DType.E4M3:
        return variant.head_dim % 16 == 0 and variant.value_dim % 16 == 0
    return variant.kv_dtype is variant.dtype


def _needed_registers(width: int, keys: int, overlap: int) -> int:
    """For a consumer's sums and scores, the last tile's weights, and all else."""
    return width // 2 + keys * (3 if overlap else 2) // 4 + 24


def searches(variant: Variant) -> bool:
    """Whether those who copy evaluate some of the mask, for which they need registers."""
    program = lower(variant)
    return bool(program.search or program.tile_test or (program.has_gaps and not variant.keys))


def _registers(
    variant: Variant, consumers: int, parts: int, boxes: bool, needed: int
) -> tuple[int, ...]:
    if parts > 1:
        # A thread that copies formatted rows holds its share of two.
        return (104, 224, 176) if variant.formats else (72, 232, 200)
    if consumers == 3:
        converts = variant.kv_dtype is not variant.dtype and not boxes
        return (56, 152) if converts and needed <= 152 else (32, 160)
    if boxes and variant.value_dim <= 192 and not searches(variant):
        return 40, 232
    if variant.kv_dtype is not variant.dtype and variant.value_dim <= 128 and not boxes:
        return 104, 200
    return (72, 216) if variant.value_dim <= 192 else (56, 224)


def frame(variant: Variant, knobs: Mapping[str, int], box: int) -> HopperTiles | None:
    """All but the stages. None if the variant can have no such consumers, or no such teams."""
    parts, consumers, team_keys = _parts(variant), knobs["consumers"], knobs["team_keys"]
    if not suits_tensor_cores(variant) or not parts or (parts > 1 and consumers != 2):
        return None
    if team_keys and not _can_team(variant):
        return None
    # Of two consumers that divide the channels, only one scores.
    overlap, turns = (knobs["overlap"], knobs["turns"]) if parts == 1 else (0, 0)
    rows, keys = 64 * consumers // parts, knobs["keys"]
    width = round_up(variant.value_dim, PANEL if parts > 1 else 32) // parts
    needed = _needed_registers(width, keys, overlap)
    # An exponential costs about what 64 channels of both products do.
    tall_cost = rows / 128 * (variant.head_dim + variant.value_dim + 64)
    # A channel that is converted costs at least what a byte does.
    keys_cost = variant.kv_dtype.bytes * variant.head_dim
    short_cost = 0.4 * (keys_cost + variant.v_dtype.bytes * variant.value_dim)
    return HopperTiles(
        rows=rows,
        keys=keys,
        threads=128 * (consumers + 1),
        parts=parts,
        width=width,
        query_stages=knobs["query_stages"],
        registers=_registers(variant, consumers, parts, box > 0, needed),
        short_rows=_TEAM_ROWS if team_keys else 0,
        short_waves=1,
        short_cost=round(short_cost / tall_cost, 2),
        teams=consumers + knobs["spare_team"] if team_keys else 1,
        team_keys=team_keys,
        box=box,
        overlap=overlap,
        turns=bool(turns),
    )


def teams_bytes(variant: Variant, tiles: HopperTiles) -> int:
    keys = tiles.team_keys
    return tiles.teams * _team_bytes(variant, keys, tiles.width) if keys else 0


def if_it_fits(variant: Variant, tiles: _Own, buffers: int) -> _Own | None:
    """With its `shared_bytes`: those of the buffers, and of keeping track of them."""
    needed = buffers + round_up(bookkeeping_bytes(variant, tiles), 128)
    return replace(tiles, shared_bytes=needed) if needed <= SHARED else None


def fit(variant: Variant, knobs: Mapping[str, int]) -> HopperTiles | None:
    """None if the kernel cannot be built so. `stages` and `box` are upper bounds."""
    keys = knobs["keys"]
    box = gcd(variant.page, keys, knobs["box"])
    if (runs := lower(variant).runs) and keys <= 128:
        # A run may start anywhere in a page, and a box holds consecutive keys.
        box = 0 if runs.stride > 1 else box if variant.dense else gcd(box, runs.grain)
    if not knobs["box"] or box < 8 or variant.keys or variant.kv_dtype is not variant.dtype:
        box = 0
    base = frame(variant, knobs, box)
    if base is None:
        return None
    is_crowded = _needed_registers(base.width, keys, base.overlap) > base.registers[1]
    if is_crowded or (keys > 128 and not box):
        return None
    handed = 128 * (keys + 8) if base.parts > 1 else 0
    # A latent tile stays until its second product, so overlapping them takes one more stage.
    least = 3 if variant.latent and base.overlap else 2
    depths = (4, 4), (3, 3), (3, 2), (2, 2)
    for staging, (stages, value_stages) in product((_staged_bytes(variant, base), 0), depths):
        found = replace(base, stages=stages, value_stages=value_stages, staged_bytes=staging)
        buffers = max(buffer_bytes(variant, found) + handed + staging, teams_bytes(variant, found))
        if least <= stages <= knobs["stages"] and (fitted := if_it_fits(variant, found, buffers)):
            return fitted
    return None
