"""An indexer's tiles and slices. One scoring kernel serves every device from sm_80."""

from dataclasses import dataclass
from itertools import product
from math import ceil

from attnc.codegen.program import lower
from attnc.codegen.score.terms import hoist_reads
from attnc.dsl.ir import DType, Variant
from attnc.targets.cuda.tiles import LEAST_SHARED, PANEL, round_up

# What a thread can spare for its heads' queries, products and inputs.
_HEAD_REGISTERS = 176
_MOST_GROUPS = 8


@dataclass(frozen=True)
class IndexLimits:
    """What the templates and the launcher must agree on."""

    threads: int = 512  # of the kernels that do not score
    rows: int = 4  # tokens that share a tile of keys, a warp each
    blocks_a_core: int = 2
    # The device hands out items as blocks end, and eight for each block even that out.
    items_a_core: int = 16
    # Every item loads its queries and fills its pipeline afresh, so a few tokens get fewer.
    items_a_token: int = 8
    least_keys: int = 512  # of a split, which must repay loading its queries


@dataclass(frozen=True)
class IndexTiles:
    keys: int
    stages: int = 0  # none if only the plain kernel scores
    head_groups: int = 0  # of 8 heads. More heads take more passes over the keys
    shared_bytes: int = 0


def index_tiles(variant: Variant) -> IndexTiles:
    """Tensor cores take 16-bit queries, and plain or scaled keys in whole accesses of 16 bytes."""
    dim, plain = variant.head_dim, IndexTiles(keys=32)
    stored_row = dim * variant.kv_dtype.bytes
    if variant.dtype is DType.F32 or dim % 8 or stored_row % 16:
        return plain
    if variant.formats and not variant.scales_sums:
        return plain
    groups = ceil(variant.heads / 8)
    most = min(_HEAD_REGISTERS // _group_registers(variant), _MOST_GROUPS)
    head_groups = ceil(groups / ceil(groups / most))

    staged = round_up(stored_row, 128) + 4 * bool(variant.formats)
    converted = 0 if variant.kv_dtype is variant.dtype else 4 * round_up(dim, PANEL)
    for keys, stages in product((64, 32, 16), (4, 3, 2)):
        needed = keys * (stages * staged + converted) + 4 * stages
        if needed <= LEAST_SHARED:
            return IndexTiles(keys, stages, head_groups, needed)
    return plain


def _group_registers(variant: Variant) -> int:
    """Of 8 heads, a thread has a quarter of one's query, and the scores of two for two keys."""
    score, reads = hoist_reads(lower(variant).score)
    by_head = sum("h" in read.names for read in reads.values())
    # A table that is read by key has a value in flight for every score.
    by_key = bool(score and score.tables)
    return 2 * ceil(variant.head_dim / 16) + 4 + 2 * by_head + 4 * by_key


def items_wanted(tokens: int, cores: int) -> int:
    """What a slice's splitting aims at: whole waves of the blocks that the device holds."""
    wave = cores * IndexLimits.blocks_a_core
    return min(round_up(tokens * IndexLimits.items_a_token, wave), cores * IndexLimits.items_a_core)
