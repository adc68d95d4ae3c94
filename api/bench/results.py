"""What was measured, and the figures that follow from it. Needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any, Literal

Status = Literal["ok", "wrong", "failed", "absent"]


@dataclass(frozen=True)
class Measurement:
    """One kernel on one case."""

    status: Status
    us: float | None = None
    error: float | None = None  # the worst sampled row's ‖out - reference‖ / ‖reference‖
    detail: str = ""

    @property
    def valid_us(self) -> float | None:
        """A time counts only if the output was right."""
        return self.us if self.status == "ok" else None


@dataclass(frozen=True)
class CaseResult:
    case: str
    latent: bool
    flops: int
    bytes: int
    floor_us: float
    ours: Measurement  # given the step's plan, as every rival is
    ours_with_planning: Measurement
    rivals: Mapping[str, Measurement]

    @property
    def passed(self) -> bool:
        return self.ours.status == self.ours_with_planning.status == "ok"

    @property
    def rival(self) -> str | None:
        """The fastest rival whose output was right."""
        times = {name: us for name, rival in self.rivals.items() if (us := rival.valid_us)}
        return min(times, key=times.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return self._rival_over(self.ours)

    @property
    def speedup_with_planning(self) -> float | None:
        return self._rival_over(self.ours_with_planning)

    def _rival_over(self, ours: Measurement) -> float | None:
        theirs = self.rivals[self.rival].us if self.rival else None
        return theirs / ours.valid_us if theirs and ours.valid_us else None

    def as_json(self) -> dict[str, Any]:
        derived = ("rival", "speedup", "speedup_with_planning", "passed")
        return asdict(self) | {name: getattr(self, name) for name in derived}


@dataclass(frozen=True)
class Summary:
    """Geometric means over a group of cases. The speed-ups cover the `compared` ones."""

    cases: int
    compared: int
    speedup: float | None
    speedup_with_planning: float | None
    slowest_case: str | None
    slowest_speedup: float | None
    over_floor: float | None


def summarise(results: Sequence[CaseResult]) -> dict[str, Summary]:
    """Latent attention (MLA) is a different kind of kernel, so it gets its own means."""
    groups = {
        "standard": [result for result in results if not result.latent],
        "latent": [result for result in results if result.latent],
    }
    return {name: _summary(group) for name, group in groups.items() if group}


def _summary(results: Sequence[CaseResult]) -> Summary:
    speedups = {result.case: result.speedup for result in results if result.speedup}
    slowest = min(speedups, key=speedups.__getitem__, default=None)
    return Summary(
        cases=len(results),
        compared=len(speedups),
        speedup=_mean(list(speedups.values())),
        speedup_with_planning=_mean([result.speedup_with_planning for result in results]),
        slowest_case=slowest,
        slowest_speedup=speedups[slowest] if slowest else None,
        over_floor=_mean([us / r.floor_us for r in results if (us := r.ours.valid_us)]),
    )


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value]
    return geometric_mean(known) if known else None
