"""From the predicate that a model gives its mask builder to a mask in the spec language.

transformers composes every mask from a few closures. They are recognised by their code and read
through their cells, so the mask is the model's own, and no config is second-guessed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnc.integrations.layers import unsupported

_FACTORIES = (
    *("and_masks", "or_masks", "sliding_window_overlay", "sliding_window_bidirectional_overlay"),
    *("chunked_overlay", "blockwise_overlay", "packed_sequence_mask_function"),
    *("padding_mask_function", "remap_positions_for_packed_sequence"),
)
# Not every release has every factory.
_KINDS: dict[CodeType, str] = {
    code: name
    for name in _FACTORIES
    if hasattr(masking_utils, name)
    for code in getattr(masking_utils, name).__code__.co_consts
    if isinstance(code, CodeType) and code.co_argcount == 4
}
_KINDS[masking_utils.causal_mask_function.__code__] = "causal"
_KINDS[masking_utils.bidirectional_mask_function.__code__] = "bidirectional"


@dataclass(slots=True)
class Inputs:
    """The tensors that a mask reads, none larger than `[batch, length]`."""

    declarations: list[str] = field(default_factory=list)
    values: dict[str, Tensor] = field(default_factory=dict)

    def add(self, stem: str, value: Tensor) -> str:
        name = f"{stem}_{len(self.values)}" if stem in self.values else stem
        kind = "bool" if value.dtype is torch.bool else "i32"
        dims = ("", "[requests]", "[requests, _]")[value.dim()]
        self.declarations.append(f"input {name}: {kind}{dims}")
        self.values[name] = value if kind == "bool" else value.int()
        return name


def recognise(predicate: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """The name of the factory that made it, and what it closes over."""
    code = getattr(predicate, "__code__", None)
    if code is None or code not in _KINDS:
        name = getattr(predicate, "__qualname__", type(predicate).__name__)
        raise unsupported(f"the mask function `{name}`", "use another attn_implementation")
    contents = (cell.cell_contents for cell in predicate.__closure__ or ())
    return _KINDS[code], dict(zip(code.co_freevars, contents, strict=True))


def translate(predicate: Callable[..., Any], q: str, k: str, offset: int, inputs: Inputs) -> str:
    """`q` and `k` are expressions for the two indices. transformers' own are `offset` higher."""
    kind, cells = recognise(predicate)
    match kind:
        case "causal":
            return f"{k} <= {q}"
        case "bidirectional":
            return "true"
        case "and_masks" | "or_masks":
            terms = [translate(term, q, k, offset, inputs) for term in cells["mask_functions"]]
            if kind == "and_masks":
                return " and ".join(terms) or "true"
            return f"({' or '.join(terms) or 'false'})"
        case "sliding_window_overlay":
            return f"{q} - {k} < {int(cells['sliding_window'])}"
        case "sliding_window_bidirectional_overlay":
            return f"abs({q} - {k}) <= {int(cells['sliding_window'])}"
        case "chunked_overlay":
            origin = inputs.add("origin", cells["left_padding"] - offset)
            size = int(cells["chunk_size"])
            return f"({k} - {origin}[r]) // {size} == ({q} - {origin}[r]) // {size}"
        case "blockwise_overlay":
            # Counted from 1, since a read past the table gives 0.
            block = inputs.add("block", cells["block_sequence_ids"][:, offset:] + 1)
            return f"{block}[r, {q}] > 0 and {block}[r, {k}] == {block}[r, {q}]"
        case "packed_sequence_mask_function":
            text = inputs.add("sequence", cells["packed_sequence_mask"][:, offset:])
            return f"{text}[r, {k}] == {text}[r, {q}]"
        case "padding_mask_function":
            return f"{inputs.add('kept', cells['padding_mask'][:, offset:].bool())}[r, {k}]"
        case _:
            position = inputs.add("position", cells["position_ids"][:, offset:])
            q, k = f"{position}[r, {q}]", f"{position}[r, {k}]"
            return translate(cells["mask_function"], q, k, 0, inputs)
