"""Dividing work by visible keys: what a request costs, its splits, and their shares."""

from dataclasses import dataclass

from attnc.codegen import build as b
from attnc.codegen.expressions import LENGTH
from attnc.codegen.integers import floor_div, floor_mod, floor_to_int, saturating_add
from attnc.codegen.keysets import KeySet
from attnc.codegen.statements import Function, function
from attnc.codegen.values import Prim, Value
from attnc.codegen.walk import CANDIDATES
from attnc.dsl.ir import INT_MAX, Type

_COUNT = (1, INT_MAX)


@dataclass(frozen=True)
class Splitting:
    row_keys: Function  # of one row: about how many keys it may see
    split_count: Function  # of those keys and the batch's load: how many splits
    share: Function  # of a walk's length and a split: its steps


def _row_keys(keys: KeySet, listed: int | None) -> Value:
    def size(lo: Value, hi: Value) -> Value:
        return b.sub(b.maximum(hi, lo), lo, LENGTH)

    total = b.ZERO
    for part in keys.may:
        part = part.meet(CANDIDATES)
        total = saturating_add(total, size(part.lo, part.hi))
    if len(keys.may) > 1:
        total = b.minimum(total, size(CANDIDATES.lo, CANDIDATES.hi))
    return total if listed is None else b.minimum(total, listed)


def _split_count() -> Value:
    """Rounding down keeps the splits of all tiles that are split at or below `programs`."""
    load = b.param("load", type=Type.F32)
    programs = b.to_float(b.param("programs", _COUNT))
    fair_share = b.real(Prim.DIV, load, programs)
    size = b.maximum(fair_share, b.to_float(b.param("least_keys", _COUNT)))
    keys = b.to_float(b.param("keys", LENGTH))
    count = floor_to_int(b.real(Prim.DIV, keys, size))
    return b.minimum(b.maximum(count, 1), b.param("most_splits", _COUNT))


def splitting(keys: KeySet, listed: int | None) -> Splitting:
    """`listed` is the length of a sparse row's list of keys, if that is fixed."""
    steps, splits = b.param("steps", LENGTH), b.param("splits", _COUNT)
    each, spare = floor_div(steps, splits), floor_mod(steps, splits)

    def start(split: Value) -> Value:
        return b.add(b.mul(split, each), b.minimum(split, spare))

    split = b.param("split", LENGTH)
    return Splitting(
        function("row_keys", "At most how many keys a row sees.", keys=_row_keys(keys, listed)),
        function(
            "split_count",
            "How many splits give a tile of `keys` keys its share of a batch's `load`.",
            splits=_split_count(),
        ),
        function(
            "share",
            "The steps of a walk that fall to one split.",
            begin=start(split),
            end=start(b.add(split, 1)),
        ),
    )
