"""Importing generated source from the build cache."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from attnc.dsl.errors import TargetError
from attnc.targets.cache import cached, import_file


@cache
def load(source: str, interpreted: bool = False) -> Any:
    """With `interpreted`, a copy of the module that leaves a TPU alone even if there is one."""

    def write(folder: Path) -> None:
        (folder / "kernels.py").write_text(source, encoding="utf-8")

    module: Any = import_file(cached(["pallas", source], write) / "kernels.py")
    if interpreted:
        module.SETTINGS = module.INTERPRETED
    return module


class EntryPoints:
    """A variant's module, whose hardware limits are reported as TargetErrors."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.append: Callable[..., Any] = module.append

    def plan(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._module.plan(*arguments, **keywords)

    def attention(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._limited(self._module.attention, arguments, keywords)

    def index(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._limited(self._module.index, arguments, keywords)

    def _limited(self, call: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        try:
            return call(*arguments, **keywords)
        except self._module.LimitError as error:
            raise TargetError(str(error)) from None
