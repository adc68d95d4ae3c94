"""A package's names that are imported when first asked for."""

import sys
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from typing import Any


def on_first_use(
    package: str, homes: Mapping[str, Collection[str]], submodules: Collection[str] = ()
) -> Callable[[str], Any]:
    """The package's `__getattr__`. `homes` gives the names that each submodule defines."""

    def find(name: str) -> Any:
        if name in submodules:
            return import_module(f"{package}.{name}")
        if not (home := next((each for each in homes if name in homes[each]), None)):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(import_module(f"{package}.{home}"), name)
        setattr(sys.modules[package], name, value)
        return value

    return find
