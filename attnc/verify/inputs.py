"""Values for a variant's inputs that fit the way it uses them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.dsl.ir import Input, Read, Variant
from attnc.dsl.overruns import overruns
from attnc.verify.analysis import Role, extents, moving_axis, use_of
from attnc.verify.case import Case, Request

Array = NDArray[Any]

LARGEST_TABLE = 1 << 24


def make_inputs(
    variant: Variant, case: Case, rng: np.random.Generator, slots: int = 0
) -> dict[str, Array]:
    """For a cache of so many `slots`. What `k_slot` reads says that keys lie end to end."""
    lengths = np.array([request.kv_len for request in case.requests])
    maker = _Maker(variant, case, rng, max(slots or int(lengths.sum()), 1))
    made = {declared.name: maker.arranged(declared) for declared in variant.declared_inputs}
    made |= variant.slot_values((lengths.cumsum() - lengths)[:, None], True)
    return {x.name: np.array(made[x.name], x.type.element, order="C") for x in variant.inputs}


def free_picks(kv_len: int) -> int:
    """Of `keys` with any number of columns: more than a tile, and no multiple of one."""
    return 150 if kv_len < 1 << 15 else 1100


def cuts(variant: Variant, case: Case, entries: int) -> Iterator[Case]:
    """The case and ever shorter ones, if no input needs more entries to be as long as they are."""
    growing = {each for each, axis in _by_position(variant) if each.dims[axis] == "_"}
    while case.longest > 256:
        if all(math.prod(_sizes(variant, case, each)) <= entries for each in growing):
            yield case
        most = case.longest // 2 + 5
        shorter = (Request(min(n, most), min(keys, most)) for n, keys in case.requests)
        case = replace(case, requests=tuple(shorter))
    yield case


def are_long_enough(variant: Variant, case: Case) -> bool:
    """Not if a request passes the end of a table whose size the spec fixes. It may then get NaN."""
    shorter = replace(case, requests=(Request(0, max(case.longest - 1, 0)),))
    return all(
        size >= _reached(variant, shorter, each)[axis]
        for each, axis in _by_position(variant)
        if isinstance(size := each.dims[axis], int)
    )


def _by_position(variant: Variant) -> list[tuple[Input, int]]:
    """The axes that must be as long as a request."""
    found = overruns(variant)
    return list(found.sizes.values()) if found else []


def _reached(variant: Variant, case: Case, declared: Input) -> list[int]:
    largest = dict.fromkeys(("q", "k", "kv_len"), case.longest) | {
        "q_len": max(request.q_len for request in case.requests),
        "h": (case.kv_heads or variant.kv_heads) * variant.group - 1,
        "g": (case.kv_heads or variant.kv_heads) - 1,
        "r": len(case.requests) - 1,
        "t": max(case.tokens - 1, 0),
    }
    return extents(variant, declared, largest)


def _sizes(variant: Variant, case: Case, declared: Input) -> list[int]:
    fixed = {"tokens": case.tokens, "requests": len(case.requests)}
    pairs = zip(declared.dims, _reached(variant, case, declared), strict=True)
    return [dim if isinstance(dim, int) else fixed.get(dim, size) for dim, size in pairs]


class _Maker:
    def __init__(self, variant: Variant, case: Case, rng: np.random.Generator, slots: int) -> None:
        self.variant, self.case, self.rng, self.slots = variant, case, rng, slots
        # By row of the batch; padding rows are a request with no keys.
        requests = [*case.requests, (case.padding, 0)]
        self.q = np.concatenate([np.arange(kv - n, kv) for n, kv in requests])
        self.kv_len = np.concatenate([np.full(n, kv) for n, kv in requests])
        # Rows come in runs that share their positions, as an image's tokens share its span. Some
        # runs have zeros, so that an input's term does not always cover the mask's other edges.
        starts = (rng.random(case.tokens) < 0.2) | (np.diff(self.q, prepend=self.q[:1]) != 1)
        self.leader = np.maximum.accumulate(np.where(starts, np.arange(case.tokens), 0))
        self.blank = rng.random(case.tokens) < 0.3

    def arranged(self, declared: Input) -> Array:
        values = self.values(declared)
        axis = None if self.case.tables == "random" else moving_axis(self.variant, declared)
        if axis is None or declared is self.variant.keys:
            return values
        if self.case.tables == "sorted":
            return np.sort(values, axis)
        return self.runs(values.swapaxes(axis, -1), values.shape[axis] // 8).swapaxes(axis, -1)

    def values(self, declared: Input) -> Array:
        rng, use, shape = self.rng, use_of(self.variant, declared), self.shape(declared)
        # Edges show only while all visible keys weigh about the same.
        flat = 1e-5 if self.case.data == "edges" else 1
        match use.role:
            case Role.PICKS:
                return self.picks(shape)
            case Role.POSITION:
                return self.positions(declared, shape) // use.unit
            case Role.DISTANCE:
                keys = self.log_uniform(2, self.case.longest + 2, shape)
                return np.asarray(keys // use.unit).clip(min=1)
            case Role.LABEL:
                return self.runs(rng.integers(0, use.labels, shape), 12)
            case Role.FLAG:
                return self.flags(shape)
            case Role.SCALE:
                return rng.uniform(0.5, 1.5, shape) / math.sqrt(self.variant.head_dim)
            case Role.SINK:
                return self.sinks(shape)
            case Role.SLOPE:
                return self.log_uniform(2**-9, 2**-1, shape) * flat
            case Role.THRESHOLD:
                return rng.random(shape)
            case Role.WEIGHT if self.variant.is_indexer:
                return rng.uniform(-1, 2, shape)
            case Role.WEIGHT:
                return rng.uniform(0.25, 2, shape) * flat

    def shape(self, declared: Input) -> tuple[int, ...]:
        variant, sizes = self.variant, _sizes(self.variant, self.case, declared)
        free = [axis for axis, dim in enumerate(declared.dims) if dim == "_"]
        for axis in declared.by_slot:
            sizes[axis] = self.slots
            free.remove(axis)
        may_be_short = [axis for axis in free if (declared, axis) not in _by_position(variant)]
        if declared is variant.keys:
            if free:
                sizes[-1] = max(free_picks(self.case.longest) // variant.key_block, 3)
        elif self.rng.random() < 0.3:
            # Some reads fall outside the table.
            for axis in may_be_short:
                sizes[axis] -= sizes[axis] // 8
        # The second bounds memory for a case that did not come from `cuts`.
        for axes in may_be_short, free:
            while math.prod(sizes) > LARGEST_TABLE and any(sizes[axis] > 1 for axis in axes):
                sizes[max(axes, key=sizes.__getitem__)] //= 2
        return tuple(sizes)

    def picks(self, shape: tuple[int, ...]) -> Array:
        """Mostly keys up to the query's own, with repeats; some later keys, and holes."""
        rng, count, block = self.rng, shape[-1], self.variant.key_block
        q, kv_len = (x.reshape(-1, *[1] * (len(shape) - 1)) for x in (self.q, self.kv_len))
        past = rng.integers(0, np.maximum(q + 1, 1), shape) // block
        any_key = rng.integers(0, np.maximum(kv_len, 1), shape) // block
        # Times a block's size, the last of these wraps to a key that exists.
        beyond = kv_len // block + rng.choice([0, 1, self.variant.page, 1 << 30], shape)
        kind = rng.random(shape)
        picks = np.select(
            [kind < 0.7, kind < 0.85, kind < 0.9, kind < 0.92], [past, any_key, beyond, -7], -1
        )
        # Some rows end early in -1s, as an indexer's do, and a few have nothing else.
        lengths = [count, count, count // 2, 1, 0]
        filled = rng.choice(lengths, shape[:-1], p=[0.4, 0.3, 0.2, 0.05, 0.05])
        # A case may have a single token, so the last of the longest request lists all that it can.
        filled[self.q == self.case.longest - 1] = count
        return np.where(np.arange(count) < filled[..., None], picks, -1)

    def positions(self, declared: Input, shape: tuple[int, ...]) -> Array:
        """Near the queries, or anywhere from just before the request's keys to just after."""
        rng, first = self.rng, declared.dims[0] if declared.dims else None
        if first == "tokens":
            q, kv_len = self.q, self.kv_len
        elif first == "requests":
            q_len, kv_len = np.array(self.case.requests).T
            q = kv_len - rng.integers(0, q_len + 1)
        else:
            kv_len = np.array(self.case.longest)
            q = kv_len - 1
        q, kv_len = (x.reshape(x.shape + (1,) * (len(shape) - x.ndim)) for x in (q, kv_len))
        near = q + rng.integers(-12, 13, shape)
        values = np.where(rng.random(shape) < 0.5, near, rng.integers(-2, kv_len + 3, shape))
        if first == "tokens":
            values[self.blank] = 0
            values = values[self.leader]
        return values

    def flags(self, shape: tuple[int, ...]) -> Array:
        """Random tables test the mask of each element, and blocky ones the skipping of tiles."""
        values = np.asarray(self.rng.random(shape) < 0.6)
        if len(shape) < 2 or self.rng.random() < 0.5:
            return values
        values = self.runs(values, min(200, shape[-1] // 3))
        return self.runs(values.swapaxes(-1, -2), min(100, shape[-2] // 3)).swapaxes(-1, -2)

    def sinks(self, shape: tuple[int, ...]) -> Array:
        """A sink shows only if it is near the row's lse, about the log of the keys it sees."""
        count = math.prod(shape)
        values = np.linspace(math.log(self.case.longest + 1), -1, count)
        if count > 4 and isinstance(self.variant.sink, Read):
            values[-1] = -math.inf
        return self.rng.permutation(values).reshape(shape)

    def runs(self, values: Array, length: int) -> Array:
        """Repeat values along the last axis, in runs of about `length`."""
        if not values.ndim or not values.size:
            return values
        places = np.arange(values.shape[-1])
        starts = self.rng.random(len(places)) * min(length, len(places) // 3) < 1
        return values[..., np.maximum.accumulate(np.where(starts, places, 0))]

    def log_uniform(self, low: float, high: float, shape: tuple[int, ...]) -> Array:
        return np.exp(self.rng.uniform(math.log(low), math.log(high), shape))
