"""What NVRTC and nvcc make of the generated source, with no device."""

import re
import shutil
import subprocess
from itertools import product
from pathlib import Path
from uuid import uuid4

import pytest

from attnc import TargetError, dsl, targets
from attnc.specs import bundled, bundled_blocks
from attnc.targets.cuda import compiler, machine_code, prefixes
from attnc.targets.cuda.hopper.e4m3 import E4m3Tiles
from support.fuzzer.formats import ODD_FORMATS
from support.scores import SCORES

ROOT = Path(__file__).parents[2]
PRODUCTS = {"sm_80": "HMMA.16816", "sm_90a": "HGMMA.64x"}
# Those of the benchmark, whose tiles are sized to the last register.
TUNED = ["llama3", "qwen2", "gpt_oss_local", "gpt_oss_full", "llama4_chunk", "gemma2_local"]
TUNED += ["deepseek_v3_mla", "deepseek_v32_sparse"]
TUNED_ON = {"sm_80": TUNED, "sm_90a": [*TUNED, "streaming"]}
SAMPLE_ON = {
    "sm_80": ["llama3", "gpt_oss_local", "gemma2_local", "deepseek_v3_mla", "nsa_selected"],
    "sm_90a": [*TUNED_ON["sm_90a"], "block_sparse"],
}

pytestmark = pytest.mark.compiles


def variant(name, **overrides):
    return dsl.parse_file(bundled_blocks()[name]).variant(name, overrides)


def kernels_of(built, architecture):
    return {
        re.fullmatch(rf"attnc_{built.name}_(\w+)_kernel", binary.kernel)[1]: binary.assembly
        for binary in targets.get("cuda").build(built, architecture)
    }


def attention_code(built, architecture):
    code = kernels_of(built, architecture)
    assert set(code) == {"plan", "attend", "attend_plain", "finish", "append"}
    return code["attend"]


def assert_no_warning(built, architecture):
    source = compiler.keep(targets.get("cuda").sources(built))
    log = (compiler.build(source, architecture) / compiler.LOG).read_text()
    # ptxas says so if it has to serialise the products, or ignores a register count.
    assert not re.search("warning|Performance Loss", log), log


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        pytest.param(name, each, marks=() if name in sample else pytest.mark.exhaustive)
        for name in bundled()
        for each, sample in SAMPLE_ON.items()
    ],
)
def test_a_bundled_variant_builds_for_tensor_cores(name, architecture):
    built = variant(name)
    code = attention_code(built, architecture)
    assert PRODUCTS[architecture] in code
    assert "LDGSTS.E.BYPASS" in code, "keys are not copied asynchronously"
    if name in TUNED_ON[architecture]:
        assert " 0 bytes spill stores" in code
    assert_no_warning(built, architecture)


@pytest.mark.parametrize("name", ["llama3", "deepseek_v3_mla"])
def test_hopper_stores_rows_in_runs(name):
    code = kernels_of(variant(name), "sm_90a")
    for kernel in "attend", "append":
        words, runs = (code[kernel].count(f"STG.E{width} ") for width in ("", ".128"))
        assert 4 * words < runs, f"{kernel} stores runs a word at a time"


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", PRODUCTS)
@pytest.mark.parametrize("name", SCORES)
def test_a_score_from_a_paper_builds_with_no_warning(name, architecture):
    text = f"attention a {{ heads = 8; kv_heads = 2; head_dim = 128\n{SCORES[name]} }}"
    assert_no_warning(dsl.parse(text).variant(), architecture)


@pytest.mark.parametrize("architecture", PRODUCTS)
def test_records_are_read_for_tensor_cores_with_no_spills(architecture):
    built = variant("deepseek_v32_sparse", kv_dtype="fp8_ds_mla")
    code = attention_code(built, architecture)
    assert PRODUCTS[architecture] in code and " 0 bytes spill stores" in code
    assert_no_warning(built, architecture)


