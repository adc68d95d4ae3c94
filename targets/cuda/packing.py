"""A call's tensors and numbers as the bytes of its struct."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attnc.codegen import abi
from attnc.dsl.ir import INT_MAX
from attnc.targets.cuda.records import Record

# Writes an argument's fields into a list. It returns any copy that must live until the launch.
_Filler = Callable[[list[Any], Any], Tensor | None]


class Packer:
    def __init__(self, record: Record, operation: abi.Operation, more: int, derived: str) -> None:
        """The record is followed by `more` addresses, and then by members with these codes."""
        self.struct = record.packer("P" * more + derived)
        self.places = {field.name: at for at, field in enumerate(record.fields)}
        self._defaults = [field.default for field in record.fields] + [0] * more
        starts = {each: self.places[each.fields[0].name] for each in operation}
        self._fillers = {each.name: _filler(each, at) for each, at in starts.items()}
        self._inputs = {each.name: at for each, at in starts.items() if each.input}

    def values(self, given: Mapping[str, Any], held: list[Any]) -> list[Any]:
        """Of each field. A cache is given as a view of [pages, slots, KV heads, channels]."""
        values = self._defaults.copy()
        self.fill(values, given, held)
        return values

    def prefill(self, values: list[Any], tables: Mapping[str, Tensor]) -> list[tuple[str, int]]:
        """Fills those that are read as they lie. Like ones differ only at the places it gives."""
        return [
            (name, self._inputs[name])
            for name, table in tables.items()
            if name in self._inputs and self._fillers[name](values, table) is table
        ]

    def fill(self, values: list[Any], given: Mapping[str, Any], held: list[Any]) -> None:
        for name, value in given.items():
            # An input that no field reads has no place.
            if value is not None and (filler := self._fillers.get(name)):
                held.append(filler(values, value))


def _filler(argument: abi.Argument, at: int) -> _Filler:
    # Only an f32 input may come in 16 bits.
    last = at + len(argument.fields) - 1

    def number(values: list[Any], value: Any) -> Tensor | None:
        if not isinstance(value, Tensor):
            values[last] = value
            return None
        value = value.float() if value.itemsize == 2 else value
        values[at] = value.data_ptr()
        if value.numel() > 1:
            values[at + 1] = value.stride(0)
        return value  # type: ignore[no-any-return]

    if not isinstance(argument, abi.Tensor):
        return number
    sized, strided = [axis for axis, _ in argument.sizes], len(argument.strides)
    span = slice(at, last + 1)

    def table(values: list[Any], value: Tensor) -> Tensor:
        value = value.float() if value.itemsize == 2 else value
        values[span] = value.data_ptr(), *value.shape, *value.stride()
        return value

    def tensor(values: list[Any], value: Tensor) -> Tensor:
        # Rows of q and of caches were checked, so only small tensors of ints are ever copied.
        is_dense = value.shape[-1] <= 1 or value.stride(-1) == 1 or value.ndim == strided
        if not (is_dense if strided else value.is_contiguous()) and value.dtype is torch.int32:
            value = value.contiguous()
        sizes = [min(value.shape[axis], INT_MAX) for axis in sized]
        values[span] = value.data_ptr(), *sizes, *value.stride()[:strided]
        return value

    return table if argument.input else tensor
