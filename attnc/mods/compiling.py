"""Records a mod while torch.compile traces its caller.

Dynamo follows few operators on a class of ours. So here the stand-ins are tensors of ones, which
the compiler drops as dead code. It guards on whatever the mod captures, as for any other function.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from attnc.dsl.errors import InputError
from attnc.mods.recording import BINARY, SCORE, Mod, Recording, operator_of, refuse

_OF_A_FORM = ("get", "dim", "size", "numel", "len")
# Dynamo may put these in its graph without showing them to a mode.
_UNSEEN = (operator.abs, operator.neg, operator.pos, operator.invert, operator.getitem)
# `x += y` and its kin, under each name that they reach a mode by.
_IN_PLACE = {
    **{f"i{name}": name for name in BINARY},
    **{
        f"{name}_": name
        for name in ("add", "sub", "mul", "div", "floor_divide", "remainder", "pow")
    },
}
# From `_look_up` to `_found`. Dynamo traces one frame at a time.
_answers: list[str] = []
# Across a break in the graph, nothing tells which tensors came from the stand-ins.
_BROKEN = "? graph_break"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _operator_of(function: Any) -> tuple[str, bool]:
    return operator_of(function)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _found() -> str:
    return _answers.pop() if _answers else _BROKEN


def _look_up(frame: Any) -> None:
    node, unseen = frame.get_local("value").as_proxy().node, list[str]()
    nodes = [proxy.node for proxy in frame.get_local("stand_ins").as_proxy()]
    if nodes[0].op == "placeholder":
        return _answers.append(_BROKEN)
    while node not in nodes and node.target in _UNSEEN and {*map(type, node.args[1:])} <= {int}:
        step = ",".join([node.target.__name__, *map(str, node.args[1:])])
        node, unseen = node.args[0], [step, *unseen]
    if node in nodes:
        return _answers.append(" ".join([str(nodes.index(node)), *unseen]))
    derived, pending = set(), nodes
    while pending:
        derived |= set(pending)
        pending = [user for each in pending for user in each.users if user not in derived]
    _answers.append(f"? {getattr(node.target, '__name__', node.target)}" if node in derived else "")


def _origin(value: Tensor, stand_ins: list[Tensor]) -> list[str]:
    """The place of the stand-in that `value` is, and the unseen operators on the way from it.

    It is empty for a captured tensor, and starts with `?` if an operator is unknown.
    """
    comptime(_look_up)
    words: list[str] = _found().split()
    return words


def _needing_a_gradient_like(source: Any, ones: Tensor) -> Tensor:
    if isinstance(source, Tensor) and source.requires_grad:
        return ones + source[(slice(0),) * source.ndim].sum().to(ones)
    return ones


def _stand_in(result: Tensor, *others: Any) -> Tensor:
    ones = torch.ones_like(result)
    for source in (result, *others):
        ones = _needing_a_gradient_like(source, ones)
    return ones


class CompiledRecording(Recording):
    """Stand-ins need gradients as their values would, or Dynamo would hide an autograd.Function."""

    def __init__(self, device: torch.device, *operands: Tensor) -> None:
        """`operands` are those that the score is a product of."""
        super().__init__(device)
        self._operands = operands
        self._stand_ins: list[Tensor] = []
        self._places: list[int] = []
        self._overwritten: list[str] = []

    def run(self, field: str, mod: Mod, *parameters: int) -> None:
        dtypes = [torch.float32 if at == SCORE else torch.int64 for at in parameters]
        given = [torch.ones((), dtype=dtype, device=self.device) for dtype in dtypes]
        if field == "score":
            for operand in self._operands:
                given[0] = _needing_a_gradient_like(operand, given[0])
        self._stand_ins, self._places, self._overwritten = list(given), list(parameters), []
        with _Watch(self):
            result = mod(*given)
        self.note(field, self.encode(result))

    def encode(self, value: Any) -> Any:
        if isinstance(value, int | float):
            return repr(guard_scalar(value))
        if not isinstance(value, Tensor) or not (origin := _origin(value, self._stand_ins)):
            return super().encode(value)
        if origin[0] == "?":
            refuse(origin[1])
        at = self._places[int(origin[0])]
        if " ".join(origin) in self._overwritten or origin[0] in self._overwritten:
            raise InputError(
                "a tensor is used by another name after `+=` or the like; use `x = x + y`"
            )
        for step in origin[1:]:
            name, *constants = step.split(",")
            at = self.note(name, at, *constants)
            if self._stand_ins[int(origin[0])].requires_grad and not value.requires_grad:
                self.unfollowed.append(at)
        return at

    def _depends(self, value: Any) -> bool:
        if isinstance(value, tuple | list):
            return any([self._depends(each) for each in value])  # noqa: C419
        return isinstance(value, Tensor) and len(_origin(value, self._stand_ins)) > 0

    def apply(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        name, is_swapped = _operator_of(function)
        if name in _OF_A_FORM or not self._depends([*args, *keywords.values()]):
            return function(*args, **keywords)
        if name in _IN_PLACE and self._depends(args[0]):
            at = self.call_torch((_IN_PLACE[name], False), args, keywords)
            self._places.append(self.note("type_as", at, self.encode(args[0])))
            self._overwritten.append(" ".join(_origin(args[0], self._stand_ins)))
            self._stand_ins.append(_stand_in(*args))
            return self._stand_ins[-1]
        self._places.append(self.call_torch((name, is_swapped), args, keywords))
        if name == "getitem":  # an index of no dimensions would be asked for its value
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple([0 if isinstance(x, Tensor) and not x.ndim else x for x in key])
        self._stand_ins.append(_stand_in(function(*args, **keywords)))
        return self._stand_ins[-1]


class _Watch(TorchFunctionMode):
    def __init__(self, recording: CompiledRecording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recording.apply(func, args, kwargs or {})
