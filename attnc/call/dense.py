"""An eager dense call: on [batch, heads, length, dim], with no cache and no metadata."""

from collections.abc import Callable
from typing import Any, NamedTuple

from attnc.call import slots
from attnc.call.adapt import arrays_of
from attnc.call.arrays import Arrays
from attnc.call.checks import Checks
from attnc.call.narrowing import narrow, spoiled
from attnc.call.torch.forms import Forms, like
from attnc.call.tracing import is_traced, is_training
from attnc.call.wording import NeedsGradient, flag
from attnc.targets.base import Target

# What a form has beside `q`, `k` and `v`.
_NO_METADATA = (None,) * 6


class Series(NamedTuple):
    """Dense calls with the same inputs, as a pass through a model's layers makes."""

    # Whether `(q, k, v)` are like the first call's. If so, they need no other check.
    fits: Callable[[tuple[Any, ...]], bool]
    # From `q`, `k` and `v` to `[batch, q_len, heads, value_dim]`.
    attend: Callable[[Any, Any, Any], Any]


class Dense:
    def __init__(self, checks: Checks, named: Target | None) -> None:
        self._checks, self._named, self._variant = checks, named, checks.variant.for_dense()
        self._kernels: dict[Arrays, Any] = {}
        # A form of call gives its arrays, batch, q_len and entry point.
        self._forms = Forms[tuple[Arrays, int, int, Callable[..., Any]]](())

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
        checks = self._checks
        if is_traced(q) or is_training(q) or self._variant.slot_sources:
            return None
        for x in inputs.values():
            if getattr(x, "requires_grad", False) or getattr(x, "itemsize", 0) == 8:
                return None
        arrays = arrays_of("q", q)
        if arrays in self._kernels and not hasattr(self._kernels[arrays], "dense_series"):
            return None
        try:
            batch, q_len = checks.dense(q, k, v, arrays)
        except NeedsGradient:
            return None
        checks.inputs(inputs, checks.required, (), batch * q_len, batch, arrays)
        prepare = getattr(self._kernels_for(arrays), "dense_series", None)
        if not (prepare and batch * q_len and (fits := like((q, k, v)))):
            return None
        for name in checks.unread:
            inputs.pop(name, None)
        return Series(fits, prepare(q, k, v, inputs))

    def _kernels_for(self, arrays: Arrays) -> Any:
        if arrays not in self._kernels:
            self._kernels.setdefault(arrays, arrays.kernels(self._named, self._variant))
        return self._kernels[arrays]

    def _empty(self, rows: tuple[int, ...], return_lse: bool, arrays: Arrays) -> Any:
        out = arrays.full((*rows, self._variant.value_dim), 0, self._variant.dtype.element)
        return (out, arrays.full(rows, 0, "float32")) if return_lse else out