@pytest.mark.parametrize(
    "kv_dtype", ["bf16", pytest.param("fp8_ds_mla", marks=pytest.mark.exhaustive)]
)
def test_a_shard_of_sparse_mla_has_thin_tiles_with_no_spills(kv_dtype):
    built = variant("deepseek_v32_sparse", heads=16, kv_dtype=kv_dtype)
    code = attention_code(built, "sm_90a")
    assert "HMMA.16816" in code and "HGMMA" not in code and " 0 bytes spill stores" in code
    assert_no_warning(built, "sm_90a")


@pytest.mark.parametrize("architecture", PRODUCTS)
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_ds_index"])
def test_the_indexer_scores_on_tensor_cores_with_no_spills(kv_dtype, architecture):
    built = variant("deepseek_v32_index", kv_dtype=kv_dtype)
    code = kernels_of(built, architecture)
    assert set(code) == {"plan", "score", "score_plain", "select", "append"}
    assert all(" 0 bytes spill stores" in each for each in code.values())
    assert "LDGSTS.E.BYPASS" in code["score"], "keys are not copied asynchronously"
    stretches = re.split(r"^\.L_x_\d+:", code["score"], flags=re.M)
    (loop,) = (each for each in stretches if "HMMA.16816" in each)
    assert "LDG." not in loop, "the heads' weights are read again for each key"
    assert_no_warning(built, architecture)


@pytest.mark.parametrize(
    ("name", "settings", "architecture"),
    [
        ("deepseek_v3_mla", {"keys": 16}, "sm_90a"),
        ("deepseek_v3_mla", {}, "sm_90a"),
        ("llama3", {}, "sm_120"),
    ],
)
def test_no_copy_with_a_policy_has_a_uniform_term_in_its_address(name, settings, architecture):
    """CUDA 13.0 encodes that form as an illegal instruction. Releases that mend it still use it."""
    built = targets.get("cuda").tuned(settings).build(variant(name), architecture)
    (code,) = (each.assembly for each in built if each.kernel.endswith("_attend_kernel"))
    destinations = re.findall(r"LDGSTS\S* \[(.*?)\], desc", code)
    assert destinations and not [each for each in destinations if "UR" in each]


SHARING = [
    ("deepseek_v3_mla", {"heads": 16}),
    ("llama3", {"page": 1}),
    ("llama3", {"kv_dtype": "nvfp4"}),
    *((name, {}) for name in ("gpt_oss_full", "gemma2_local", "draft_tree")),
]


@pytest.mark.parametrize(
    ("name", "fields"),
    [("llama3", {}), *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in SHARING)],
    ids=str,
)
def test_the_kernels_for_shared_prefixes_build_as_cleanly(name, fields):
    sources = prefixes.switched_on(targets.get("cuda").sources(variant(name, **fields)))
    built = compiler.build(compiler.keep(sources), "sm_90a")
    assert not re.search("warning|Performance Loss", (built / compiler.LOG).read_text())
    code = machine_code.kernels(built)
    assert f"attnc_{name}_group_kernel" in code
    destinations = re.findall(r"LDGSTS\S* \[(.*?)\], desc", code[f"attnc_{name}_attend_kernel"])
    assert not [each for each in destinations if "UR" in each]
    has_no_spill = " 0 bytes spill stores" in code[f"attnc_{name}_attend_kernel"]
    if name in ("gemma2_local", "draft_tree") and not has_no_spill:
        assert " 8 bytes stack frame" in code[f"attnc_{name}_attend_kernel"]
        pytest.xfail("ptxas keeps shared memory's address on the stack")
    assert fields or has_no_spill


def test_a_plan_that_shares_nothing_runs_the_start_of_the_kernel():
    """Only that is fetched ahead, and the compiler chooses the order."""
    sources = targets.get("cuda").sources(variant("llama3"))
    places = []
    for each in sources, prefixes.switched_on(sources):
        code = machine_code.kernels(compiler.build(compiler.keep(each), "sm_90a"))
        found = re.search(r"/\*(\w+)\*/ +HMMA", code["attnc_llama3_attend_kernel"])
        places.append(int(found[1], 16))
    assert places[1] < places[0] + 2048


