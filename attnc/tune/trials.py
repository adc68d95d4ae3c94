"""Timing one variant's schedules on its batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from attnc.bench.problem import make_problem
from attnc.bench.run import Judge, our_launch
from attnc.bench.suite import Batch
from attnc.bench.timing import Timer, time_graph
from attnc.call.op import Op
from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import Tunable
from attnc.tune.search import Times
from attnc.tune.tasks import Task, Tasks
from attnc.tuned.settings import Choices, Settings, spelled
from attnc.workers import describe, has_faulted

# Many short timings in turn resist a drifting clock better than a few long ones.
QUICK_TIMER: Timer = partial(time_graph, milliseconds=5)
# Only keeps a schedule that skips work from leading the search: the winner meets the tolerance of
# `verify`. Rounding to bf16 alone gives about 0.003.
_GROSS_ERROR = 0.05


@dataclass(frozen=True)
class Subject:
    """What one search is about."""

    variant: Variant
    batches: Mapping[str, Batch]
    target: Tunable
    device: torch.device
    architecture: str
    choices: Choices

    def builds(self, candidates: Sequence[Settings]) -> list[Task]:
        """Those that can be made ahead of a launch."""
        if self.device.type == "cpu" or self.architecture not in self.target.architectures:
            return []
        return [self._task(settings, architecture=self.architecture) for settings in candidates]

    def verification(self, settings: Settings) -> Task:
        return self._task(settings, device=str(self.device))

    def _task(self, settings: Settings, **place: str) -> Task:
        knobs = tuple(sorted(settings.items()))
        return Task(self.variant.listing, self.target.name, knobs, **place)


class Trials:
    """A `Track` on a device. It holds every batch's tensors, so that all schedules see the same."""

    def __init__(self, subject: Subject, tasks: Tasks, timer: Timer) -> None:
        self._subject, self._tasks, self._timer = subject, tasks, timer
        self._problems = {
            name: make_problem(subject.variant, batch, subject.device)
            for name, batch in subject.batches.items()
        }
        self._judges = {name: Judge(problem) for name, problem in self._problems.items()}
        self._ops: dict[str, Op] = {}
        # By their settings' spelling, with the reason.
        self.refused: dict[str, str] = {}

    @property
    def timed(self) -> int:
        return len(self._ops.keys() - self.refused.keys())

    def expect(self, candidates: Sequence[Settings]) -> None:
        self._tasks.start(self._subject.builds(candidates))

    def lap(self, contenders: Sequence[Settings], incumbent: Settings) -> list[Times | None]:
        # Ahead of the first timing, so that the card does not cool between contenders.
        names = [self._prepare(settings) for settings in contenders]
        times: dict[str, list[float]] = {name: [] for name in names}
        for batch in self._problems:
            for name in names:
                if name not in self.refused:
                    try:
                        times[name].append(self._time(name, batch))
                    except torch.OutOfMemoryError:
                        raise
                    except Exception as error:  # a compiler or a driver raises all sorts
                        self.refused[name] = f"on {batch}, {describe(error)}"
                        if has_faulted():
                            raise self._refusal(name) from error
        if spelled(incumbent) in self.refused:
            raise self._refusal(spelled(incumbent))
        return [None if name in self.refused else times[name] for name in names]

    def _refusal(self, name: str) -> TargetError:
        return TargetError(f"{name}: {self.refused[name]}")

    def _prepare(self, settings: Settings) -> str:
        name, subject = spelled(settings), self._subject
        if name not in self._ops and name not in self.refused:
            try:
                for build in subject.builds([settings]):
                    if fault := self._tasks.fault(build):
                        self.refused[name] = fault
                        return name
                self._ops[name] = Op(subject.variant, subject.target.tuned(settings))
            except TargetError as error:
                self.refused[name] = describe(error)
        return name

    def _time(self, name: str, batch: str) -> float:
        timing = self._timer(our_launch(self._ops[name], self._problems[batch]))
        error = self._judges[batch].error(timing.out)
        if not error <= _GROSS_ERROR:
            raise TargetError(f"the result is wrong: a row's relative error is {error:.3g}")
        return timing.us
