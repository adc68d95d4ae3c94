"""What a model hands its layers in place of a mask tensor: lines of spec, and their inputs."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, eager_mask
from transformers.utils.import_utils import is_tracing

from attnc.integrations.layers import both, unsupported
from attnc.integrations.transformers.predicates import traced


class Mask:
    """To a model that computes with it, it is eager attention's tensor, which is then built."""

    # `generate` may describe the mask ahead of the model, which pads only masks of two dimensions.
    ndim = 4

    def __init__(self, seen: str, statements: tuple[str, ...] = (), **inputs: Any) -> None:
        # The model's pattern, and which keys are no padding.
        self.seen, self.not_padding = seen, "true"
        self.statements, self.inputs = statements, inputs
        # Positions in the whole padded row, of which a cache may hold a part.
        self.q, self.k = "q", "k"
        # Batch, queries and keys; None for a mask that suits any.
        self.sizes: tuple[int, int, int] | None = None
        # If the cache has dropped keys, how many it has up to the first query's own.
        self.kept: int | None = None
        # The input that numbers packed sequences, if any.
        self.packing = ""
        # The arguments of transformers' mask builder.
        self.given: dict[str, Any] = {}
        # What the first layer of a forward pass works out for the others.
        self.shared: dict[object, Any] = {}

    def add(self, name: str, kind: str, value: Tensor) -> None:
        self.statements, self.inputs[name] = (*self.statements, f"input {name}: {kind}"), value

    def but(self) -> "Mask":
        """A copy to change."""
        new = Mask(self.seen, self.statements, **self.inputs)
        new.not_padding, new.q, new.k, new.sizes = self.not_padding, self.q, self.k, self.sizes
        new.kept, new.packing, new.given = self.kept, self.packing, self.given
        return new

    @property
    def shape(self) -> tuple[int, int, int, int]:
        assert self.sizes
        return self.sizes[0], 1, self.sizes[1], self.sizes[2]

    dtype = property(lambda self: self.given["dtype"])
    device = property(lambda self: self.given["device"])

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **keywords: Any) -> "Mask | Tensor":
        """Each layer moves the inputs to its own device."""
        if all(isinstance(x, torch.device | str | int) for x in (*args, *keywords.values())):
            return self
        return self.tensor().to(*args, **keywords)

    def __getitem__(self, index: Any) -> "Mask | Tensor":
        """Queries are the last positions, so the mask of the last few is this one."""
        shape, parts = self.shape, list(index) if isinstance(index, tuple) else [index]
        if parts and parts[0] is ...:
            parts[:1] = [slice(None)] * (5 - len(parts))
        if len(parts) <= 4 and all(isinstance(part, slice) for part in parts):
            parts += [slice(None)] * (4 - len(parts))
            left = [range(size)[part] for size, part in zip(shape, parts, strict=True)]
            rows = len(left[2])
            whole = range(shape[0]), range(1), range(shape[2] - rows, shape[2]), range(shape[3])
            if rows and tuple(left) == whole:
                new = self.but()
                new.sizes = shape[0], rows, shape[3]
                return new
        return self.tensor()[index]

    def tensor(self) -> Tensor:
        if "tensor" in self.shared:
            made: Tensor = self.shared["tensor"]
            return made
        made = eager_mask(**self.given)[:, :, -self.shape[2] :]
        if not torch.compiler.is_dynamo_compiling():
            self.shared["tensor"] = made
        return made

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"attnc's mask has no `{name}`")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), keywords: Any = None) -> Any:
        args, keywords = tree_map_only(Mask, Mask.tensor, (args, keywords or {}))
        return function(*args, **keywords)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    call = operator.methodcaller
    return lambda mask, *others: call(name, *tree_map_only(Mask, Mask.tensor, others))(
        mask.tensor()
    )


for _name in "add radd sub rsub mul rmul neg invert and or lt le gt ge eq ne".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    **hints: Any,
) -> Mask:
    """A mask builder of transformers. `hints` only say how a tensor could be spared."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    device, mask, end = torch.device(device), Mask("true"), kv_offset + kv_length
    if attention_mask is not None:
        if attention_mask.dim() != 2:
            raise unsupported(f"an `attention_mask` of shape {list(attention_mask.shape)}")
        if (missing := end - attention_mask.shape[1]) > 0:
            attention_mask = torch.nn.functional.pad(attention_mask, (0, missing))
    # Kernels take the queries for the last keys. In a static cache, empty slots follow them.
    if isinstance(q_offset, Tensor):
        # The cache's own count moves on as the first layer runs.
        q_offset, q_end = q_offset.to(torch.int32, copy=True), end
        mask.add("q_shift", "i32[1]", (q_offset + (q_length - kv_length)).reshape(1))
    elif (q_end := q_offset + q_length) != kv_length:
        mask.add("q_shift", "i32[1]", _number(q_end - kv_length, device))
    if mask.inputs:
        mask.q = "q + q_shift[0]"
    if kv_offset:
        mask.add("k_shift", "i32[1]", _number(kv_offset, device))
        mask.k, mask.kept = "k + k_shift[0]", kv_length - q_length + 1

    found = traced(mask_function, (batch_size, q_end, end), mask.q, mask.k, device)
    mask.seen, mask.statements = found.mask, (*mask.statements, *found.statements)
    mask.inputs.update(found.inputs)
    mask.packing, mask.sizes = found.packing, (batch_size, q_length, kv_length)
    mask.given = {
        **{"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length},
        **{"q_offset": q_offset, "kv_offset": kv_offset, "mask_function": mask_function},
        **{"attention_mask": attention_mask, "use_vmap": use_vmap},
        **{"device": device, "dtype": dtype},
    }
    if attention_mask is not None:
        _pad(mask, attention_mask[:, kv_offset:end].bool(), batch_size, q_length, kv_length)
    return mask


def _number(value: int, device: torch.device) -> Tensor:
    """A copy from the host would wait for the device."""
    return torch.full((1,), value, dtype=torch.int32, device=device)


def _pad(mask: Mask, kept: Tensor, batch: int, q_len: int, kv_len: int) -> None:
    """Padding at either end is a pair of bounds, which is quicker than a table. But only the
    device knows whether there are holes too, and neither a decode step nor a graph may ask it.

    `key_range` would not do, as it drops the sink of a request that does not start at 0.
    """
    if kept.shape[0] != batch:
        kept = kept.expand(batch, -1)
    if q_len > 1 and not is_tracing(kept):
        seen, count = kept.cumsum(1), kept.sum(1)
        start = (seen == 0).sum(1)
        stop = ((seen < count[:, None]).sum(1) + 1).where(count > 0, start)
        is_whole, is_one_run = torch.stack([count == kv_len, stop - start == count]).all(1).tolist()
        if is_whole:
            return
        mask.add("start", "i32[requests]", start.int())
        mask.add("stop", "i32[requests]", stop.int())
        mask.not_padding = "start[r] <= k < stop[r]"
        if is_one_run:
            return
    mask.add("kept", "bool[requests, _]", kept)
    mask.not_padding = both(mask.not_padding, "kept[r, k]")
