"""Loading machine code on a GPU, and launching it on torch's current stream."""

import ctypes
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cuda

from attnc.dsl.errors import KernelError
from attnc.targets.cuda import compiler

# The most that a kernel's parameters may take on every driver.
_MOST_PARAMETER_BYTES = 4096
_TENSOR_MAP_BYTES = 128
# As torch does, take a null stream for the default one that all threads share.
_LEGACY_STREAM = 1


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    function: Any
    threads: int
    shared_bytes: int


class _Launcher:
    """What launches fill in. Making these afresh would cost more than the launch itself."""

    def __init__(self) -> None:
        self.arguments = ctypes.create_string_buffer(_MOST_PARAMETER_BYTES)
        self.pointers = ctypes.c_void_p(ctypes.addressof(self.arguments))
        self.address = ctypes.addressof(self.pointers)
        self.context = ctypes.c_void_p()
        self.context_at = ctypes.byref(self.context)
        # For each kernel, its last stream and blocks, their configuration and the launch's words.
        self.last: dict[Kernel, tuple[int, int, Any, tuple[Any, ...]]] = {}


class _Launchers(threading.local):
    def __init__(self) -> None:
        self.own = _Launcher()


def _configuration(kernel: Kernel, blocks: int, stream: int, early: bool) -> Any:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernel.shared_bytes, cuda.CUstream(stream)
    if early:
        names, attribute = cuda.CUlaunchAttributeID, cuda.CUlaunchAttribute()
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


class Module:
    """One source's kernels on one device. Each takes a single struct."""

    def __init__(self, source: Path, architecture: str, device: torch.device) -> None:
        self._source = source
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self.cores: int = torch.cuda.get_device_properties(self._index).multi_processor_count
        # From sm_90 a kernel may start while the one before it ends.
        self._early = torch.cuda.get_device_capability(self._index) >= (9, 0)
        self._launchers = _Launchers()
        cubins = [
            each.read_bytes() for each in compiler.cubins(compiler.build(source, architecture))
        ]
        self._check("load", cuda.cuInit(0))
        handle = self._check("load", cuda.cuDeviceGet(self._index))
        self._context = self._check("load", cuda.cuDevicePrimaryCtxRetain(handle))
        self._context_address = int(self._context)
        # Through the bindings, these two take a microsecond more.
        self._get_context = ctypes.PYFUNCTYPE(ctypes.c_int)(self._entry(b"cuCtxGetCurrent"))
        # A launch may wait for room in the driver's queue, so other threads run meanwhile.
        self._launch = ctypes.CFUNCTYPE(ctypes.c_int)(self._entry(b"cuLaunchKernelEx"))
        with self._current():
            self._modules = [self._check("load", cuda.cuModuleLoadData(each)) for each in cubins]

    def kernel(self, name: str, threads: int, shared_bytes: int = 0) -> Kernel:
        most_shared = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._current():
            answers = [cuda.cuModuleGetFunction(each, name.encode()) for each in self._modules]
            function = self._check("load", min(answers, key=lambda answer: answer[0]))
            self._check("load", cuda.cuFuncSetAttribute(function, most_shared, shared_bytes))
        return Kernel(name, function, threads, shared_bytes)

    def resident(self, kernel: Kernel) -> int:
        """How many blocks one core holds at once."""
        with self._current():
            answer = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                kernel.function, kernel.threads, kernel.shared_bytes
            )
        return int(self._check("load", answer))

    def tensor_map(
        self, start: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]
    ) -> bytes:
        """Of 16-bit elements, innermost axis first. Empty if the driver refuses the shape."""
        with self._current():
            answer = cuda.cuTensorMapEncodeTiled(
                cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                len(sizes),
                start,
                list(map(cuda.cuuint64_t, sizes)),
                list(map(cuda.cuuint64_t, strides)),
                list(map(cuda.cuuint32_t, box)),
                [cuda.cuuint32_t(1)] * len(sizes),
                cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        if answer[0] == cuda.CUresult.CUDA_ERROR_INVALID_VALUE:
            return b""
        encoded = self._check("describe a cache for", answer)
        return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)

    def place(self) -> Hashable:
        """Launches from one place run in order. It is a stream or, as a pair, a capture of one."""
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        # The default stream cannot be captured.
        if stream and self._check("use", cuda.cuStreamIsCapturing(stream)):
            return stream, int(cuda.cuStreamGetCaptureInfo(stream)[2])
        return stream

    def launch(self, arguments: bytes, launches: Sequence[tuple[Kernel, int]]) -> None:
        """Each kernel in turn, with its number of blocks and the same arguments."""
        launcher, stream = self._launchers.own, torch._C._cuda_getCurrentRawStream(self._index)
        self._get_context(launcher.context_at)
        if launcher.context.value != self._context_address:
            with self._current():
                return self.launch(arguments, launches)
        launcher.arguments.raw = arguments
        lasts = launcher.last
        for kernel, blocks in launches:
            last = lasts.get(kernel)
            if last is None or last[0] != stream or last[1] != blocks:
                config = _configuration(kernel, blocks, stream, self._early)
                addresses = config.getPtr(), int(kernel.function), launcher.address, None
                last = lasts[kernel] = (
                    stream,
                    blocks,
                    config,
                    tuple(map(ctypes.c_void_p, addresses)),
                )
            if status := self._launch(*last[3]):
                self._check(f"launch {kernel.name} of", (cuda.CUresult(status),))

    def _entry(self, name: bytes) -> int:
        return int(self._check("load", cuda.cuGetProcAddress(name, 12000, _LEGACY_STREAM)[:2]))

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
            raise KernelError(
                f"the driver could not {action} {self._source}: {answer[0].name} ({words})"
            )
        return answer[-1]
