"""The time that no kernel can beat: a launch, plus the case's least work at the device's peak."""

from functools import partial

import torch
from torch import Tensor

from attnc.bench.problem import Problem
from attnc.bench.results import Ceilings, Work
from attnc.bench.timing import Timer, time_graph
from attnc.call.visibility import sights


def measure_ceilings(device: torch.device, timer: Timer = time_graph, side: int = 8192) -> Ceilings:
    """Time a graph that does next to nothing, a bf16 product of that side, and a large copy."""
    one = torch.zeros(1, device=device)
    # Random data, because a product of zeros draws less power and runs faster.
    a, b, c = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
    source, copy = torch.randn(2, 8 * side * side, device=device)
    # A graph may give a plain copy to the copy engine, which is not always the fastest way.
    moves = partial(copy.copy_, source), partial(torch.neg, source, out=copy)
    return Ceilings(
        launch_us=timer(one.zero_).us,
        flops_per_us=2 * side**3 / timer(lambda: torch.mm(a, b, out=c)).us,
        bytes_per_us=2 * source.nbytes / min(timer(move).us for move in moves),
    )


def count_work(problem: Problem) -> Work:
    """Counted from the reference's own mask, so it owes nothing to the kernels' analysis."""
    variant, batch = problem.variant, problem.batch
    pairs = first_row = 0
    # If all heads see the same keys, the first stands for them all.
    kv_heads = variant.kv_heads if variant.keys_by_head or variant.mask_reads_head else 1
    # By slot, since requests may share pages.
    read = problem.q.new_zeros(kv_heads, len(problem.k_cache) * variant.page, dtype=torch.bool)
    for request, (q_len, kv_len) in enumerate(zip(batch.q_lens, batch.kv_lens, strict=True)):
        seen, touched = _count_request(
            problem, request, range(first_row, first_row + q_len), kv_len
        )
        k = torch.arange(kv_len, device=read.device)
        pages = problem.block_table[request, k // variant.page].long()
        read[:, pages * variant.page + k % variant.page] |= touched
        pairs, first_row = pairs + seen, first_row + q_len
    entries = int(read.sum()) * (variant.kv_heads // kv_heads)
    if variant.top is not None:
        # An indexer has one product, no values, and its picks for an output.
        row_bytes = variant.dtype.bytes * variant.heads * variant.head_dim + 4 * variant.top
        key_bytes = variant.row_bytes("k")
        return Work(2 * pairs * variant.head_dim, entries * key_bytes + first_row * row_bytes)
    width = variant.head_dim + variant.value_dim
    entry_bytes = sum(map(variant.row_bytes, "k" if variant.latent else "kv"))
    row_bytes = variant.dtype.bytes * variant.heads * width
    return Work(2 * pairs * width, entries * entry_bytes + first_row * row_bytes)


def _count_request(problem: Problem, request: int, rows: range, kv_len: int) -> tuple[int, Tensor]:
    """How many (row, head, key) are visible, and which (KV head, key) some row sees."""
    variant, device = problem.variant, problem.q.device
    per_head = variant.keys_by_head or variant.mask_reads_head
    heads, kv_heads = (variant.heads, variant.kv_heads) if per_head else (1, 1)
    every_key = torch.arange(kv_len, device=device)
    # The last column collects the keys that are not seen.
    touched = torch.zeros(heads, kv_len + 1, dtype=torch.bool, device=device)
    pairs = torch.zeros((), dtype=torch.int64, device=device)
    for k, visible in sights(variant, request, rows, kv_len, every_key, problem.inputs):
        seen = visible & (k >= 0) & (k < kv_len)
        pairs += seen.sum()
        if variant.keys is None:
            touched[:, :kv_len] |= seen.any(0)
        else:
            touched.scatter_(1, torch.where(seen, k, kv_len).transpose(0, 1).flatten(1), True)
    by_kv_head = touched[:, :kv_len].unflatten(0, (kv_heads, -1)).any(1)
    return int(pairs) * (variant.heads // heads), by_kv_head
