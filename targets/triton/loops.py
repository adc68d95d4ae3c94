"""Which loops a variant's kernel has. The templates and the tile sizes both follow them."""

from dataclasses import dataclass, replace

from attnc.codegen.ir.values import Axis, Prim
from attnc.codegen.program import Program
from attnc.dsl.ir import DType


@dataclass(frozen=True)
class Loops:
    """On Hopper, in tiles of 64 rows or more. No other device has been timed with such loops."""

    walk: str  # the macro of parts/walks.j2 that loops over the keys, unless parts/found.j2 does
    steady: bool  # whether a run of whole tiles has a loop of its own, in parts/steady.j2
    staggered: bool  # whether that loop multiplies a tile ahead, as its program has a core alone
    halved: bool  # whether values are so wide that two warpgroups share a tile's rows
    shares: bool  # whether tall tiles may leave half of the device to short ones

    @property
    def elsewhere(self) -> "Loops":
        return replace(self, steady=False, staggered=False, halved=False)

    @property
    def differ(self) -> bool:
        return self != self.elsewhere


def _walk(program: Program) -> str:
    """One loop with a branch keeps its pipeline full. But Triton lays out a branch badly when it
    holds a tile-sized load or feeds one, so such masks get a loop for each kind of tile.
    """
    if program.variant.keys is not None:
        return "listed"
    if program.search or program.tile_test:
        return "found"
    masking = program.visible.values if program.visible else []
    looks_up = any(value.prim is Prim.LOAD and Axis.KEY in value.axes for value in masking)
    return "sorted" if looks_up or program.has_gaps else "straight"


def loops(program: Program) -> Loops:
    variant, walk = program.variant, _walk(program)
    is_plain = variant.kv_dtype is variant.dtype is not DType.F32 and not variant.is_indexer
    halved = is_plain and walk in ("straight", "listed") and variant.value_dim > 256
    # A bias by position would often overflow a steady run's weights.
    is_level = program.score is None or "k" not in program.score.names
    if walk == "listed":
        has_runs = halved and program.reach_is_seen
    else:
        has_runs = is_plain and walk == "straight" and program.walk.must_count > 0
    # Where a run begins depends on a tile's other rows, and that would change a row's bits.
    steady = has_runs and is_level and variant.dtype is DType.BF16 and not variant.batch_invariant
    return Loops(
        walk,
        steady=steady,
        staggered=steady and not variant.latent and 128 < variant.value_dim <= 256,
        halved=halved,
        shares=is_plain
        and is_level
        and walk == "straight"
        and not (variant.dense or variant.latent),
    )
