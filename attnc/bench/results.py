"""What was measured, and the figures that follow from it. Needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from statistics import geometric_mean
from typing import Any, Literal

from attnc.bench.suite import CASES, TRAINING

Status = Literal["ok", "wrong", "failed", "absent"]


@dataclass(frozen=True)
class Work:
    flops: int  # two products for each visible pair of a query and a key
    bytes: int  # each query, output and visible cache entry, once


@dataclass(frozen=True)
class Ceilings:
    launch_us: float
    flops_per_us: float
    bytes_per_us: float

    def floor_us(self, work: Work) -> float:
        return self.launch_us + max(work.flops / self.flops_per_us, work.bytes / self.bytes_per_us)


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
    part: str = CASES
    baseline: str | None = None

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

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "CaseResult":
        given = {each.name: record[each.name] for each in fields(cls) if each.name in record}
        given["rivals"] = {name: Measurement(**each) for name, each in record["rivals"].items()}
        for name in ("ours", "ours_with_planning"):
            given[name] = Measurement(**record[name])
        return cls(**given)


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
    # Over each rival alone: the cases that both got right, and the speed-up on those.
    by_rival: Mapping[str, tuple[int, float]]


def summarise(results: Sequence[CaseResult]) -> dict[str, Summary]:
    """Means for each part, leaving out the cases that are timed only against each other.

    Latent attention (MLA) is a different kind of kernel, so the workloads' cases also get means
    with and without it.
    """
    cases = [result for result in results if result.part == CASES]
    groups = {
        "standard": [result for result in cases if not result.latent],
        "latent": [result for result in cases if result.latent],
        "all": cases,
    }
    paired = {name for r in results if r.baseline for name in (r.case, r.baseline)}
    for result in results:
        if result.part == TRAINING or (result.part != CASES and result.case not in paired):
            groups.setdefault(result.part, []).append(result)
    return {name: _summary(group) for name, group in groups.items() if group}


@dataclass(frozen=True)
class Ratio:
    """Our time on a case over our time on its baseline. None unless both outputs were right."""

    case: str
    baseline: str
    time: float | None
    time_with_planning: float | None


def ratios(results: Sequence[CaseResult]) -> list[Ratio]:
    def over(case: Measurement, baseline: Measurement) -> float | None:
        return case.valid_us / baseline.valid_us if case.valid_us and baseline.valid_us else None

    named = {result.case: result for result in results}
    return [
        Ratio(
            result.case,
            baseline.case,
            over(result.ours, baseline.ours),
            over(result.ours_with_planning, baseline.ours_with_planning),
        )
        for result in results
        if (baseline := named.get(result.baseline or ""))
    ]


def _summary(results: Sequence[CaseResult]) -> Summary:
    speedups = {result.case: result.speedup for result in results if result.speedup}
    slowest = min(speedups, key=speedups.__getitem__, default=None)
    by_rival: dict[str, list[float]] = {}
    for result in results:
        for name, theirs in result.rivals.items():
            if theirs.valid_us and result.ours.valid_us:
                by_rival.setdefault(name, []).append(theirs.valid_us / result.ours.valid_us)
    return Summary(
        cases=len(results),
        compared=len(speedups),
        speedup=_mean(list(speedups.values())),
        speedup_with_planning=_mean([result.speedup_with_planning for result in results]),
        slowest_case=slowest,
        slowest_speedup=speedups[slowest] if slowest else None,
        over_floor=_mean([us / r.floor_us for r in results if (us := r.ours.valid_us)]),
        by_rival={name: (len(each), geometric_mean(each)) for name, each in by_rival.items()},
    )


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value]
    return geometric_mean(known) if known else None
