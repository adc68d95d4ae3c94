"""The CUDA kernels' tiles, from the variant's shape alone: one file serves every device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from attnc.codegen.expressions import Scope, builtins
from attnc.codegen.lower import lower
from attnc.dsl.ir import DType, Read, Variant, walk

# The shared memory that a block may use: on Hopper, and on the smallest devices from sm_80.
HOPPER_SHARED = 232448
LEAST_SHARED = 101376
# For barriers, four items and notices of tiles; and for the bounds of those items' intervals.
_BOOKKEEPING, _FOR_AN_INTERVAL = 768, 64
_PANEL = 64


@dataclass(frozen=True)
class Limits:
    """What the templates and the launcher must agree on."""

    threads: int = 256  # of the kernels that use no tiles
    waves: int = 3
    summary_bytes: int = 32
    request_bytes: int = 56


@dataclass(frozen=True)
class Tiles:
    rows: int  # a row is one query head of one token; a tile's rows share a KV head
    keys: int
    threads: int
    parts: int = 1  # groups of warps that share rows, and divide the value's channels
    width: int = 0  # the channels of one part
    stages: int = 0
    value_stages: int = 0
    query_stages: int = 1
    shared_bytes: int = 0
    resident: int = 1  # blocks that a core should have registers for
    registers: tuple[int, int] = (0, 0)  # of a thread that copies, and of one that multiplies


@dataclass(frozen=True)
class Schedule:
    """The plain kernel walks the same tiles as the fast one, and its own where there is none."""

    hopper: Tiles | None
    ampere: Tiles | None
    plain: Tiles = Tiles(rows=8, keys=32, threads=Limits.threads)

    def on(self, architecture: str) -> Tiles:
        return (self.hopper if architecture == "sm_90a" else None) or self.ampere or self.plain


def append_lanes(variant: Variant) -> int:
    """How many store one row. A whole warp finds the scale of a format that holds its own."""
    return 32 if variant.kv_dtype.holds_scales else 8


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _fitting(variant: Variant, wanted: Iterator[Tiles], available: int) -> Tiles | None:
    key_row = 2 * _round_up(variant.head_dim, _PANEL)
    value_row = 0 if variant.latent else 2 * _round_up(variant.value_dim, _PANEL)
    intervals = len(lower(variant).walk.bounds.results) // 2
    for tiles in wanted:
        needed = (
            key_row * (tiles.query_stages * tiles.rows + tiles.stages * tiles.keys)
            + value_row * tiles.value_stages * tiles.keys
            + (4 * tiles.stages * tiles.keys if variant.keys else 0)
            + _BOOKKEEPING
            + _FOR_AN_INTERVAL * intervals
        )
        if needed <= available:
            return replace(tiles, shared_bytes=needed)
    return None


def _reads_tables_by_key(variant: Variant) -> bool:
    """Such loads take registers of their own, for every score that is in flight."""
    scope = Scope(builtins(variant))
    nodes = walk(variant.mask, variant.score)
    return any(isinstance(node, Read) and scope.reads_key(node) for node in nodes)


def _for_hopper(variant: Variant) -> Iterator[Tiles]:
    """Best first. A thread has registers for the sums of 256 channels."""
    width = _round_up(variant.value_dim, _PANEL)
    parts = 1 if width <= 256 else 2
    if width > 512 or width % (parts * _PANEL):
        return
    width //= parts
    lean = variant.kv_dtype is variant.dtype and not _reads_tables_by_key(variant)
    # With narrow heads the exponentials take as long as the products: a third consumer hides more.
    consumers = 3 if width == 64 and variant.head_dim <= 64 and lean and not variant.keys else 2
    registers = (32, 160) if consumers == 3 else (72, 216) if width <= 192 else (56, 224)
    if variant.kv_dtype.holds_scales:
        registers = (104, 200)  # a thread that copies holds its part of two records
    most_keys = 128 if width <= 128 else 80
    if _reads_tables_by_key(variant) or (width > 128 and lower(variant).has_gaps):
        most_keys = 64
    # A latent tile stays until its second product, so it needs one more stage.
    depths = [(2, 4, 4), (2, 3, 3), (2, 3, 2), (1, 3, 2), (2, 2, 2), (1, 2, 2)]
    for keys, (query_stages, stages, value_stages) in product((128, 80, 64, 32, 16), depths):
        if keys <= most_keys and stages >= 2 + variant.latent:
            yield Tiles(
                rows=64 * consumers // parts,
                keys=keys,
                threads=128 * (consumers + 1),
                parts=parts,
                width=width,
                stages=stages,
                value_stages=value_stages,
                query_stages=query_stages,
                registers=registers,
            )


def _for_ampere(variant: Variant) -> Iterator[Tiles]:
    """Best first. Four warps take 32 rows each, or 16, or share rows and divide the channels."""
    for rows, keys in product((128, 64, 32, 16), (64, 48, 32, 16)):
        parts = max(64 // rows, 1)
        width = _round_up(-(-variant.value_dim // parts), 32 if parts == 1 else _PANEL)
        fragments = max(rows // 64, 1)
        # A thread's sums and scores, and a table's values beside those.
        registers = fragments * (width + keys * (1 + 2 * _reads_tables_by_key(variant))) // 2
        if fragments * width <= 256 and registers <= 176 and (keys > 16 or fragments == 1):
            stages = 3 if max(variant.head_dim, variant.value_dim) <= 64 else 2
            yield Tiles(rows, keys, 128, parts, width, stages, value_stages=stages, resident=2)


def schedule(variant: Variant) -> Schedule:
    """Tensor cores take 16-bit heads that are whole accesses of 16 bytes."""
    if variant.dtype is DType.F32 or variant.head_dim % 8 or variant.value_dim % 8:
        return Schedule(None, None)
    ampere = _fitting(variant, _for_ampere(variant), LEAST_SHARED)
    return Schedule(_fitting(variant, _for_hopper(variant), HOPPER_SHARED), ampere)
