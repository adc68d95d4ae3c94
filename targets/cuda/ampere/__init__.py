"""The kernel for any device from sm_80, on `mma.sync` and `cp.async`."""

from dataclasses import dataclass, replace
from itertools import product

from attnc.codegen.program import lower
from attnc.dsl.ir import Variant
from attnc.targets.cuda.tiles import (
    LEAST_SHARED,
    PANEL,
    Tiles,
    bookkeeping_bytes,
    buffer_bytes,
    reads_tables_by_key,
    round_up,
    suits_tensor_cores,
)


@dataclass(frozen=True)
class AmpereTiles(Tiles):
    resident: int = 2  # blocks that a core should have registers for


def tiles(variant: Variant) -> AmpereTiles | None:
    """None if the variant does not fit this family."""
    if not suits_tensor_cores(variant):
        return None
    # Best first. Four warps take 32 rows each, or 16, or share rows and divide the channels.
    for rows, keys in product((128, 64, 32, 16), (64, 48, 32, 16)):
        if keys == 48 and lower(variant).runs:
            continue
        parts = max(64 // rows, 1)
        width = round_up(-(-variant.value_dim // parts), 32 if parts == 1 else PANEL)
        fragments = max(rows // 64, 1)
        # A thread's sums and scores, and a table's values beside those.
        registers = fragments * (width + keys * (1 + 2 * reads_tables_by_key(variant))) // 2
        if fragments * width <= 256 and registers <= 176 and (keys > 16 or fragments == 1):
            stages = 3 if max(variant.head_dim, variant.value_dim) <= 64 else 2
            found = AmpereTiles(rows, keys, 128, parts, width, stages, value_stages=stages)
            needed = buffer_bytes(variant, found) + bookkeeping_bytes(variant, found)
            if needed <= LEAST_SHARED:
                return replace(found, shared_bytes=needed)
    return None
