"""Loading machine code on a GPU, and launching it on torch's current stream."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cuda

from attnc.dsl.errors import TargetError
from attnc.targets.cuda import compiler

# The most that a kernel's parameters may take on every driver.
_MOST_PARAMETER_BYTES = 4096


@dataclass(frozen=True)
class Kernel:
    name: str
    function: Any
    threads: int
    shared_bytes: int


class _Launcher(threading.local):
    """What a launch fills in. Making these afresh would cost more than the launch itself."""

    def __init__(self, early: bool) -> None:
        self.arguments = ctypes.create_string_buffer(_MOST_PARAMETER_BYTES)
        self.pointers = ctypes.c_void_p(ctypes.addressof(self.arguments))
        self.address = ctypes.addressof(self.pointers)
        self.config = cuda.CUlaunchConfig()
        self.config.gridDimY = self.config.gridDimZ = 1
        self.config.blockDimY = self.config.blockDimZ = 1
        self.stream: int | None = None
        if early:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = (
                cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            attribute.value.programmaticStreamSerializationAllowed = 1
            self.config.attrs, self.config.numAttrs = [attribute], 1


class Module:
    """One source's kernels on one device. Each takes a single struct."""

    def __init__(self, source: Path, architecture: str, device: torch.device) -> None:
        self._source = source
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self.cores: int = torch.cuda.get_device_properties(self._index).multi_processor_count
        # From sm_90 a kernel may start while the one before it ends.
        self._launcher = _Launcher(early=torch.cuda.get_device_capability(self._index) >= (9, 0))
        cubin = (compiler.build(source, architecture) / compiler.CUBIN).read_bytes()
        self._check("load", cuda.cuInit(0))
        handle = self._check("load", cuda.cuDeviceGet(self._index))
        self._context = self._check("load", cuda.cuDevicePrimaryCtxRetain(handle))
        self._context_address = int(self._context)
        with self._current():
            self._module = self._check("load", cuda.cuModuleLoadData(cubin))

    def kernel(self, name: str, threads: int, shared_bytes: int = 0) -> Kernel:
        most_shared = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._current():
            function = self._check("load", cuda.cuModuleGetFunction(self._module, name.encode()))
            self._check("load", cuda.cuFuncSetAttribute(function, most_shared, shared_bytes))
        return Kernel(name, function, threads, shared_bytes)

    def resident(self, kernel: Kernel) -> int:
        """How many blocks one core holds at once."""
        with self._current():
            answer = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                kernel.function, kernel.threads, kernel.shared_bytes
            )
        return int(self._check("load", answer))

    def launch(self, arguments: bytes, launches: Sequence[tuple[Kernel, int]]) -> None:
        """Each kernel in turn, with its number of blocks and the same arguments."""
        if int(cuda.cuCtxGetCurrent()[1] or 0) == self._context_address:
            self._launch(arguments, launches)
        else:
            with self._current():
                self._launch(arguments, launches)

    def _launch(self, arguments: bytes, launches: Sequence[tuple[Kernel, int]]) -> None:
        launcher = self._launcher
        launcher.arguments.raw = arguments
        config = launcher.config
        if (stream := torch._C._cuda_getCurrentRawStream(self._index)) != launcher.stream:
            launcher.stream, config.hStream = stream, cuda.CUstream(stream)
        for kernel, blocks in launches:
            config.gridDimX, config.blockDimX = blocks, kernel.threads
            config.sharedMemBytes = kernel.shared_bytes
            answer = cuda.cuLaunchKernelEx(config, kernel.function, launcher.address, 0)
            if answer[0]:
                self._check(f"launch {kernel.name} of", answer)

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._check("use", cuda.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()

    def _check(self, action: str, answer: tuple[Any, ...]) -> Any:
        if answer[0]:
            words = (cuda.cuGetErrorString(answer[0])[1] or b"").decode()
            raise TargetError(
                f"the driver could not {action} {self._source}: {answer[0].name} ({words})"
            )
        return answer[-1]
