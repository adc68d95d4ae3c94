"""Runs a mod on stand-ins, and notes its steps.

Nothing short of running a function tells what it captures now, so this happens at every call, and
does as little as it can. `translation` gives the steps their meaning, once.
"""

import traceback
from collections.abc import Callable, Iterator
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import _get_sequence_nr as nodes_made  # type: ignore[attr-defined]

from attnc.dsl.errors import InputError
from attnc.mods.operators import OPERATORS
from attnc.mods.translation import PARAMETERS, Forms, Frame, Steps, Translation, form_of, translate

Mod = Callable[..., Any]
SCORE, BATCH, HEAD, QUERY, KEY, ZERO = range(PARAMETERS)
BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_PLAIN = {bool, int, float, str, type(None), torch.dtype}


def _reads_any(encoded: Any, values: list[int]) -> bool:
    if isinstance(encoded, tuple):
        return any([_reads_any(each, values) for each in encoded])  # noqa: C419
    return isinstance(encoded, int) and encoded in values


def forms_of(tensors: list[Tensor]) -> Forms:
    return tuple([(each.dtype, each.shape) for each in tensors])


class Recording:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: list[tuple[Any, ...]] = []
        self.tensors: list[Tensor] = []
        self._numbers: list[int] = []
        # The values that autograd would not have followed.
        self.unfollowed: list[int] = []
        self._applies_a_function = False

    def run(self, field: str, mod: Mod, *parameters: int) -> None:
        """`field` is `mask` or `score`."""
        before = nodes_made()
        try:
            result = mod(*[Traced(self, at) for at in parameters])
        except Exception as error:
            raise _untraceable(field, mod, error) from error
        self.note(field, self.encode(result))
        if field == "score" and nodes_made() != before and torch.is_grad_enabled():
            # An autograd.Function that returns its argument takes no step. But it makes a node
            # even under no_grad, where operators on captured tensors make none.
            with torch.no_grad():
                before = nodes_made()
                Recording(self.device).run(field, mod, *parameters)
                self._applies_a_function = nodes_made() != before

    def translated(self, frame: Frame) -> Translation:
        steps: Steps = tuple(self.steps)
        return translate(steps, forms_of(self.tensors), frame)

    def note(self, *step: Any) -> int:
        """Returns the number of the step's value."""
        self.steps.append(step)
        at = len(self.steps) + PARAMETERS - 1
        if step[0] == "detach" or not torch.is_grad_enabled():
            self.unfollowed.append(at)
        return at

    def stops_a_gradient(self) -> bool:
        """By `detach`, `no_grad` or an `autograd.Function`. No step says so."""
        if self._applies_a_function:
            return True
        if not self.unfollowed:
            return False
        captured = zip(self._numbers, self.tensors, strict=True)
        carriers = [SCORE, *[at for at, tensor in captured if tensor.requires_grad]]
        for at, step in enumerate(self.steps, PARAMETERS):
            if step[0] not in _COMPARISONS and _reads_any(step, carriers):
                if at in self.unfollowed:
                    return True
                carriers.append(at)
        return False

    def call(self, name: str, args: Any, keywords: dict[str, Any] | None = None) -> int:
        encoded = [self.encode(arg) for arg in args]
        if keywords:
            encoded += [("=", key, self.encode(value)) for key, value in keywords.items()]
        return self.note(name, *encoded)

    def call_torch(self, operator: tuple[str, bool], args: Any, keywords: Any) -> int:
        name, is_swapped = operator
        if name not in OPERATORS:
            refuse(name)
        return self.call(name, (args[1], args[0], *args[2:]) if is_swapped else args, keywords)

    def encode(self, value: Any) -> Any:
        """A constant is its text, since 1, 1.0 and True are equal as keys."""
        kind = type(value)
        if kind is Traced:
            return value.at
        if kind in _PLAIN:
            return repr(value)
        if isinstance(value, Tensor):
            return self._captured(value)
        if isinstance(value, tuple | list):
            return ("list", *[self.encode(each) for each in value])
        if kind is slice:
            return "slice", *[self.encode(each) for each in (value.start, value.stop, value.step)]
        if value is ...:
            return "..."
        if isinstance(value, torch.device | torch.memory_format):
            return "None"
        if isinstance(value, Real):
            return repr(int(value) if isinstance(value, Integral) else float(value))
        raise InputError(f"a value of type {kind.__name__} is neither a tensor nor a number")

    def _captured(self, tensor: Tensor) -> int:
        for at, known in enumerate(self.tensors):
            if known is tensor:
                return self._numbers[at]
        self._numbers.append(self.note("captured", str(len(self.tensors))))
        self.tensors.append(tensor)
        return self._numbers[-1]


