"""From an adapter's arguments to an op. Each distinct spec is compiled once."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from attnc.call import loading
from attnc.call.op import Op
from attnc.call.tracing import is_traced
from attnc.call.wording import describe, flag, integer, number, wrong
from attnc.compat.refusals import positive
from attnc.dsl.errors import InputError, SpecError
from attnc.dsl.ir import INT_MAX, INT_MIN
from attnc.dsl.names import FIELDS

SINKS = "input sinks: f32[heads]; sink = sinks[h]"
# An input, so that models that differ only in their scale share kernels.
SCALE = "input dot_scale: f32; scale = dot_scale"
# torch counts queries from 0, and a spec from the first of its last `q_len` positions.
FROM_ZERO = "q - (kv_len - q_len)"


def op_for(like: Any, target: Any, *statements: str, **values: Any) -> Any:
    """`values` are fields, and `let`s for the statements. `like` is any array of the call.

    While torch traces the call, the result can only be called and appended with.
    """
    if is_traced(like):
        from attnc.call.torch.recording import TracedOp, constant, static

        numbers = static(*values.values())
        return TracedOp(constant(_identity, target, statements, tuple(values), numbers))
    return compiled(target, statements, tuple(values), tuple(values.values()))


def band(left: int, right: int) -> tuple[str, dict[str, int]]:
    """The mask of `left` keys before the query's own and `right` after it; -1 is no limit."""
    if not 0 <= left < INT_MAX:
        if right > 0:
            return "mask = k - q <= right", {"right": right}
        return "mask = true" if right else "mask = causal", {}
    if right > 0:
        return "mask = -right <= q - k <= left", {"left": left, "right": right}
    return "mask = q - k < span" if right else "mask = window(span)", {"span": left + 1}


def window_of(window_size: Sequence[int] | None, causal: bool) -> tuple[int, int]:
    flag("causal", causal)
    if window_size is None:
        return -1, 0 if causal else -1
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise wrong("window_size", "None or (left, right)", describe(window_size))
    left, right = (integer("window_size", side, INT_MIN) for side in window_size)
    return left, 0 if causal else right


def flash_score(
    score: str, softcap: float, slopes: Any, values: dict[str, Any], inputs: dict[str, Any]
) -> str:
    """The statements that put FlashAttention's softcap and ALiBi on `score`.

    What they read is added to `values` and `inputs`.
    """
    if number("softcap", softcap):
        score, values["cap"] = f"softcap({score}, cap)", positive("softcap", softcap)
    if slopes is None:
        return f"score = {score}"
    inputs["slopes"] = slopes
    dims, at = ("heads", "h") if getattr(slopes, "ndim", 1) == 1 else ("requests, heads", "r, h")
    return f"input slopes: f32[{dims}]; score = {score} - slopes[{at}] * abs(q - k)"


def _identity(*key: Any) -> tuple[str, str]:
    return compiled(*key).identity


@cache
def compiled(target: Any, statements: tuple[str, ...], names: tuple[str, ...], values: Any) -> Op:
    lines = [
        f"{name} = {str(value).lower()}" if name in FIELDS else f"let {name} = {value}"
        for name, value in zip(names, values, strict=True)
    ]
    try:
        return loading.from_listing(
            "\n".join(["attention compat {", *lines, *statements, "}"]), target
        )
    except SpecError as error:
        # The caller wrote no spec, so its place in one would not help.
        raise InputError(f"these arguments describe no variant: {error.message}") from None
