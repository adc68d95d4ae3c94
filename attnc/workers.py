"""The processes of `verify`, `bench` and `tune`. They run tasks, and may be lost to them.

A kernel's fault spoils its process's CUDA context for good, a compiler may crash, and only killing
the process ends a kernel that hangs. The standard pools survive none of these.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from typing import Self, TypeVar

T = TypeVar("T")

_LEAVING_SECONDS = 3


@dataclass(frozen=True)
class Failure:
    words: str
    timed_out: bool = False


class Workers:
    """Up to `count` processes, started as they are needed. With none, tasks run here.

    A thread waits on each busy process, so that the queue moves while the caller does other work.
    """

    def __init__(self, count: int, timeout: float | None = None) -> None:
        self.count, self._timeout = count, timeout
        self._threads = ThreadPoolExecutor(max(count, 1))
        # Guards the rest. Starting a process reaps those that have ended, so it guards both too.
        self._lock = threading.Lock()
        self._all: list[_Worker] = []
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Tasks that have not ended are given up."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            for worker in self._all:
                if worker.busy:
                    worker.process.kill()
        self._threads.shutdown()
        self.keep(0)

    def submit(self, task: Callable[[], T]) -> Future[T | Failure]:
        """The first free process takes it, so tasks given singly all go to one process."""
        return self._threads.submit(self._run, task)

    def call(self, task: Callable[[], T]) -> T | Failure:
        return self.submit(task).result() if self.count else _attempt(task)

    def run(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T | Failure]]:
        """Each task's index and outcome, as it ends."""
        if not self.count:
            return enumerate(map(_attempt, tasks))
        places = {self.submit(task): index for index, task in enumerate(tasks)}
        return ((places[future], future.result()) for future in as_completed(places))

    def keep(self, count: int) -> None:
        """End all but the first few. No task may be running."""
        self._end(self._all[count:])

    def _run(self, task: Callable[[], T]) -> T | Failure:
        with self._lock:
            if self._closed:
                return Failure("the run has ended")
            worker = next((w for w in self._all if not w.busy and w.process.is_alive()), None)
            if worker is None:
                self._all.append(worker := _Worker())
            worker.busy = True
        outcome: T | Failure
        try:
            worker.pipe.send(task)
            if worker.pipe.poll(self._timeout):
                outcome, usable = worker.pipe.recv()
            else:
                worker.process.kill()
                outcome, usable = Failure(f"it took over {self._timeout:g} s", True), False
        except (EOFError, OSError):
            self._end([worker])
            return Failure(f"its process ended with status {worker.process.exitcode}")
        if usable:
            worker.busy = False
        else:
            self._end([worker])
        return outcome

    def _end(self, workers: "Sequence[_Worker]") -> None:
        # One that leaves by itself also removes its semaphores and temporary files.
        for worker in workers:
            with suppress(OSError):
                worker.pipe.send(None)
        deadline = time.monotonic() + _LEAVING_SECONDS
        for worker in workers:
            wait([worker.process.sentinel], max(deadline - time.monotonic(), 0))
            with self._lock:
                worker.process.kill()
                worker.process.join()
                worker.pipe.close()
                self._all.remove(worker)


class _Worker:
    def __init__(self) -> None:
        # CUDA does not survive a fork.
        context = get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()
        self.busy = False


def _serve(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):  # the run has ended
        import torch

        # The workers already fill the cores.
        torch.set_num_threads(1)
        while task := pipe.recv():
            outcome = _attempt(task)
            pipe.send((outcome, not has_faulted()))


def has_faulted() -> bool:
    """Whether a kernel has spoilt this process's device. If not, its cached memory is freed."""
    return isinstance(_attempt(_release_device), Failure)


def _release_device() -> None:
    """Raises if a kernel has faulted."""
    import torch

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
