"""What a model hands its layers in place of a mask tensor: a line of spec, and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from attnc.integrations.layers import unsupported
from attnc.mods.recording import BATCH, KEY, QUERY, ZERO, Recording
from attnc.mods.translation import Frame

_AS_A_TENSOR = "a model that computes with its attention mask", "use another attn_implementation"
# Of the inputs that are made here, by their dimensions.
_TYPES = "i32", "i32[requests]", "bool[requests, _]"


@dataclass(eq=False)
class Mask:
    statements: tuple[str, ...]
    inputs: dict[str, Any] = field(default_factory=dict)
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
    device, kv_offset = torch.device(device), int(kv_offset)
    # Kernels take the queries for the last keys. In a static cache, empty slots follow them.
    shifts = {"q": q_offset + q_length - kv_length, "k": kv_offset}
    own: dict[str, Any] = {
        f"{name}_shift": torch.as_tensor(shift, device=device).reshape(()).int()
        for name, shift in shifts.items()
        if isinstance(shift, Tensor) or shift
    }
    q, k = (f"{name} + {name}_shift" if f"{name}_shift" in own else name for name in shifts)
    end = kv_offset + kv_length
    q_end = end if isinstance(q_offset, Tensor) else q_offset + q_length
    recording = Recording(device)
    # transformers builds one mask for all heads.
    recording.run("mask", mask_function, BATCH, ZERO, QUERY, KEY)
    traced = recording.translated(Frame((batch_size, 1, q_end, end), q, k))
    *others, last = traced.statements
    mask = last.removeprefix("mask = ")
    if attention_mask is not None:
        if attention_mask.dim() != 2:
            raise unsupported(f"an `attention_mask` of shape {list(attention_mask.shape)}")
        kept = attention_mask[:, kv_offset:end].bool()
        mask = f"({mask}) and {_padding(kept.expand(batch_size, -1), own)}"
    if mask == "true":
        return Mask(("mask = true",))
    lines = *others, f"mask = {mask}"
    own = {name: value for name, value in own.items() if any(name in line for line in lines)}
    declarations = (f"input {name}: {_TYPES[value.dim()]}" for name, value in own.items())
    inputs = own | traced.inputs(recording.tensors, device, wait=True)
    return Mask((*declarations, *lines), inputs, (batch_size, q_length, kv_length))


def _padding(kept: Tensor, inputs: dict[str, Any]) -> str:
    """Padding at either end is a pair of bounds. Only a hole needs the table, and its scan.

    `key_range` would not do, as it drops the sink of a request that does not start at 0.
    """
    seen = kept.cumsum(1)
    count = kept.sum(1, keepdim=True)
    start, stop = (seen == 0).sum(1), (seen < count).sum(1) + 1
    stop = stop.where(count[:, 0] > 0, start)
    inputs |= {"start": start.int(), "stop": stop.int()}
    if torch.equal(stop - start, count[:, 0]):
        return "start[r] <= k < stop[r]"
    inputs["kept"] = kept
    return "start[r] <= k < stop[r] and kept[r, k]"
