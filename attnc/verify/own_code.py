"""The Python file of `attnc verify --against`: its functions, its tensors and its lengths."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from attnc.call.wording import integer
from attnc.dsl.errors import InputError
from attnc.dsl.ir import Variant

_KINDS = {4: "mask_mod", 5: "score_mod", 3: "attention"}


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
        if not self.functions:
            remedy = f"or name a function, as in {self.path}:my_mask"
            raise InputError(f"{self.path} has no `mask_mod`, `score_mod` or `attention`; {remedy}")
        self._given = names["inputs"] if isinstance(names.get("inputs"), dict) else {}
        tensors = (x for x in (*self._given.values(), *names.values()) if torch.is_tensor(x))
        self.device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        self.batch = integer("batch", names["batch"], 1) if "batch" in names else None
        self.lengths = [_pair(each) for each in _listed(names.get("lengths", []))]

    def _kind(self, name: str) -> str:
        if not callable(function := self._names.get(name)):
            raise InputError(f"{self.path} has no function `{name}`")
        parameters = inspect.signature(function).parameters.values()
        count = sum(x.default is x.empty and x.kind < x.VAR_POSITIONAL for x in parameters)
        if count not in _KINDS:
            forms = "(b, h, q_idx, kv_idx), (score, b, h, q_idx, kv_idx) or (q, k, v)"
            raise InputError(f"`{name}` of {self.path} must take {forms}")
        return _KINDS[count]

    def inputs(self, variant: Variant) -> dict[str, Any]:
        known = self._names | self._given
        wanted = [each for each in variant.read_inputs if each not in variant.slot_sources]
        for declared in wanted:
            if declared.name not in known:
                raise InputError(
                    f"{self.path} gives nothing for the input `{declared.name}` of "
                    f"`{variant.name}`; set a variable of that name, or an entry of `inputs`"
                )
        values = {declared.name: known[declared.name] for declared in wanted}
        return {n: x.to(self.device) if torch.is_tensor(x) else x for n, x in values.items()}

    def call(self, kind: str, caller: Callable[..., Any], *arguments: Any) -> Any:
        with self._running("; if its tensors suit only some sizes, set `lengths` and `batch`"):
            return caller(self.functions[kind], *arguments)

    @contextmanager
    def _running(self, remedy: str = "") -> Iterator[None]:
        """As under `python FILE`, it can import its neighbours. It prints outside the report."""
        sys.path.insert(0, folder := str(self.path.resolve().parent))
        try:
            with redirect_stdout(sys.stderr):
                yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f":{x.lineno}" for x in frames if x.filename == str(self.path)]
            place = f"{self.path}{''.join(lines[-1:])}"
            raise InputError(f"{place} raised {type(error).__name__}: {error}{remedy}") from error
        finally:
            sys.path.remove(folder)


def _listed(lengths: Any) -> list[Any]:
    if not isinstance(lengths, list):
        raise InputError("`lengths` must be a list, of lengths or of pairs (q_len, kv_len)")
    return lengths


def _pair(length: Any) -> tuple[int, int]:
    q_len, kv_len = length if isinstance(length, tuple) and len(length) == 2 else (length, length)
    return integer("lengths", q_len, 1), integer("lengths", kv_len, 1)
