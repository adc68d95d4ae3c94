"""From what an engine says about a layer to an op. Layers that are alike share one."""

import torch

from attnc.call.loading import make_op
from attnc.call.op import Op
from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.dsl import parse
from attnc.dsl.errors import InputError
from attnc.dsl.ir import DType
from attnc.targets.base import Target

_DTYPES = {TORCH_DTYPES[dtype]: dtype.value for dtype in DType}
_SHAPE = "heads", "kv_heads", "head_dim", "value_dim"
_ops: dict[tuple[object, ...], Op] = {}


def op_for(
    name: str,
    target: str | Target,
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    *statements: str,
) -> Op:
    """`statements` are the rest of the block. None is warned of: the model's user wrote no spec."""
    if (key := (name, target, shape, dtype, kv_dtype, statements)) not in _ops:
        lines = [f"{field} = {size}" for field, size in zip(_SHAPE, shape, strict=True)]
        lines += f"dtype = {_dtype(dtype)}", f"kv_dtype = {_dtype(kv_dtype)}", *statements
        text = "\n".join([f"attention {name} {{", *lines, "}"])
        _ops[key] = make_op(parse(text).variant(), target)
    return _ops[key]


def unsupported(what: str, remedy: str = "") -> InputError:
    return InputError(f"attnc does not support {what}" + (remedy and f"; {remedy}"))


def _dtype(dtype: torch.dtype) -> str:
    if dtype not in _DTYPES:
        raise unsupported(str(dtype), "use bfloat16, float16 or float32")
    return _DTYPES[dtype]
