"""A spec's random calls: their lengths and options, their strides and their inputs' values."""

import math
import random

import torch

from attnc.verify.analysis import is_searched, periods
from attnc.verify.batch import Arguments, Batch
from attnc.verify.case import Case, Request
from attnc.verify.layouts import bits, poison
from support.random_masks import EXTREMES

# Inputs that only conditions read, so that any value leaves the scores small.
DECIDING = ("n", "x", "prefix", "start", "by_head", "ids", "merit")
ODD_FLOATS = [0.0, -3.25, 17.0, 100.5, 2.0**30, math.inf, -math.inf, math.nan]


def draw_case(variant, seed, index, size):
    """`size` multiplies the rows, the keys and the requests. At 1 an interpreter takes a second."""
    rng = random.Random(f"case {seed} {index}")
    # With `keys`, each token has tiles of its own.
    rows = size * (4 if variant.keys else max(3, 200 // variant.heads))
    decodes = rng.random() < 0.2

    def near(most):
        edge = rng.choice([variant.page, 16, 32, 64, 128]) * rng.randint(1, 4) + rng.randint(-1, 1)
        return edge if edge <= most and rng.random() < 0.4 else rng.randint(0, most)

    def request():
        q_len = rng.choice(
            [0, 1, 1, 1] if decodes else [0, 1, rng.randint(2, 6), near(rows), near(rows)]
        )
        earlier = near(size * rng.choice([40, 150, 300, 600]))
        return Request(q_len, rng.choice([q_len + earlier] * 6 + [q_len, rng.randint(0, q_len)]))

    requests = [request() for _ in range(rng.randint(1, 4 * size))]
    if not any(q_len and kv_len for q_len, kv_len in requests):
        requests.insert(rng.randint(0, len(requests)), Request(1, 1 + near(300 * size)))
    options = {
        "data": rng.choice(["random", "random", "sharp", "edges"]),
        "layout": rng.choice(["dense", "strided", "strided", "unaligned"]),
        "scales": rng.choice(["none", "none", "scalar", "heads"]),
        "padding": rng.choice([0, 0, 1, 5]),
    }
    if not variant.is_indexer:
        options["splits"] = rng.choice([0, 0, 0, 1, 2, 3, 7])
        options |= {n: rng.random() < 0.25 for n in ("key_range", "unpaged", "plan", "max_q_len")}
    if is_searched(variant):
        options["tables"] = rng.choice(["random", "sorted", "runs"])
        if rng.random() < 0.6:
            requests[rng.randrange(len(requests))] = _long_request(rng, variant, rows, size)
    if not (variant.is_indexer or variant.keys) and rng.random() < 0.2:
        requests = _sharing_requests(rng, options, size) + requests[:2]
    return Case(tuple(requests), **options)


def _sharing_requests(rng, options, size):
    """Enough of them, with few enough rows, that a planner finds their prefixes worth sharing."""
    keys = rng.randint(500, 1200) * size
    options.update(prefix=keys, plan=True, unpaged=False, splits=0)
    q_lens = rng.choices([1, 1, 1, 2, 5], k=rng.randint(8, 12) * min(size, 3))
    return [Request(n, keys + rng.randrange(rng.choice([20, 300]))) for n in q_lens]


def _long_request(rng, variant, rows, size):
    """Keys past a search's wide ranges, or tokens for some lines of a box."""
    if rng.random() < 0.5 or not periods(variant):
        return Request(rng.randint(1, min(rows, 9)), rng.randint(1000, 2300 * size))
    period = rng.choice(periods(variant))
    q_len = min(rng.choice([2, 3, 9, 17, 130]) * period + rng.randrange(period), max(2 * rows, 150))
    return Request(q_len, q_len + rng.choice([0, 0, period, rng.randint(1, 100)]) % 300)


class WildBatch(Batch):
    """What `attnc verify` would pass, but with any strides, and inputs far from their use."""

    def __init__(self, variant, case, seed, device):
        super().__init__(variant, case, seed, device)
        self.wild = random.Random(f"batch {seed} {case}")
        for name in DECIDING:
            if name in self.inputs and self.wild.random() < 0.3:
                self.inputs[name] = self._with_odd_values(self.inputs[name])

    def hostile(self):
        given = super().hostile()
        if self.case.layout == "dense":
            return given
        q, k, v, *metadata = given.positional
        # A cache that has a format moves by words, as `Batch` has already moved it.
        if not self.variant.formats:
            # The two axes that number a fused cache's rows must stay together.
            k = self._scattered(k.flatten(-3, -2) if self.variant.fused else k).view(k.shape)
            v = self._scattered(v)
        return Arguments((self._scattered(q), k, v, *metadata), given.keywords, given.inputs)

    def _with_odd_values(self, value):
        is_float = torch.as_tensor(value).is_floating_point()
        odd = ODD_FLOATS if is_float else [*EXTREMES, -2, -1, 0, 1, 33]
        if not isinstance(value, torch.Tensor):
            return self.wild.choice(odd)
        flat = value.flatten().clone()
        for _ in range(min(len(flat), 1 + len(flat) // 4, 50)):
            flat[self.wild.randrange(len(flat))] = self.wild.choice(odd)
        return flat.view(value.shape)

    def _scattered(self, x):
        """A copy among poison, with its outer axes in any order and a gap after each."""
        if x is None:
            return None
        unit = 16 if self.case.layout == "strided" else 1
        strides, extent = [1] * x.dim(), x.shape[-1]
        for axis in self.wild.sample(range(x.dim() - 1), x.dim() - 1):
            strides[axis] = (-(-extent // unit) + self.wild.choice([0, 0, 1, 3])) * unit
            extent = strides[axis] * max(x.shape[axis], 1)
        start = 64 + unit * self.wild.randrange(4)
        view = poison(x.new_empty(start + extent + 64)).as_strided(x.shape, strides, start)
        bits(view).copy_(bits(x))
        return view
