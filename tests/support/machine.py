"""The targets that this machine has. Importing this first also sets up torch and XLA for tests."""

import gc
import os
import time
from contextlib import contextmanager
from functools import cache

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
# The variables that say where compiled code is kept.
CACHES = ("ATTNC_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")

if WORKERS > 1:
    # The workers already fill the cores. This must be set before torch is imported.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# What a developer has tuned must not change what the tests run.
os.environ["ATTNC_TUNING"] = "off"

# XLA takes far longer to optimise an interpreted kernel for the CPU than any test runs it.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# Tracing a kernel makes many objects and few cycles.
gc.set_threshold(100_000)


@contextmanager
def within_seconds(most):
    """Of the processor's time. Collecting what earlier tests left can take a second by itself."""
    gc.disable()
    started = time.process_time()
    try:
        yield
    finally:
        gc.enable()
    assert time.process_time() - started < most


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
    from attnc.call import dispatch

    return dispatch.named(cuda_paths().get(name, name))
