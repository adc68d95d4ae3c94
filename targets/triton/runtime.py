"""Importing generated source from the build cache, and compiling it for absent devices."""

from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnc.dsl.errors import TargetError
from attnc.targets.base import Binary
from attnc.targets.cache import cached, import_file
from attnc.targets.triton import interpreter
from attnc.targets.triton.schedule import shared_bytes_of

VERSIONS = f"Triton {triton.__version__}, torch {torch.__version__}"


@cache
def _module(source: str, interpret: bool) -> ModuleType:
    """Triton reads a kernel's text from its file. Its own cache holds the machine code."""

    def write(folder: Path) -> None:
        (folder / "kernels.py").write_text(source, encoding="utf-8")

    folder = cached(["triton", triton.__version__, source], write)
    with interpreter.decorating(interpret):
        return import_file(folder / "kernels.py")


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
        return interpreter.Interpreted(_module(source, interpret=True))
    shared_bytes(device)
    return _module(source, interpret=False)


def build(source: str, architecture: str) -> tuple[Binary, ...]:
    """Compile what a call with aligned, paged tensors would, and check that it fits the device."""
    limit = shared_bytes_of(architecture)
    if architecture.startswith("gfx"):
        target, assembly = GPUTarget("hip", architecture, 64), "amdgcn"
    else:
        target, assembly = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32), "ptx"
    module = _module(source, interpret=False)
    with interpreter.LANGUAGE_LOCK:
        kernels = module.build_all(module.Gpu(target, cores=1, shared_bytes=limit))
    binaries = tuple(
        Binary(kernel.binary.name, kernel.binary.metadata.shared, kernel.binary.asm[assembly])
        for kernel in kernels
    )
    for binary in binaries:
        if binary.shared_bytes > limit:
            raise TargetError(
                f"`{binary.kernel}` needs {binary.shared_bytes} bytes of shared memory, and "
                f"{architecture} has {limit}; use narrower heads or dtypes, or read fewer tables"
            )
    return binaries
