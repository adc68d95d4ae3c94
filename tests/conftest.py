"""Where tests run: on every target that this machine has, and on the GPU if there is one."""

import gc
import os
from functools import cache

import pytest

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


# Each variant or shape costs the pallas target seconds of compiling. Of these tests, `make test`
# runs the pallas cases whose names hold one of the words given, and `make test-all` the rest.
SAMPLED_ON_PALLAS = {
    "test_a_bundled_variant_verifies": ("gpt_oss_local",),
    "test_a_decode_fetches_only_the_pages_that_it_sees": ("window", "chunk"),
    "test_a_fused_cache_may_be_a_view": (),
    "test_a_mixed_batch_is_right_with_a_device_s_blocks": (),
    "test_an_awkward_cache_is_not_copied": (),
    "test_append_then_attention_is_their_fused_call": ("f32",),
    "test_attention_means_what_it_does_with_two_caches": ("fp8_e4m3-interleaved", "bf16-concat"),
    "test_every_channel_of_a_small_or_odd_head_is_written": ("32", "80"),
    "test_features_combine": ("dense-100", "sparse-24"),
    "test_greedy_tokens_equal_those_of_transformers": (),
    "test_groups_that_are_no_power_of_two": ("14",),
    "test_ints_and_decisions_are_exact": ("a // b",),
    "test_masks_at_the_edge_of_a_known_range": ("3-k < (h",),
    "test_narrower_values_unpaged": ("concat",),
    "test_random_masks": (),
    "test_real_activations": ("mixed-bf16",),
    "test_scores": ("(h + 1)-f32", "7.5-f32"),
    "test_scratch_does_not_grow_with_the_context": (),
    "test_the_page_size_does_not_change_the_result": ("48-49", "2048", "6144"),
    "test_verify_makes_fused_caches": (),
}


# Likewise for the cuda target's emulator: `make test` runs the cases whose ids hold one of these.
SAMPLED_EMULATED = (
    "test_cuda_",
    "test_contract_bad_metadata.py",
    "test_contract_merge.py",
    "verifies[emulated_sm_90a-gpt_oss_local",
    "verifies[emulated_sm_90a-gemma3_local",
    "verifies[emulated_sm_80-deepseek_v32_sparse",
)
SAMPLED_RANDOM_SPECS = 4


def is_left_out_of_emulation(item):
    if "[emulated_" not in item.name:
        return False
    if item.originalname == "test_a_random_spec":
        return item.callspec.params["number"] >= SAMPLED_RANDOM_SPECS
    return not any(part in item.nodeid for part in SAMPLED_EMULATED)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_left_out_of_emulation(item):
            item.add_marker(pytest.mark.exhaustive)
        kept = SAMPLED_ON_PALLAS.get(getattr(item, "originalname", None))
        on_pallas = item.path.parent.name == "pallas" or "pallas" in item.name
        if kept is not None and on_pallas and not any(word in item.name for word in kept):
            item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not uses_gpu(item):
        pytest.skip("needs a GPU, and a target that runs on one")
    if item.get_closest_marker("timing") and WORKERS > 1:
        pytest.skip("measures time, so run it alone: pytest -m timing")


@pytest.fixture
def target(request):
    """Each target in turn, as `target=` takes it."""
    from attnc.dsl.errors import TargetError

    try:
        resolved(request.param).toolchain()
    except TargetError as missing:
        pytest.skip(str(missing))
    return cuda_paths().get(request.param, request.param)


@pytest.fixture
def device(request):
    import torch

    return torch.device("cuda", 0) if uses_gpu(request.node) else torch.device("cpu")
