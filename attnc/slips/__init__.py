"""Likely mistakes in a spec that is right by the rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.codegen import evaluate
from attnc.codegen.lower import Lowered, lower
from attnc.dsl.ir import COMPARISONS, Apply, Builtin, Const, Expr, Input, Op, Read, Variant, walk
from attnc.dsl.source import Span, excerpt

# A row in the middle of a very long request, where no constant of a real spec is near an end.
_MIDDLE, _FAR = 2**29 + 12345, 2**28
_PLAIN = COMPARISONS | {Op.AND, Op.OR, Op.NOT, Op.ADD, Op.SUB, Op.NEG, Op.ABS, Op.MIN, Op.MAX}


@dataclass(frozen=True)
class Slip:
    message: str
    span: Span
    remedy: str

    def __str__(self) -> str:
        return "\n".join(
            filter(None, [f"{self.span}: {self.message}", excerpt(self.span), self.remedy])
        )

    def as_json(self) -> dict[str, object]:
        place = {"file": self.span.source.name, "line": self.span.line, "column": self.span.column}
        return {"message": self.message, **place, "remedy": self.remedy}


def find_slips(variant: Variant, mask_span: Span) -> Iterator[Slip]:
    for unused in (input for input in variant.inputs if input not in variant.read_inputs):
        remedy = "remove it, or read it in `mask`, `score`, `sink` or `scale`"
        yield Slip(f"nothing reads the input `{unused.name}`", unused.span, remedy)

    lowered = lower(variant)
    if _hides_everything(lowered):
        remedy = "check the direction of each comparison, and whether an `and` should be an `or`"
        yield Slip("this mask hides every key", mask_span, remedy)
    elif _is_open_ahead(lowered):
        message = "this mask hides distant earlier keys, but lets in every later one"
        yield Slip(message, mask_span, "add `and causal`, or write `window(n)`")


def _names_read(mask: Expr) -> set[str]:
    nodes = [node for node in walk(mask) if isinstance(node, Builtin | Read)]
    return {node.name if isinstance(node, Builtin) else node.input.name for node in nodes}


def _stand_in(input: Input) -> NDArray[Any]:
    value = np.array(0 if input.dims else 128).astype(input.type.replace("32", "4"))
    return np.broadcast_to(value, [dim if isinstance(dim, int) else 0 for dim in input.dims])


def _seen(lowered: Lowered, q: NDArray[np.int64], k: NDArray[np.int64], kv_len: int) -> bool:
    """Whether any pair is visible, in a request whose tokens are all new.

    A scalar input is taken to be a window's worth, and a table to hold zeros.
    """
    inputs = {input.name: _stand_in(input) for input in lowered.inputs_of(lowered.visible)}
    numbers = {"q": q, "t": q, "k": k, "h": 0, "g": 0, "r": 0, "q_len": kv_len, "kv_len": kv_len}
    names = {name: np.asarray(value, np.int32) for name, value in numbers.items()}
    names |= evaluate.bind_inputs(inputs)
    return lowered.visible is None or bool(np.any(evaluate.run(lowered.visible, names)["seen"]))


def _hides_everything(lowered: Lowered) -> bool:
    """Only a plain mask of positions is tried: near its constants and their sums."""
    mask = lowered.variant.mask
    operators = {node.op for node in walk(mask) if isinstance(node, Apply)}
    if not _names_read(mask) <= {"q", "k"} or not operators <= _PLAIN:
        return False
    values = {abs(node.value) for node in walk(mask) if isinstance(node, Const)}
    constants = np.array([0, *sorted(int(value) for value in values if value < _FAR)[-8:]])
    sums = (constants[:, None] + constants).ravel()
    near = np.unique([*range(130), *(sums[:, None] + np.arange(-2, 3)).ravel()]).clip(min=0)
    q = np.append(near, _MIDDLE)[:, None]
    return not any(
        _seen(lowered, q, keys.clip(min=0), 2 * _MIDDLE)
        for keys in (near[None], q - near, q + near)
    )


def _is_open_ahead(lowered: Lowered) -> bool:
    def sees(*offsets: int) -> list[bool]:
        return [
            _seen(lowered, np.array(_MIDDLE), np.array(_MIDDLE + n), 2 * _MIDDLE) for n in offsets
        ]

    far = range(_FAR, _FAR + 3)
    return all(sees(-1, 0, 1, 2, *far, _MIDDLE - 1)) and not any(sees(*(-n for n in far)))
