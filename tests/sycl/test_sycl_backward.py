"""What the contract leaves of the backward pass: a GPU's schedule, the tiles visited, and C."""

import subprocess
from pathlib import Path

import pytest
import torch

from attnc import dsl, targets
from attnc.dsl.errors import TargetError
from attnc.targets.sycl import SyclTarget, ahead_of_time, builds
from attnc.targets.sycl.schedule import LOCAL_BYTES, Body
from support.calls import Kit, assert_same_bits
from support.gradients import check_dense_gradients, check_gradients, flat, gradients
from support.toolchains import require

CPU = torch.device("cpu")
SLOW = pytest.mark.exhaustive
WARNINGS = "-Wall", "-Wextra", "-Werror"

SPECS = dsl.parse("""
attention small {
  heads = 1; head_dim = 8; dtype = f32; scale = 1.0; input sinks: f32[heads]; sink = sinks[h]
}
attention plain { heads = 8; kv_heads = 2; head_dim = 128 }
attention tables {
  heads = 4; kv_heads = 2; head_dim = 64; input doc: i32[requests, _]; input x: f32[heads, _]
  mask = causal and doc[r, q] == doc[r, k]; score = s + x[h, q - k]; sink = x[h, 0]
}
attention dilated { heads = 4; head_dim = 64; mask = window(999) and (q - k) % 3 == 0 }
attention listed {
  heads = 8; kv_heads = 1; head_dim = 96; value_dim = 64; latent = true; key_block = 4
  input picks: i32[tokens, 5]; keys = picks; batch_invariant = true
}
attention quantised { heads = 1; head_dim = 64; kv_dtype = fp8_e4m3 }
""")
NAMES = "small", "plain", "tables", "dilated", "listed"


class BackwardOnly(SyclTarget):
    """The reference's forward pass spares a build."""

    def kernels(self, variant, on):
        return targets.get("reference").kernels(variant, on)


@pytest.fixture(params=["cpu", "portable"])
def kit(request, icpx):
    return Kit(BackwardOnly(Body(request.param)), CPU)


def check_in_both_modes(call):
    check_gradients(call)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert_same_bits(flat(check_gradients(call)), flat(gradients(call)))
    finally:
        torch.use_deterministic_algorithms(False)


