"""The tiles of the backward pass. A kernel holds `rows` rows, and streams `keys` past them."""

from dataclasses import replace

from attnc.codegen.schedule import Piece, Tiling, next_power_of_two
from attnc.dsl.ir import DType, Variant
from attnc.targets.triton.schedule import CAPS, SHARED_BYTES, key_pieces, value_pieces

# The f32 sums that a thread can hold beside two tiles of scores.
_MOST_SUMS = 160


def _widths(variant: Variant) -> tuple[int, int]:
    def width(parts: tuple[Piece, ...]) -> int:
        return sum(piece.width for piece in parts)

    return width(key_pieces(variant)), width(value_pieces(variant))


def keys_apart(variant: Variant) -> bool:
    """Whether keys and values get a launch each. That costs an eighth product, and no spills."""
    return not (variant.latent or variant.keys) and sum(_widths(variant)) > 2 * _MOST_SUMS


def _tiling(variant: Variant, shared_bytes: int, sums: int, held: int, streamed: int) -> Tiling:
    """From the channels of a row's sums, of its operands, and of what is streamed past it."""
    is_hopper = shared_bytes >= SHARED_BYTES["sm_90"]
    rows, keys, stages = (64 if held <= 128 else 128), 64, 3
    # Before Hopper, the held operands lie in registers too.
    if sums + (0 if is_hopper else held // 2) > 256:
        keys = 32
    if sums > 2 * _MOST_SUMS:
        # Only a latent key's sums are as wide as its operands, and it is in all four products.
        rows, stages = (16 if sums == held else 32), 2
    if variant.keys:
        rows, keys, stages = min(max(next_power_of_two(variant.group), 16), 64, rows), 32, 1
    if variant.dtype is DType.F32:
        # With no matrix unit, a product is unrolled in full: small tiles keep the build short.
        rows, keys, stages = (*2 * [32 if held <= 128 else 16], 1)
    wanted = Tiling(rows, keys, warps=4, stages=stages, resident=1, waves=1, least_keys=0)
    for cap in (rows, keys, stages), *CAPS:
        rows, keys, stages = map(min, (wanted.rows, wanted.keys, wanted.stages), cap)
        buffers = stages if is_hopper and rows >= 64 else max(stages - 1, 1)
        if (rows * held + buffers * keys * streamed) * variant.dtype.bytes + 2048 <= shared_bytes:
            break
    warps = 8 if rows > 64 or max(rows, keys) * sums > 16384 else 4
    return replace(wanted, rows=rows, keys=keys, warps=warps, stages=stages)


def tilings(variant: Variant, shared_bytes: int) -> tuple[Tiling, ...]:
    """Of the pass along keys, and then of each launch along queries. They are not measured."""
    k, v = _widths(variant)
    cached = k if variant.latent else k + v
    passes = [(k, k + v, cached)]
    if variant.keys:
        passes *= 2
    elif keys_apart(variant):
        passes += [(k, cached, k + v), (v, k, k + v)]
    else:
        passes += [(cached, cached, k + v)]
    return tuple(_tiling(variant, shared_bytes, *each) for each in passes)
