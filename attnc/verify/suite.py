"""Chooses a variant's cases: lengths on both sides of everything that can have an edge."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from attnc.dsl.errors import InputError
from attnc.dsl.ir import Variant
from attnc.targets.base import TileShape
from attnc.verify.analysis import constants, is_searched, periods
from attnc.verify.case import Case, Request
from attnc.verify.inputs import LARGEST_TABLE, cuts, free_picks


@dataclass(frozen=True)
class Budget:
    """The limits of one case. A case always gets its first two requests, whatever they cost."""

    # Key tiles, summed over row tiles and KV heads.
    tiles: int
    # Elements of the key cache, and of the queries, which count double: results are float64.
    elements: int
    # The largest constant of a spec that is reached.
    longest: int
    # Whether to keep to short contexts and few requests.
    small: bool
    # Of the large cases: requests, keys of a request, MiB ahead of a cache, entries of an input.
    requests: int = 520
    farthest: int = (1 << 20) + 70
    gap: int = 4096
    entries: int = 1 << 22
    # Whether the target copies its arguments, and compiles for each shape.
    compiles_shapes: bool = False


# An interpreter takes some 10 ms a tile. On a device the limit is the float64 reference's memory.
CPU = Budget(tiles=52, elements=1 << 24, longest=1 << 15, small=True)
DEVICE = Budget(
    tiles=40_000, elements=1 << 26, longest=1 << 17, small=False, requests=4200, gap=256
)
# A TPU's scalar memory must hold the block table, and its vector memory the inputs.
JAX = replace(CPU, requests=260, farthest=33_000, gap=1, entries=1 << 18, compiles_shapes=True)

# Stands in for the tiles of a target that has none.
ANY_TILE = TileShape(rows=64, keys=64)

# Past two ranges of 1,024 keys, and so past two trees of a table's summary.
_FAR_KEYS = 2300

Lengths = list[tuple[int, int]]


def make_cases(
    variant: Variant, tiles: Sequence[TileShape], budget: Budget, seed: int, drop_heads: bool
) -> list[Case]:
    """Each set of options may be another build on a device, so a case combines several."""
    suite = _Suite(variant, largest(tiles), budget, drop_heads, random.Random(seed))
    page, keys, rows = variant.page, suite.tile.keys, suite.tokens_of(suite.tile)
    reached = [c for c in constants(variant) if c <= budget.longest]
    room = budget.elements // (8 * variant.kv_heads * variant.head_dim * keys)
    context = keys * (5 if budget.small else min(max(room, 5), 40)) + 7

    # Positions c - 2 to c + 1 lie on both sides of a constant however it is compared.
    across = [(4, c + 2) for c in reached]
    beyond = [(1, c + keys + page + 3) for c in reached]
    around = [(1, c + step) for step in (1, 0, -1, 2) for c in reached]
    longer = [(rows + 3, c + rows // 2 + 1) for c in reached] + [(2, 2 * c + 1) for c in reached]
    longer += [(3, sum(reached[:2]) + 2), *((c + 5, c + 5) for c in reached)]
    sizes = sorted({page, *(tile.keys for tile in tiles)} - {1}, reverse=True)
    decodes = [(1, n + step) for step in (1, 0, -1) for n in sizes if n <= budget.longest]
    empty = [(0, page + 1), (1, 0), (0, 0), (4, 2), (1, 1)]
    mixed = [(3, keys + 1), (1, 2 * keys + 3), (rows + 1, rows + 1), (rows + 2, 2 * keys + rows)]
    row_edges = sorted({suite.tokens_of(tile) for tile in tiles}, reverse=True)
    prefills = [(n + step, n + keys + 5) for step in (0, -1, 1) for n in row_edges]
    prefills += [(n * keys + 3, n * keys + 3) for n in (1, 2)]
    prefills += [(3 * rows + 1, context), (rows + 9, 5)]
    some = [suite.any_request(rows, context) for _ in range(4 if budget.small else 24)]
    near = [length for length in across + beyond if length[1] <= context]
    probed = [*across, (2, context), mixed[0], *around, *mixed]
    decoding = [*decodes[:2], (1, 0), (0, 3), *decodes, *near]
    ranged = [(3, 2 * keys + 1), mixed[1], *near, (1, 2), *mixed]

    case = suite.case
    if variant.top is not None:
        top = min(variant.top, budget.longest)
        # Rows that see fewer keys than they may pick, as many, and more.
        full = [(4, top + 2), (1, 2 * top + keys + 3), (rows + 1, top + rows // 2)]
        return [
            case([*mixed[:2], *empty, *mixed[2:], *some[:2]], padding=2),
            case([*full[:2], *across, *around], at_least=2 + len(across), data="edges"),
            case([full[1], *beyond[:1], full[0], *decoding], most_rows=1, padding=3, data="sharp"),
            case([full[2], prefills[0], *longer, *prefills], layout="strided", scales="scalar"),
            case([full[0], mixed[1], (0, 5), *near, *some], layout="unaligned", scales="heads"),
            *suite.searches(),
        ]
    # Requests whose heads have tiles of their own, beside those whose heads share them.
    apart = [
        [(n + 3, n + keys + 5), mixed[0], (n - 1, n + 5), (n, n), (2 * n + 1, 2 * n + context)]
        for n in sorted({tile.one_head_from for tile in tiles} - {0})
    ]
    return [
        case([*mixed[:2], *empty, *mixed[2:], *some[:2]], padding=2),
        # Every constant gets its request, whatever the budget.
        case(probed, at_least=len(across), data="edges"),
        case([*beyond, prefills[0], *longer, *prefills, *around], data="edges", max_q_len=True),
        case(decoding, most_rows=1, padding=3, plan=True, max_q_len=True),
        # Sharp logits or a key range could hide a sink that each split counts.
        case([(1, context), (3, keys + 1), (1, 0), *across, *some], splits=3),
        case(ranged, data="sharp", splits=7, key_range=True, plan=True),
        case([*mixed[:2], *some, *across], data="edges", key_range=True, scales="scalar"),
        case([prefills[0], mixed[1], *empty, *near, *prefills[1:]], splits=1, layout="strided"),
        case([*mixed[:2], (0, 5), *near, *some], layout="unaligned", scales="heads", padding=1),
        case([*mixed[:3], (1, 0), *near, *some], unpaged=True, layout="strided", scales="heads"),
        *(case(lengths, data="edges") for lengths in apart),
        *suite.searches(splits=3),
        *suite.prefixes(),
    ]


def dense_cases(
    variant: Variant, tiles: Sequence[TileShape], budget: Budget, drop_heads: bool
) -> list[Case]:
    """Only the addressing differs from the packed call's. Both cases take the same build."""
    if variant.is_indexer:
        return []
    tile = largest(tiles)
    rows = 2 if budget.small and variant.keys is not None else tile.rows // variant.group + 3
    wanted = (rows, tile.keys + rows + 5, "strided"), (1, 3 * tile.keys + 7, "dense")
    options: dict[str, Any] = {"dense": True, "kv_heads": 2 * (drop_heads and variant.kv_heads > 2)}
    cases = (Case((Request(n, keys),) * 2, layout=layout, **options) for n, keys, layout in wanted)
    return [next(cuts(variant, case, LARGEST_TABLE)) for case in cases]


