"""Where tests run: on every target that this machine has, and on the GPU if there is one."""

import pytest

from support.machine import WORKERS, cuda_paths, has_gpu, resolved

GENERATED_TARGETS = ("cuda", "triton", "pallas", "sycl")


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def uses_gpu(item):
    from attnc.call import dispatch

    name = parameters(item).get("target")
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


def is_among(item, values):
    """Whether each parameter that `values` names has one of the values listed for it."""
    return all(parameters(item)[name] in listed for name, listed in values.items())


def is_slow(item):
    """What the marks `slow` and `emulated` leave to `make test-all`."""
    target = str(parameters(item).get("target"))

    def marks(name):
        return (mark for mark in item.iter_markers(name) if target in (mark.args or [target]))

    if target.startswith("emulated_") and item.path.parent.name != "cuda":
        target = target.removeprefix("emulated_")
        return not any(is_among(item, mark.kwargs.get("only", {})) for mark in marks("emulated"))
    return any(not mark.kwargs or not is_among(item, mark.kwargs["but"]) for mark in marks("slow"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_slow(item):
            item.add_marker(pytest.mark.exhaustive)
        target = parameters(item).get("target")
        for name in "cuda" if target and target in cuda_paths() else target, item.path.parent.name:
            if name in GENERATED_TARGETS:
                item.add_marker(name)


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


@pytest.fixture(autouse=True)
def seeded():
    """torch seeds itself anew in each process, and the manual's examples draw from it."""
    import torch

    torch.manual_seed(0)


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
