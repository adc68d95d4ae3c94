"""Running generated modules in Triton's interpreter, in a process that may also use a GPU.

Triton decides between compiling and interpreting when a function is decorated. Its own library
(`tl.sum`, `tl.max`...) was decorated at import, so while a kernel is interpreted, calls to those
functions are diverted here. Some faults of the interpreter are mended for the same span.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache, wraps
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder
from triton.runtime.jit import JITFunction

# Triton patches the modules that it finds among a function's globals. Its library uses this one.
core = tl.core

_stock_patch = interpreter._patch_lang
_stock_splat = InterpreterBuilder.create_splat
_stock_numpy_type = interpreter._get_np_dtype
_stock_block, _stock_tensor = tl.block_type.__init__, tl.tensor.__init__
_SEMANTIC = interpreter.interpreter_semantic
_stock_operands = _SEMANTIC.binary_op_type_checking_impl
_numpy_types: dict[str, Any] = {}
_constants: dict[Any, Any] = {}
_fields: dict[Any, dict[str, Any]] = {}


@cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    rewritten: Callable[..., Any] = interpreter.InterpretedFunction(function).rewrite()
    return rewritten


def _call(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(self.fn)(*args, **kwargs)


def _patch_language(_kernel: Callable[..., Any]) -> Any:
    """Once a launch, for the library too. Triton would patch again at every call."""
    scope = _stock_patch(_patch_language)
    # Triton 3.6 converts a one-element array to an int, which NumPy 2.4 refuses.
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    return scope


def _splat(self: Any, type: Any, scalar: Any) -> Any:
    """A comparison's result is labelled with its operands' type, and would be spread as that."""
    if scalar.data.dtype == np.bool_:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return _stock_splat(self, type, scalar)


def _numpy_type(type: Any) -> Any:
    """Triton builds its whole table of types at every call."""
    name = type.scalar.name
    if name not in _numpy_types:
        _numpy_types[name] = _stock_numpy_type(type)
    return _numpy_types[name]


def _block(self: Any, element_ty: Any, shape: Any) -> None:
    """Working out a type's fields anew, and a tensor's, would take a third of a run."""
    key = element_ty.name, *map(int, shape)
    if key not in _fields:
        _stock_block(self, element_ty, shape)
        _fields[key] = vars(self).copy()
    vars(self).update(_fields[key])


def _tensor(self: Any, handle: Any, type: Any) -> None:
    if type.name not in _fields:
        _stock_tensor(self, None, type)
        _fields[type.name] = vars(self).copy()
    vars(self).update(_fields[type.name], handle=handle)


def _operands(lhs: Any, rhs: Any, *options: Any, **named: Any) -> Any:
    """Most operands of arithmetic need no conversion, or are a small int that has been spread."""
    if type(lhs) is tl.tensor and lhs.dtype.name in ("int32", "int64", "fp32"):
        if type(rhs) is tl.tensor and rhs.type.name == lhs.type.name:
            return lhs, rhs
        if type(rhs) is int and abs(rhs) <= 1024 and lhs.dtype.name != "fp32" and not named:
            key = lhs.type.name, rhs, options
            if key not in _constants:
                _constants[key] = _stock_operands(lhs, rhs, *options)
            if _constants[key][0].type.name == lhs.type.name:
                return lhs, _constants[key][1]
    return _stock_operands(lhs, rhs, *options, **named)


_BUILDER = interpreter.interpreter_builder
_DIVERSIONS = (
    # Ints wrap here. Triton would repeat each int operation in 64 bits, for a check that is off.
    (_BUILDER, "options", replace(_BUILDER.options, sanitize_overflow=False)),
    (interpreter, "_get_np_dtype", _numpy_type),
    (tl.block_type, "__init__", _block),
    (tl.tensor, "__init__", _tensor),
    (_SEMANTIC, "binary_op_type_checking_impl", _operands),
    (JITFunction, "__call__", _call),
    (interpreter.InterpretedFunction, "__call__", _call),
    (interpreter, "_patch_lang", _patch_language),
    (InterpreterBuilder, "create_splat", _splat),
    # Triton 3.6 lets a NaN win here, and a device does not.
    (InterpreterBuilder, "create_minnumf", lambda me, x, y: me.binary_op(x, y, np.fmin)),
    (InterpreterBuilder, "create_maxnumf", lambda me, x, y: me.binary_op(x, y, np.fmax)),
)


class Interpreted:
    """A module's functions, each run with the diversions in place."""

    def __init__(self, module: ModuleType, lock: AbstractContextManager[Any]) -> None:
        self._module, self._lock = module, lock

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._module, name)

        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            # A device does not warn of infinities or of wrapping either.
            with self._lock, np.errstate(all="ignore"), ExitStack() as stack:
                for diversion in _DIVERSIONS:
                    stack.enter_context(patch.object(*diversion))
                return function(*args, **kwargs)

        return run
