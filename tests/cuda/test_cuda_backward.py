"""Each tiling of the backward pass: what it builds to, and its gradients from Python and from C."""

import ctypes
import re
import shutil

import pytest
import torch

from attnc import TargetError, dsl, targets
from attnc.call import dispatch
from attnc.codegen.backward import lower_backward
from attnc.targets.cuda import compiler
from attnc.targets.cuda.backward import layout
from support.calls import SINK, Kit, assert_same_bits
from support.emulator import EmulatedCuda, EmulatedModule, compile_with, write_for_cpu
from support.gradients import check_gradients, flat, gradients

CUDA = targets.get("cuda")
exhaustive = pytest.mark.exhaustive
needs_gcc = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def variant(statements):
    return dsl.parse(f"attention a {{ heads = 6; kv_heads = 2; {statements} }}").variant()


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("statements", "products"),
    [
        ("head_dim = 128", 8 + 8 + 4 + 4 + 8),
        pytest.param("head_dim = 64", 4 + 4 + 8 + 8 + 8, marks=exhaustive),
        pytest.param("head_dim = 192; value_dim = 128", 12 + 8 + 4 + 4 + 2 * 8, marks=exhaustive),
        pytest.param("head_dim = 256", 16 + 16 + 4 + 4 + 2 * 4, marks=exhaustive),
    ],
)
def test_hopper_makes_five_products_and_none_waits_for_another(statements, products):
    """Each is an instruction for every 16 of its depth."""
    built = variant(statements).for_dense()
    (code,) = (x.assembly for x in CUDA.build_backward(built, "sm_90a") if "_tiles_" in x.kernel)
    assert code.count("HGMMA.64x") == products and "UTMALDG.4D" in code
    log = compiler.build(compiler.keep(CUDA.backward_sources(built)), "sm_90a") / compiler.LOG
    assert not re.search("warning|Performance Loss", log.read_text())


@pytest.mark.compiles
@pytest.mark.parametrize(
    "architecture",
    ["sm_80", *(pytest.param(x, marks=exhaustive) for x in ("sm_89", "sm_100", "sm_120"))],
)
def test_other_devices_take_tensor_cores_too(architecture):
    built = CUDA.build_backward(variant("head_dim = 128"), architecture)
    (tiles,) = (each for each in built if "_tiles_" in each.kernel)
    assert "HMMA.16816" in tiles.assembly
    assert tiles.shared_bytes <= (101376 if architecture in ("sm_89", "sm_120") else 166912)


def test_a_head_too_wide_for_a_small_device_is_refused_with_a_remedy():
    with pytest.raises(
        TargetError, match=r'more shared memory than sm_89 has; use target="triton"'
    ):
        CUDA.build_backward(variant("head_dim = 256"), "sm_89")


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "first"), [(128, "cuda"), (512, "triton")])
def test_auto_leaves_what_has_no_tiles_to_triton(device, dim, first):
    if CUDA.architecture(device) != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    assert dispatch.with_backward(None, device, variant(f"head_dim = {dim}"))[0].name == first


def backward_only(architecture):
    """The forward pass is the reference's, which needs no build."""

    class Mixed(EmulatedCuda):
        def kernels(self, variant, on):
            return targets.get("reference").kernels(variant, on)

    return Kit(Mixed(architecture), torch.device("cpu"))


BIAS = "input bias: f32[heads, 40]", "score = s + bias[h, min(q - k, 39)]"
TILINGS = {
    "staged": ("sm_90a", {"head_dim": 128}),
    "wide": ("sm_90a", {"head_dim": 200, "value_dim": 136}),
    "lean": ("sm_90a", {"head_dim": 192, "value_dim": 128}),
    "one_stage": ("sm_89", {"head_dim": 128}),
    "plain": ("sm_80", {"head_dim": 20}),
}


@needs_gcc
@pytest.mark.parametrize(
    "name", [x if x in ("staged", "plain") else pytest.param(x, marks=exhaustive) for x in TILINGS]
)
def test_each_tiling_gives_the_references_gradients(name):
    """So few keys make too few jobs, so a group's three heads hand their sums on."""
    architecture, sizes = TILINGS[name]
    kit = backward_only(architecture)
    op = kit.op(SINK, *BIAS, heads=3, kv_heads=1, **sizes)
    inputs = {"sinks": kit.normal(3), "bias": kit.normal(3, 40)}
    check_gradients(kit.call(op, [70, 3], [135, 9], paged=False, **inputs))


