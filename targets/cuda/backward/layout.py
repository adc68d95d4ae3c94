"""A backward call's arguments, workspace and launches, for the hosts in C++ and in Python."""

from dataclasses import dataclass
from enum import IntEnum

from attnc.codegen import abi
from attnc.codegen.backward import Backward, most_entries
from attnc.dsl.ir import Input, Type
from attnc.targets.cuda import records
from attnc.targets.cuda.backward.schedule import factors
from attnc.targets.cuda.tiles import PANEL, Limits

# Of each region of the workspace.
ALIGNMENT = 256
_FIXED = "unsigned long long"
# templates/cuda/backward/sums.j2 says what bins are. Those of one input take at most 16 MiB.
BINS, _MOST_BINNED = 32, 1 << 16


class Pass(IntEnum):
    SUMMING = 0
    MEASURING = 1
    ADDING = 2


@dataclass(frozen=True)
class Region:
    name: str
    type: str
    factors: tuple[int | str, ...]  # of its length: numbers, and counts that a host has by name
    note: str
    is_cleared: bool = True

    @property
    def element_bytes(self) -> int:
        return 8 if self.type in (_FIXED, "i64") else 4


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: str  # "rows", "cores" or "spread"
    stage: Pass = Pass.ADDING
    only_fixed: bool = False  # whether only calls that sum in fixed point make it


def prefix(backward: Backward) -> str:
    return f"{records.prefix(backward.forward.variant)}_backward"


def operation(backward: Backward) -> abi.Operation:
    gradients = (
        abi.Tensor(f"grad_{x.name}", Type.F32, "contiguous", x.dims, optional=True, written=True)
        for x in backward.inputs
    )
    fixed = abi.Count("deterministic", Type.I32, "Whether to give the same bits each time")
    common = abi.backward_operation(backward.forward.variant)
    return abi.Operation(common.name, (*common, *gradients, fixed))


def record(backward: Backward) -> records.Record:
    return records.with_workspace(f"{prefix(backward)}_args", operation(backward), ALIGNMENT)


def block_rows(is_tiled: bool) -> int:
    """Of a kernel whose blocks are "rows". Beside tiles, a block's rows are of one head."""
    return Limits.threads // (4 if is_tiled else 32)


def binned(backward: Backward) -> list[Input]:
    """The inputs whose gradients are summed in fixed point with no pass that measures them."""
    return [x for x in backward.inputs if most_entries(x) <= _MOST_BINNED]


def regions(backward: Backward, is_tiled: bool) -> list[Region]:
    """Those that are cleared come first. For the plain kernel, a key is a tile."""
    variant, tiles = backward.forward.variant, ("lanes", "key_tiles")
    found = [Region("state", "u32", (8,), "counters and flags")]
    for x in backward.inputs:
        entries = "deterministic", f"entries_{x.name}", BINS if x in binned(backward) else 1
        found += [Region(f"fixed_{x.name}", _FIXED, entries, "its gradient, in fixed point")]
    if not is_tiled:
        dims = variant.head_dim, variant.value_dim
        for name, dim in zip(records.caches(variant), dims, strict=False):
            found += [Region(f"{name}_floats", "float", (*tiles, dim), "a gradient's sums")]
            found += [Region(f"{name}_fixed", _FIXED, (*tiles, dim, "deterministic"), "likewise")]
        return found
    rows, sums = ("tokens", variant.heads), 2 * PANEL * -(-variant.head_dim // PANEL)
    found += [Region("progress", "i64", (*tiles, variant.group, "deterministic"), "of each job")]
    if not variant.dense:
        note = "of each tile: its first request, counted from the end, and its last plus one"
        found += [Region("owners", "u32", ("key_tiles", 2), note)]
    if variant.group > 1:
        found += [Region("handed_counts", "i64", tiles, "of each tile: the splits that are in")]
        found += [Region("handed", "float", (*tiles, "handed"), "their sums", False)]
    return [
        *found,
        Region("bases", "float", rows, "each row's lse, by head", False),
        Region("deltas", "float", rows, "what each of a row's weights loses", False),
        Region("totals", _FIXED, rows, "of a coarse row's weights", False),
        Region("q_sums", "float", ("token_pairs", variant.heads, sums), "the gradient of q", False),
    ]


def launches(backward: Backward, is_tiled: bool) -> list[Launch]:
    if not is_tiled:
        rows = Launch("rows", "rows", Pass.MEASURING, True), Launch("rows", "rows")
        return [Launch("prepare", "cores"), *rows, Launch("total", "spread")]
    found = [Launch("prepare", "rows", Pass.SUMMING), Launch("tiles", "cores", Pass.SUMMING)]
    measured = set(backward.inputs).difference(binned(backward))
    if any(use.input in measured for use, _ in factors(backward)):
        found += [Launch("tiles", "cores", Pass.MEASURING, True)]
    if backward.sink and any(use.input in measured for use in backward.sink.uses):
        found += [Launch("finish", "rows", Pass.MEASURING, True)]
    found += [Launch("tiles", "cores"), Launch("finish", "rows")]
    return found + [Launch("total", "spread", only_fixed=True)] * bool(backward.inputs)
