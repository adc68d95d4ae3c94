"""Dividing work by visible keys: what a request costs, its splits, and their shares."""

from dataclasses import dataclass
from functools import reduce

from attnc.codegen import build as b
from attnc.codegen.expressions import LENGTH
from attnc.codegen.integers import floor_div, floor_mod, floor_to_int, saturating_add
from attnc.codegen.keysets import KeySet
from attnc.codegen.statements import Function, function
from attnc.codegen.values import Prim, Value
from attnc.codegen.walk import CANDIDATES
from attnc.dsl.ir import INT_MAX, Type

_COUNT = (1, INT_MAX)

# A request is judged by this many rows, evenly spaced from its first to its last.
SAMPLED_ROWS = 4


@dataclass(frozen=True)
class OwnSplits:
    """How a batch-invariant variant splits: by a request's own lengths, whatever the load.

    Scratch must hold `most` parts for each of min(tokens, requests * `tokens`) tokens.
    """

    tokens: int = 4  # a request with more is not split
    least_keys: int = 1024
    most: int = 8


OWN_SPLITS = OwnSplits()


@dataclass(frozen=True)
class Splitting:
    row_keys: Function  # of one row: about how many keys it may see
    split_count: Function  # of those keys and the batch's load: how many splits
    share: Function  # of a walk's length and a split: its steps
    profile: Function  # of the keys of SAMPLED_ROWS rows: how a request's work is distributed
    # Of a profile and the batch's: whether two splits end sooner than one. It reads the batch, so
    # a batch-invariant variant must not ask.
    halved: Function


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


def _own_split_count() -> Value:
    count = floor_div(b.param("keys", LENGTH), OWN_SPLITS.least_keys)
    count = b.minimum(b.maximum(count, 1), OWN_SPLITS.most)
    return b.select(b.le(b.param("q_len", LENGTH), OWN_SPLITS.tokens), count, 1)


def _profile() -> Function:
    samples = [b.param(f"keys{n}", LENGTH) for n in range(SAMPLED_ROWS)]
    most = b.maximum(*samples)
    nearly = b.sub(most, floor_div(most, 4))

    def mean(parts: list[Value]) -> Value:
        return b.mul(reduce(b.add, map(b.to_float, parts)), 1 / SAMPLED_ROWS)

    return function(
        "profile",
        "The keys of a request's heaviest rows, of its mean row, and the heavy rows' part of that.",
        keys=most,
        mean_keys=mean(samples),
        heavy_keys=mean([b.select(b.le(nearly, each), each, 0) for each in samples]),
        heavy_first=b.lt(samples[-1], samples[0]),
    )


def _halved() -> Value:
    """A wave is as many of a request's heaviest tiles as the device holds.

    Just over one wave takes as long as two, and in halves as long as one and a half. Lighter tiles
    fill gaps, so they do not count as over. Short tiles would not repay the merge.
    """
    keys, heavy_keys = b.param("keys", LENGTH), b.param("heavy_keys", type=Type.F32)
    wave = b.mul(b.to_float(keys), b.to_float(b.param("programs", _COUNT)))
    return b.both(
        b.lt(wave, b.param("heavy_load", type=Type.F32)),
        b.lt(b.param("mean_load", type=Type.F32), b.mul(wave, 1.5)),
        b.le(b.mul(b.to_float(b.param("least_keys", _COUNT)), 4.0), heavy_keys),
    )


def splitting(keys: KeySet, listed: int | None, batch_invariant: bool = False) -> Splitting:
    """`listed` is how many keys a sparse row lists, if that is fixed."""
    steps, splits = b.param("steps", LENGTH), b.param("splits", _COUNT)
    each, spare = floor_div(steps, splits), floor_mod(steps, splits)

    def start(split: Value) -> Value:
        return b.add(b.mul(split, each), b.minimum(split, spare))

    if batch_invariant:
        summary, count = "How many splits a request gets, in any batch.", _own_split_count()
    else:
        summary = "How many splits give a tile of `keys` keys its share of a batch's `load`."
        count = _split_count()
    split = b.param("split", LENGTH)
    return Splitting(
        function("row_keys", "At most how many keys a row sees.", keys=_row_keys(keys, listed)),
        function("split_count", summary, splits=count),
        function(
            "share",
            "The steps of a walk that fall to one split.",
            begin=start(split),
            end=start(b.add(split, 1)),
        ),
        _profile(),
        function("halved", "Whether two splits fill a thin second wave.", halved=_halved()),
    )
