"""From a recording's steps to a spec's statements, and from its tensors to that spec's inputs.

A step is an operator's name and its arguments. An argument is the number of an earlier value, a
constant's text, or a tuple that starts with its kind. Values 0 to 5 are `s`, `b`, `h`, `q_idx`,
`kv_idx` and zero; then comes one for each step.
"""

import re
from ast import literal_eval
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc.dsl.errors import InputError
from attnc.dsl.ir import INT_MAX, INT_MIN
from attnc.mods import terms as t
from attnc.mods.operators import OPERATORS, dtype_of
from attnc.mods.printing import ATOM, SUM, node, statements
from attnc.mods.tables import Table, array, from_zero
from attnc.mods.terms import Overflow, Term, Untraceable

Steps = tuple[tuple[Any, ...], ...]
Forms = tuple[tuple[torch.dtype, tuple[int, ...]], ...]
PARAMETERS = 6
# No tensor's values are held to fewer bits than this. The mod is refused instead.
_LEAST_BITS = 12


class Frame(NamedTuple):
    """How many values `b`, `h`, `q_idx` and `kv_idx` may take, and what the last two are."""

    counts: tuple[int, int, int, int]
    q: str = "q"
    k: str = "k"
    # For a spec that people will keep: its inputs' names. Sizes are then constants, and counts
    # only bounds.
    names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Translation:
    statements: tuple[str, ...]
    # Each input's tensor, and if the spec does arithmetic on it, the most that a value may be.
    tensors: Mapping[str, tuple[int, int | None]]
    sizes: Mapping[str, int]

    def inputs(self, tensors: Sequence[Tensor], device: torch.device, wait: bool) -> dict[str, Any]:
        inputs: dict[str, Any] = dict(self.sizes)
        for name in self.tensors:
            value: Any = self.converted(name, tensors, wait)
            if value.device != device:
                value = value.to(device) if value.ndim or not value.is_cpu else value.item()
            inputs[name] = value
        return inputs

    def converted(self, name: str, tensors: Sequence[Tensor], wait: bool) -> Tensor:
        """An int that is too large is refused if one may `wait`, and else left to give NaN."""
        at, most = self.tensors[name]
        value = tensors[at]
        if value.dtype not in _AS_THEY_ARE:
            value = value.float() if value.is_floating_point() else value.int()
        if (most or value.dtype is torch.int64) and (wait or value.is_cpu):
            _require_within(value, most or INT_MAX)
            return value.int()
        if most:
            return value.long().masked_fill(value.clamp(-most, most) != value, 2**32)
        return value


_AS_THEY_ARE = {torch.bool, torch.int32, torch.int64, torch.float32, torch.bfloat16, torch.float16}


def _require_within(value: Tensor, most: int) -> None:
    least = INT_MIN if most == INT_MAX else -most
    if len(outside := value[value.clamp(least, most) != value]):
        raise InputError(
            f"a captured tensor of shape {list(value.shape)} holds {outside[0]}; kernels count in "
            f"32 bits, so this mod takes values from {least} to {most}"
        )


@lru_cache(maxsize=1024)
def translate(steps: Steps, forms: Forms, frame: Frame) -> Translation:
    """`forms` has the dtype and the shape of each captured tensor."""
    run = _run(steps, forms, frame)
    lines = statements({name: x.node for name, x in run.fields.items()})
    read = set(re.findall(r"\w+", " ".join(lines)))
    tensors = {name: (at, run.most.get(at)) for at, name in enumerate(run.names) if name in read}
    sizes = {name: size for name, size in run.sizes.items() if name in read}
    declared = [run.declaration(at) for at, _ in tensors.values()]
    declared += [f"input {name}: i32" for name in sizes]
    return Translation((*declared, *lines), tensors, sizes)


@lru_cache(maxsize=1024)
def form_of(steps: Steps, forms: Forms, at: int) -> tuple[torch.dtype, tuple[int, ...]]:
    """The dtype and the shape of a value."""
    value = _run(steps, forms, Frame((1, 1, 1, 1), names=())).values[at]
    return dtype_of(value), value.shape


