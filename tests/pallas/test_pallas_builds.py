"""libtpu compiles the kernels for TPUs that are not there. Nothing here runs them."""

import math
import re

import pytest

from attnc import TargetError, targets
from attnc.specs import bundled
from attnc.targets.pallas import compiler, packing, schedule, source
from support.pallas import KIT, bundled_op

pytestmark = pytest.mark.compiles

SHOWCASE = ["gpt_oss_local", "llama3", "llama4_chunk", "deepseek_v3_mla", "deepseek_v32_sparse"]
PALLAS = targets.get("pallas")
INSTRUCTION = re.compile(r"= \(?\w+\[([\d,]+)\]\S* (?:.*?\) )?([\w-]+)\(")


@pytest.fixture
def libtpu():
    try:
        compiler.libtpu_folder()
    except TargetError as missing:
        pytest.skip(str(missing))


def cache_sized_operations(variant, binary):
    """What makes an array as large as a cache, which has 2**17 slots in a build."""
    least = 2**17 * variant.kv_heads * min(variant.head_dim, variant.value_dim)
    found = INSTRUCTION.findall(binary.assembly)
    large = {name for shape, name in found if math.prod(map(int, shape.split(","))) >= least}
    assert "parameter" in large
    return large - {"parameter", "bitcast", "tuple"}


def check_build(variant, architecture):
    """Returns whether the cache is used in place, which must be as the generated file says."""
    attention, append = PALLAS.build(variant, architecture)
    kernels = re.findall(r'custom_call_target="tpu_custom_call"', attention.assembly)
    assert len(kernels) == len(schedule.for_device(variant))
    assert 0 < attention.shared_bytes <= schedule.VMEM_BYTES
    in_place = not cache_sized_operations(variant, attention)
    assert in_place == all(store.in_place for store in packing.packing(variant).stores)
    if in_place:
        updates = {"scatter", "fusion", "dynamic-update-slice", "get-tuple-element", "while"}
        assert cache_sized_operations(variant, append) <= updates
        assert "input_output_alias" in append.assembly
    return in_place


@pytest.mark.parametrize("name", bundled())
def test_a_bundled_variant_compiles_for_v6e(libtpu, name):
    check_build(bundled_op(name).variant, "v6e")


@pytest.mark.parametrize("architecture", ["v5e", "tpu7x"])
@pytest.mark.parametrize("name", SHOWCASE)
def test_a_showcase_variant_compiles_for_other_tpus(libtpu, name, architecture):
    check_build(bundled_op(name).variant, architecture)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gpt_oss_local", {"layout": "concat"}),
        ("smollm2", {"layout": "concat", "dtype": "f32"}),
        ("mimo_global", {"layout": "interleaved", "kv_dtype": "fp8_e4m3"}),
    ],
)
def test_a_fused_cache_is_never_copied(libtpu, name, overrides):
    assert check_build(bundled_op(name, **overrides).variant, "v6e")


def test_every_kind_of_expression_compiles(libtpu):
    op = KIT.op(
        "input n: i32; input x: f32; input on: bool; input ids: i32[_]; input bias: f32[heads, _]",
        "mask = (on or ids[k] == ids[q]) and k % n != k // 7 and floor(log2(k / x)) < 9",
        "score = max(s, x) + bias[h, q - k] + (k + 2) ** -0.5 + k % 2.5 + exp(x); sink = x * h",
        heads=2,
        kv_heads=1,
    )
    check_build(op.variant, "v6e")


def test_the_shared_operations_compile(libtpu):
    assert [binary.kernel for binary in PALLAS.build(None, "v6e")] == ["merge_states", "to_slots"]


def test_a_table_too_large_for_scalar_memory_is_a_target_error(libtpu):
    def array(dtype, *shape):
        return {"dtype": dtype, "shape": shape}

    def build(columns):
        call = {
            "q": array("bfloat16", 64, 1, 64),
            "k_cache": array("bfloat16", 64, 16, 1, 2, 128),
            "v_cache": None,
            "cu_q_lens": array("int32", 65),
            "kv_lens": array("int32", 64),
            "block_table": array("int32", 64, columns),
            "max_q_len": 1,
        }
        text = source.variant_source(KIT.op(layout="concat").variant)
        return compiler.compile_calls(text, {"attention": call}, "v6e")

    assert build(3940)
    with pytest.raises(TargetError, match=r"scalar memory.*use larger pages"):
        build(4096)


def test_f16_is_a_target_error():
    with pytest.raises(TargetError, match=r"f16, which a TPU cannot load.*bf16"):
        PALLAS.build(bundled_op("llama3", dtype="f16").variant, "v6e")


def test_an_unknown_device_is_a_target_error():
    with pytest.raises(TargetError, match="use one of: v5e, v6e, tpu7x"):
        PALLAS.build(None, "sm_90")


def test_a_missing_libtpu_is_a_target_error(monkeypatch, tmp_path):
    monkeypatch.setenv(compiler.LIBTPU_VARIABLE, str(tmp_path))
    with pytest.raises(TargetError, match="pip install --no-deps --target DIR libtpu"):
        PALLAS.build(None, "v6e")
