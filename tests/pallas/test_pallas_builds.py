"""libtpu compiles the kernels for TPUs that are not there. Nothing here runs them."""

import math
import re
import warnings

import pytest

from attnc import TargetError, targets
from attnc.specs import bundled, bundled_blocks
from attnc.targets.pallas import compiler, packing, schedule, source
from attnc.targets.pallas.libtpu import LIBTPU_VARIABLE, libtpu_folder
from support.pallas import KIT, SEARCHED, SHOWCASE, bundled_op, in_place, searched_op

pytestmark = pytest.mark.compiles

PALLAS = targets.get("pallas")
INSTRUCTION = re.compile(r"= \(?\w+\[([\d,]+)\]\S* (?:.*?\) )?([\w-]+)\(")
UPDATES = {"scatter", "fusion", "dynamic-update-slice", "get-tuple-element", "while", "custom-call"}
SLOW = pytest.mark.exhaustive


@pytest.fixture
def libtpu():
    try:
        libtpu_folder()
    except TargetError as missing:
        pytest.skip(str(missing))


def cache_sized_operations(variant, binary):
    """What makes an array as large as a cache, which has 2**17 slots in a build."""
    least = 2**17 * variant.kv_heads * min(variant.head_dim, variant.value_dim)
    found = INSTRUCTION.findall(binary.assembly)
    large = {name for shape, name in found if math.prod(map(int, shape.split(","))) >= least}
    assert "parameter" in large
    return large - {"parameter", "bitcast", "tuple"}


def check_build(variant, architecture, calls=None):
    """Returns the warning that XLA copies the cache, which must be given if and only if it does."""
    calls = calls or compiler.variant_calls(variant)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        text = source.variant_source(variant)
        attention, append = compiler.compile_calls(text, calls, architecture)
    kernels = re.findall(r'custom_call_target="tpu_custom_call"', attention.assembly)
    launches = calls[attention.kernel].get("max_q_len") or len(schedule.for_device(variant))
    assert 0 < len(kernels) == launches
    assert 0 < attention.shared_bytes <= schedule.VMEM_BYTES
    messages = [str(warning.message) for warning in warned if "XLA copies" in str(warning.message)]
    assert len(messages) == bool(cache_sized_operations(variant, attention))
    if not messages:
        assert cache_sized_operations(variant, append) <= UPDATES
        assert "input_output_alias" in append.assembly
    return "".join(messages)


def decode_calls(variant):
    """Where the cache is the question, one launch answers it."""
    calls = compiler.variant_calls(variant)
    calls["attention"] |= {"max_q_len": 1, "return_lse": False}
    return calls


@pytest.mark.parametrize("name", bundled_blocks())
def test_a_bundled_variant_compiles_for_v6e_and_its_cache_is_not_copied(libtpu, name):
    assert not check_build(in_place(name), "v6e")


@pytest.mark.parametrize("architecture", ["v5e", "tpu7x"])
@pytest.mark.parametrize("name", SHOWCASE)
def test_a_showcase_variant_compiles_for_other_tpus(libtpu, name, architecture):
    assert not check_build(in_place(name), architecture)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SEARCHED)
def test_a_search_compiles_and_its_cache_is_not_copied(libtpu, name):
    assert not check_build(searched_op(name, heads=8, kv_heads=2, head_dim=128).variant, "v6e")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", bundled())
def test_a_bundled_variant_compiles_with_the_split_cache_that_xla_copies(libtpu, name):
    variant = bundled_op(name).variant
    if packing.packing(variant).in_place:
        pytest.skip("it is read in place")
    assert "layout = " in check_build(variant, "v6e")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("deepseek_v3_mla", {"kv_dtype": "fp8_e4m3"}),
        pytest.param("smollm2", {"layout": "concat", "dtype": "f32"}, marks=SLOW),
        pytest.param("mimo_global", {"layout": "interleaved", "kv_dtype": "fp8_e4m3"}, marks=SLOW),
        pytest.param("llama3", {"kv_dtype": "fp8_e4m3"}, marks=SLOW),
        pytest.param("llama3", {"kv_heads": 1, "kv_dtype": "fp8_e4m3", "page": 32}, marks=SLOW),
        pytest.param("deepseek_v32_sparse", {"dtype": "f32"}, marks=SLOW),
    ],
)
def test_caches_of_other_types_are_not_copied(libtpu, name, overrides):
    variant = bundled_op(name, **overrides).variant
    assert not check_build(variant, "v6e", decode_calls(variant))


