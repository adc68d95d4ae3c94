"""Triton's tile sizes, from the variant's shape and the shared memory of a class of devices.

They are what a device tries first. The generated module asks the compiler what they need, and goes
on down CAPS until they fit.
"""

from dataclasses import replace

from attnc.codegen.ir.expressions import Scope, builtins
from attnc.codegen.program import lower
from attnc.codegen.schedule import Piece, Schedule, Tiling, next_power_of_two, pieces
from attnc.dsl.ir import DType, Read, Variant, walk
from attnc.targets.base import require_known
from attnc.targets.triton.formats import cut
from attnc.targets.triton.loops import loops

# The shared memory that a program may use, most first. Each names a class, in tuning files.
SHARED_BYTES = {
    "sm_90": 232448,
    "sm_100": 232448,
    "sm_80": 166912,
    "sm_89": 101376,
    "gfx942": 65536,
}
# All that can be built for by name.
DEVICES = SHARED_BYTES | {"sm_86": 101376, "sm_120": 101376, "gfx950": 163840}
HOPPER = "sm_90"
_HOPPER_BYTES = SHARED_BYTES[HOPPER]
# Ever lower caps on a tile's rows, keys and stages. What costs least speed goes first.
CAPS = ((128, 64, 2), (128, 32, 2), (64, 32, 2), (32, 32, 2), (32, 16, 2), (16, 16, 2), (16, 16, 1))


def shared_bytes_of(architecture: str) -> int:
    require_known("triton", architecture, DEVICES)
    return DEVICES[architecture]


def class_of(architecture: str) -> str:
    """The class whose tiles it takes."""
    available = shared_bytes_of(architecture)
    if architecture in SHARED_BYTES:
        return architecture
    return next(name for name, size in SHARED_BYTES.items() if size <= available)


def _pieces(variant: Variant, cache: str, start: int, stop: int) -> tuple[Piece, ...]:
    formats = lower(variant).formats
    return cut(formats[cache].reader, start, stop) if formats else pieces(start, stop)


def value_pieces(variant: Variant) -> tuple[Piece, ...]:
    return _pieces(variant, "v", 0, variant.value_dim)


def key_pieces(variant: Variant) -> tuple[Piece, ...]:
    """A latent key begins with its value's pieces, so that one load serves both products."""
    if variant.latent:
        return value_pieces(variant) + _pieces(variant, "k", variant.value_dim, variant.head_dim)
    return _pieces(variant, "k", 0, variant.head_dim)


def hopper_pieces(variant: Variant, whole: tuple[Piece, ...]) -> tuple[Piece, ...]:
    """For a narrower piece, a thread holds the addresses of fewer rows."""
    if not loops(lower(variant)).halved:
        return whole
    return tuple(
        Piece(piece.start + at, min(piece.used - at, 128), min(piece.width, 128))
        for piece in whole
        for at in range(0, piece.used, 128)
    )


def _width(parts: tuple[Piece, ...]) -> int:
    return sum(piece.width for piece in parts)


def _look_ups(variant: Variant) -> list[bool]:
    """For each read of a table by key, whether it also differs by row."""
    scope = Scope(builtins(variant))
    reads = (expr for expr in walk(variant.mask, variant.score) if isinstance(expr, Read))
    return [scope.reads_row(read) for read in reads if scope.moves(read)]


def shared_needed(variant: Variant, tiling: Tiling, available: int) -> int:
    """An estimate, which needs no compiler and spares it the tiles that have no chance."""
    key_width, value_width = _width(key_pieces(variant)), _width(value_pieces(variant))
    loaded = tiling.keys * (key_width + (0 if variant.latent else value_width))
    operand = variant.dtype.bytes
    # Hopper's products read shared memory while the next tile arrives, so they hold one more.
    asynchronous = available >= _HOPPER_BYTES and tiling.rows >= 64 and operand == 2
    buffers = tiling.stages if asynchronous else max(tiling.stages - 1, 1)
    # Blackwell, with as much shared memory, copies a tile that is all of both key and value.
    if asynchronous and variant.latent and key_width == value_width and not variant.is_indexer:
        buffers += 1
    converted = loaded * operand if variant.kv_dtype is not variant.dtype else 0
    if variant.formats:
        # Beyond a byte a channel, which is counted below.
        stored = sum(map(variant.row_bytes, variant.formats)) * tiling.keys
        converted += buffers * max(stored - loaded * variant.kv_dtype.bytes, 0)
    queries = tiling.rows * key_width * operand
    # Warps that share rows pass their probabilities through shared memory.
    shares_rows = tiling.rows < 16 * tiling.warps or operand == 4
    weights = tiling.rows * tiling.keys * operand if shares_rows else 0
    loop = queries + buffers * loaded * variant.kv_dtype.bytes + converted + weights
    # A table that the loop reads is pipelined too, and changes layout on its way to the scores.
    tables = sum(tiling.keys * (tiling.rows if by_row else 1) * 4 for by_row in _look_ups(variant))
    return loop + tables * tiling.stages + 2048


