"""An eager dense call: on [batch, heads, length, dim], with no cache and no metadata."""

from collections.abc import Callable
from typing import Any, NamedTuple

from attnc.call import slots
from attnc.call.adapt import arrays_of
from attnc.call.arrays import Arrays
from attnc.call.checks import Checks
from attnc.call.narrowing import narrow, spoiled
from attnc.call.torch.forms import Forms, of_any_length
from attnc.call.tracing import is_traced, is_training
from attnc.call.wording import NeedsGradient, flag
from attnc.dsl.ir import DENSE_PAGE
from attnc.targets.base import Target

# What a form has beside `q`, `k` and `v`.
_NO_METADATA = (None,) * 6


class Series(NamedTuple):
    """Dense calls with the same inputs, as a pass through a model's layers makes."""

    # Whether `(q, k, v)` are like the first call's. If so, they need no other check.
    fits: Callable[[tuple[Any, ...]], bool]
    # From `q`, `k` and `v` to `[batch, q_len, heads, value_dim]`.
    attend: Callable[[Any, Any, Any], Any]


class _SeriesForm(NamedTuple):
    """What the series of a growing cache have in common."""

    fits: Callable[[tuple[Any, ...]], bool]
    arrays: Arrays
    batch: int
    tokens: int
    start: Callable[..., Any]


class Dense:
    def __init__(self, checks: Checks, named: Target | None) -> None:
        self._checks, self._named, self._variant = checks, named, checks.variant.for_dense()
        self._kernels: dict[Arrays, Any] = {}
        # A form of call gives its arrays, batch, q_len and entry point.
        self._forms = Forms[tuple[Arrays, int, int, Callable[..., Any]]](())
        self._last_series: _SeriesForm | None = None

    def attend(self, q: Any, k: Any, v: Any, /, *, return_lse: bool = False, **inputs: Any) -> Any:
        checks, given = self._checks, (q, k, v, *_NO_METADATA)
        lost = None
        if checks.ints:
            lost = narrow(checks.ints, inputs, q, getattr(q, "is_cpu", False))
            if self._variant.slot_sources:
                slots.fill_dense(self._variant, inputs, k)
        # A scalar's value is checked, and so on every call.
        tables = {} if checks.has_scalars else inputs
        if known := self._forms.find(given, tables):
            arrays, batch, q_len, attend = known
        else:
            tables, arrays = dict(tables), arrays_of("q", q)
            batch, q_len = checks.dense(q, k, v, arrays)
        if not known or checks.has_scalars:
            checks.inputs(inputs, checks.required, ("return_lse",), batch * q_len, batch, arrays)
        for name in checks.unread:
            inputs.pop(name, None)
        if return_lse is not False:
            flag("return_lse", return_lse)

        if not known:
            kernels = self._kernels_for(arrays)
            if not batch * q_len:
                return self._empty((batch, self._variant.heads, q_len), return_lse, arrays)
            prepare = getattr(kernels, "dense_like", None)
            attend = prepare(q, k, v) if prepare else kernels.dense
            if arrays.device is not None:
                self._forms.add(given, tables, (arrays, batch, q_len, attend))
        result = attend(q, k, v, return_lse=return_lse, **inputs)
        return result if lost is None else spoiled(result, lost)

    def series(self, q: Any, k: Any, v: Any, /, **inputs: Any) -> Series | None:
        """For torch tensors. The inputs must not change while it is in use.

        None if the target has nothing to share, or the calls must be recorded or their inputs
        converted. `attend` then serves.
        """
        for x in inputs.values():
            if getattr(x, "requires_grad", False) or getattr(x, "itemsize", 0) == 8:
                return None
        form = self._last_series
        if not (form and form.fits((q, k, v)) and k.shape[2] == v.shape[2] <= DENSE_PAGE):
            if not (form := self._series_form(q, k, v)):
                return None
            self._last_series = form
        checks, are_like = self._checks, form.fits
        checks.inputs(inputs, checks.required, (), form.tokens, form.batch, form.arrays)
        for name in checks.unread:
            inputs.pop(name, None)
        rest = k.shape[2], v.shape[2], k.stride(), v.stride()

        def fits(tensors: tuple[Any, ...]) -> bool:
            _, k, v = tensors
            return are_like(tensors) and (k.shape[2], v.shape[2], k.stride(), v.stride()) == rest

        return Series(fits, form.start(k, v, inputs))

    def _series_form(self, q: Any, k: Any, v: Any) -> _SeriesForm | None:
        if is_traced(q) or is_training(q) or self._variant.slot_sources or self._variant.latent:
            return None
        arrays = arrays_of("q", q)
        if arrays in self._kernels and not hasattr(self._kernels[arrays], "dense_series"):
            return None
        try:
            batch, q_len = self._checks.dense(q, k, v, arrays)
        except NeedsGradient:
            return None
        prepare = getattr(self._kernels_for(arrays), "dense_series", None)
        # An empty tensor passes the checks whatever its strides.
        if not (prepare and q.numel() and k.numel() and (fits := of_any_length(q, k, v))):
            return None
        return _SeriesForm(fits, arrays, batch, batch * q_len, prepare(q, k, v))

    def _kernels_for(self, arrays: Arrays) -> Any:
        if arrays not in self._kernels:
            self._kernels.setdefault(arrays, arrays.kernels(self._named, self._variant))
        return self._kernels[arrays]

    def _empty(self, rows: tuple[int, ...], return_lse: bool, arrays: Arrays) -> Any:
        out = arrays.full((*rows, self._variant.value_dim), 0, self._variant.dtype.element)
        return (out, arrays.full(rows, 0, "float32")) if return_lse else out