@pytest.mark.parametrize(
    "architecture", ["v6e", pytest.param("v5e", marks=SLOW), pytest.param("tpu7x", marks=SLOW)]
)
@pytest.mark.parametrize(
    ("name", "kv_dtype"),
    [
        ("deepseek_v32_index", "fp8_ds_index"),
        ("deepseek_v32_sparse", "fp8_ds_mla"),
        pytest.param("deepseek_v3_mla", "fp8_ds_mla", marks=SLOW),
    ],
)
def test_deepseek_s_bytes_are_not_copied_once_padded(libtpu, name, kv_dtype, architecture):
    assert not check_build(bundled_op(name, kv_dtype=kv_dtype).variant, architecture)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "kv_dtype", "remedy"),
    [
        ("deepseek_v32_index", "fp8_ds_index", "give it the shape [pages, 17, 4, 128]"),
        ("deepseek_v32_sparse", "fp8_ds_mla", "give it 768 channels"),
    ],
)
def test_deepseek_s_own_shapes_give_a_warning(libtpu, name, kv_dtype, remedy):
    variant = bundled_op(name, kv_dtype=kv_dtype).variant
    calls = compiler.variant_calls(variant)
    for call in calls.values():
        call["k_cache"] = {"dtype": "uint8", "shape": (2048, *variant.cache_shape)}
    assert remedy in check_build(variant, "v6e", calls)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("deepseek_v3_mla", {"batch_invariant": True, "heads": 16}),
        ("deepseek_v32_sparse", {"key_block": 64, "top": 16}),
    ],
    ids=["invariant", "blocks"],
)
def test_an_unpaged_matrix_is_not_copied(libtpu, name, overrides):
    variant = bundled_op(name, **overrides).variant
    calls = decode_calls(variant)
    call = calls["attention"]
    call["k_cache"] = {"dtype": "bfloat16", "shape": (2**17, 1, 640)}
    call |= {"block_table": None, "kv_starts": call["kv_lens"]}
    assert not check_build(variant, "v6e", calls)


@pytest.mark.exhaustive
@pytest.mark.parametrize("context", [2**20, 2**23])
def test_an_indexer_s_longest_contexts_fit_in_vmem(libtpu, context):
    variant = bundled_op("deepseek_v32_index").variant
    calls = compiler.variant_calls(variant)
    for name, shape in {
        "cu_q_lens": [2],
        "kv_lens": [1],
        "block_table": [1, context // 64],
    }.items():
        calls["index"][name] = {"dtype": "int32", "shape": shape}
    assert not check_build(variant, "v6e", calls)


@pytest.mark.parametrize(
    ("name", "overrides", "columns", "message"),
    [
        ("deepseek_v32_index", {"page": 4096}, 4096, "vector memory.*narrower block table"),
        ("nsa_selected", {"count": 8192}, 128, "scalar memory.*shorter lists"),
    ],
    ids=["sums", "lists"],
)
def test_a_token_that_does_not_fit_is_a_target_error(libtpu, name, overrides, columns, message):
    variant = bundled_op(name, **overrides).variant
    calls = compiler.variant_calls(variant)
    next(iter(calls.values()))["block_table"] = {"dtype": "int32", "shape": (32, columns)}
    with pytest.raises(TargetError, match=message):
        compiler.compile_calls(source.variant_source(variant), calls, "v6e")


def test_a_split_cache_that_xla_copies_gives_a_warning(libtpu):
    variant = bundled_op("smollm2").variant
    assert "set `layout = concat`" in check_build(variant, "v6e", decode_calls(variant))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["deepseek_v3_mla", "deepseek_v32_sparse"])
@pytest.mark.parametrize(
    ("shape", "copied"),
    [((2048, 64, 1, 576), True), ((2**17, 1, 640), False), ((2**17 + 1, 1, 640), True)],
    ids=["narrow", "unpaged", "odd rows"],
)
def test_a_latent_cache_gives_a_warning_where_it_is_copied(libtpu, name, shape, copied):
    variant = bundled_op(name).variant
    calls = decode_calls(variant)
    call = calls["attention"]
    call["k_cache"] = {"dtype": "bfloat16", "shape": shape}
    if len(shape) == 3:
        call |= {"block_table": None, "kv_starts": call["kv_lens"]}
    assert ("give it 640 channels" in check_build(variant, "v6e", calls)) == copied


def test_every_kind_of_expression_compiles(libtpu):
    op = KIT.op(
        "input n: i32; input x: f32; input on: bool; input ids: i32[_]; input bias: f32[heads, _]",
        "mask = (on or ids[k] == ids[q]) and k % n != k // 7 and floor(log2(k / x)) < 9",
        "score = max(s, x) + bias[h, q - k] + (k + 2) ** -0.5 + k % 2.5 + exp(x); sink = x * h",
        heads=2,
        kv_heads=1,
    )
    check_build(op.variant, "v6e")


@pytest.mark.exhaustive
def test_waves_and_sigmoids_compile(libtpu):
    terms = "sin(k) + cos(q - k) + sigmoid(k - 9) + erf(k / 7) + erf(r) + sin(r)"
    op = KIT.op(f"mask = {terms} < 2; score = s + {terms}", heads=2, kv_heads=1)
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


def test_a_failed_build_says_why_and_the_next_one_works(libtpu):
    with pytest.raises(RuntimeError, match=r"(?s)did not compile for v6e.*ZeroDivisionError"):
        compiler.compile_calls("1 / 0", {}, "v6e")
    assert compiler.compile_calls("print('not an answer')", {}, "v6e") == ()


def test_f16_is_a_target_error():
    with pytest.raises(TargetError, match=r"f16, which a TPU cannot load.*bf16"):
        PALLAS.build(bundled_op("llama3", dtype="f16").variant, "v6e")


def test_an_unknown_device_is_a_target_error():
    with pytest.raises(TargetError, match="use one of: v5e, v6e, tpu7x"):
        PALLAS.build(None, "sm_90")


def test_a_missing_libtpu_is_a_target_error(monkeypatch, tmp_path):
    monkeypatch.setenv(LIBTPU_VARIABLE, str(tmp_path))
    with pytest.raises(TargetError, match="pip install --no-deps --target DIR libtpu"):
        PALLAS.build(None, "v6e")
