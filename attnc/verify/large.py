"""Cases that are large along one axis each, and small along the others, so that they stay cheap.

Each size lies just past a power of two, where a block, a loop or an int's width would end.
"""

from collections.abc import Sequence
from typing import Any

from attnc.dsl.ir import Variant
from attnc.targets.base import TileShape
from attnc.verify.case import Case, Request
from attnc.verify.inputs import are_long_enough, cuts
from attnc.verify.suite import ANY_TILE, Budget, Lengths, largest, tiles_of

# Long requests share a cache of about this many slots, so that their length costs no memory.
_SHARED_SLOTS = 3000


def large_cases(
    variant: Variant, tiles: Sequence[TileShape], budget: Budget, drop_heads: bool
) -> list[Case]:
    tiles, tile = tiles or (ANY_TILE,), largest(tiles)
    keys, group, is_dense = tile.keys, variant.group, variant.keys is None
    heads = 1 if drop_heads else variant.kv_heads
    # The fewest tokens that take a tall tile. With listed keys there is none, and tokens are dear.
    tall = max(min(each.rows for each in tiles) // group, 1) + 1 if is_dense else 1

    def afford(request: tuple[int, int], least: int, most: int, heads: int = heads) -> int:
        """How many times a request's tiles fit. The last step past a power of two costs extra."""
        cost = heads * tiles_of(variant, tile, Request(*request), splits=0)
        return max(least, min(budget.tiles * 27 // 20 // cost, most))

    def case(lengths: Lengths, kv_heads: int = int(drop_heads), **options: Any) -> Case:
        made = Case(tuple(Request(*each) for each in lengths), kv_heads=kv_heads, **options)
        fitting = list(cuts(variant, made, budget.entries))
        return next((each for each in fitting if are_long_enough(variant, each)), fitting[0])

    # A few requests have rows. The last is past every other, so it comes first.
    places = [budget.requests - 1, 0, *(n + 1 for n in (128, 16, 64, 256, 32))]
    many = [(0, 0)] * budget.requests
    for n, r in enumerate(places[: afford((2, 16 * keys), 2, len(places))]):
        many[r] = (tall if n % 2 else 1, keys + 3 + n)
    room = budget.elements // (4 * heads * group * max(variant.head_dim, variant.value_dim))
    per_tile = max(tile.rows // group, 1) if is_dense else 1
    tokens = min(per_tile * afford((1, 4 * keys), 4, 4200) + 1, room, 4200)
    steps = afford((1, keys), 9, 530) - (4 if is_dense else 0)
    shared: dict[str, Any] = {"pages": _SHARED_SLOTS // variant.page + 2, "gap": budget.gap}

    if budget.compiles_shapes:
        # Each case is a compilation. Such a target runs tiles quickly, and splits no keys.
        options = shared | {
            "span": 4200 if is_dense and not variant.is_indexer else 0,
            "padding": 70,
        }
        prefill, columns = (tokens, tokens + 5), 4000 if drop_heads else 500
        lengths = [(1, min(budget.farthest, columns * variant.page)), prefill]
        if drop_heads:
            return [case(many, 0, scales="heads"), case(lengths, **options)]
        return [case(many[:130] + lengths, **options)]
    if variant.is_indexer:
        return [
            case([(1, max(2 * steps, 17) * keys + 5)], **shared),
            case([(tokens // 2, tokens // 2 + 5)], padding=70),
            case(many),
        ]
    span = keys // 2 + 3 if is_dense else 0
    splits = min(max(steps, 18), 130)
    cases = [
        case([(tall, 21)], 0, scales="heads", layout="strided"),
        case([(1, splits * keys - 5)], data="rising", splits=splits),
        case([(1, budget.farthest), (tall, budget.farthest // 8 - 20)], span=span, **shared),
        case([(tokens, tokens + 5)], span=span, padding=70),
        case(many, splits=2),
    ]
    if afford((1, 3 * keys), 0, 1, variant.kv_heads):
        cases.append(case([(1, keys + 5)], 0, splits=2))
    if is_dense:
        walks = [(1, steps * keys - 5), (tall, steps // 8 * keys + 70)]
        cases.append(case(walks, splits=1, pages=shared["pages"]))
        cases.append(case([(1, 8300)], span=span, gap=budget.gap, unpaged=True))
    return cases
