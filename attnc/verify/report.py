"""What verification found."""

from dataclasses import dataclass

from attnc.targets.base import Reach


@dataclass(frozen=True)
class Failure:
    # As `--case` takes it, after shrinking.
    case: str
    message: str
    command: str

    def __str__(self) -> str:
        return f"case {self.case}: {self.message}\nrepeat it with: {self.command}"


@dataclass(frozen=True)
class Report:
    variant: str
    target: str
    reach: Reach
    # The device's name, or the architecture that was built for.
    device: str
    # Cases run, up to the first that failed; or kernels built.
    cases: int
    # The largest error over its bound, among the cases that passed.
    worst: float
    seconds: float
    # What was left out.
    notes: tuple[str, ...] = ()
    failure: Failure | None = None
    # Of a run on a device: which of the target's kinds of kernel ran, and the hash of its source.
    architecture: str = ""
    source_sha256: str = ""

    @property
    def passed(self) -> bool:
        return self.failure is None

    def __str__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        lines = [f"{self.variant} on {self.target}: {verdict}, {self.reach} ({self.device})"]
        return "\n".join([*lines, *self.notes, *([str(self.failure)] if self.failure else [])])