@pytest.mark.gpu
def test_a_source_that_differs_in_a_comment_alone_still_gets_its_report():
    """NVRTC's own cache, which needs a driver, would know the second."""
    for word in "one", "two":
        text = f'// {word} {uuid4()}\nextern "C" __global__ void idle() {{}}\n'
        built = compiler.build(compiler.keep({"idle.cu": text}), "sm_80")
        assert "registers" in machine_code.kernels(built)["idle"]


def test_pages_come_by_the_copy_engine_and_short_items_take_their_own_products():
    code = attention_code(variant("llama3"), "sm_90a")
    assert "UTMALDG.4D" in code and "HMMA.16816" in code


def test_a_block_s_entry_is_read_once_a_row_and_not_once_a_key():
    code = attention_code(variant("block_sparse"), "sm_90a")
    between = re.search(r"HGMMA[^;]*gsb0(.*?)MUFU.EX2", code, re.S)[1]
    assert between.count("LDG.") == 2 * 2  # a thread's rows, by a tile's blocks


def test_an_indexer_s_score_takes_no_approximate_function():
    text = "a { heads = 4; head_dim = 64; score = tanh(s) + exp(s) + log(s); %s }"
    indexer, attention = (
        targets.get("cuda").sources(dsl.parse(block).variant(None, {}))["a.cu"]
        for block in ("indexer " + text % "top = 4", "attention " + text % "page = 16")
    )
    for approximate in "tanh.approx", "__expf(s", "__logf(s":
        assert approximate in attention and approximate not in indexer


