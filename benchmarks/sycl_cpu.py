"""Time the SYCL kernels on the CPU device, beside torch and a memory copy.

    python benchmarks/sycl_cpu.py [--case 'decode*'] [--dtype f32] [--repeats 7]

Each figure is the least of interleaved repeats. It exits with 1 if an output is wrong, or if a
case misses its bar.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnc
from attnc.bench.problem import make_problem
from attnc.bench.suite import Batch

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
Launch = Callable[[], Tensor]


@dataclass(frozen=True)
class Race:
    ours: Launch
    rivals: tuple[Launch, ...]  # the fastest counts
    expected: Tensor


@dataclass(frozen=True)
class Attention:
    """Requests of one length, so that torch takes them as one batch with no padding."""

    variant: str
    requests: int
    q_len: int
    kv_len: int
    window: int | None = None

    def race(self, dtype: str) -> Race:
        span: Any = {} if self.window is None else {"span": self.window}
        op = attnc.load(self.variant, target="sycl", dtype=dtype, **span)
        variant, requests = op.variant, self.requests
        batch = Batch((self.q_len,) * requests, (self.kv_len,) * requests)
        problem = make_problem(variant, batch, torch.device("cpu"))
        q = problem.q.unflatten(0, (requests, self.q_len)).transpose(1, 2)
        pages, mask = problem.block_table.flatten().long(), None
        if self.window is not None:
            behind = torch.arange(self.kv_len - self.q_len, self.kv_len)[:, None]
            behind = behind - torch.arange(self.kv_len)
            mask = (behind >= 0) & (behind < self.window)

        def gathered() -> Iterator[Tensor]:
            for cache in problem.k_cache, problem.v_cache:
                assert cache is not None
                rows = cache.index_select(0, pages).view(requests, -1, *cache.shape[2:])
                yield rows[:, : self.kv_len].transpose(1, 2)

        def by_head() -> Tensor:
            k, v = gathered()
            causal = mask is None and self.q_len > 1
            out = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)
            return out.transpose(1, 2).flatten(0, 1)

        def by_group() -> Tensor:
            """A decode's query heads as the rows of their KV head, which is then read once."""
            k, v = gathered()
            rows = q.reshape(requests, variant.kv_heads, variant.group, -1)
            return scaled_dot_product_attention(rows, k, v, mask).flatten(1, 2)

        rivals = (by_head, by_group) if self.q_len == 1 else (by_head,)
        return Race(lambda: op(*problem.arguments), rivals, by_head())


@dataclass(frozen=True)
class Merge:
    tokens: int
    heads: int
    channels: int

    def race(self, dtype: str) -> Race:
        a, b, out = torch.randn(3, self.tokens, self.heads, self.channels).to(DTYPES[dtype])
        lse_a, lse_b, lse = torch.randn(3, self.heads, self.tokens)
        share = torch.sigmoid(lse_a - lse_b).T[..., None]
        # A copy reads and writes each of its bytes, so half as many make the same traffic.
        source = torch.ones(3 * (a.nbytes + lse.nbytes) // 8)
        copy = source.clone()

        def ours() -> Tensor:
            merged: Tensor = attnc.merge_states(a, lse_a, b, lse_b, "sycl", out, lse)[0]
            return merged

        def memcpy() -> Tensor:
            copy.numpy()[:] = source.numpy()
            return copy

        return Race(ours, (lambda: copy.copy_(source), memcpy), a * share + b * (1 - share))


# Each with the least speed-up that it must reach, if any.
CASES: dict[str, tuple[Attention | Merge, float | None]] = {
    "decode": (Attention("llama3", 16, 1, 2048), 1.0),
    "decode_long": (Attention("llama3", 1, 1, 16384), 1.0),
    "decode_small": (Attention("smollm2", 8, 1, 512), 1.0),
    "decode_no_groups": (Attention("phi3", 4, 1, 1024), 1.0),
    "window_prefill": (Attention("mistral", 1, 4096, 4096, window=128), 2.0),
    "dense_prefill": (Attention("llama3", 1, 2048, 2048), None),
    "merge_states": (Merge(8192, 32, 128), 0.5),
}


def least_seconds(launches: tuple[Launch, ...], repeats: int) -> list[float]:
    least = [math.inf] * len(launches)
    for _ in range(repeats):
        for index, launch in enumerate(launches):
            # Each library's idle threads spin for a while, and would slow the other's.
            time.sleep(0.05)
            start = time.perf_counter()
            launch()
            least[index] = min(least[index], time.perf_counter() - start)
    return least


def main(
    case: Annotated[str, typer.Option(metavar="GLOB", help=", ".join(CASES))] = "*",
    dtype: Annotated[str, typer.Option(help=", ".join(DTYPES))] = "bf16",
    repeats: Annotated[int, typer.Option(min=1)] = 7,
) -> None:
    """Time the SYCL kernels on the CPU device, beside torch and a memory copy."""
    chosen = {name: each for name, each in CASES.items() if fnmatch(name, case)}
    if not chosen:
        raise typer.BadParameter(f"choose from {', '.join(CASES)}", param_hint="--case")
    if dtype not in DTYPES:
        raise typer.BadParameter(f"choose from {', '.join(DTYPES)}", param_hint="--dtype")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {dtype}")
    print(f"{'case':18}{'attnc ms':>10}{'rival ms':>10}{'speed-up':>10}")
    failed = False
    for name, (workload, bar) in chosen.items():
        race = workload.race(dtype)
        error = (race.ours().float() - race.expected).abs().max() / race.expected.abs().max()
        ours, *rivals = least_seconds((race.ours, *race.rivals), repeats)
        speed_up = min(rivals) / ours
        verdict = "" if error < 0.02 else "WRONG"
        verdict = verdict or (f"under {bar}" if bar and speed_up < bar else "")
        print(f"{name:18}{1e3 * ours:10.1f}{1e3 * min(rivals):10.1f}{speed_up:10.2f}  {verdict}")
        failed |= bool(verdict)
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
