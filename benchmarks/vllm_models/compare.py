"""One model on vLLM's default backend and on attnc: both engines at once, timed in turns."""

import multiprocessing
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import engine
import numpy as np
from engine import Speed

BACKENDS = None, "ATTNC"
Engines = list[ProcessPoolExecutor]


def options_of(asked: Namespace) -> dict[str, Any]:
    requests = asked.tokens // min(asked.prompt)
    return {
        "max_model_len": max(asked.prompt) + asked.new,
        "max_num_seqs": max(requests, 4),
        "max_cudagraph_capture_size": max(requests, 4),
        "max_num_batched_tokens": 8192,
        "kv_cache_memory_bytes": int(asked.cache * 2**30),
        # vLLM checks that this much is free, even when it is given the cache's size.
        "gpu_memory_utilization": 0.05,
        **asked.options,
    }


@contextmanager
def engines(model: str, asked: Namespace) -> Iterator[Engines]:
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in BACKENDS]
        starts = []
        for pool, backend in zip(pools, BACKENDS, strict=True):
            options = options_of(asked) | {"attention_backend": backend}
            starts.append(pool.submit(engine.start, model, asked.config, options))
        for start in starts:
            start.result()
        yield pools


def in_turns(pools: Engines, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    return [pool.submit(function, *arguments).result() for pool in pools]


def differences(pools: Engines, asked: Namespace) -> list[float]:
    """The median distance between log-probabilities, in prompts and in replies."""
    longest = statistics.median_low(asked.prompt)
    lengths = [longest // 100, longest - 3, longest // 7]
    theirs, ours = in_turns(pools, engine.log_probabilities, lengths, min(asked.new, 32))
    return [float(np.median(np.abs(np.subtract(a, b)))) for a, b in zip(theirs, ours, strict=True)]


def speeds(pools: Engines, asked: Namespace, prompt: int) -> list[Speed]:
    """Each run has new prompts, or it would find the last run's in the cache."""
    lengths, shared = [prompt] * max(asked.tokens // prompt, 1), int(asked.shared * prompt)
    runs = [
        in_turns(pools, engine.speed, lengths, shared, asked.new, prompt + run)
        for run in range(asked.runs)
    ]
    return [Speed(*np.median(each, axis=0).tolist()) for each in zip(*runs, strict=True)]
