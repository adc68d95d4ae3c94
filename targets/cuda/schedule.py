"""The CUDA kernels' tiles, from the variant's shape alone: one file serves every device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from attnc.dsl.errors import TargetError
from attnc.dsl.ir import DType, Variant
from attnc.targets.cuda import hopper
from attnc.targets.cuda.hopper_defaults import default_knobs
from attnc.targets.cuda.tiles import (
    PANEL,
    Limits,
    Tiles,
    bookkeeping_bytes,
    buffer_bytes,
    reads_tables_by_key,
    round_up,
)

__all__ = ["HOPPER_SHARED", "LEAST_SHARED", "Limits", "Schedule", "Tiles"]
__all__ += ["append_lanes", "choices", "schedule"]

# The shared memory that a block may use: on Hopper, and on the smallest devices from sm_80.
HOPPER_SHARED = hopper.SHARED
LEAST_SHARED = 101376
_PLAIN = Tiles(rows=8, keys=32, threads=Limits.threads)


@dataclass(frozen=True)
class Schedule:
    """The plain kernel walks the same tiles as the fast one, and its own where there is none."""

    hopper: Tiles | None
    ampere: Tiles | None
    plain: Tiles = _PLAIN

    def on(self, architecture: str) -> Tiles:
        return (self.hopper if architecture == "sm_90a" else None) or self.ampere or self.plain

    @property
    def box(self) -> int:
        return self.hopper.box if self.hopper else 0


def append_lanes(variant: Variant) -> int:
    """How many store one row. A whole warp finds the scale of a format that holds its own."""
    return 32 if variant.kv_dtype.holds_scales else 8


def _for_ampere(variant: Variant) -> Iterator[Tiles]:
    """Best first. Four warps take 32 rows each, or 16, or share rows and divide the channels."""
    for rows, keys in product((128, 64, 32, 16), (64, 48, 32, 16)):
        parts = max(64 // rows, 1)
        width = round_up(-(-variant.value_dim // parts), 32 if parts == 1 else PANEL)
        fragments = max(rows // 64, 1)
        # A thread's sums and scores, and a table's values beside those.
        registers = fragments * (width + keys * (1 + 2 * reads_tables_by_key(variant))) // 2
        if fragments * width <= 256 and registers <= 176 and (keys > 16 or fragments == 1):
            stages = 3 if max(variant.head_dim, variant.value_dim) <= 64 else 2
            tiles = Tiles(rows, keys, 128, parts, width, stages, value_stages=stages, resident=2)
            needed = buffer_bytes(variant, tiles) + bookkeeping_bytes(variant, tiles)
            if needed <= LEAST_SHARED:
                yield replace(tiles, shared_bytes=needed)


def _default_knobs(
    variant: Variant, settings: Mapping[str, int] | None = None
) -> dict[str, int] | None:
    return default_knobs(variant, settings) if _suits_tensor_cores(variant) else None


def _suits_tensor_cores(variant: Variant) -> bool:
    """They take 16-bit heads that are whole accesses of 16 bytes."""
    return not (variant.dtype is DType.F32 or variant.head_dim % 8 or variant.value_dim % 8)


def choices(variant: Variant) -> dict[str, tuple[int, ...]]:
    """Each knob's default, then the values near it that give another kernel."""
    knobs, found = _default_knobs(variant), {}
    if knobs is None:
        return {}
    for name, default in knobs.items():
        distinct: dict[Tiles | None, int] = {}
        for value in sorted(hopper.KNOBS[name], key=lambda value: abs(value - default)):
            distinct.setdefault(hopper.tiles(variant, knobs | {name: value}), value)
        distinct.pop(None, None)
        if len(distinct) > 1:
            found[name] = tuple(distinct.values())[:5]
    return found


def schedule(variant: Variant, settings: Mapping[str, int] | None = None) -> Schedule:
    """`settings` replace some of the Hopper kernel's default knobs."""
    knobs = _default_knobs(variant, settings)
    for name, value in (settings or {}).items():
        if value not in hopper.KNOBS.get(name, ()):
            raise TargetError(f"the cuda target has no setting `{name} = {value}`")
    tiles = hopper.tiles(variant, {**knobs, **(settings or {})}) if knobs else None
    if settings and not tiles:
        raise TargetError(f"the cuda target cannot build `{variant.name}` with {dict(settings)}")
    ampere = next(_for_ampere(variant), None) if _suits_tensor_cores(variant) else None
    return Schedule(tiles, ampere)
