"""Processes that run tasks on the GPU, and may be lost to them.

A kernel's fault spoils its process's CUDA context for good, and only killing the process ends a
kernel that hangs. The standard pools survive neither.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar

import torch

T = TypeVar("T")

_LEAVING_SECONDS = 3


@dataclass(frozen=True)
class Failure:
    words: str
    timed_out: bool = False


class Workers:
    """Starts `count` processes at once, and more as they are lost. With none, tasks run here."""

    def __init__(self, count: int, timeout: float | None = None) -> None:
        self._count, self._timeout = count, timeout or math.inf
        self._all = [_Worker() for _ in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.keep(0)

    def keep(self, count: int) -> None:
        """End all but the first few."""
        self._end(self._all[count:])

    def run(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T | Failure]]:
        """Each task's index and outcome, as it ends.

        The first free process takes the next task, so tasks given singly all go to one process.
        """
        if not self._count:
            yield from enumerate(map(_attempt, tasks))
            return
        waiting = deque(enumerate(tasks))
        busy: dict[_Worker, tuple[int, float]] = {}
        while waiting or busy:
            while waiting and len(busy) < self._count:
                index, task = waiting.popleft()
                worker = self._free(busy)
                worker.pipe.send(task)
                busy[worker] = index, time.monotonic() + self._timeout
            left = min(deadline for _, deadline in busy.values()) - time.monotonic()
            wait([worker.pipe for worker in busy], max(left, 0) if math.isfinite(left) else None)
            for worker, (index, deadline) in list(busy.items()):
                if worker.pipe.poll():
                    outcome, usable = worker.receive()
                elif time.monotonic() >= deadline:
                    worker.process.kill()
                    outcome, usable = Failure(f"it took over {self._timeout:g} s", True), False
                else:
                    continue
                del busy[worker]
                if not usable:
                    self._end([worker])
                yield index, outcome

    def _free(self, busy: "dict[_Worker, Any]") -> "_Worker":
        self._end([w for w in self._all if w not in busy and not w.process.is_alive()])
        if len(busy) == len(self._all):
            self._all.append(_Worker())
        return next(worker for worker in self._all if worker not in busy)

    def _end(self, workers: "Sequence[_Worker]") -> None:
        # One that leaves by itself also removes its semaphores and temporary files.
        for worker in workers:
            with suppress(OSError):
                worker.pipe.send(None)
        deadline = time.monotonic() + _LEAVING_SECONDS
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.process.kill()
            worker.process.join()
            worker.pipe.close()
            self._all.remove(worker)


class _Worker:
    def __init__(self) -> None:
        context = get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def receive(self) -> tuple[Any, bool]:
        """A task's outcome, and whether the process can take another."""
        try:
            outcome, usable = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            return Failure(f"its process ended with status {self.process.exitcode}"), False
        return outcome, usable


def _serve(pipe: Connection) -> None:
    try:
        while task := pipe.recv():
            outcome = _attempt(task)
            pipe.send((outcome, not has_faulted()))
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        return  # the run has ended


def has_faulted() -> bool:
    """Whether a kernel has spoilt this process's device. If not, its cached memory is freed."""
    return isinstance(_attempt(_release_device), Failure)


def _release_device() -> None:
    """Raises if a kernel has faulted."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _attempt(task: Callable[[], T]) -> T | Failure:
    try:
        return task()
    except Exception as error:  # as words, since a compiler's exception may not survive pickling
        return Failure(describe(error))


def describe(failure: Exception) -> str:
    """Compilers quote source first and give the reason last, so a long message keeps both ends."""
    words = f"{type(failure).__name__}: {failure}"
    return words if len(words) <= 800 else f"{words[:300]} ... {words[-500:]}"
