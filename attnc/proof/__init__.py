"""Proves, with z3, that a variant's kernels skip and unmask only what its mask allows."""

from attnc.codegen.program import Program
from attnc.dsl.errors import TargetError
from attnc.proof.verdict import Proof, Verdict

__all__ = ["Proof", "Verdict", "prove"]


def prove(lowered: Program, seconds: float = 60) -> Proof:
    """The claims are about the functions of `lowered`, which every target prints."""
    try:
        import z3  # noqa: F401
    except ImportError:
        raise TargetError(
            "proofs need z3; install attnc with its `prove` extra, or run `pip install z3-solver`"
        ) from None
    from attnc.proof.search import settle

    return settle(lowered, seconds)
