"""What a user is told when the driver refuses, with a driver that does nothing else."""

from ctypes import CFUNCTYPE, POINTER, c_int, c_void_p, cast
from types import SimpleNamespace

import pytest
import torch

from attnc import TargetError
from attnc.targets.cuda import compiler

SOURCE = 'extern "C" __global__ void idle() {}'


@pytest.mark.compiles
def test_a_failed_launch_gives_the_driver_s_words_and_the_kept_source(monkeypatch):
    from attnc.targets.cuda.driver import Module, cuda

    fine = "cuInit cuDeviceGet cuDevicePrimaryCtxRetain cuCtxPushCurrent cuCtxPopCurrent"
    fine += " cuModuleLoadData cuModuleGetFunction cuFuncSetAttribute"
    for name in fine.split():
        monkeypatch.setattr(cuda, name, lambda *_: (0, 1))
    refusal = cuda.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES

    @CFUNCTYPE(c_int, POINTER(c_void_p))
    def get_current(context):
        context[0] = 1
        return 0

    launch = CFUNCTYPE(c_int, *[c_void_p] * 4)(lambda *_: int(refusal))
    entries = {b"cuCtxGetCurrent": get_current, b"cuLaunchKernelEx": launch}
    monkeypatch.setattr(Module, "_entry", lambda _, name: cast(entries[name], c_void_p).value)
    monkeypatch.setattr(cuda, "cuGetErrorString", lambda _: (0, b"too many resources"))
    cores = SimpleNamespace(multi_processor_count=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: cores)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)

    kept = compiler.keep({"idle.cu": SOURCE})
    module = Module(kept, "sm_90", torch.device("cuda", 0))
    with pytest.raises(TargetError) as raised:
        module.launch(b"", [(module.kernel("idle", 32), 1)])
    assert f"launch idle of {kept}: {refusal.name} (too many resources)" in str(raised.value)
    assert kept.read_text() == SOURCE
