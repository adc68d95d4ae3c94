"""When a kernel's result counts as right.

The yardstick is the error of plain PyTorch in the same dtype: no error of `out` may pass twice its
largest, plus one rounding of the largest value. Within that limit each token has a bound of its
own, so one token with large values cannot excuse the errors of the others. A token on which plain
PyTorch was lucky is allowed the error that is typical of the batch.

Where a spec permits products of e4m3, the yardstick also rounds its queries as they do, and a
rounding is that of e4m3.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attnc.dsl.ir import DType, Variant, is_builtin
from attnc.dsl.reference import Gradients, rounded_queries

# f32 kernels use the hardware's exp2 and sum in another order.
F32_SLACK = 1e-5
LSE_SLACK = 2e-5
# Beside 16-bit queries, `score` may use the hardware's tanh, which is good to 2**-11.
APPROXIMATE_LSE_SLACK = 2.0**-9
# Of a weight in e4m3; and for the lse, whose dot products are summed in about 14 bits.
E4M3_ROUNDING, E4M3_LSE_SLACK = 2.0**-4, 2.0**-8
# Devices flush f32 products that come near the subnormals.
_SMALLEST_SIZE = 1e-30

Result = tuple[Tensor, Tensor]  # out and lse


@dataclass(frozen=True)
class Comparison:
    """The element whose error is largest for its bound."""

    name: str
    index: tuple[int, ...]
    got: float
    expected: float
    bound: float
    # Error over bound: up to 1 passes. Infinite for a wrong NaN or infinity.
    ratio: float

    @property
    def passed(self) -> bool:
        return self.ratio <= 1

    def __str__(self) -> str:
        return (
            f"{self.name}{list(self.index)} is {self.got:.7g}, "
            f"expected {self.expected:.7g} within {self.bound:.3g}"
        )


def yardsticks(variant: Variant, q: Tensor, attend: Callable[..., Result]) -> tuple[Result, Result]:
    """The exact result and plain PyTorch's, from the reference as `attend(q, precision=)`."""
    exact, plain = (attend(q, precision=precision) for precision in (torch.float64, q.dtype))
    if variant.e4m3_products:
        plain = farther(exact, plain, attend(rounded_queries(q), precision=torch.float64))
    return exact, plain


def compare_out(got: Tensor, exact: Tensor, plain: Tensor, in_e4m3: bool = False) -> Comparison:
    """All are `[tokens, heads, value_dim]`: the kernel's in its own dtype, the float64 reference's
    and plain PyTorch's. The bound is twice plain's error plus one rounding of the output.
    """
    info = torch.finfo(got.dtype)
    rounding = E4M3_ROUNDING if in_e4m3 else info.eps / 2
    exact = exact.double()
    slack = rounding + (F32_SLACK if got.dtype is torch.float32 else 0)
    size, plain_error = _by_token(exact), _by_token(plain.double() - exact)
    # Below the least normal number, a rounding shrinks no further.
    limit = 2 * _largest(plain_error) + slack * max(_largest(size), info.tiny)

    nonzero = size > 0
    size = size.clamp(min=max(info.tiny, _SMALLEST_SIZE))
    # Rounding its probabilities costs plain PyTorch half a rounding of the output on average.
    typical = max(_median((plain_error / size)[nonzero]), rounding / 2)
    ceiling = (size * rounding / 2).clamp(min=_largest(plain_error))
    plain_error = plain_error.maximum((typical * size).minimum(ceiling))
    bound = (2 * plain_error + slack * size).clamp(max=limit)
    return _worst("out", got, exact, bound[:, None, None])


def compare_lse(got: Tensor, exact: Tensor, plain: Tensor, slack: float = LSE_SLACK) -> Comparison:
    """All are `[heads, tokens]`. The bound is twice plain's error plus `slack * (1 + |lse|)`."""
    exact = exact.double()
    plain_error = _by_token((plain.double() - exact).T)
    typical = _median(plain_error[exact.isfinite().any(0)])
    bound = 2 * plain_error.clamp(min=typical) + slack * (1 + _finite(exact).abs())
    return _worst("lse", got, exact, bound)