@SLOW
def test_a_search_with_inputs_along_every_axis_and_shared_keys(kit):
    op = kit.op(
        "input doc: i32[requests, _]; input x: f32[heads, _]; input y: f32",
        "mask = causal and doc[r, q] == doc[r, k]; scale = y / 8; sink = x[h, 0]",
        "score = s * x[h, q] + x[h, min(q - k, 40)] - x[h, k]",
        heads=4,
        kv_heads=2,
        head_dim=24,
        value_dim=40,
    )
    inputs = {"x": 1 + kit.normal(4, 200) / 4, "y": kit.floats(1.5)}
    inputs["doc"] = (torch.arange(200) // kit.ints([[90], [50], [9], [200]])).int()
    call = kit.call(op, [150, 70, 0, 3], [150, 200, 5, 2], paged=False, padding=2, **inputs)
    call.keywords["kv_starts"][1] = 3
    call.k.nan_to_num_(0.5)
    call.v.nan_to_num_(0.5)
    check_in_both_modes(call)


@SLOW
def test_listed_keys_with_a_table(kit):
    op = kit.op(
        "input picks: i32[tokens, _]; keys = picks; input x: f32[_]; score = s * x[k] + x[q]",
        heads=12,
        kv_heads=1,
        head_dim=40,
        value_dim=24,
        latent="true",
    )
    picks = (kit.normal(12, 70) * 20 + 25).int()
    x = 1 + kit.normal(70) / 4
    check_in_both_modes(kit.call(op, [9, 3], [40, 70], paged=False, picks=picks, x=x))
    q, k = kit.normal(2, 12, 6, 40).bfloat16(), kit.normal(2, 1, 50, 40, seed=1).bfloat16()
    check_dense_gradients(op, q, k, None, picks=picks, x=x)


@SLOW
def test_the_widest_heads(kit):
    op = kit.op(heads=3, kv_heads=1, head_dim=576, dtype="f32")
    check_gradients(kit.call(op, [21, 1], [37, 5], paged=False))


@SLOW
def test_boxes_of_keys_in_requests_that_start_anywhere(kit):
    op = kit.op("mask = abs(q // 48 - k // 48) <= 2 and abs(q % 48 - k % 48) <= 3", head_dim=16)
    check_gradients(kit.call(op, [5, 700, 100], [31, 700, 900], paged=False))


class Counting(SyclTarget):
    """Each pass counts its visits to a tile, in one of two words that follow `d_lse`."""

    def backward_sources(self, variant):
        files = super().backward_sources(variant)
        text = files["case_backward.cpp"]
        for word in range(2):
            count = f"atomic(const_cast<float*>(call.d_lse) + call.tokens + {word}) += 1.0f"
            text = text.replace("visit(whole);", f"if (!lane()) {count}; visit (whole);", 1)
        return files | {"case_backward.cpp": text}


@SLOW
@pytest.mark.parametrize(
    ("mask", "most"),
    [
        ("window(256)", 1.3),
        ("causal and doc[q] == doc[k]", 1.7),
        ("abs(q // 128 - k // 128) <= 8 and abs(q % 128 - k % 128) <= 8", 3),
        ("window(1024) and (q - k) % 4 == 0", 1.4),
    ],
)
def test_both_passes_skip_what_the_forward_pass_skips(icpx, mask, most):
    length, kit = 4096, Kit("reference", CPU)
    op, doc = (
        kit.op("input doc: i32[_]", f"mask = {mask}", head_dim=16),
        torch.arange(length) // 300,
    )
    call = kit.ramp(op, [length], [length], paged=False, doc=doc.int())
    (out, lse), memory = call.run(), torch.zeros(length + 2)
    given = call.keywords | {"cu_q_lens": call.cu_q_lens, "kv_lens": call.kv_lens}
    results, d_results = (out, lse), (out, memory[:length].view(1, length))
    backward = Counting(Body.CPU).backward_kernels(op.variant, CPU).backward
    backward(call.q, call.k, call.v, results, d_results, (), False, **given)
    ratios = memory[length:] * 64 * 64 / lse.exp().sum()
    print(f"{ratios.tolist()} times the visible pairs")
    assert ((ratios >= 1) & (ratios <= most)).all()


def test_a_quantised_cache_is_refused():
    with pytest.raises(TargetError, match="`quantised` has no backward pass"):
        SyclTarget().backward_sources(SPECS.variant("quantised"))


@pytest.mark.lengthy
def test_no_line_is_long():
    for name in NAMES:
        text = "".join(SyclTarget().backward_sources(SPECS.variant(name)).values())
        assert [line for line in text.splitlines() if len(line) > 100] == []


def written(name, folder):
    target, variant = SyclTarget(), SPECS.variant(name)
    for file, text in {**target.sources(variant), **target.backward_sources(variant)}.items():
        (folder / file).write_text(text)
    return f"{name}_backward.cpp"


@SLOW
@pytest.mark.parametrize("name", NAMES[1:])
def test_a_source_has_no_warnings_and_its_header_is_c(icpx, tmp_path, name):
    assert not icpx.run(
        tmp_path, written(name, tmp_path), *builds.FLAGS, *WARNINGS, "-fsyntax-only"
    )
    (tmp_path / "both.c").write_text(f'#include "{name}_backward.h"\n#include "{name}.h"\n')
    c99 = "-x", "c", "-std=c99", "-pedantic"
    assert not icpx.run(tmp_path, *c99, *WARNINGS, "-fsyntax-only", "both.c")


@SLOW
def test_a_cpp_program_calls_it_on_its_own_queue(icpx, tmp_path):
    source, library = written("small", tmp_path), str(tmp_path / "small.so")
    icpx.run(tmp_path, source, *builds.FLAGS, "-fPIC", "-shared", *WARNINGS, "-o", library)
    program = str(Path(__file__).with_name("backward_alone.cpp"))
    search = f"-Wl,-rpath,{icpx.prefix / 'lib'},--disable-new-dtags"
    includes = "-I", str(tmp_path), "-isystem", str(icpx.prefix / "include")
    icpx.run(tmp_path, program, "-O0", *includes, library, "-lsycl", search, "-o", "trainer")

    done = subprocess.run([tmp_path / "trainer"], capture_output=True, text=True)
    # delta is 6, so each key's logit has the gradient (8 - 6) / 4, and the sink's -6 / 4.
    assert done.stdout.splitlines() == ["3.000 0.000 -1.500 0.250 0.000", "`scratch` is NULL"]


@SLOW
@pytest.mark.compiles
def test_it_builds_for_a_gpu_with_no_spill(icpx):
    require(ahead_of_time.ocloc)
    binaries = {
        each.kernel: each for each in SyclTarget().build_backward(SPECS.variant("tables"), "pvc")
    }
    for kernel in "portable OfQueries", "portable OfKeys":
        assert "load.ugm.d32x4" in binaries[kernel].assembly
        assert 0 < binaries[kernel].shared_bytes <= LOCAL_BYTES[Body.PORTABLE]