@needs_gcc
@exhaustive
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_rows_whose_lse_is_too_coarse_to_weigh_by(architecture):
    """As where padding is hidden by adding the least float."""
    kit = backward_only(architecture)
    op = kit.op("input pad: f32[_]", "score = s * 0.0 + pad[q]", heads=1)
    pad = torch.zeros(140).index_fill(0, torch.tensor([5, 139]), -3e38)
    call = kit.call(op, [140], [140], paged=False, pad=pad)
    d_out = torch.zeros_like(call.q).index_fill(0, torch.tensor(139), 1.0)
    start = int(call.keywords["kv_starts"][0])
    d_v = gradients(call, d_out=d_out, d_lse=None).v[start : start + 140].float()
    torch.testing.assert_close(d_v, torch.full_like(d_v, 1 / 140), rtol=2**-7, atol=0)


@needs_gcc
@pytest.mark.parametrize(
    "name", ["staged", *(pytest.param(x, marks=exhaustive) for x in ("one_stage", "plain"))]
)
def test_the_c_entry_point_gives_the_same_bits_as_pythons(name, tmp_path, monkeypatch):
    architecture, sizes = TILINGS[name]
    kit = backward_only(architecture)
    op = kit.op(SINK, *BIAS, heads=3, kv_heads=1, batch_invariant="true", **sizes)
    call = kit.call(op, [9], [20], paged=False, sinks=kit.normal(3), bias=kit.normal(3, 40))
    expected = flat(gradients(call))

    flags = write_for_cpu(CUDA.backward_sources(op.variant), architecture, tmp_path)
    compile_with(*flags, "-fvisibility=default", "-shared", "-fPIC", "-o", tmp_path / "c.so")
    library, backward = ctypes.CDLL(str(tmp_path / "c.so")), lower_backward(op.variant)
    prefix, calls = layout.prefix(backward), []

    def from_c(module, arguments, launches):
        """Python's struct starts with the header's."""
        if not calls:
            args, size = ctypes.create_string_buffer(arguments), ctypes.c_size_t()
            assert getattr(library, f"{prefix}_workspace_bytes")(args, ctypes.byref(size)) == 0
            workspace = torch.full((size.value,), 255, dtype=torch.uint8)
            ctypes.c_void_p.from_buffer(args).value = workspace.data_ptr()
            calls.append(getattr(library, f"{prefix}_gradients")(args, None))

    monkeypatch.setattr(EmulatedModule, "launch", from_c)
    assert_same_bits(flat(gradients(call)), expected)
    assert calls == [0]


@needs_gcc
@pytest.mark.parametrize("entries", ["40", pytest.param("_", marks=exhaustive)])
def test_sums_in_fixed_point_keep_terms_of_any_size(entries):
    """Only a table whose size the spec bounds needs no pass that measures it."""
    kit, score = backward_only("sm_80"), "score = s + bias[min(q - k, 39)]"
    op = kit.op(f"input bias: f32[{entries}]", score, heads=1, batch_invariant="true")
    stages = {each.stage for each in layout.launches(lower_backward(op.variant), True)}
    assert (layout.Pass.MEASURING in stages) == (entries == "_")
    call = kit.call(op, [50], [50], paged=False, bias=kit.normal(40) - torch.arange(40))
    check_gradients(call)
    d_out = kit.normal(*call.q.shape).to(call.q.dtype)
    plain, *scaled = (
        gradients(call, d_out=d_out * size, d_lse=None).inputs["bias"] / size
        for size in (1.0, 2.0**-40, 2.0**99)
    )
    assert plain.all() and plain.abs().min() < 1e-12
    for each in scaled:
        torch.testing.assert_close(each, plain, rtol=1e-6, atol=0)
    d_out[0] = torch.inf
    assert gradients(call, d_out=d_out, d_lse=None).inputs["bias"][0].isnan()


@exhaustive
@needs_gcc
def test_an_input_may_have_the_name_of_an_argument_of_the_backward_pass():
    names = "wanted", "deterministic", "d_out"
    declared = (f"input {name}: f32[heads]" for name in names)
    kit = backward_only("sm_80")
    op = kit.op(*declared, "score = s * " + " * ".join(f"{name}[h]" for name in names), heads=2)
    inputs = {name: 1 + kit.normal(2, seed=n) / 4 for n, name in enumerate(names)}
    check_gradients(kit.call(op, [5], [9], paged=False, **inputs))
