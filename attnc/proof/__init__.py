"""Proves, with z3, that a variant's kernels skip and unmask only what its mask allows."""

from attnc.codegen.program import Program
from attnc.proof.verdict import Proof, Verdict
from attnc.targets.base import required

__all__ = ["Proof", "Verdict", "prove"]


def prove(lowered: Program, seconds: float = 60) -> Proof:
    """The claims are about the functions of `lowered`, which every target prints."""
    required("a proof", "z3", "prove", "z3-solver")
    from attnc.proof.search import settle

    return settle(lowered, seconds)
