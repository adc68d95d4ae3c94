"""Proves, with z3, that a variant's kernels skip and unmask only what its mask allows."""

from typing import TYPE_CHECKING

from attnc.proof.verdict import Proof, Verdict
from attnc.targets.base import required

if TYPE_CHECKING:
    from attnc.codegen.program import Program
    from attnc.proof.stages import Stages

__all__ = ["Proof", "Verdict", "prove"]


def prove(lowered: "Program | Stages", seconds: float = 60) -> Proof:
    """The claims are about the functions of `lowered`, which every target prints."""
    required("a proof", "z3", "prove", "z3-solver")
    from attnc.proof.claims import claims
    from attnc.proof.search import settle
    from attnc.proof.stages import Stages, along_keys

    stages = lowered if isinstance(lowered, Stages) else along_keys(lowered)
    return settle(claims(stages), seconds)
