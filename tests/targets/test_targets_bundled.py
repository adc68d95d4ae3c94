"""Every bundled variant runs on every target, and compiles for every device that it lists."""

from dataclasses import replace

import pytest

from attnc import dsl, targets
from attnc.codegen.program import lower
from attnc.specs import bundled, bundled_blocks
from attnc.verify import suite, verify

SHOWCASE = ("gpt_oss_local", "llama3", "llama4_chunk", "deepseek_v3_mla", "deepseek_v32_sparse")
# What a tensor-core product looks like in each architecture's assembly.
MATRIX_INSTRUCTIONS = {
    "sm_80": "mma.sync",
    "sm_89": "mma.sync",
    "sm_90": "wgmma.mma_async",
    "sm_100": "tcgen05.mma",
    "gfx942": "v_mfma",
}


def variant(name, **overrides):
    return dsl.parse_file(bundled_blocks()[name]).variant(name, overrides)


# tests/sycl runs the same cases on the bundled variants, with one build where this has three.
@pytest.mark.slow("sycl")
@pytest.mark.slow("pallas", but={"name": ["gpt_oss_local"]})
@pytest.mark.slow("triton", but={"name": ["gpt_oss_local", "block_sparse"]})
@pytest.mark.emulated("sm_80", only={"name": ["streaming"]})
@pytest.mark.emulated("sm_90a", only={"name": ["gpt_oss_local", "gemma3_local"]})
@pytest.mark.kernels_only
@pytest.mark.parametrize("name", bundled_blocks())
def test_a_bundled_variant_verifies(name, target, device, monkeypatch):
    if name not in SHOWCASE:
        # Every case still runs and reaches every constant, with fewer requests beside those.
        monkeypatch.setattr(suite, "CPU", replace(suite.CPU, tiles=suite.CPU.tiles // 3))
    # `verify` drops only whole KV heads, and an interpreter takes minutes over a group of 128.
    shard = {"heads": 16} if device.type == "cpu" and variant(name).group > 16 else {}
    report = verify(name, target=target, device=device, overrides=shard, dense=device.type != "cpu")
    assert report.passed, report


def check_build(variant, architecture):
    """`build` itself refuses a kernel that needs more shared memory than the device has."""
    binaries = targets.get("triton").build(variant, architecture)
    expected = ["_plan", "_attend", "_finish", "_append"]
    expected += ["_summarise"] if lower(variant).summaries else []
    assert {binary.kernel for binary in binaries} == set(expected)
    return [binary.assembly for binary in binaries if binary.kernel == "_attend"]


@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        pytest.param(name, each, marks=() if name in sample else pytest.mark.exhaustive)
        for name in bundled()
        for each, sample in {
            "sm_80": ("llama4_chunk",),
            "sm_90": ("gpt_oss_local",),
            "sm_100": ("gpt_oss_local",),
            "gfx942": ("block_sparse",),
        }.items()
    ],
)
def test_triton_compiles_a_bundled_variant(name, architecture):
    built = variant(name)
    attends = check_build(built, architecture)
    # A tile of listed keys has only one token's heads for rows.
    if not built.latent and built.keys is None:
        assert MATRIX_INSTRUCTIONS[architecture] in attends[-1]
    if architecture.startswith("sm"):
        assert all("cp.async.cg" in assembly for assembly in attends), "keys load unpipelined"


@pytest.mark.exhaustive
@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize("architecture", MATRIX_INSTRUCTIONS)
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gemma2_local", {"kv_dtype": "fp8_e4m3"}),
        ("deepseek_v3_mla", {"dtype": "f32"}),
        ("llama3", {"head_dim": 576, "dtype": "f16"}),
    ],
)
def test_triton_fits_the_widest_heads_in_every_device(name, overrides, architecture):
    assert len(check_build(variant(name, **overrides), architecture)) == 2


@pytest.mark.slow(
    but={"overrides": [{"kv_dtype": "fp8_ds_index"}], "architecture": ["sm_90", "gfx942"]}
)
@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize("architecture", MATRIX_INSTRUCTIONS)
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("deepseek_v32_index", {}),
        ("deepseek_v32_index", {"kv_dtype": "fp8_ds_index"}),
        ("deepseek_v4_index", {"heads": 200, "head_dim": 576}),
    ],
    ids=["bf16", "fp8", "wide"],
)
def test_triton_compiles_an_indexer(name, overrides, architecture):
    sums, select, _ = targets.get("triton").build(variant(name, **overrides), architecture)
    assert (sums.kernel, select.kernel) == ("_sums", "_select")
    assert "mma" in sums.assembly or "mfma" in sums.assembly
    if architecture.startswith("sm") and "head_dim" not in overrides:
        assert "cp.async" in sums.assembly, "keys load unpipelined"


@pytest.mark.exhaustive
@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize("architecture", MATRIX_INSTRUCTIONS)
@pytest.mark.parametrize("name", ["deepseek_v32_sparse", "deepseek_v3_mla"])
def test_triton_fits_deepseek_s_record(name, architecture):
    assert check_build(variant(name, kv_dtype="fp8_ds_mla"), architecture)


@pytest.mark.exhaustive
@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize("name", ["llama3", "nsa_selected"])
def test_triton_compiles_a_batch_invariant_planner(name):
    assert check_build(variant(name, batch_invariant=True), "sm_80")


@pytest.mark.slow(but={"heads": [32]})
@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize("heads", [16, 32])
def test_triton_fits_the_deep_pipeline_of_a_sparse_shard(heads):
    assert len(check_build(variant("deepseek_v32_sparse", heads=heads), "sm_90")) == 1


@pytest.mark.exhaustive
@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "gfx942"])
def test_triton_fits_tables_and_extreme_constants_beside_wide_heads(architecture):
    text = """attention tables {
      heads = 8; kv_heads = 1; head_dim = 256
      input bias: f32[heads, _, _]; input allowed: i32[tokens, _]
      mask  = allowed[t, k] > 0
      score = max(s, 1e-40) + max(bias[h, q, k], -3.4028235e38)
    }"""
    assert len(check_build(dsl.parse(text).variant(), architecture)) == 2


@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize("architecture", MATRIX_INSTRUCTIONS)
def test_triton_compiles_the_shared_operations(architecture):
    binaries = targets.get("triton").build(None, architecture)
    assert {binary.kernel for binary in binaries} == {"_merge_states", "_to_slots"}
