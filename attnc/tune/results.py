"""What a search found."""

from dataclasses import dataclass
from statistics import geometric_mean


@dataclass(frozen=True)
class BatchTimes:
    batch: str
    default_us: float
    tuned_us: float

    @property
    def ratio(self) -> float:
        return self.default_us / self.tuned_us


@dataclass(frozen=True)
class Result:
    variant: str
    target: str
    device: str
    architecture: str
    defaults: dict[str, int]
    # Empty if nothing beat the defaults.
    settings: dict[str, int]
    # Timed after the search, so that its lucky laps do not count.
    batches: tuple[BatchTimes, ...]
    timed: int
    # The reason for each schedule that did not fit, did not build or was wrong.
    refused: dict[str, str]
    # False if time ran out.
    complete: bool
    seconds: float
    stored: bool = False

    @property
    def ratio(self) -> float:
        return geometric_mean(each.ratio for each in self.batches)
