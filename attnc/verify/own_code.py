"""The Python file of `attnc verify --against`: its functions, its tensors and its lengths."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from attnc.call.wording import describe, integer, wrong
from attnc.dsl.errors import InputError, did_you_mean, quoted
from attnc.dsl.ir import Variant

_KINDS = {4: "mask_mod", 5: "score_mod", 3: "attention"}
_FORMS = {
    "mask_mod": "(b, h, q_idx, kv_idx)",
    "score_mod": "(score, b, h, q_idx, kv_idx)",
    "attention": "(q, k, v)",
}
_SIZES = "if its tensors suit only some sizes, set `lengths` and `batch`"


class OwnCode:
    def __init__(self, given: str) -> None:
        """`given` is `FILE`, or `FILE:NAME` for one function, whose parameters tell its kind."""
        file, _, name = (given, "", "") if Path(given).exists() else given.rpartition(":")
        self.path = Path(file if file and name.isidentifier() else given)
        if not self.path.is_file():
            raise InputError(f"there is no file {self.path}")
        module = sys.modules["attnc_against"] = ModuleType("attnc_against")
        module.__file__ = str(self.path)
        with self._running():
            exec(compile(self.path.read_bytes(), self.path, "exec"), vars(module))
        self._names = names = vars(module)
        self.functions = {
            kind: names[kind] for kind in _KINDS.values() if callable(names.get(kind))
        }
        if name:
            self.functions = {self._kind(name): names[name]}
        for count, kind in _KINDS.items():
            if kind in self.functions and not _takes(self.functions[kind], count):
                raise InputError(f"`{name or kind}` of {self.path} must take {_FORMS[kind]}")
        if not self.functions:
            example = next(iter(self._own_functions()), "my_mask")
            remedy = f"or name a function, as in {self.path}:{example}"
            raise InputError(f"{self.path} has no `mask_mod`, `score_mod` or `attention`; {remedy}")
        self._given = names["inputs"] if isinstance(names.get("inputs"), dict) else {}
        tensors = (x for x in (*self._given.values(), *names.values()) if torch.is_tensor(x))
        self.device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        with self._setting("batch", "the number of requests"):
            self.batch = integer("batch", names["batch"], 1) if "batch" in names else None
        with self._setting("lengths", "a list of lengths to try, or of pairs (q_len, kv_len)"):
            self.lengths = _pairs(names.get("lengths", []))

    @contextmanager
    def _setting(self, name: str, meaning: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            remedy = f"it is read as {meaning}, so rename it if it means something else"
            raise InputError(f"{self.path}: {error}; {remedy}") from None

    def _own_functions(self) -> list[str]:
        functions = {name: x for name, x in self._names.items() if inspect.isfunction(x)}
        return [name for name, x in functions.items() if x.__globals__ is self._names]

    def _kind(self, name: str) -> str:
        if not callable(function := self._names.get(name)):
            own = self._own_functions()
            remedy = did_you_mean(name, own, f"it defines {quoted(own) or 'none'}")
            raise InputError(f"{self.path} has no function `{name}`; {remedy}")
        parameters = _signature(function).parameters.values()
        count = sum(x.default is x.empty and x.kind < x.VAR_POSITIONAL for x in parameters)
        if count not in _KINDS:
            raise InputError(f"`{name}` of {self.path} must take {' or '.join(_FORMS.values())}")
        return _KINDS[count]

    def gives(self, name: str) -> bool:
        return name in self._names or name in self._given

    def inputs(self, variant: Variant) -> dict[str, Any]:
        known = self._names | self._given
        wanted = [each for each in variant.read_inputs if each not in variant.slot_sources]
        for declared in wanted:
            if declared.name not in known:
                raise InputError(
                    f"{self.path} gives nothing for the input `{declared.name}` of "
                    f"`{variant.name}`; set a variable of that name, or an entry of `inputs`"
                )
        return {declared.name: self._operand(known[declared.name]) for declared in wanted}

    def _operand(self, value: Any) -> Any:
        """What cannot be a tensor is left to the call's checks, which name it."""
        if isinstance(value, np.ndarray | list | tuple):
            with suppress(TypeError, ValueError, RuntimeError):
                value = torch.tensor(np.array(value))
        if not torch.is_tensor(value):
            return value
        return (value.float() if value.dtype is torch.float64 else value).to(self.device)

    def call(self, kind: str, caller: Callable[..., Any], *arguments: Any) -> Any:
        with self._running(kind):
            return caller(self.functions[kind], *arguments)

    @contextmanager
    def _running(self, kind: str | None = None) -> Iterator[None]:
        """As under `python FILE`, it can import its neighbours. It prints outside the report."""
        sys.path.insert(0, folder := str(self.path.resolve().parent))
        try:
            with redirect_stdout(sys.stderr):
                yield
        except WrongResult as error:
            raise InputError(f"{self.path}: {error}") from None
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f":{x.lineno}" for x in frames if x.filename == str(self.path)]
            raise InputError(f"{self.path}{''.join(lines[-1:])} {_cause(error, kind)}") from error
        finally:
            sys.path.remove(folder)


class WrongResult(Exception):
    """One of the file's functions returned what its kind cannot."""

    def __init__(self, kind: str, expected: str, result: Any) -> None:
        super().__init__(f"{kind}{_FORMS[kind]} must return {expected}, not {describe(result)}")


def _cause(error: BaseException, kind: str | None) -> str:
    said = f"raised {type(error).__name__}: {error}"
    if kind in ("mask_mod", "score_mod") and "data-dependent control flow" in said:
        return (
            f"asks a tensor for one bool, but `{kind}` gets many pairs at once; write `&`, `|`, "
            "`~` and `torch.where` for `and`, `or`, `not`, `if` and chained comparisons"
        )
    if not kind or not isinstance(error, IndexError | RuntimeError):
        return said
    shapes = "it gets [batch, heads, length, dim], where `k` and `v` have `kv_heads`; "
    return f"{said}; {shapes * (kind == 'attention')}{_SIZES}"


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """A module's is that of `forward`. One that is written in C may have none."""
    try:
        return inspect.signature(getattr(function, "forward", function))
    except ValueError:
        return inspect.signature(lambda *arguments: None)


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        _signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _pairs(lengths: Any) -> list[tuple[int, int]]:
    if not isinstance(lengths, list):
        raise wrong("lengths", "a list", describe(lengths))
    pairs = (x if isinstance(x, tuple | list) and len(x) == 2 else (x, x) for x in lengths)
    return [
        (integer("lengths", q_len, 1), integer("lengths", kv_len, 1)) for q_len, kv_len in pairs
    ]
