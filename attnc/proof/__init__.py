"""Proves, with z3, that a variant's kernels skip and unmask only what its mask allows."""

from attnc.codegen.program import Program
from attnc.proof.stages import Stages, along_keys, along_queries
from attnc.proof.verdict import Proof, Verdict
from attnc.targets.base import required

__all__ = ["Proof", "Verdict", "along_queries", "prove"]


def prove(lowered: Program | Stages, seconds: float = 60) -> Proof:
    """The claims are about the functions of `lowered`, which every target prints."""
    required("a proof", "z3", "prove", "z3-solver")
    from attnc.proof.claims import claims
    from attnc.proof.search import settle

    stages = along_keys(lowered) if isinstance(lowered, Program) else lowered
    return settle(claims(stages), seconds)
