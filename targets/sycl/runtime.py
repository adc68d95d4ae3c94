"""Loading a build, and calling its C entry points on the queue of a torch device."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from attnc.dsl.errors import TargetError
from attnc.targets.sycl import builds, tbb
from attnc.targets.sycl.toolchain import Toolchain


class Library:
    """A shared library whose functions take pointers, and return NULL or a message."""

    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise TargetError(f"cannot load a SYCL build: {error}") from error

    def call(self, name: str, *arguments: Any) -> None:
        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        if message := function(*arguments):
            raise TargetError(f"{name} failed: {message.decode(errors='replace')}")


@dataclass(frozen=True)
class Module:
    """A build's entry points, bound to a device."""

    library: Library
    queue: Callable[[], ctypes.c_void_p]
    finish: Callable[[], None]

    def call(self, name: str, *arguments: Any) -> None:
        try:
            self.library.call(name, self.queue(), *arguments)
        finally:
            self.finish()


class _Cpu:
    """The CPU device. Torch expects CPU tensors to be ready when a call returns, so calls wait."""

    def __init__(self, toolchain: Toolchain) -> None:
        tbb.preload(toolchain)
        self._launcher = Library(builds.launcher(toolchain))
        self._process = os.getpid()
        self.queue = ctypes.c_void_p()
        try:
            self._launcher.call("attnc_cpu_queue", ctypes.byref(self.queue))
        except TargetError as error:
            raise TargetError(
                f"SYCL finds no CPU device ({error}); install Intel's OpenCL runtime for CPUs "
                "(conda-forge's intel-opencl-rt), and check that `sycl-ls` lists it"
            ) from None

    def module(self, folder: Path) -> Module:
        handle = self.queue
        if (folder / builds.KERNELS).exists():
            spirv, handle = (folder / builds.KERNELS).read_bytes(), ctypes.c_void_p()
            size = ctypes.c_size_t(len(spirv))
            self._launcher.call(
                "attnc_load", self._own(self.queue), spirv, size, ctypes.byref(handle)
            )
        return Module(Library(folder / builds.LIBRARY), lambda: self._own(handle), self.wait)

    def _own(self, handle: ctypes.c_void_p) -> ctypes.c_void_p:
        if os.getpid() != self._process:
            raise TargetError(
                "SYCL's CPU device does not survive a fork; start processes with `spawn`"
            )
        return handle

    def wait(self) -> None:
        self._launcher.call("attnc_wait", self._own(self.queue))


cpu_device = cache(_Cpu)


@cache
def _on_cpu(toolchain: Toolchain, folder: Path) -> Module:
    return cpu_device(toolchain).module(folder)


def require_same_runtime(toolchain: Toolchain, torch_xpu: str | None) -> None:
    """A sycl::queue means nothing to another year's runtime. Torch names its own as 20250302."""
    year = str(torch_xpu)[:4]
    if f" {year}." not in toolchain.version:
        raise TargetError(
            f"this torch uses oneAPI {year}, so it cannot share a queue with kernels built by "
            f"{toolchain.version}; point ATTNC_ONEAPI at a {year} release"
        )


def load(
    toolchain: Toolchain,
    sources: Mapping[str, str],
    flags: Sequence[str],
    device: torch.device,
    whole: bool,
) -> Module:
    """A GPU always gets a whole build, which leaves the launch to Intel's own tools."""
    if device.type == "xpu":
        require_same_runtime(toolchain, torch.version.xpu)
        return Module(
            Library(builds.whole(toolchain, sources, flags) / builds.LIBRARY),
            lambda: ctypes.c_void_p(torch.xpu.current_stream(device).sycl_queue),
            lambda: None,
        )
    # With a cold cache, the launcher takes as long to build as the first variant.
    with ThreadPoolExecutor(1) as beside:
        launcher = beside.submit(builds.launcher, toolchain)
        folder = (builds.whole if whole else builds.split)(toolchain, sources, flags)
        launcher.result()
    return _on_cpu(toolchain, folder)
