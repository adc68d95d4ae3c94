"""`torch.compile`, set up for a run that compiles in many processes and times in one."""

from collections.abc import Callable

import torch
from torch import Tensor


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from torch._inductor import config

    # Otherwise each process starts a pool of its own, whose members all import torch.
    config.compile_threads = 1
    # A launch that won its trial while other processes shared the GPU must not be kept.
    config.autotune_local_cache = False
    # Past a few shapes, torch.compile would quietly run the slow eager code.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)
