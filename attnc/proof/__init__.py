"""Proves, with z3, that a variant's kernels skip and unmask only what its mask allows."""

from dataclasses import replace
from typing import TYPE_CHECKING

from attnc.proof.verdict import Proof, Verdict
from attnc.targets.base import required

if TYPE_CHECKING:
    from attnc.codegen.program import Program
    from attnc.proof.stages import Stages

__all__ = ["Proof", "Verdict", "prove"]

_TRANSPOSED = "in the backward pass's walk, where queries and keys change places"


def prove(*walks: "Program | Stages", seconds: float = 60) -> Proof:
    """The claims are about the functions of `walks`, which every target prints."""
    required("a proof", "z3", "prove", "z3-solver")
    from attnc.proof.claims import claims
    from attnc.proof.search import settle
    from attnc.proof.stages import Stages, stages_of

    stages = (each if isinstance(each, Stages) else stages_of(each) for each in walks)
    named = (
        claim if each.along == "k" else replace(claim, text=f"{claim.text}, {_TRANSPOSED}")
        for each in stages
        for claim in claims(each)
    )
    return settle(named, seconds)
