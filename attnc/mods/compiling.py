"""Records a mod while torch.compile traces its caller.

Dynamo follows few operators on a class of ours. So here the stand-ins are tensors of ones, which
the compiler drops as dead code. It guards on whatever the mod captures, as for any other function.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from attnc.mods.recording import SCORE, Mod, Recording, operator_of

_OF_A_FORM = ("get", "dim", "size", "numel", "len")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _operator_of(function: Any) -> tuple[str, bool]:
    return operator_of(function)


class CompiledRecording(Recording):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stand_ins: list[tuple[Tensor, int]] = []

    def run(self, field: str, mod: Mod, *parameters: int) -> None:
        dtypes = [torch.float32 if at == SCORE else torch.int64 for at in parameters]
        given = [torch.ones((), dtype=dtype, device=self.device) for dtype in dtypes]
        self._stand_ins = list(zip(given, parameters, strict=True))
        with _Watch(self):
            result = mod(*given)
        self.note(field, self.encode(result))

    def encode(self, value: Any) -> Any:
        if isinstance(value, int | float):
            return repr(guard_scalar(value))
        at = self._number(value)
        return super().encode(value) if at is None else at

    def _number(self, value: Any) -> int | None:
        if isinstance(value, Tensor):
            for known, at in self._stand_ins:
                if known is value:
                    return at
        return None

    def _depends(self, value: Any) -> bool:
        if isinstance(value, tuple | list):
            return any([self._depends(each) for each in value])  # noqa: C419
        return self._number(value) is not None

    def apply(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        name, is_swapped = _operator_of(function)
        if name in _OF_A_FORM or not self._depends([*args, *keywords.values()]):
            return function(*args, **keywords)
        at = self.call_torch((name, is_swapped), args, keywords)
        if name == "getitem":  # an index of no dimensions would be asked for its value
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple([0 if isinstance(x, Tensor) and not x.ndim else x for x in key])
        result = torch.ones_like(function(*args, **keywords))
        self._stand_ins.append((result, at))
        return result


class _Watch(TorchFunctionMode):
    def __init__(self, recording: CompiledRecording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recording.apply(func, args, kwargs or {})
