"""Cases whose requests start with the same pages, as prefix caching and sampling give."""

import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from attnc.bench.suite import Batch, Case, Figures, Prefix, Suite

# Groups, their requests, the keys that those share, and each one's own.
_GROUPS = (1, 64, 8192, 512), (1, 256, 2048, 256), (8, 16, 4096, 512), (32, 4, 16384, 1024)
_VARIANTS = "llama3", "llama3", "qwen2", "gpt_oss_full", "gemma2_local", "llama4_chunk"
_MOST_REQUESTS, _MOST_BYTES = 400, 3 << 30


def grouped(suite: Suite) -> Iterator[Case]:
    """Groups that a cascade can be told of, and then batches that share nothing."""
    figures = suite.variants["llama3"]
    spec = figures.spec("llama3")
    for groups, size, shared, own in _GROUPS:
        count = groups * size
        paths = tuple(((r // size, shared),) for r in range(count))
        batch = Batch((1,) * count, (shared + own,) * count, paths, plans_with_table=True)
        yield Case(f"llama3/{groups}x{size}_share_{shared}", spec, figures, batch)
    for name in "decode", "decode_small", "mixed":
        yield from _with_and_without(f"llama3/{name}", spec, suite.batches[name])


def trees(suite: Suite, count: int, seed: int) -> Iterator[Case]:
    rng = Random(seed)
    for number in range(count):
        name = _VARIANTS[number % len(_VARIANTS)]
        figures = suite.variants[name]
        while not _is_usable(figures, batch := _forest(rng)):
            pass
        yield from _with_and_without(f"{name}/tree{number + 1}", figures.spec(name), batch)


def _with_and_without(name: str, spec: str, batch: Batch) -> Iterator[Case]:
    blind = Case(f"{name}_no_table", spec, None, batch)
    yield blind
    told = replace(batch, plans_with_table=True)
    yield Case(f"{name}_table", spec, None, told, baseline=blind.name)


def _forest(rng: Random) -> Batch:
    """Up to four levels, in any order. A quarter of the batches have prompts too, or drafts."""

    def between(least: int, most: int) -> int:
        return round(least * math.pow(most / least, rng.random()))

    def leaves(path: Prefix, levels: int) -> Iterator[Prefix]:
        if not levels:
            yield from [path] * between(1, 16)
            return
        for branch in range(between(1, 6)):
            stop = _end(path) + between(64, 16384)
            yield from leaves((*path, (branch, stop)), levels - 1 - (levels > 1) * rng.randrange(2))

    paths = [*leaves((), rng.randint(1, 4)), *[()] * rng.randrange(8)]
    rng.shuffle(paths)
    drafts, prompts = rng.choice((1, 1, 1, 2)), rng.choice((0, 0, 0, 2))
    q_lens = [between(64, 2048) if r < prompts else drafts for r in range(len(paths))]
    longest = between(64, 4096)
    kv_lens = (
        _end(path) + q_len + rng.randrange(longest)
        for path, q_len in zip(paths, q_lens, strict=True)
    )
    return Batch(tuple(q_lens), tuple(kv_lens), tuple(paths))


def _is_usable(figures: Figures, batch: Batch) -> bool:
    branches = {path[: n + 1] for path in batch.prefixes for n in range(len(path))}
    shared = sum(_end(branch) - _end(branch[:-1]) for branch in branches)
    keys = shared + sum(batch.kv_lens) - sum(map(_end, batch.prefixes))
    size = 4 * keys * figures.kv_heads * figures.dim
    return len(batch.q_lens) <= _MOST_REQUESTS and size <= _MOST_BYTES


def _end(path: Prefix) -> int:
    return path[-1][1] if path else 0