def gradient_cases(
    variant: Variant, tiles: Sequence[TileShape], budget: Budget, seed: int, drop_heads: bool
) -> list[Case]:
    """The packed call and the dense one are a build each, so an interpreter gets only one case."""
    if variant.is_indexer:
        return []
    dense = replace(dense_cases(variant, tiles, budget, drop_heads)[0], gradients=True)
    if not variant.has_plain_cache:
        return [dense]
    # A backward pass takes up to three times the forward pass's tiles.
    less = replace(budget, tiles=budget.tiles // 3)
    suite = _Suite(variant, largest(tiles), less, drop_heads, random.Random(seed))
    keys, rows = suite.tile.keys, suite.tokens_of(suite.tile)
    across = [(rows + 3, c + rows // 2 + 1) for c in constants(variant) if c <= budget.longest]
    ragged = [(rows + 1, keys + rows + 3), (4, 2), (0, 5), (1, 0), *across]
    first = suite.case(ragged, at_least=4, gradients=True, padding=2, layout="strided")
    if budget.small:
        return [first]
    longer = [(5 * keys + 3, 5 * keys + 3), *(suite.any_request(rows, 9 * keys) for _ in range(8))]
    options: dict[str, Any] = {"data": "sharp", "scales": "heads", "layout": "unaligned"}
    second = suite.case(longer + across, gradients=True, key_range=True, **options)
    searches = (replace(case, data="random", gradients=True) for case in suite.searches())
    return [first, second, *searches, dense]


def require_meaningful(variant: Variant, case: Case | str) -> None:
    if variant.is_indexer and isinstance(case, Case):
        for name in case.options().keys() - {
            "data",
            "layout",
            "scales",
            "tables",
            "padding",
            "pages",
            "gap",
        }:
            raise InputError(f"`case`: expected options that an indexer has, got {name!r}")
    if isinstance(case, Case) and case.dense:
        for name in case.options().keys() - {"dense", "data", "layout", "kv_heads", "gradients"}:
            raise InputError(f"`case`: expected options that a dense call has, got {name!r}")
        if len(set(case.requests)) > 1 or not case.tokens:
            raise InputError(f"`case`: expected like requests with rows, as in 4:9x2, got {case}")
    elif isinstance(case, Case) and case.gradients:
        for name in case.options().keys() & {
            "splits",
            "plan",
            "max_q_len",
            "pages",
            "prefix",
            "gap",
        }:
            raise InputError(f"`case`: expected options that a backward pass has, got {name!r}")
        if not variant.has_plain_cache:
            raise InputError("`case`: a fused or quantised cache has no gradients; add `/dense`")


def limits(variant: Variant, cases: Sequence[Case], budget: Budget) -> list[str]:
    """What the cases leave out, in words."""
    notes = []
    if budget.small:
        notes.append(
            "on the CPU a case is large in one way at most: "
            f"up to {max(len(case.requests) for case in cases)} requests, "
            f"{max(case.tokens for case in cases)} tokens "
            f"and {max(case.longest for case in cases)} keys"
        )
    probed = min(budget.longest, max(case.longest for case in cases if case.data == "edges"))
    if missed := [c for c in constants(variant) if c > probed]:
        notes.append(f"no case reaches {', '.join(map(str, missed))} keys")
    return notes


@dataclass
class _Suite:
    variant: Variant
    tile: TileShape
    budget: Budget
    drop_heads: bool
    rng: random.Random

    def tokens_of(self, tile: TileShape) -> int:
        return max(1, tile.rows // self.variant.group)

    def any_request(self, rows: int, context: int) -> tuple[int, int]:
        q_len = self.rng.choice((1, 1, 2, 5, self.rng.randint(1, 2 * rows)))
        return q_len, q_len + self.rng.randrange(context)

    def searches(self, **far: Any) -> list[Case]:
        """Keys far enough apart that a search passes wide ranges, and tokens enough for a tile of
        rows to be a box: some lines of the mask's shortest period, and a part of one.
        """
        if not is_searched(self.variant):
            return []
        small, rows = self.budget.small, self.tokens_of(self.tile)
        period = next(iter(periods(self.variant)), 1)
        requests = (
            [(3, _FAR_KEYS), (1, 70)] if small else [(rows + 1, 5 * _FAR_KEYS), (1, _FAR_KEYS)]
        )
        lengths = [
            lines * period + period // 2 + 1 for lines in (1100, 261, 131, 67, 35, 19, 11, 3)
        ]
        # Most of such a request's tiles are skipped.
        cost = (tiles_of(self.variant, self.tile, Request(n, n), 0) // 2 for n in lengths)
        fitting = [n for n, tiles in zip(lengths, cost, strict=True) if tiles <= self.budget.tiles]
        tokens = next(iter(fitting), rows + 1)
        return [
            self.case(requests, data="edges", tables="sorted", **far),
            self.case([(tokens, tokens + 7), (2, 1100)], data="edges", tables="runs"),
        ]

    def prefixes(self) -> list[Case]:
        """Only a batch that is too large for an interpreter is worth sharing on a device."""
        variant = self.variant
        if self.budget.small or variant.keys is not None:
            return []
        keys = min(self.budget.elements // (8 * variant.kv_heads * variant.head_dim), 16384)
        requests = tuple(Request((1, 1, 2, 5)[r % 4], keys + 5 + 9 * r) for r in range(24))
        return [next(cuts(variant, Case(requests, prefix=keys, plan=True), LARGEST_TABLE))]

    def case(
        self, wanted: Lengths, *, most_rows: int = 0, at_least: int = 2, **options: Any
    ) -> Case:
        """The requests that fit the budget, in order of their importance, then shuffled."""
        requests = [Request(min(n, most_rows or n), kv_len) for n, kv_len in wanted]
        if self.budget.small and self.variant.keys is not None:
            # Each token walks its own list, so tokens are dear and rows share nothing.
            requests = [Request(min(n, 1 if i else 2), kv) for i, (n, kv) in enumerate(requests)]
        requests = list(dict.fromkeys(requests))
        cost = partial(tiles_of, self.variant, self.tile)
        heads = self.variant.kv_heads
        if self.drop_heads:
            # Two heads show a wrong head stride; the long cases are about lengths.
            cheap = options.get("data") != "edges" and cost(requests[0], 1) <= 8
            heads = min(heads, 2 if cheap else 1)
        chosen: list[Request] = []
        tiles = elements = 0
        for request in requests:
            vectors = request.kv_len + 2 * request.q_len * self.variant.group
            more_tiles = tiles + heads * cost(request, options.get("splits", 1))
            more_elements = elements + heads * vectors * self.variant.head_dim
            fits = more_tiles <= self.budget.tiles and more_elements <= self.budget.elements
            if fits or len(chosen) < max(at_least, 2):
                chosen.append(request)
                tiles, elements = more_tiles, more_elements
        self.rng.shuffle(chosen)
        kv_heads = 0 if heads == self.variant.kv_heads else heads
        case = Case(tuple(chosen), kv_heads=kv_heads, **options)
        return next(cuts(self.variant, case, LARGEST_TABLE))


def largest(tiles: Sequence[TileShape]) -> TileShape:
    tiles = tiles or (ANY_TILE,)
    return TileShape(max(tile.rows for tile in tiles), max(tile.keys for tile in tiles))


def tiles_of(variant: Variant, tile: TileShape, request: Request, splits: int) -> int:
    """An estimate for one KV head. Starting a program, or merging a row, counts as a tile."""
    group, keys = variant.group, request.kv_len
    programs = -(-request.q_len * group // tile.rows)
    if variant.keys is not None:
        count = variant.keys.dims[-1]
        keys = count * variant.key_block if isinstance(count, int) else free_picks(keys)
        programs = request.q_len * -(-group // tile.rows)
    merges = request.q_len * group if splits > 1 else 0
    return programs * (splits + -(-keys // tile.keys)) + merges
