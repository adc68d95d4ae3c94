"""Masks of digits, such as `k % 48`, whose visible keys lie in short runs, or a stride apart.

A tile of keys is then gathered from runs, and a tile of rows may be a box: the request's tokens
are taken in bands of `height` lines of `period`, and each band column by column.
"""

from dataclasses import dataclass

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import POSITION
from attnc.codegen.ir.integers import floor_div, floor_mod
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Axis
from attnc.dsl.ir import INT_MAX

# A run has this many keys. One of consecutive keys starts on a multiple of GRAIN.
RUN, GRAIN = 32, 8
# Keeps the last run's positions within 32 bits.
MOST_STRIDE = 128


@dataclass(frozen=True)
class Runs:
    """Keys are taken in bands too, of RUN lines of `stride`, so that a run is one column."""

    stride: int = 1
    period: int = 1
    height: int = 1

    keys = RUN

    @property
    def grain(self) -> int:
        """The search judges so many keys as one, and a run starts on a multiple of it."""
        return GRAIN if self.stride == 1 else RUN

    @property
    def band(self) -> int:
        """Between multiples of this, places and keys are the same set."""
        return GRAIN if self.stride == 1 else RUN * self.stride

    @property
    def first_key(self) -> Function | None:
        """None if a place is its key."""
        if self.stride == 1:
            return None
        place = b.param("place", POSITION, Axis.KEY)
        column = floor_mod(floor_div(place, RUN), self.stride)
        k = b.add(b.sub(place, floor_mod(place, self.band), POSITION), column, POSITION)
        return function("first_key", "Of the run at a place in the order of keys.", k_first=k)

    @property
    def token(self) -> Function | None:
        """None if a place is its token. The last band is lower, and a part of a line is left."""
        if self.height == 1:
            return None
        place, count = b.param("place", POSITION, Axis.ROW), b.param("count", (1, INT_MAX))
        within = floor_mod(place, self.period * self.height)
        start = b.sub(place, within, POSITION)
        lines = floor_div(b.maximum(b.sub(count, start), 0), self.period)
        height = b.maximum(b.minimum(lines, self.height), 1)
        moved = b.add(b.mul(floor_mod(within, height), self.period), floor_div(within, height))
        is_boxed = b.lt(within, b.mul(height, self.period))
        token = b.select(is_boxed, b.add(start, moved, POSITION), place)
        summary = "The token at a place in the order that tiles take a request's `count` tokens."
        return function("token_at", summary, token=token)
