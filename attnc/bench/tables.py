"""The tensors that a mask reads, as a server would fill them: images, draft trees and blocks."""

from dataclasses import replace

import numpy as np
import torch

from attnc.bench.problem import Problem
from attnc.bench.suite import Batch, Figures
from attnc.verify.inputs import Array

# Each block of queries sees this share of the earlier blocks, beside its nearest and the first.
_FAR_BLOCKS = 1 / 8


def with_tables(problem: Problem, figures: Figures) -> Problem:
    rng, batch = np.random.default_rng(0), problem.batch
    tables: dict[str, Array] = {}
    if figures.image:
        tables["start"], tables["stop"] = _images(batch, figures.image, rng)
    if figures.tree:
        tables["is_tree"], tables["tree"] = np.ones(len(batch.q_lens), bool), _trees(batch, rng)
    if figures.block:
        tables["blocks"] = _blocks(figures.q_heads, -(-max(batch.kv_lens) // figures.block), rng)
    inputs = {name: torch.from_numpy(table).to(problem.q.device) for name, table in tables.items()}
    return replace(problem, inputs=problem.inputs | inputs)


def _images(batch: Batch, size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Whole images between runs of text, which take about half of the new tokens."""
    starts = []
    for q_len, kv_len in zip(batch.q_lens, batch.kv_lens, strict=True):
        start, row = np.full(q_len, -1, np.int32), 0
        while (row := row + int(rng.integers(1, 2 * size))) + size <= q_len:
            start[row : row + size] = kv_len - q_len + row
            row += size
        starts.append(start)
    start = np.concatenate(starts)
    return start.clip(min=0), np.where(start < 0, 0, start + size).astype(np.int32)


def _trees(batch: Batch, rng: np.random.Generator) -> Array:
    """A draft's parent is any earlier one, so a tree is bushy and about log(size) deep."""
    trees = []
    for q_len in batch.q_lens:
        tree = np.eye(q_len, max(batch.q_lens), dtype=bool)
        for node in range(1, q_len):
            tree[node] |= tree[rng.integers(node)]
        trees.append(tree)
    return np.concatenate(trees)


def _blocks(heads: int, count: int, rng: np.random.Generator) -> Array:
    """Each head has far blocks of its own: half in columns that all rows see, half scattered."""
    row, column = np.ogrid[:count, :count]
    columns = rng.random((heads, 1, count)) < _FAR_BLOCKS / 2
    scattered = rng.random((heads, count, count)) < _FAR_BLOCKS / 2
    return np.asarray((column <= row) & ((row - column < 2) | (column == 0) | columns | scattered))
