"""The request that a mask is drawn for, and the one that its cost is given for."""

from attnc.dsl.errors import InputError
from attnc.dsl.ir import Variant
from attnc.explain import MOST_KEYS, given
from attnc.explain.given import Inputs
from attnc.verify.analysis import constants
from attnc.verify.case import Request

_MOST_BY_DEFAULT = 1 << 17
_USUAL_KEYS = 8192


def telling_length(variant: Variant) -> int:
    """Long enough to show the mask's largest constant a few times over, or at least once."""
    reachable = [n for n in constants(variant) if n < _MOST_BY_DEFAULT]
    return min(max(4 * max(reachable, default=0) // 256 * 256, 1024), _MOST_BY_DEFAULT)


def requests(
    variant: Variant, inputs: Inputs | None, tokens: int | None, context: int | None
) -> tuple[Request, Request]:
    """They differ only where nothing gives a length, and a short one makes a clearer picture."""
    covered = given.positions(variant, inputs)
    if inputs is None:
        least = (max(telling_length(variant), n) for n in (0, _USUAL_KEYS))
        lengths = (context or max(min([n, *covered.values()]), tokens or 1) for n in least)
        drawn, costed = (Request(tokens or n, n) for n in lengths)
        return drawn, costed

    listed = given.size_of(variant, inputs, "tokens")
    if tokens and listed and tokens > listed:
        raise InputError(f"--tokens is {tokens:,}, but the inputs have {listed:,} tokens")
    if listed and not tokens and given.size_of(variant, inputs, "requests") not in (None, 1):
        raise InputError("the inputs are of several requests: add --tokens, for the first of them")
    tokens = tokens or listed
    implied = [max(n, tokens or 1) for n in sorted(covered.values(), reverse=True)]
    usual = tokens if tokens and listed else max(telling_length(variant), _USUAL_KEYS, tokens or 1)
    for length in [context] if context else implied or [usual]:
        kv_len = min(length, MOST_KEYS)
        request = Request(min(tokens or kv_len, MOST_KEYS), kv_len)
        if not given.are_too_short(variant, inputs, request):
            return request, request
    short = ", ".join(f"`{name}` covers {n:,}" for name, n in covered.items() if n < kv_len)
    raise InputError(f"a request of {kv_len:,} keys is longer than its inputs: {short}")
