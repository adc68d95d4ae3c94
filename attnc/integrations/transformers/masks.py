"""What a model hands its layers in place of a mask tensor: a line of spec, and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from attnc.integrations.layers import unsupported
from attnc.integrations.transformers.predicates import Inputs, translate

_AS_A_TENSOR = "a model that computes with its attention mask", "use another attn_implementation"


@dataclass(eq=False)
class Mask:
    statements: tuple[str, ...]
    inputs: dict[str, Tensor] = field(default_factory=dict)
    # Batch, queries and keys; None for a mask that suits any.
    sizes: tuple[int, int, int] | None = None
    # What the layers of one forward pass share, which `attention` fills.
    steps: dict[object, Any] = field(default_factory=dict, repr=False)

    # `generate` may describe the mask ahead of the model, which pads only masks of two dimensions.
    ndim: ClassVar[int] = 4

    def __getattr__(self, name: str) -> NoReturn:
        reason = f": {unsupported(*_AS_A_TENSOR)}" if hasattr(Tensor, name) else ""
        raise AttributeError(f"attnc's mask has no `{name}`{reason}")

    @classmethod
    def __torch_function__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise unsupported(*_AS_A_TENSOR)

    __getitem__ = __invert__ = __lt__ = __mul__ = __rsub__ = __torch_function__


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Mask:
    """A mask builder of transformers. `hints` only say how a tensor could be built or spared."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    inputs, kv_offset = Inputs(), int(kv_offset)
    # Kernels take the queries for the last keys. In a static cache, empty slots follow them.
    lag = kv_offset + kv_length - q_offset - q_length
    q = "q"
    if isinstance(lag, Tensor) or lag:
        q = f"(q - {inputs.add('lag', torch.as_tensor(lag, device=device).reshape(()))})"
    mask = translate(mask_function, q, "k", kv_offset, inputs)
    if attention_mask is not None:
        if attention_mask.dim() != 2:
            raise unsupported(f"an `attention_mask` of shape {list(attention_mask.shape)}")
        kept = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
        mask += f" and {_padding(kept.expand(batch_size, -1), inputs)}"
    if mask == "true":
        return Mask(("mask = true",))
    statements = *inputs.declarations, f"mask = {mask}"
    return Mask(statements, inputs.values, (batch_size, q_length, kv_length))


def _padding(kept: Tensor, inputs: Inputs) -> str:
    """Padding at either end is a pair of bounds. Only a hole needs the table, and its scan.

    `key_range` would not do, as it drops the sink of a request that does not start at 0.
    """
    seen = kept.cumsum(1)
    count = kept.sum(1, keepdim=True)
    start, stop = (seen == 0).sum(1), (seen < count).sum(1) + 1
    stop = stop.where(count[:, 0] > 0, start)
    term = f"{inputs.add('start', start)}[r] <= k < {inputs.add('stop', stop)}[r]"
    if not torch.equal(stop - start, count[:, 0]):
        term += f" and {inputs.add('kept', kept)}[r, k]"
    return term
