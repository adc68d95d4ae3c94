"""Where tests run: on every target that this machine has, and on the GPU if there is one."""

import gc
import os
from functools import cache

import pytest

from support.sampling import is_left_out

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))

if WORKERS > 1:
    # The workers already fill the cores. This must be set before torch is imported.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# XLA takes far longer to optimise an interpreted kernel for the CPU than any test runs it.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# Tracing a kernel makes many objects and few cycles.
gc.set_threshold(100_000)


def has_gpu():
    import torch

    return torch.cuda.is_available()


@cache
def cuda_paths():
    """Each of the cuda target's two kernels: on a GPU, or else emulated."""
    from attnc.targets.cuda import CudaTarget
    from support.emulator import EmulatedCuda

    if has_gpu():
        return {"cuda": "cuda", "cuda_sm_80": CudaTarget("sm_80")}
    return {f"emulated_{path}": EmulatedCuda(path) for path in ("sm_80", "sm_90a")}


def resolved(name):
    from attnc import dispatch

    return dispatch.named(cuda_paths().get(name, name))


def uses_gpu(item):
    from attnc import dispatch

    name = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    return has_gpu() and (name is None or dispatch.takes_gpu_tensors(resolved(name)))


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "target" not in metafunc.fixturenames or any("target" in mark.args[0] for mark in marks):
        return
    from attnc import targets

    names = [*(name for name in targets.names() if name != "cuda"), *cuda_paths()]
    if metafunc.definition.get_closest_marker("kernels_only"):
        names = [name for name in names if name != "reference"]
    if metafunc.definition.get_closest_marker("cuda_only"):
        names = list(cuda_paths())
    metafunc.parametrize("target", names, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_left_out(item):
            item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    gpu = item.get_closest_marker("gpu")
    # SYCL's CPU device runs machine code, so it can take what is too large for an interpreter.
    if gpu and not uses_gpu(item) and not (gpu.kwargs.get("or_sycl") and "[sycl" in item.name):
        pytest.skip("needs a GPU, and a target that runs on one")
    if item.get_closest_marker("timing") and WORKERS > 1:
        pytest.skip("measures time, so run it alone: pytest -m timing")


@pytest.fixture
def target(request):
    """Each target in turn, as `target=` takes it."""
    from support.toolchains import require

    require(resolved(request.param).toolchain)
    return cuda_paths().get(request.param, request.param)


@pytest.fixture
def device(request):
    import torch

    return torch.device("cuda", 0) if uses_gpu(request.node) else torch.device("cpu")
