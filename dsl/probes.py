"""Masks that hide or show more than was meant, found by trying positions near their constants."""

from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.dsl.errors import SpecWarning
from attnc.dsl.folding import ARITHMETIC
from attnc.dsl.ir import INT_MAX, Apply, Builtin, Const, Expr, Op, Read, Type, mentions, walk
from attnc.dsl.source import Span

# A row in the middle of a very long request, where no constant of a real spec is near an end.
_MIDDLE, _FAR = 2**29 + 12345, 2**28
_MOST_TERMS = 1000
# What these give changes at more places than the constants tell.
_PERIODIC = {Op.MUL, Op.POW, Op.FLOORDIV, Op.MOD}
_Ints = NDArray[Any] | int


def hides_every_key(mask: Expr) -> bool:
    """Whatever the inputs hold."""
    near = _near(mask)
    if near is None:
        return False
    q = np.append(near, _MIDDLE)[:, None]
    return not any(
        np.any(_sees(mask, q, k, later, exact=False)[1])
        for later in (near[:: len(near) // 32 + 1] if mentions(mask, "kv_len") else [0])
        for k in (q - near, near, q + near)
    )


def doubts(mask: Expr, span: Span) -> Iterator[SpecWarning]:
    if hides_every_key(mask):
        remedy = "check each size and comparison, and whether an `and` should be an `or`"
        yield SpecWarning("this mask hides every key", span, remedy)
    elif (near := _near(mask)) is None:
        return
    elif _is_open_ahead(mask):
        message = "this mask hides distant earlier keys, but lets in every later one"
        yield SpecWarning(message, span, "add `and causal`, or write `window(n)`")
    elif term := _leak(mask, np.unique([*range(130), *near])):
        remedy = "add `and causal` to it; `first(n)` is `causal and k < n`"
        yield SpecWarning("this lets in keys that come after the query", term.span, remedy)


def _is_open_ahead(mask: Expr) -> bool:
    far = _FAR + np.arange(3)
    ahead = _sees(mask, _MIDDLE, _MIDDLE + np.array([-1, 0, 1, 2, *far, _MIDDLE - 1]))[0]
    return bool(np.all(ahead) and not np.any(_sees(mask, _MIDDLE, _MIDDLE - far)[1]))


def _leak(mask: Expr, k: NDArray[Any]) -> Expr | None:
    """A term that adds earlier keys to a causal one, and later keys with them.

    One that adds only later keys, as a prefix does to `causal`, is there for them.
    """
    q = np.append(k, _MIDDLE)[:, None]
    later = (k > q) & _sees(mask, q, k)[0]
    choices = (x for x in walk(mask) if isinstance(x, Apply) and x.op is Op.OR)
    for choice in choices if later.any() else ():
        seen = {term: _sees(term, q, k) for term in choice.args}
        causal = [may for _, may in seen.values() if np.any(may) and not np.any(may & (k > q))]
        added = (k < q) & ~reduce(np.logical_or, causal) if causal else False
        for term, (must, _) in seen.items():
            if np.any(must & later) and np.any(must & added):
                return term
    return None


def _near(mask: Expr) -> NDArray[Any] | None:
    """Around the largest constants, their sums and their differences; None for a long mask."""
    nodes = list(walk(mask))
    values = {abs(int(x.value)) for x in nodes if isinstance(x, Const) and x.type is Type.I32}
    constants = np.array([0, *sorted(values)[-8:]])
    sums = np.abs([constants[:, None] + constants, constants[:, None] - constants])
    near = np.unique((sums.reshape(-1, 1) + np.arange(-2, 3)).clip(0, INT_MAX - 1))
    return near if len(nodes) <= _MOST_TERMS else None


def _sees(mask: Expr, q: _Ints, k: _Ints, later: int = 0, exact: bool = True) -> tuple[Any, Any]:
    """Whether each pair must be visible, and whether it may be, with `later` keys after both.

    Only ints are followed. With `exact`, so are periodic terms, and a scalar input is taken to be
    a window's worth.
    """
    k = np.clip(k, 0, INT_MAX - 1)
    places = {"q": q, "k": k, "kv_len": np.minimum(np.maximum(q, k) + 1 + later, INT_MAX)}

    @cache
    def number(x: Expr) -> Any:
        if isinstance(x, Apply) and x.op in ARITHMETIC and (exact or x.op not in _PERIODIC):
            args = [number(arg) for arg in x.args]
            return None if any(arg is None for arg in args) else ARITHMETIC[x.op](*args)
        if x.type is not Type.I32:
            return None
        if isinstance(x, Const):
            return np.int32(x.value)
        if isinstance(x, Builtin) and x.name in places:
            return np.int32(places[x.name])
        return np.int32(128) if exact and isinstance(x, Read) and not x.indices else None

    @cache
    def bounds(x: Expr) -> tuple[Any, Any]:
        if isinstance(x, Const):
            return np.bool_(x.value), np.bool_(x.value)
        if isinstance(x, Apply) and x.op in (Op.AND, Op.OR, Op.NOT):
            must, may = zip(*map(bounds, x.args), strict=True)
            if x.op is Op.NOT:
                return ~may[0], ~must[0]
            join = np.logical_and if x.op is Op.AND else np.logical_or
            return reduce(join, must), reduce(join, may)
        return (np.False_, np.True_) if (known := number(x)) is None else (known, known)

    with np.errstate(all="ignore"):
        found = bounds(mask)
    number.cache_clear()  # a recursive closure is a cycle, which would hold the arrays
    bounds.cache_clear()
    return found
