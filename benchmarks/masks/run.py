"""Times the forward pass of cases.py through `attnc.compat` and through torch's FlexAttention.

    python benchmarks/masks/run.py [--target TARGET] [CASE...]

Cases compile at once, a process each, and are then timed in turn. Flex's block mask is built
beforehand, and attnc's planning is counted.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from threading import BrokenBarrierError
from typing import Any

import torch
from cases import CASES
from torch.nn.attention import flex_attention as theirs
from triton.testing import do_bench

from attnc import compat
from attnc.bench.inductor import block_mask, compiled

# One case that fails to build must not hold up the others.
PATIENCE_SECONDS = 60


def measure(name: str, target: str, built: Any, turn: Any) -> float:
    """Prints both times, and returns Flex's over attnc's."""
    case = CASES[name]
    mask, score = case.mods(case.length, "cuda")
    q, k, v = (
        torch.randn(case.batch, heads, case.length, case.dim, dtype=torch.bfloat16, device="cuda")
        for heads in (case.heads, case.kv_heads, case.kv_heads)
    )
    our_mask = mask and compat.create_block_mask(mask, None, case.heads, case.length, case.length)
    # First, or each process would import torch's compiler while it keeps the others waiting.
    flex = compiled(theirs.flex_attention)
    with turn:  # a block mask takes gigabytes for a moment
        their_mask = mask and block_mask(theirs, mask, None, case.heads, case.length, q.device)
        torch.cuda.empty_cache()
    calls = (
        lambda: compat.flex_attention(q, k, v, score, our_mask, enable_gqa=True, target=target),
        lambda: flex(q, k, v, score, their_mask, enable_gqa=True),
    )
    ours, wanted = (call().float() for call in calls)
    error = float((ours - wanted).norm() / wanted.norm())
    assert error < 0.01, f"{name}: the results differ by {error:.3f} of their norm"
    with suppress(BrokenBarrierError):
        built.wait(PATIENCE_SECONDS)
    with turn:
        us = [1e3 * float(do_bench(call, rep=120, return_mode="median")) for call in calls]
    print(
        f"{name:16} attnc {us[0]:8.0f} µs   Flex {us[1]:8.0f} µs   {us[1] / us[0]:.2f}", flush=True
    )
    return us[1] / us[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--target", default="auto")
    given, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(given.cases), spawn) as pool:
        shared = manager.Barrier(len(given.cases)), manager.Lock()
        pending = [pool.submit(measure, name, given.target, *shared) for name in given.cases]
        ratios = [each.result() for each in pending]
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