def _fitted(variant: Variant, wanted: Tiling, available: int) -> Tiling:
    size = wanted.rows, wanted.keys, wanted.stages
    for cap in size, *CAPS:
        rows, keys, stages = map(min, size, cap)
        # Over 64 rows, each warp takes 16. Under that, only a wide head's sums need eight warps.
        sums = rows * _width(value_pieces(variant))
        warps = min(wanted.warps, 8 if rows > 64 or sums >= 8192 else 4)
        tiling = replace(wanted, rows=rows, keys=keys, warps=warps, stages=stages)
        if shared_needed(variant, tiling, available) <= available:
            break
    return with_residents(variant, tiling, available)


def with_residents(variant: Variant, tiling: Tiling, available: int) -> Tiling:
    """With no more programs on a core than its shared memory holds."""
    room = max(available // shared_needed(variant, tiling, available), 1)
    # Capping registers only pays if shared memory leaves room for the programs that it lets in.
    registers = tiling.registers if room >= tiling.resident else None
    return replace(tiling, resident=min(tiling.resident, room), registers=registers)


def _indexer_schedule(variant: Variant, shared_bytes: int) -> Schedule:
    """One tiling serves all requests: a decode waits for memory, and not for its spare rows.

    Two programs fit a core, so that one multiplies while the other sums its heads.
    """
    wanted = Tiling(128, 64, warps=4, stages=3, resident=2, waves=1, least_keys=512)
    if variant.dtype is DType.F32:
        wanted = replace(wanted, rows=16, keys=32, warps=4, stages=1)
    return Schedule(_fitted(variant, wanted, shared_bytes), None)


def _deepened(variant: Variant, short: Tiling, tall: Tiling) -> tuple[Tiling, Tiling]:
    """Triton asks for a tile at the end of a turn, so with two stages Hopper waits for each one.

    Narrow tiles leave room for more stages. They pay where a turn has little else to do.
    """
    own, width = loops(lower(variant)), _width(value_pieces(variant))
    if own.halved:
        deep = replace(short, keys=32, stages=4) if short.rows >= 64 else short
        return deep, replace(tall, keys=32, stages=4)
    if not own.steady:
        return short, tall
    if width <= 64:
        return short, replace(tall, rows=128, keys=32, stages=4, resident=3, registers=168)
    # As many stages as leave room for the programs that the registers do.
    room = _HOPPER_BYTES // (tall.resident if tall.registers else 1)
    deeper = (replace(tall, keys=32, stages=stages) for stages in (5, 4, 3))
    return short, next(
        (x for x in deeper if shared_needed(variant, x, _HOPPER_BYTES) <= room), tall
    )


def schedule(variant: Variant, device_class: str) -> Schedule:
    """The starting points were measured on an H100.

    Triton does not overlap a warp's softmax with its products, so tall tiles are sized for two
    programs or more on a core: one multiplies while another exponentiates.
    """
    shared_bytes = SHARED_BYTES[device_class]
    if variant.is_indexer:
        return _indexer_schedule(variant, shared_bytes)
    program = lower(variant)
    # Such a loop needs few registers beyond its tiles.
    lean = variant.kv_dtype is variant.dtype and not (
        _look_ups(variant) or program.has_gaps or program.search or program.tile_test
    )
    width = _width(value_pieces(variant))
    rows = min(max(next_power_of_two(variant.group), 16), 64)
    warps = 2 if lean and rows == 16 and width <= 128 else 4
    short = Tiling(rows, 64, warps, stages=2, resident=2, waves=4, least_keys=128)
    tall = Tiling(64, 64, warps=4, stages=3, resident=2, waves=1, least_keys=512)
    if width <= 64:
        short = replace(short, resident=4, waves=3)
        if lean:
            tall = replace(tall, stages=2, resident=4, registers=128)
    elif width <= 128:
        if lean:
            tall = replace(tall, rows=128, warps=8, stages=2, registers=128)
    elif width <= 256:
        tall = replace(tall, rows=128, warps=8, stages=2)
    else:
        short = replace(short, warps=8, stages=3, waves=1 if variant.keys else 2)
        tall = replace(tall, warps=8, stages=2)
    if device_class == HOPPER:
        short, tall = _deepened(variant, short, tall)
    if variant.formats and width > 128:
        # A tile passes through registers in f32, to be scaled.
        short, tall = replace(short, keys=32), replace(tall, keys=32)
    if variant.dtype is DType.F32:
        # With no matrix unit, a product is unrolled in full: small tiles keep the build short.
        small = {"keys": 32 if width <= 128 else 16, "stages": 1, "warps": 4 if width <= 256 else 8}
        short = replace(short, rows=16, **small)
        tall = replace(tall, rows=small["keys"], registers=None, **small)
    tilings = [_fitted(variant, tiling, shared_bytes) for tiling in (short, tall)]
    return Schedule(tilings[0], None if variant.keys else tilings[1])
