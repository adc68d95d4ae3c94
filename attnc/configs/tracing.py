"""A forward pass with no weights, which remembers how each tensor was made.

Whatever depends on a weight is a fake tensor, which has a shape and no memory. Positions, masks and
fixed biases stay real.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor and the last operator that wrote it. Views, copies and casts are seen through."""

    tensor: Tensor
    op: str = ""
    # Its arguments, with a `Value` for each tensor.
    operands: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def is_learned(self) -> bool:
        return isinstance(self.tensor, fake_tensor.FakeTensor)


def make_weightless(model: torch.nn.Module) -> None:
    """Tensors on the meta device would draw the positions and masks there too."""
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            tables: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
            for held in tables:
                for name, x in held.items():
                    if isinstance(x, Tensor) and x.is_meta:
                        held[name] = torch.empty(x.shape, dtype=x.dtype)


class Trace(TorchDispatchMode):
    def __init__(self, watch: Callable[[Value], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch
        self._written: dict[torch.UntypedStorage, Value] = {}

    def __getitem__(self, x: Tensor) -> Value:
        return replace(self._written.get(x.untyped_storage(), Value(x)), tensor=x)

    def __setitem__(self, x: Tensor, value: Value) -> None:
        self._written[x.untyped_storage()] = value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, name = _run(func, args, kwargs or {}), func.overloadpacket.__name__
        first = next(iter(tree_leaves(out)), None)
        if isinstance(first, Tensor) and not func.is_view:
            operands = tree_map_only(Tensor, self.__getitem__, args)
            if name in ("clone", "_to_copy", "_unsafe_view"):
                self[first] = operands[0]
            else:
                self[first] = Value(first, name, operands, kwargs or {})
                self._watch(self[first])
        return out


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A model that routes tokens to experts needs numbers, and gets those of all-zero scores."""

    def on_zeros() -> Any:
        zeros, keywords = tree_map_only(
            fake_tensor.FakeTensor,
            lambda x: torch.zeros((), dtype=x.dtype).expand(x.shape),
            (args, kwargs),
        )
        return func(*zeros, **keywords)

    try:
        out = func(*args, **kwargs)
    except _NEEDS_VALUES:
        return on_zeros()
    return (out[0], on_zeros()[1]) if func is torch.ops.aten.topk.default else out
