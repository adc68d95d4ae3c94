"""The CUDA kernels' tiles, from the variant's shape alone: one file serves every device."""

from dataclasses import dataclass
from typing import TypeVar

from attnc.dsl.ir import Variant
from attnc.targets.cuda.tiles import Limits, Tiles

_Family = TypeVar("_Family", bound=Tiles)
PLAIN = Tiles(rows=8, keys=32, threads=Limits.threads)


@dataclass(frozen=True)
class Schedule:
    """The plain kernel walks the same tiles as the fast one, and its own where there is none."""

    # Of each family of fast kernels that the variant fits, best first.
    families: tuple[Tiles, ...]

    def on(self, architecture: str) -> Tiles:
        return next((each for each in self.families if each.runs_on(architecture)), PLAIN)

    def of(self, family: type[_Family]) -> _Family | None:
        return next((each for each in self.families if isinstance(each, family)), None)

    @property
    def box(self) -> int:
        return max((each.box for each in self.families), default=0)


def append_lanes(variant: Variant) -> int:
    """How many store one row. A whole warp finds a format's scales.

    Otherwise a lane takes 8 channels, as it would wait for memory again before any more.
    """
    widest = max(variant.head_dim, variant.value_dim)
    return 32 if variant.formats or widest > 128 else 16 if widest > 64 else 8
