"""What the work rules know of a device and its kernels. A target gives each of these a value.

A request of up to `short_tokens` tokens is short: its work is bound by memory. Any other is tall,
and bound by the matrix units. A row is one query head of one token, and a tile's rows share a KV
head. An item is one split of one tile's keys, and a worker is whatever takes one item at a time.
"""

from attnc.codegen.work.terms import integer
from attnc.dsl.ir import INT_MAX

# Of a request's keys, and of a call's rows. It keeps the last tile's positions within 32 bits.
MOST = INT_MAX - 4095

_ROWS, _WORKERS, _WAVES = (1, 1024), (1, 2**15), (1, 16)

short_tokens = integer("short_tokens", (0, INT_MAX))
tall_workers, short_workers = integer("tall_workers", _WORKERS), integer("short_workers", _WORKERS)
TALL_ROWS, SHORT_ROWS = integer("TALL_ROWS", _ROWS), integer("SHORT_ROWS", _ROWS)
TILE_ROWS = integer("TILE_ROWS", _ROWS)  # whichever of the two an item has
TALL_KEYS = integer("TALL_KEYS", (16, 1024))  # of a tile
# Splitting makes at most this many items for each worker.
TALL_WAVES, SHORT_WAVES = integer("TALL_WAVES", _WAVES), integer("SHORT_WAVES", _WAVES)
LEAST_KEYS = integer("LEAST_KEYS", (1, INT_MAX))  # of a split of a short tile