def lse_slack(variant: Variant) -> float:
    if variant.e4m3_products:
        return E4M3_LSE_SLACK
    plain_score = is_builtin(variant.score, "s")
    return LSE_SLACK if plain_score or variant.dtype is DType.F32 else APPROXIMATE_LSE_SLACK


def compare(variant: Variant, got: Result, exact: Result, plain: Result) -> Comparison:
    """The worse of out and lse."""
    out = compare_out(got[0], exact[0], plain[0], variant.e4m3_products)
    lse = compare_lse(got[1], exact[1], plain[1], lse_slack(variant))
    return lse if lse.ratio > out.ratio else out


def compare_gradients(
    dtype: torch.dtype, got: Gradients, exact: Gradients, plain: Gradients, sizes: Gradients
) -> Comparison:
    """The worst of `got`'s, by the rule for `out`: twice plain's error, plus one rounding.

    A gradient's terms may cancel, so a rounding is of their size where that is the larger. It is
    also the typical error, which is allowed where plain PyTorch was lucky. Each row of `q`, `k` and
    `v` has a bound of its own, and each input has one.
    """
    info = torch.finfo(dtype)
    rounding = info.eps / 2
    slack = rounding + (F32_SLACK if dtype is torch.float32 else 0)

    def judged(name: str, is_input: bool, got: Tensor, *others: Tensor) -> Comparison:
        exact, plain, terms = others
        if not exact.numel():
            return _worst(name, got, exact, exact)
        size, error, terms = (
            _finite(x).abs().amax(() if is_input else -1, keepdim=True)
            for x in (exact, plain - exact, terms)
        )
        size = size.maximum(terms).clamp(min=max(info.tiny, _SMALLEST_SIZE))
        bound = 2 * error.maximum(rounding * terms) + slack * size
        if is_input and got.itemsize == 2:  # it is rounded once more, to that input's type
            own = torch.finfo(got.dtype)
            bound = bound + own.eps / 2 * _finite(exact).abs().clamp(min=own.tiny)
        return _worst(name, got, exact, bound)

    all_four = got, exact, plain, sizes
    found = [
        judged(f"d_{name}", False, *(getattr(each, name) for each in all_four))
        for name in "qkv"
        if getattr(got, name) is not None
    ]
    found += [judged(f"d_{n}", True, *(each.inputs[n] for each in all_four)) for n in got.inputs]
    return max(found, key=lambda each: each.ratio)


def farther(exact: Result, a: Result, b: Result) -> Result:
    """Of two baselines, each element from the one whose error is larger."""
    out, lse = (
        y.where((y - e).abs() > (x - e).abs(), x) for e, x, y in zip(exact, a, b, strict=True)
    )
    return out, lse


def _worst(name: str, got: Tensor, exact: Tensor, bound: Tensor) -> Comparison:
    if got.shape != exact.shape:
        raise ValueError(f"{name} has shape {list(got.shape)}, not {list(exact.shape)}")
    if not got.numel():
        return Comparison(name, (), 0.0, 0.0, 0.0, 0.0)
    got = got.to(exact.device, torch.float64)
    bound = bound.expand_as(exact).masked_fill(~exact.isfinite(), 0)
    ratio = ((got - exact).abs() / bound).nan_to_num(nan=math.inf, posinf=math.inf)
    ratio = ratio.masked_fill((got == exact) | (got.isnan() & exact.isnan()), 0)
    at = tuple(map(int, np.unravel_index(int(ratio.argmax()), ratio.shape)))
    return Comparison(name, at, *(float(x[at]) for x in (got, exact, bound, ratio)))


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


def _by_token(x: Tensor) -> Tensor:
    """The largest finite magnitude along all but the first dimension."""
    return _finite(x).abs().flatten(1).amax(1)


def _median(x: Tensor) -> float:
    return float(x.median()) if x.numel() else 0.0


def _largest(x: Tensor) -> float:
    return float(x.max()) if x.numel() else 0.0
