"""`torch.compile`, set up for a run that compiles in many processes and times in one."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

# `create_block_mask` evaluates all its pairs at once, so it is given this many rows at a time.
MASKED_ROWS = 1024


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from torch._inductor import config

    # Otherwise each process starts a pool of its own, whose members all import torch.
    config.compile_threads = 1
    # A launch that won its trial while other processes shared the GPU must not be kept.
    config.autotune_local_cache = False
    # Past a few shapes, torch.compile would quietly run the slow eager code.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def block_mask(
    flex: ModuleType,
    mask: Callable[..., Tensor],
    requests: int | None,
    heads: int | None,
    length: int,
    device: torch.device,
) -> Any:
    """FlexAttention's, made eagerly: compiling `create_block_mask` can take minutes."""

    def from_row(first: int) -> Any:
        def moved(r: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return mask(r, h, q + first, k)

        rows = min(MASKED_ROWS, length - first)
        return flex.create_block_mask(moved, requests, heads, rows, length, device)

    parts = [from_row(first) for first in range(0, length, MASKED_ROWS)]
    lists = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    joined = (torch.cat([getattr(part, name) for part in parts], 2) for name in lists)
    return flex.BlockMask.from_kv_blocks(*joined, mask_mod=mask, seq_lengths=(length, length))
