"""Importing generated source from the build cache, and compiling it for absent devices."""

import threading
from functools import cache
from types import ModuleType
from typing import Any

import torch
import triton

from attnc.dsl.errors import TargetError
from attnc.targets.base import Binary
from attnc.targets.cache import import_source

VERSIONS = f"Triton {triton.__version__}, torch {torch.__version__}"
# The interpreter replaces functions of `triton.language` for the whole process while it runs, so
# nothing else may interpret or compile meanwhile.
_LANGUAGE_LOCK = threading.RLock()


@cache
def _module(source: str, interpret: bool) -> ModuleType:
    """Triton reads a kernel's text from its file. Its own cache holds the machine code."""
    # Functions are interpreted or compiled as they are decorated, whatever the environment says.
    with _LANGUAGE_LOCK, triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = interpret
        module = import_source(["triton", triton.__version__], source)
    # The source stands alone, so it cannot name the error that attnc's callers expect.
    vars(module)["TooLarge"] = TargetError
    return module


def shared_bytes(device: torch.device) -> int:
    """The shared memory of a program on a GPU that this target can use."""
    if device.type != "cuda":
        raise TargetError(f"the triton target runs on a GPU or the CPU, not on `{device}`")
    if torch.version.hip is None and (found := torch.cuda.get_device_capability(device)) < (8, 0):
        raise TargetError(
            f"the triton target needs compute capability 8.0 or later, and {device} has "
            f'{found[0]}.{found[1]}; use a newer GPU, or target="reference"'
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    return int(triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"])


def architecture(device: torch.device) -> str:
    if torch.version.hip is not None:
        return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def entry_points(source: str, device: torch.device) -> Any:
    if device.type == "cpu":
        # It needs Triton's private names, which any release may move. A GPU needs none of them.
        from attnc.targets.triton.interpreter import Interpreted

        return Interpreted(_module(source, interpret=True), _LANGUAGE_LOCK)
    shared_bytes(device)
    return _module(source, interpret=False)


def _absent(module: ModuleType, architecture: str, shared_bytes: int) -> Any:
    """The module's `Gpu` for a device that need not be present."""
    from triton.backends.compiler import GPUTarget

    if architecture.startswith("gfx"):
        target = GPUTarget("hip", architecture, 64)
    else:
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    return module.Gpu(target, cores=1, shared_bytes=shared_bytes)


def require_fit(source: str, architecture: str, shared_bytes: int, places: tuple[int, ...]) -> None:
    """Raise TargetError unless the tilings at those places fit the device at their full size."""
    module = _module(source, interpret=False)
    with _LANGUAGE_LOCK:
        module.build_attention(
            _absent(module, architecture, shared_bytes), True, True, exact=places
        )


def build(source: str, architecture: str, shared_bytes: int) -> tuple[Binary, ...]:
    """Compile what a call with aligned, paged tensors would."""
    module = _module(source, interpret=False)
    with _LANGUAGE_LOCK:
        kernels = module.build_all(_absent(module, architecture, shared_bytes))
    assembly = "amdgcn" if architecture.startswith("gfx") else "ptx"
    return tuple(
        Binary(kernel.binary.name, kernel.binary.metadata.shared, kernel.binary.asm[assembly])
        for kernel in kernels
    )
