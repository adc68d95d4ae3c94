"""Where tests run: on every target that this machine has, and on the GPU if there is one."""

import pytest

from support.machine import WORKERS, cuda_paths, has_gpu, resolved
from support.sampling import is_left_out


def uses_gpu(item):
    from attnc.call import dispatch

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


def pytest_terminal_summary(terminalreporter):
    """CI may lack this one toolchain, so its skips must not hide among those that need a GPU."""
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("needs libtpu" in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"NOT RUN: {count} tests that compile for a TPU need libtpu (`make libtpu`).", red=True
        )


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
