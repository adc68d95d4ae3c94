"""Compiling and verifying in other processes. The compilers keep what they make on disk."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from attnc import targets
from attnc.dsl import parse
from attnc.targets.base import Tunable
from attnc.verify.run import verify
from attnc.workers import Failure, Workers


@dataclass(frozen=True)
class Task:
    """Build for `architecture` with no device, or else verify on `device`."""

    spec: str
    target: str
    settings: tuple[tuple[str, int], ...]
    architecture: str = ""
    device: str = ""

    def __call__(self) -> Failure | None:
        target = targets.get(self.target)
        assert isinstance(target, Tunable)
        program, tuned = parse(self.spec), target.tuned(dict(self.settings))
        if self.architecture:
            tuned.build(program.variant(None), self.architecture)
            return None
        failure = verify(program, target=tuned, device=self.device, dense=False).failure
        return Failure(f"case {failure.case}: {failure.message}") if failure else None


class Tasks:
    """With no other process, a task runs when its result is asked for."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._started: dict[Task, Future[Failure | None]] = {}

    def start(self, tasks: Sequence[Task]) -> None:
        """Tasks of the same variants that were asked for earlier, and still wait, are dropped."""
        specs = {task.spec for task in tasks}
        for task, future in list(self._started.items()):
            if task.spec in specs and task not in tasks and future.cancel():
                del self._started[task]
        for task in tasks:
            if self._workers.count and task not in self._started:
                self._started[task] = self._workers.submit(task)

    def fault(self, task: Task) -> str | None:
        future = self._started.get(task)
        failure = future.result() if future else self._workers.call(task)
        return failure.words if failure else None
