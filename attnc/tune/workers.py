"""Compiling and verifying in other processes. The compilers keep what they make on disk."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import torch

from attnc import targets
from attnc.bench.run import describe
from attnc.dsl import parse
from attnc.targets.base import Tunable
from attnc.verify.run import verify


@dataclass(frozen=True)
class Task:
    """Build for `architecture` with no device, or else verify on `device`."""

    spec: str
    target: str
    settings: tuple[tuple[str, int], ...]
    architecture: str = ""
    device: str = ""

    def run(self) -> str | None:
        """What went wrong, in words: a compiler's exception may not survive pickling."""
        try:
            target = targets.get(self.target)
            assert isinstance(target, Tunable)
            program, tuned = parse(self.spec), target.tuned(dict(self.settings))
            if self.architecture:
                tuned.build(program.variant(None), self.architecture)
                return None
            failure = verify(program, target=tuned, device=self.device).failure
        except Exception as error:
            return describe(error)
        return f"case {failure.case}: {failure.message}" if failure else None


class Workers:
    """With one job there is no other process, and a task runs when its result is asked for."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._pool: ProcessPoolExecutor | None = None
        self._futures: dict[Task, Future[str | None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def start(self, tasks: Sequence[Task]) -> None:
        """Tasks of the same variants that were asked for earlier, and still wait, are dropped."""
        if self.jobs == 1:
            return
        specs = {task.spec for task in tasks}
        for task, future in list(self._futures.items()):
            if task.spec in specs and task not in tasks and future.cancel():
                del self._futures[task]
        if self._pool is None:
            # CUDA does not survive a fork. The workers already fill the cores.
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(self.jobs, context, torch.set_num_threads, (1,))
        # `result` mends a broken pool.
        with suppress(BrokenProcessPool):
            for task in tasks:
                if task not in self._futures:
                    self._futures[task] = self._pool.submit(task.run)

    def result(self, task: Task) -> str | None:
        """A compiler that crashes takes every task with it, so this one is tried again alone."""
        if self.jobs == 1:
            return task.run()
        for _ in range(2):
            if task not in self._futures:
                self.start([*self._futures, task])
            with suppress(BrokenProcessPool):
                if task in self._futures:
                    return self._futures[task].result()
            self._close()
        return "its process died"

    def _close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
        self._futures = {
            task: future
            for task, future in self._futures.items()
            if future.done() and not future.cancelled() and future.exception() is None
        }
