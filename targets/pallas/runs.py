"""The runs of keys that a kernel searches for, as a TPU's DMAs can serve them."""

from dataclasses import dataclass

from attnc.codegen.ir.statements import Function
from attnc.codegen.mask.summaries import LEAF_ENTRIES
from attnc.codegen.program import Program
from attnc.targets.pallas.packing import LANES, Packing


@dataclass(frozen=True)
class Gathering:
    """A step's buffer is filled with runs of `keys` keys. Each starts on a multiple of `grain`."""

    keys: int
    grain: int
    stride: int = 1
    first_key: Function | None = None  # None if a place is its key
    token: Function | None = None  # None if tiles take tokens as they come


def gather(program: Program, packed: Packing) -> Gathering | None:
    """None if a step takes one whole tile: nothing is searched for, or the order of sums counts."""
    variant, runs = program.variant, program.runs
    if not (program.search or program.tile_test) or variant.is_indexer or variant.batch_invariant:
        return None
    if runs is None:
        # A summary tells no finer than its leaves. Other tests cost too much to ask so often.
        keys = LEAF_ENTRIES if program.summaries else LANES
        return Gathering(keys, keys)
    if not packed.matrix:
        return Gathering(runs.keys, runs.grain, runs.stride, runs.first_key, runs.token)
    # A copy from a matrix takes consecutive slots. Rows a stride apart would only need more.
    return Gathering(
        runs.keys, packed.aligned_slots, token=runs.token if runs.stride == 1 else None
    )
