"""Builds for Intel GPUs that are not here. `make intel-gpus` makes the rest of them."""

import pytest

from attnc import dsl
from attnc.dsl.errors import TargetError
from attnc.specs import bundled, bundled_blocks
from attnc.targets.sycl import SyclTarget, ahead_of_time
from attnc.targets.sycl.schedule import LOCAL_BYTES, Body
from support.toolchains import require

SYMBOL = "_ZTSN5attnc3xmx6AttendINS0_6TilingILi8EEEEE"


@pytest.mark.slow(but={"architecture": ["bmg"]})
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "architecture"), [("gpt_oss_local", "bmg"), ("deepseek_v32_sparse", "pvc")]
)
def test_xmx_attention_has_dpas_and_packed_loads_and_does_not_spill(icpx, name, architecture):
    require(ahead_of_time.ocloc)
    variant = dsl.parse_file(bundled()[name]).variant(name)
    binaries = SyclTarget(Body.XMX).build(variant, architecture)
    attends = [binary for binary in binaries if binary.kernel == "xmx Attend"]
    assert attends
    for attend in attends:
        assert "dpas.8x8" in attend.assembly and "load.ugm.d32x4" in attend.assembly
        assert "//.spill size" not in attend.assembly
        assert 0 < attend.shared_bytes <= LOCAL_BYTES[Body.XMX]


@pytest.mark.compiles
@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ahead_of_time.DEVICES)
@pytest.mark.parametrize(
    ("name", "kv_dtype", "kernel"),
    [
        ("deepseek_v32_index", "bf16", "Score"),
        ("deepseek_v32_index", "fp8_ds_index", "Score"),
        ("deepseek_v32_sparse", "fp8_ds_mla", "Attend"),
    ],
)
def test_deepseek_s_pipeline_builds_with_no_spill(icpx, name, kv_dtype, kernel, architecture):
    require(ahead_of_time.ocloc)
    variant = dsl.parse_file(bundled_blocks()[name]).variant(name, {"kv_dtype": kv_dtype})
    binaries = {binary.kernel: binary for binary in SyclTarget().build(variant, architecture)}
    assert "dpas.8x8" in binaries[f"xmx {kernel}"].assembly
    for body in Body.PORTABLE, Body.XMX:
        assert "load.ugm.d32x4" in binaries[f"{body} {kernel}"].assembly
        assert 0 < binaries[f"{body} {kernel}"].shared_bytes <= LOCAL_BYTES[body]


@pytest.mark.compiles
@pytest.mark.exhaustive
def test_merges_move_128_bits_at_a_time(icpx):
    require(ahead_of_time.ocloc)
    merges = [b.assembly for b in SyclTarget().build(None, "bmg") if b.kernel == "portable Merge"]
    assert len(merges) == 3
    assert all("load.ugm.d32x4" in each and "store.ugm.d32x4" in each for each in merges)


@pytest.mark.parametrize(
    ("fact", "code", "complaint"),
    [
        ("spill_size: 64", "dpas.8x8", "spills 64 bytes"),
        ("private_size: 32", "dpas.8x8", "spills 32 bytes"),
        ("slm_size: 1024", "mad", "has no dpas"),
    ],
)
def test_a_spill_or_a_missing_dpas_fails_the_check(tmp_path, fact, code, complaint):
    info = f"version: 1\nkernels:\n  - name: {SYMBOL}\n    execution_env:\n      {fact}\n"
    (tmp_path / "module.zeinfo").write_text(info)
    (tmp_path / "module_entry.asm").write_text(f"//.kernel {SYMBOL}\n{code}\n")
    with pytest.raises(TargetError, match=complaint):
        list(ahead_of_time.read_dumps(tmp_path, Body.XMX))


def test_a_missing_ocloc_or_an_unknown_device_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNC_OCLOC", str(tmp_path / "absent"))
    with pytest.raises(TargetError, match="needs `ocloc`"):
        ahead_of_time.ocloc()
    with pytest.raises(TargetError, match="`dg2`; use one of: pvc, bmg"):
        SyclTarget().build(None, "dg2")