def test_the_softmax_runs_beside_the_second_product():
    """ptxas may move a wait up, past all that does not depend on it."""
    code = attention_code(variant("gemma2_local"), "sm_90a")
    between = re.search(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", code, re.S)[1]
    assert between.count("MUFU.") >= 40


@pytest.mark.slow(but={"architecture": ["sm_90a", "sm_89", "sm_100"]})
@pytest.mark.parametrize(
    ("name", "overrides", "architecture"),
    [
        ("llama3", {"kv_dtype": "fp8_e4m3", "dtype": "f16"}, "sm_90a"),
        ("llama3", {"head_dim": 576}, "sm_89"),
        ("deepseek_v32_sparse", {"kv_dtype": "fp8_e4m3", "heads": 16}, "sm_120"),
        ("gemma2_local", {}, "sm_100"),
    ],
)
def test_other_types_sizes_and_devices_build(name, overrides, architecture):
    assert re.search("HG?MMA", attention_code(variant(name, **overrides), architecture))


@pytest.mark.parametrize("architecture", PRODUCTS)
def test_states_merge_in_accesses_of_16_bytes(architecture):
    built = {binary.kernel: binary for binary in targets.get("cuda").build(None, architecture)}
    assert set(built) == {"attnc_merge_states_kernel", "attnc_to_slots_kernel"}
    code = built["attnc_merge_states_kernel"].assembly
    assert code.count("LDG.E.128") >= 6 and code.count("STG.E.128") >= 3


def test_a_failed_build_gives_the_compilers_words_and_keeps_the_source():
    sources = targets.get("cuda").sources(variant("smollm2"))
    broken = {name: text.replace("return found;", "return lost;") for name, text in sources.items()}
    with pytest.raises(TargetError, match='identifier "lost" is undefined') as raised:
        compiler.build(compiler.keep(broken), "sm_80")
    kept = Path(re.search(r"could not build (.*) for sm_80", str(raised.value))[1])
    assert kept.read_text() == broken["smollm2.cu"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(("name", "architecture"), [("llama3", "sm_90a"), ("shared_ops", "sm_80")])
def test_plain_nvcc_builds_a_generated_file(name, architecture, tmp_path):
    source = ROOT / "generated" / "cuda" / f"{name}.cu"
    command = ["nvcc", "-c", "-std=c++17", f"-arch={architecture}", source]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert b"attnc_" in (tmp_path / f"{name}.o").read_bytes()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("deepseek_v32_index", {"kv_dtype": "fp8_ds_index"}),
        pytest.param("deepseek_v32_index", {}, marks=pytest.mark.exhaustive),
        pytest.param("deepseek_v32_index", {"dtype": "f32"}, marks=pytest.mark.exhaustive),
        pytest.param(
            "deepseek_v32_sparse",
            {"kv_dtype": "fp8_ds_mla", "key_block": 4, "batch_invariant": True},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_plain_nvcc_builds_the_sparse_pipeline(name, overrides, tmp_path):
    source = compiler.keep(targets.get("cuda").sources(variant(name, **overrides)))
    command = ["nvcc", "-c", "-std=c++17", "-arch=sm_80", source]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"attnc_{name}_append".encode() in (tmp_path / f"{name}.o").read_bytes()


@pytest.mark.slow(but={"architecture": ["sm_90a"], "formats": ["int8_per_token_head nvfp4"]})
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    "formats",
    ["int8_per_token_head nvfp4", "halves two_levels", "bf16 fp8_e5m2", "unaligned mxfp4"],
)
def test_a_format_builds_for_the_tensor_cores(architecture, formats):
    keys, values = formats.split()
    fields = f"heads = 32; kv_heads = 8; head_dim = 128; kv_dtype = {keys}; v_dtype = {values}"
    built = dsl.parse(f"{ODD_FORMATS}attention a {{ {fields} }}").variant()
    assert "MMA" in attention_code(built, architecture)
    assert_no_warning(built, architecture)


@pytest.mark.slow(but={"fields": ["dtype = f32"]})
@pytest.mark.parametrize("fields", ["dtype = f32", "value_dim = 20"])
def test_a_format_builds_for_the_plain_kernel_alone(fields):
    text = f"attention a {{ heads = 2; head_dim = 64; kv_dtype = fp8_per_token_head; {fields} }}"
    assert_no_warning(dsl.parse(text).variant(), "sm_90a")


@pytest.mark.slow(but={"name": ["llama3"], "architecture": ["sm_90a"]})
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", ["llama3", "gpt_oss_full", "gemma2_local", "block_sparse"])
def test_only_hopper_has_products_of_e4m3(name, architecture):
    built = variant(name, kv_dtype="fp8_e4m3", product_dtype="fp8_e4m3")
    code = attention_code(built, architecture)
    assert ("QGMMA" in code) == (architecture == "sm_90a") and "HGMMA" not in code
    assert_no_warning(built, architecture)


def test_every_width_that_a_spec_allows_has_products_of_e4m3():
    fields = {"kv_dtype": "fp8_e4m3", "product_dtype": "fp8_e4m3"}
    for head_dim, value_dim in product((16, 128, 144, 256), (16, 128, 144, 208, 256)):
        built = variant("llama3", head_dim=head_dim, value_dim=value_dim, **fields)
        tiles = targets.get("cuda").schedule(built).on("sm_90a")
        assert isinstance(tiles, E4m3Tiles) and tiles.team_keys


@pytest.mark.parametrize(("side", "consumers"), [(48, 3), (128, 2)])
def test_a_box_of_queries_gets_a_third_consumer_only_if_that_brings_no_more_keys(side, consumers):
    def near(digit):
        return f"abs(min(max(q {digit}, 8), {side - 9}) - k {digit}) <= 8"

    frames = f"abs(q // {side**2} - k // {side**2}) <= 2"
    mask = f"{frames} and {near(f'// {side} % {side}')} and {near(f'% {side}')}"
    built = dsl.parse(f"attention a {{ heads = 2; head_dim = 128; mask = {mask} }}").variant()
    assert targets.get("cuda").choices(built.for_dense(), "sm_90a")["consumers"][0] == consumers
