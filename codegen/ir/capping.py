"""Recognising a soft cap, whose two factors a kernel can fold into products it makes anyway."""

from dataclasses import dataclass

from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Prim, Value

# Within this, a factor's product with a scale neither overflows nor vanishes where the score's own
# arithmetic would not, and a capped logit is too small for its rounding to show in a weight.
_LEAST, _MOST = 1e-3, 1e3


@dataclass(frozen=True)
class Cap:
    """The score is `height * tanh(slope * s)`. Both are positive."""

    height: float
    slope: float


def _factored(value: Value) -> tuple[Value, float]:
    """`build.mul` puts a constant last."""
    if value.prim is Prim.MUL and isinstance(factor := value.args[1].data, float):
        return value.args[0], factor
    return value, 1.0


def cap_of(score: Function | None) -> Cap | None:
    if score is None or score.names != ("s",):
        return None
    (logit,) = score.results.values()
    squashed, height = _factored(logit)
    if squashed.prim is not Prim.TANH:
        return None
    argument, slope = _factored(squashed.args[0])
    is_moderate = all(_LEAST <= factor <= _MOST for factor in (height, slope))
    return Cap(height, slope) if argument is score.params[0] and is_moderate else None
