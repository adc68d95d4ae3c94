"""Schedules: how a kernel cuts its work. They change speed and rounding, never meaning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    """One kernel's tiles, and how its work is spread over the device."""

    rows: int  # a row is one query head of one token; a tile's rows share a KV head
    keys: int
    warps: int
    stages: int  # depth of the software pipeline that loads keys
    resident: int  # programs that one core holds at once
    waves: int  # splitting aims at this many times the programs that the device holds
    least_keys: int  # a split has at least this many
    registers: int | None = None  # a cap for each thread, which lets more programs be resident


@dataclass(frozen=True)
class Schedule:
    """Requests with few rows take the short tiles, so that a decode never pays for a tall one."""

    short: Tiling
    tall: Tiling | None  # None where every request takes the short tiles

    @property
    def tilings(self) -> tuple[Tiling, ...]:
        return (self.short,) if self.tall is None else (self.short, self.tall)


@dataclass(frozen=True)
class Piece:
    """A run of a head's channels, padded to a width that the matrix units take."""

    start: int
    used: int
    width: int


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def pieces(start: int, stop: int, least: int = 16) -> tuple[Piece, ...]:
    """Cover the channels with at most two powers of two: 96 as 64 + 32, not as 128."""
    size = stop - start
    whole = max(next_power_of_two(size), least)
    rest = max(next_power_of_two(size - whole // 2), least)
    if size <= 0:
        return ()
    if whole // 2 + rest >= whole:
        return (Piece(start, size, whole),)
    return Piece(start, whole // 2, whole // 2), Piece(start + whole // 2, size - whole // 2, rest)
