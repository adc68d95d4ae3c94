"""FlexAttention as a rival. Its unpaged copy of the cache and its `BlockMask` are made untimed."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attnc.bench.inductor import compiled
from attnc.bench.problem import Problem
from attnc.bench.suite import Figures
from attnc.bench.timing import Launch

# Of a request, a head, a row of that request and a key.
Mask = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# The side of a `BlockMask`'s blocks unless told otherwise. Fewer queries take the decoding kernel.
_BLOCK = 128


def flex_attention(module: ModuleType, problem: Problem, figures: Figures) -> Launch:
    q = problem.q.unflatten(0, (len(problem.batch.q_lens), -1)).transpose(1, 2)
    k, v = (problem.unpaged(c).transpose(1, 2) for c in problem.split_caches if c is not None)
    cap = figures.softcap

    def softcap(score: Tensor, request: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    # With larger blocks than the table's, it would walk keys that no row sees.
    side = 64 if figures.block % _BLOCK else _BLOCK
    options = {} if side == _BLOCK else {"BLOCK_M": side, "BLOCK_N": side, "num_warps": 4}
    packed = q.shape[2] * problem.variant.group
    if q.shape[2] < _BLOCK and packed >= 64 and not figures.block:
        # The decoding kernel puts a group's rows in one tile, and by default gives it two warps.
        options = {"num_warps": 4 if packed == 64 else 8}
    blocks = _block_mask(module, problem, figures, side)
    flex, score, scale = compiled(module.flex_attention), softcap if cap else None, problem.scale()
    keywords = {"scale": scale, "enable_gqa": True, "kernel_options": options or None}
    return lambda: flex(q, k, v, score, blocks, **keywords).transpose(1, 2)


def _mask(problem: Problem, figures: Figures) -> Mask:
    q_len = problem.batch.q_lens[0]
    first_query = problem.kv_lens - q_len
    window, kept, chunk, block = figures.window, figures.keep_first, figures.chunk, figures.block

    def by_request(name: str) -> Tensor:
        table: Tensor = problem.inputs[name].unflatten(0, (-1, q_len))
        return table

    start, stop = (by_request("start"), by_request("stop")) if figures.image else (None, None)
    tree = by_request("tree") if figures.tree else None
    blocks = problem.inputs["blocks"] if block else None

    def mask(request: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        cached = first_query[request]
        query = cached + row
        seen = key <= query
        if start is not None and stop is not None:
            seen = seen | ((start[request, row] <= key) & (key < stop[request, row]))
        if window:
            near = query - key < window
            seen = seen & (near | (key < kept) if kept else near)
        if chunk:
            seen = seen & (query // chunk == key // chunk)
        if tree is not None:
            draft = torch.clamp(key - cached, 0, q_len - 1)
            seen = seen & ((key < cached) | tree[request, row, draft])
        if blocks is not None:
            seen = seen & blocks[head, query // block, key // block]
        return seen

    return mask


def _block_mask(module: ModuleType, problem: Problem, figures: Figures, side: int) -> Any:
    batch, device, mask = problem.batch, problem.q.device, _mask(problem, figures)
    requests, lengths = len(batch.q_lens), (batch.q_lens[0], max(batch.kv_lens))
    if not (figures.block or figures.tree):
        return module.create_block_mask(mask, requests, None, *lengths, device=device)

    def of_head(index: int) -> Any:
        # The last row is repeated to fill its block. Otherwise a few drafts would have no block
        # marked as wholly visible, and would read their tree for every key.
        def filled(request: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return mask(request, head + index, torch.clamp(row, max=lengths[0] - 1), key)

        rows = -(-lengths[0] // side) * side
        return module.create_block_mask(filled, requests, None, rows, lengths[1], device, side)

    # It evaluates every pair at once, which for all heads together takes tens of gigabytes.
    heads = [of_head(index) for index in range(figures.q_heads if figures.block else 1)]
    lists = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    joined = (torch.cat([getattr(head, name) for head in heads], 1) for name in lists)
    return module.BlockMask.from_kv_blocks(
        *joined, BLOCK_SIZE=side, mask_mod=mask, seq_lengths=lengths
    )
