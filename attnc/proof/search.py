"""Asking z3 for a counterexample to each claim in turn."""

import time
from collections.abc import Iterable

import z3

from attnc.proof.claim import Claim
from attnc.proof.verdict import Proof, Verdict

# A counterexample is easier to read, and to try, with lengths under one of these.
_SMALL = (64, 4096, 1 << 20)
# z3 counts its timeout in 32 bits.
_MOST_MILLISECONDS = 2**32 - 1


def settle(claims: Iterable[Claim], seconds: float) -> Proof:
    """A claim that z3 cannot settle does not hide a later one that it can refute."""
    deadline = time.monotonic() + seconds
    proved, left_open = 0, None
    for claim in claims:
        verdict, detail = _settle(claim, deadline)
        if verdict is Verdict.REFUTED:
            return Proof(verdict, proved, claim.text, detail)
        proved += verdict is Verdict.PROVED
        if verdict is Verdict.UNDECIDED and left_open is None:
            left_open = claim.text, detail
        if left_open and time.monotonic() > deadline:
            break
    return Proof(Verdict.UNDECIDED if left_open else Verdict.PROVED, proved, *left_open or ())


def _check(solver: z3.Solver, deadline: float) -> z3.CheckSatResult:
    left = min(1000 * (deadline - time.monotonic()), _MOST_MILLISECONDS)
    solver.set(timeout=max(int(left), 1))
    return solver.check()


def _settle(claim: Claim, deadline: float) -> tuple[Verdict, str]:
    solver, tile = z3.Solver(), claim.tile
    solver.add(*tile.facts(), z3.Not(claim.holds))
    answer = _check(solver, deadline)
    if answer == z3.sat and tile.definitions:
        for define in tile.definitions:  # which may add to them
            solver.add(define())
        solver.add(*tile.facts())
        answer = _check(solver, deadline)
    if answer == z3.unsat:
        return Verdict.PROVED, ""
    if answer == z3.unknown:
        late = time.monotonic() > deadline - 0.01
        return Verdict.UNDECIDED, "the time ran out" if late else f"z3: {solver.reason_unknown()}"
    if tile.approximations:
        return Verdict.UNDECIDED, f"z3 has no exact model of {min(tile.approximations)}"

    model = solver.model()
    solver.set(timeout=1000)
    for bound in _SMALL:
        small = (tile.names[name] <= bound for name in ("q_len", "kv_len", "r", "t"))
        if solver.check(*small) == z3.sat:
            model = solver.model()
            break
    return Verdict.REFUTED, "\n".join(tile.describe(model))
