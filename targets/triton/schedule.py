"""Triton's tile sizes, from the variant's shape and the shared memory of a class of devices."""

from dataclasses import replace

from attnc.codegen.schedule import Piece, Schedule, Tiling, next_power_of_two, pieces
from attnc.dsl.ir import DType, Variant

# The shared memory that a program may use, on the devices that CI compiles for.
SHARED_BYTES = {
    "sm_90": 232448,
    "sm_100": 232448,
    "sm_80": 166912,
    "sm_89": 101376,
    "gfx942": 65536,
}


def value_pieces(variant: Variant) -> tuple[Piece, ...]:
    return pieces(0, variant.value_dim)


def key_pieces(variant: Variant) -> tuple[Piece, ...]:
    """A latent key begins with its value's pieces, so that one load serves both products."""
    if variant.latent:
        return value_pieces(variant) + pieces(variant.value_dim, variant.head_dim)
    return pieces(0, variant.head_dim)


def schedule(variant: Variant, shared_bytes: int) -> Schedule:
    value_width = sum(piece.width for piece in value_pieces(variant))
    short_rows = min(max(next_power_of_two(variant.group), 16), 64)
    short = Tiling(short_rows, 64, warps=4, stages=3, resident=4, waves=4, least_keys=256)
    tall = Tiling(128, 128, warps=8, stages=5, resident=1, waves=1, least_keys=512)
    if value_width > 128:
        tall = replace(tall, keys=64, stages=3)
    if value_width > 256:
        tall = replace(tall, rows=64)
        short = replace(short, warps=8, resident=1, waves=1)
    if variant.dtype is DType.F32:
        short = replace(short, rows=16, keys=32, stages=1)
        tall = replace(tall, rows=32, keys=32, stages=1, warps=4)
    return Schedule(short, None if variant.keys else tall)
