"""From what an engine says about a layer to an op. Layers that are alike share one."""

from dataclasses import dataclass

import torch

from attnc.call.loading import make_op
from attnc.call.op import Op
from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.dsl import parse
from attnc.dsl.errors import InputError
from attnc.dsl.ir import DType
from attnc.targets.base import Target

_DTYPES = {TORCH_DTYPES[dtype]: dtype.value for dtype in DType if not dtype.holds_scales}


@dataclass(frozen=True, slots=True)
class Layer:
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    # The rest of the block, in the spec language.
    statements: tuple[str, ...]

    @property
    def spec(self) -> str:
        lines = (
            f"heads = {self.heads}",
            f"kv_heads = {self.kv_heads}",
            f"head_dim = {self.head_dim}",
            f"value_dim = {self.value_dim}",
            f"dtype = {_dtype(self.dtype)}",
            f"kv_dtype = {_dtype(self.kv_dtype)}",
            *self.statements,
        )
        return "\n  ".join((f"attention {self.name} {{", *lines)) + "\n}\n"


_ops: dict[tuple[Layer, str | Target], Op] = {}


def op_for(layer: Layer, target: str | Target) -> Op:
    op = _ops.get((layer, target))
    if op is None:
        # With no warnings: the model's user wrote no spec to mend.
        op = _ops[layer, target] = make_op(parse(layer.spec).variant(), target)
    return op


def unsupported(what: str, remedy: str = "") -> InputError:
    return InputError(f"attnc does not support {what}" + (remedy and f"; {remedy}"))


def _dtype(dtype: torch.dtype) -> str:
    if dtype not in _DTYPES:
        raise unsupported(str(dtype), "use bfloat16, float16 or float32")
    return _DTYPES[dtype]
