"""Makes a failing case small."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from attnc.verify.attention import Outcome
from attnc.verify.case import DEFAULTS, Case, Request

# Runs are counted rather than timed, so that a failure shrinks alike on every machine.
_RUNS = 24


def shrink(case: Case, outcome: Outcome, run: Callable[[Case], Outcome]) -> tuple[Case, Outcome]:
    """Greedy: take the first simpler case that still fails, until none does.

    On a lost device every case fails, so shrinking stops at the one that lost it.
    """
    tried = {case}
    # A step that cured the fault once would do so again, and a run can take seconds.
    useless: set[str] = set()
    while len(tried) <= _RUNS and not outcome.device_may_be_lost:
        steps = _simpler(case, outcome)
        step = next((s for s in steps if s[0] not in useless and s[1] not in tried), None)
        if step is None:
            break
        name, candidate = step
        tried.add(candidate)
        if (result := run(candidate)).fault:
            case, outcome = candidate, result
        else:
            useless.add(name)
    return case, outcome


def _simpler(case: Case, outcome: Outcome) -> Iterator[tuple[str, Case]]:
    """Named steps, the boldest first."""
    requests = case.requests
    if len(requests) > 1:
        if outcome.request is not None:
            yield "alone", replace(case, requests=(requests[outcome.request],))
        half = len(requests) // 2
        for part in requests[:half], requests[half:]:
            yield f"only {part}", replace(case, requests=part)
    for name in case.options():
        # Without one of these a case would be larger, or of another kind.
        if name not in ("kv_heads", "span", "pages", *["gradients", "dense"] * case.gradients):
            yield name, replace(case, **{name: DEFAULTS[name]})
    index = outcome.request or 0
    q_len, kv_len = requests[index]
    smaller = {
        "decode": Request(min(q_len, 1), kv_len),
        "fewer rows": Request((q_len + 1) // 2, kv_len),
        "prefill": Request(q_len, min(q_len, kv_len)),
        "half the keys": Request(q_len, kv_len // 2),
        "fewer keys": Request(q_len, kv_len - kv_len // 8),
        "one key fewer": Request(q_len, max(kv_len - 1, 0)),
    }
    for name, request in smaller.items():
        changed = *requests[:index], request, *requests[index + 1 :]
        yield name, replace(case, requests=(request,) * len(requests) if case.dense else changed)
