"""Generated files that would stand in for a module or a header that their folder's files need."""

import re
from collections.abc import Iterable

_IMPORT = re.compile(r"^(?:import (\w+)|from (\w+)[\w.]* import )", re.MULTILINE)
_INCLUDE = re.compile(r"^\s*#include <([\w.]+)>", re.MULTILINE)
# What torch, JAX and the toolkits' own headers need in turn.
_C_HEADERS = ("assert", "ctype", "limits", "math", "stdint", "stdio", "stdlib", "string", "time")
_INDIRECT = {"numpy.py", *(f"{name}.h" for name in _C_HEADERS)}


def needed_files(texts: Iterable[str]) -> set[str]:
    """The names under which Python or a compiler, given the folder, would look there first."""
    text = "\n".join(texts)
    modules = {f"{plain or dotted}.py" for plain, dotted in _IMPORT.findall(text)}
    return modules | set(_INCLUDE.findall(text)) | _INDIRECT