def _run(steps: Steps, forms: Forms, frame: Frame) -> "_Run":
    """Asks less of the captured ints until nothing can overflow."""
    most: dict[int, int] = {}
    while True:
        run = _Run(forms, frame, most)
        for name, *args in steps:
            try:
                run.step(name, args)
            except Overflow as error:
                lower = {at: most.get(at, INT_MAX) // 2 for at in error.sources}
                if min(lower.values(), default=0).bit_length() < _LEAST_BITS:
                    raise Overflowing(f"cannot trace `{name}`: {error}") from None
                most |= lower
                break
            except (Untraceable, TypeError, ValueError, LookupError) as error:
                raise InputError(f"cannot trace `{name}`: {error}") from None
        else:
            return run


class Overflowing(InputError):
    """The mod might be traced for shorter sequences."""


class _Run:
    def __init__(self, forms: Forms, frame: Frame, most: dict[int, int]) -> None:
        self._forms, self._frame, self.most = forms, frame, most
        self.names = frame.names or [f"t{at}" for at in range(len(forms))]
        self.fields: dict[str, Term] = {}
        self.sizes: dict[str, int] = {}
        self._fixed: set[tuple[int, int]] = set()
        self._indices = [
            Term(node(text, SUM if " " in text else ATOM), torch.int64, 0, max(count - 1, 0))
            for text, count in zip(("r", "h", frame.q, frame.k), frame.counts, strict=True)
        ]
        score = Term(node("s"), torch.float32, *t.ANY_FLOAT)
        self.values: list[Any] = list(map(array, (score, *self._indices, t.cast(0, torch.int64))))
        self._since = 0

    def step(self, name: str, args: list[Any]) -> None:
        keywords = {x[1]: self._decode(x[2]) for x in args if type(x) is tuple and x[0] == "="}
        given = [self._decode(x) for x in args if type(x) is not tuple or x[0] != "="]
        if name == "captured":
            result = self._table(*given)
        elif name in ("mask", "score"):
            result = self._finish(name, *given)
        else:
            result = OPERATORS[name](*given, **keywords)
        self.values.append(result)

    def _decode(self, argument: Any) -> Any:
        if type(argument) is int:
            return self.values[argument]
        if type(argument) is tuple:
            parts = tuple(map(self._decode, argument[1:]))
            return slice(*parts) if argument[0] == "slice" else parts
        if argument.startswith("torch."):
            return getattr(torch, argument.removeprefix("torch."))
        return float(argument) if argument in ("inf", "-inf", "nan") else literal_eval(argument)

    def _finish(self, field: str, result: Any) -> Any:
        if (elements := array(result)).size != 1:
            raise Untraceable(f"a mod must give one value, not a shape of {list(elements.shape)}")
        value = t.cast(elements.item(), torch.bool if field == "mask" else torch.float32)
        own = map(dtype_of, (x for x in self.values[self._since :] if _has_elements(x)))
        if field == "mask" and torch.float64 in own:
            raise Untraceable("it decides in float64, and kernels in float32")
        self._since = len(self.values)
        if value.node.form != "s":
            self.fields[field] = value
        return elements

    def _table(self, at: int) -> Table:
        dtype, shape = self._forms[at]
        if dtype.is_complex or dtype in (torch.uint32, torch.uint64):
            raise Untraceable(f"an input cannot be of {dtype}")
        like = Term(node(""), dtype, *((0, 1) if dtype is torch.bool else t.ANY_FLOAT))
        if not dtype.is_floating_point and dtype is not torch.bool:
            info, most = torch.iinfo(dtype), self.most.get(at)
            lo, hi = max(info.min, -most if most else INT_MIN), min(info.max, most or INT_MAX)
            like = replace(like, lo=lo, hi=hi, sources=frozenset([at]))
        read = partial(t.element, self.names[at], like)
        return Table(read, partial(self._place, at), tuple(map(range, shape)), shape)

    def _place(self, at: int, axis: int, index: Term) -> Term:
        shape = self._forms[at][1]
        is_reached = self._frame.names is None and any(index.node is x.node for x in self._indices)
        if (is_reached or index.value is not None) and not -shape[axis] <= index.hi < shape[axis]:
            raise Untraceable(f"index {index.hi} lies outside axis {axis} of shape {list(shape)}")
        if index.lo >= 0:
            return index
        if self._frame.names is not None:
            self._fixed.add((at, axis))
            return from_zero(index, shape[axis])
        self.sizes[name := f"{self.names[at]}_size{axis}"] = shape[axis]
        return from_zero(index, Term(node(name), torch.int64, 0, INT_MAX))

    def declaration(self, at: int) -> str:
        dtype, shape = self._forms[at]
        kind = "bool" if dtype is torch.bool else "f32" if dtype.is_floating_point else "i32"
        dims = (str(n) if (at, axis) in self._fixed else "_" for axis, n in enumerate(shape))
        return f"input {self.names[at]}: {kind}" + (f"[{', '.join(dims)}]" if shape else "")


def _has_elements(value: Any) -> bool:
    return 0 not in value.shape
