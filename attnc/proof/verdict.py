"""What an attempt at a proof comes to."""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    PROVED = "proved"
    REFUTED = "refuted"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Proof:
    verdict: Verdict
    claims: int  # that were proved
    # The claim that failed or was left open, and a counterexample or a reason.
    claim: str = ""
    detail: str = ""
