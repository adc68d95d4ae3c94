"""Where tests run: on every target that this machine has, and on the GPU if there is one."""

import os

import pytest

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))

if WORKERS > 1:
    # The workers already fill the cores. This must be set before torch is imported.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def has_gpu():
    import torch

    return torch.cuda.is_available()


def uses_gpu(item):
    from attnc import dispatch, targets

    name = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    return has_gpu() and (name is None or dispatch.takes_gpu_tensors(targets.get(name)))


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "target" not in metafunc.fixturenames or any("target" in mark.args[0] for mark in marks):
        return
    from attnc import targets

    names = targets.names()
    if metafunc.definition.get_closest_marker("kernels_only"):
        names = [name for name in names if name != "reference"]
    metafunc.parametrize("target", names, indirect=True)


# Each variant or shape costs the pallas target seconds of compiling. Of these tests, `make test`
# runs the pallas cases whose names hold one of the words given, and `make test-all` the rest.
SAMPLED_ON_PALLAS = {
    "test_a_bundled_variant_compiles_for_v6e": ("gpt_oss_local", "llama3", "deepseek_v32_sparse"),
    "test_a_bundled_variant_verifies": ("gpt_oss_local", "block_sparse"),
    "test_a_decode_fetches_only_the_pages_that_it_sees": ("window", "chunk"),
    "test_a_fused_cache_is_never_copied": ("mimo_global",),
    "test_a_showcase_variant_compiles_for_other_tpus": ("gpt_oss_local",),
    "test_append_then_attention_is_their_fused_call": ("f32",),
    "test_features_combine": ("-24-", "-100-"),
    "test_ints_and_decisions_are_exact": ("a // b", "floor(x)", "log2"),
    "test_random_masks": (),
    "test_scores": ("-f32",),
}

# The same for the sycl target, whose every variant takes icpx and the CPU device two seconds.
SAMPLED_ON_SYCL = {
    # tests/sycl runs the same cases on every bundled variant, with one build where this has three.
    "test_a_bundled_variant_verifies": (),
    "test_append_writes_its_rows_and_no_padding": ("-64-", "fp8_e4m3-concat"),
    "test_attention_means_what_it_does_with_two_caches": ("-64-", "fp8_e4m3-concat"),
    "test_features_combine": ("-24-", "-100-"),
    "test_masks_at_the_edge_of_a_known_range": ("-3-",),
    "test_random_masks": ("-0]", "-1]"),
    "test_scores": ("-f32",),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for name, sampled in ("pallas", SAMPLED_ON_PALLAS), ("sycl", SAMPLED_ON_SYCL):
            kept = sampled.get(getattr(item, "originalname", None))
            on_target = item.path.parent.name == name or name in item.name
            if kept is not None and on_target and not any(word in item.name for word in kept):
                item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not uses_gpu(item):
        pytest.skip("needs a GPU, and a target that runs on one")
    if item.get_closest_marker("timing") and WORKERS > 1:
        pytest.skip("measures time, so run it alone: pytest -m timing")


@pytest.fixture
def target(request):
    """The name of each target in turn."""
    from attnc import targets
    from support.toolchains import require

    require(targets.get(request.param).toolchain)
    return request.param


@pytest.fixture
def device(request):
    import torch

    return torch.device("cuda", 0) if uses_gpu(request.node) else torch.device("cpu")
