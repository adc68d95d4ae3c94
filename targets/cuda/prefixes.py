"""Shared prefixes. Their code is a build of its own, so a program without them pays nothing."""

from collections.abc import Mapping

from attnc.codegen.program import lower
from attnc.codegen.work import Work
from attnc.codegen.work.sharing import LEVELS, Sharing
from attnc.dsl.ir import Variant
from attnc.targets.cuda.hopper import HopperTiles
from attnc.targets.cuda.tiles import Tiles, round_up

SWITCH = "#define PREFIXES 1\n"


def sharing_of(variant: Variant, tiles: Tiles | None) -> Sharing | None:
    """None unless these are Hopper's tiles for 16-bit products, and have room for two tokens."""
    work = lower(variant).work
    assert isinstance(work, Work)
    fits = isinstance(tiles, HopperTiles) and tiles.rows >= 2 * variant.group
    return work.sharing if fits and not variant.e4m3_products else None


def switched_on(sources: Mapping[str, str]) -> dict[str, str]:
    return {name: SWITCH * name.endswith(".cu") + text for name, text in sources.items()}


def plan_words(requests: int, entries: int) -> int:
    """`Prefixes::words` of templates/cuda/work/prefixes.j2."""
    member, segment, entry = 8 + 2 * LEVELS, 8, 4
    return round_up(4 + requests * (member + segment + 1) + 3 + entries * entry, 32)