@lru_cache(maxsize=256)
def operator_of(function: Any) -> tuple[str, bool]:
    """The name of one of torch's functions, and whether its first two arguments trade places."""
    name = function.__name__
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return str(function).removeprefix("aten.").removesuffix(".default"), False
    if name.startswith("__r") and name[3:-2] in (*BINARY, "div"):
        return name[3:-2], True
    if name.startswith("__") and name not in ("__bool__", "__int__", "__float__"):
        return name[2:-2], False
    return name.removeprefix("special_"), function is Tensor.where


def refuse(name: str) -> NoReturn:
    raise InputError(f"the spec language has nothing like `{name}`")


def _untraceable(field: str, mod: Mod, error: Exception) -> InputError:
    """It quotes the last line that ran outside torch and this file."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not x.filename.startswith((*torch.__path__, __file__)) and x.line]
    place = f" at `{own[-1].line}`" if own else ""
    name = getattr(mod, "__name__", type(mod).__name__)
    return InputError(f"cannot trace the {field}_mod `{name}`{place}: {error}")


class Traced:
    """Stands for a tensor that depends on a mod's parameters."""

    __slots__ = ("at", "recording")
    # So that NumPy's numbers leave an operator to this class.
    __array_ufunc__ = None

    def __init__(self, recording: Recording, at: int) -> None:
        self.recording, self.at = recording, at

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), keywords: Any = None) -> Any:
        recording = _recording_among(args) or _recording_among(keywords.values())
        assert recording
        return Traced(recording, recording.call_torch(operator_of(function), args, keywords))

    def _form(self) -> tuple[torch.dtype, tuple[int, ...]]:
        return form_of(tuple(self.recording.steps), forms_of(self.recording.tensors), self.at)

    device = property(lambda self: self.recording.device)
    dtype = property(lambda self: self._form()[0])
    shape = property(lambda self: torch.Size(self._form()[1]))
    ndim = property(lambda self: len(self.shape))

    def where(self, condition: Any, other: Any) -> "Traced":
        return Traced(self.recording, self.recording.call("where", (condition, self, other)))

    def __iter__(self) -> Iterator["Traced"]:
        recording = self.recording
        return (
            Traced(recording, recording.call("getitem", (self, n))) for n in range(self.shape[0])
        )

    def __bool__(self) -> NoReturn:
        raise InputError(
            "Python's `if`, `and`, `or`, `not`, `min` and `max` need a value that only the kernel "
            "has; use torch.where, `&`, `|`, `~`, torch.minimum and torch.maximum"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(name)


def _recording_among(values: Any) -> Recording | None:
    for value in values:
        if type(value) is Traced:
            return value.recording
        if isinstance(value, tuple | list) and (found := _recording_among(value)):
            return found
    return None


def _method(name: str) -> Callable[..., Traced]:
    def method(*args: Any, **keywords: Any) -> Traced:
        recording = args[0].recording
        return Traced(recording, recording.call(name, args, keywords))

    return method


def _operator(name: str, is_reflected: bool = False) -> Callable[[Traced, Any], Traced]:
    """Most steps are these, so they skip the general `Recording.call`."""

    def operator(self: Traced, other: Any) -> Traced:
        recording, kind = self.recording, type(other)
        at = other.at if kind is Traced else repr(other) if kind is int else recording.encode(other)
        left, right = (at, self.at) if is_reflected else (self.at, at)
        return Traced(recording, recording.note(name, left, right))

    return operator


def _in_place(name: str) -> Callable[[Traced, Any], Traced]:
    """Every name for the tensor sees the change, and it keeps its dtype."""
    plain = _operator(name)

    def operator(self: Traced, other: Any) -> Traced:
        self.at = self.recording.note("type_as", plain(self, other).at, self.at)
        return self

    return operator


for _name in OPERATORS.keys() - {"where"}:
    setattr(Traced, _name, _method(_name))
for _name in "neg", "pos", "abs", "invert":
    setattr(Traced, f"__{_name}__", _method(_name))
for _name in *BINARY, *_COMPARISONS, "getitem":
    setattr(Traced, f"__{_name}__", _operator(_name))
for _name in BINARY:
    setattr(Traced, f"__r{_name}__", _operator(_name, is_reflected=True))
    setattr(Traced, f"__i{_name}__", _in_place(_name))
