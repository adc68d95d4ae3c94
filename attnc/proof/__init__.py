"""Proves, with z3, that a variant's kernels skip and unmask only what its mask allows."""

from dataclasses import dataclass
from enum import StrEnum

from attnc.codegen.lower import Lowered
from attnc.dsl.errors import TargetError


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


def prove(lowered: Lowered, seconds: float = 60) -> Proof:
    """The claims are about the functions of `lowered`, which every target prints."""
    try:
        import z3  # noqa: F401
    except ImportError:
        raise TargetError(
            "proofs need z3; install attnc with its `prove` extra, or run `pip install z3-solver`"
        ) from None
    from attnc.proof.search import settle

    return settle(lowered, seconds)
