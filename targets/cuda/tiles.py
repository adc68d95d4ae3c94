"""How a CUDA attention kernel is laid out, and what its templates and launcher must agree on."""

from dataclasses import dataclass

from attnc.codegen.ir.expressions import Scope, builtins
from attnc.codegen.program import lower
from attnc.dsl.ir import DType, Read, Variant, walk

PANEL = 64
# The shared memory that a block may use on the smallest devices from sm_80.
LEAST_SHARED = 101376
# For barriers, items and notices of tiles; and for the bounds of those items' intervals.
_BOOKKEEPING, _FOR_AN_INTERVAL = 896, 64


@dataclass(frozen=True)
class Limits:
    threads: int = 256  # of the kernels that use no tiles
    waves: int = 3
    queue_counters: int = 8  # up to four are used, and have a sector of memory to themselves


@dataclass(frozen=True)
class Tiles:
    """What every family of kernels has. As it stands, it is the plain kernel's schedule."""

    rows: int  # a row is one query head of one token; a tile's rows share a KV head
    keys: int
    threads: int
    parts: int = 1  # groups of warps that share rows, and divide the value's channels
    width: int = 0  # the channels of one part
    stages: int = 0
    value_stages: int = 0
    query_stages: int = 1
    shared_bytes: int = 0
    # The planner's view of short items: templates/cuda/parts/shapes.j2 says what these are.
    short_rows: int = 64
    teams: int = 1
    short_waves: int = Limits.waves
    short_cost: float = 1.5
    team_keys: int = 0  # of one warp's tile of a short item; 0 if every item is tall
    box: int = 0  # the keys that the copy engine moves at once; 0 if it is not used

    def runs_on(self, architecture: str) -> bool:
        return True

    @property
    def align(self) -> int:
        """Copies step through a page from a tile's first key, which is a multiple of this."""
        return self.box or self.keys

    @property
    def can_gather(self) -> bool:
        """From runs of 32 keys, within which each warp's share of a tile must lie."""
        return self.keys in (32, 64, 128) and self.team_keys in (0, 32)

    @property
    def least_keys(self) -> int:
        return 128 if self.teams > 1 else 256

    def machine(self, variant: Variant, blocks: int) -> dict[str, int]:
        """What the work rules know. Short requests take the same tiles, and fill less of them."""
        return {
            "short_tokens": self.short_rows // variant.group,
            "tall_workers": blocks,
            "short_workers": blocks * self.teams,
            "TALL_ROWS": self.rows,
            "SHORT_ROWS": self.rows,
            "TALL_KEYS": self.keys,
            "TALL_WAVES": Limits.waves,
            "SHORT_WAVES": self.short_waves,
            "LEAST_KEYS": self.least_keys,
        }


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def suits_tensor_cores(variant: Variant) -> bool:
    """They take 16-bit heads that are whole accesses of 16 bytes."""
    return not (variant.dtype is DType.F32 or variant.head_dim % 8 or variant.value_dim % 8)


def bookkeeping_bytes(variant: Variant, tiles: Tiles) -> int:
    program = lower(variant)
    extremes = program.search and program.search.extremes
    intervals = program.walk.may_count + program.walk.must_count + program.has_gaps
    intervals += len(extremes.results) // 2 if extremes else 0
    runs = 16 * tiles.stages if program.runs else 0
    listed = tiles.stages * (4 * tiles.keys + 8) if variant.keys else 0
    # The plan's summary lies at the end, and is read 16 bytes at a time.
    return round_up(_BOOKKEEPING + _FOR_AN_INTERVAL * intervals + runs + listed, 16)


def buffer_bytes(variant: Variant, tiles: Tiles) -> int:
    key_row = 2 * round_up(variant.head_dim, PANEL)
    value_row = 0 if variant.latent else 2 * round_up(variant.value_dim, PANEL)
    key_rows = tiles.query_stages * tiles.rows + tiles.stages * tiles.keys
    return key_row * key_rows + value_row * tiles.value_stages * tiles.keys


def reads_tables_by_key(variant: Variant) -> bool:
    """Such loads take registers of their own, for every score that is in flight."""
    scope, staged = Scope(builtins(variant)), lower(variant).staged
    if staged and staged.reads_by_pair:
        return True
    # Other masks are read as bits, a few keys at a time.
    nodes = walk(variant.mask) if variant.keys else ()
    return any(isinstance(node, Read) and scope.moves(node) for node in nodes)
