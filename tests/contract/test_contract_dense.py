"""`op.dense`: the packed call on [batch, heads, length, dim], read in place."""

import ctypes
import math
import mmap

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import attnc
import attnc.torch_ops
from attnc import targets
from attnc.call.torch.tensors import TORCH_DTYPES
from attnc.dsl import reference
from attnc.targets.reference.kernels import ReferenceKernels
from attnc.verify import verify
from support.calls import SINK, assert_same_bits, check_dense, misaligned
from support.toolchains import require

GROUPED = {"heads": 4, "kv_heads": 2}
# It reads every built-in name that the dense call defines.
EVERYTHING = (
    "input skip: i32[requests]; input gain: f32[tokens, heads]; input cap: f32",
    "mask = causal and k >= skip[r]",
    "score = min(s * gain[t, h], cap) + (q - k + q_len) / kv_len + g",
    SINK,
)


def tensors(kit, op, batch, q_len, kv_len):
    variant, dtype = op.variant, TORCH_DTYPES[op.variant.dtype]
    q = kit.normal(batch, variant.heads, q_len, variant.head_dim, dtype=dtype)
    k, v = (
        kit.normal(batch, variant.kv_heads, kv_len, dim, dtype=dtype, seed=seed)
        for seed, dim in ((1, variant.head_dim), (2, variant.value_dim))
    )
    return q, k, None if variant.latent else v


def inputs_of_everything(kit, batch, q_len):
    skip = kit.ints([3 * r for r in range(batch)])
    return {"skip": skip, "gain": kit.normal(batch * q_len, 4), "cap": 1.5, "sinks": kit.normal(4)}


def test_the_reference_is_torchs_attention_with_the_last_positions_as_queries():
    q, k, v = (torch.randn(2, heads, n, 8).double() for heads, n in ((4, 3), (2, 7), (2, 7)))
    op = attnc.compile("attention a { heads = 4; kv_heads = 2; head_dim = 8; dtype = f32 }")
    mask = torch.ones(3, 7, dtype=torch.bool).tril(4)
    out, lse = op.dense(q.float(), k.float(), v.float(), return_lse=True)
    torch.testing.assert_close(
        out, F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).float()
    )
    logits = q @ k.repeat_interleave(2, 1).mT / math.sqrt(8)
    torch.testing.assert_close(lse, logits.masked_fill(~mask, -math.inf).logsumexp(-1).float())


@pytest.mark.emulated("sm_90a", only={"q_len": [70]})
@pytest.mark.slow("pallas", "sycl")
@pytest.mark.slow("triton", but={"q_len": [70]})
@pytest.mark.parametrize(
    ("batch", "q_len", "kv_len"), [(2, 70, 150), (3, 1, 1300), (2, 37, 5), (2, 3, 0), (1, 256, 256)]
)
def test_any_lengths(kit, batch, q_len, kv_len):
    op = kit.op(*EVERYTHING, **GROUPED)
    check_dense(
        op, *tensors(kit, op, batch, q_len, kv_len), **inputs_of_everything(kit, batch, q_len)
    )


@pytest.mark.slow("triton", "pallas", "sycl")
@pytest.mark.parametrize(("batch", "q_len"), [(0, 5), (2, 0)])
def test_no_queries(kit, batch, q_len):
    op = kit.op(**GROUPED)
    out, lse = op.dense(*tensors(kit, op, batch, q_len, 9), return_lse=True)
    assert (out.shape, lse.shape) == ((batch, 4, q_len, 64), (batch, 4, q_len))


def transposed(q, k, v):
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]


def fused(q, k, v):
    return torch.cat((q, k, v), 1).transpose(1, 2).contiguous().transpose(1, 2).split([4, 2, 2], 1)


def among_nan(q, k, v):
    return [F.pad(x, (0, 0, 3, 200), value=math.nan)[:, :, 3:-200] for x in (q, k, v)]


def expanded(q, k, v):
    return [x[:1].expand_as(x) for x in (q, k, v)]


def odd(q, k, v):
    return map(misaligned, (q, k, v))


def odd_batch_of_queries(q, k, v):
    return F.pad(q.flatten(1), (0, 1))[:, :-1].view(q.shape), k, v


@pytest.mark.slow("triton", "pallas", "sycl")
@pytest.mark.parametrize(
    "layout", [transposed, fused, among_nan, expanded, odd, odd_batch_of_queries]
)
def test_any_strides(kit, layout):
    op = kit.op(**GROUPED)
    check_dense(op, *layout(*tensors(kit, op, 2, 41, 41)))


@pytest.mark.slow("triton", "sycl")
def test_batch_strides_past_32_bits(kit):
    if kit.target == "pallas":
        pytest.skip("a TPU kernel indexes rows, and forms no address")
    op, step = kit.op(**GROUPED), 2**31 + 64
    near = tensors(kit, op, 2, 41, 41)
    memory = kit.untouched((step + 2**16,))
    far = [
        memory.as_strided(x.shape, (step, *x.stride()[1:]), n * 2**14).copy_(x)
        for n, x in enumerate(near)
    ]
    assert_same_bits(op.dense(*far, return_lse=True), check_dense(op, *near))


def before_a_wall(x):
    """A copy whose last byte is followed by memory that ends the process if it is touched."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + 2**20), dtype=torch.uint8)
    wall = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(wall, ctypes.c_size_t(2**20), 0) == 0
    return memory[size - x.nbytes : size].view(x.dtype).view(x.shape).copy_(x)


@pytest.mark.slow("triton", "pallas", "sycl")
@pytest.mark.parametrize("q_len", [1, 41])
def test_nothing_is_read_past_the_last_key(kit, q_len):
    if kit.device.type != "cpu":
        pytest.skip("needs the host's page protection")
    op = kit.op(**GROUPED)
    check_dense(op, *map(before_a_wall, tensors(kit, op, 2, q_len, 67)))


@pytest.mark.slow("triton", "pallas", "sycl")
@pytest.mark.parametrize(
    "fields",
    [
        {"latent": "true", "kv_heads": 1, "head_dim": 192, "value_dim": 128},
        {"dtype": "f32", "head_dim": 20, "value_dim": 10},
        {"kv_dtype": "fp8_e4m3", "layout": "interleaved", "page": 5, "mask": "k % page != 2"},
        {"mask": "causal and (window(9) or first(2))", "batch_invariant": "true"},
    ],
    ids=["latent", "f32", "the cache's fields play no part", "two intervals"],
)
def test_kinds_of_variant(kit, fields):
    op = kit.op(**GROUPED | fields)
    check_dense(op, *tensors(kit, op, 2, 19, 140))


@pytest.mark.slow("triton", "pallas", "sycl")
def test_listed_keys(kit):
    op = kit.op("input picks: i32[tokens, 3]; keys = picks", **GROUPED)
    picks = kit.ints([[0, 4, 5], [-1, 7, 9], [2, 1, 300], [8, -1, -1]])
    check_dense(op, *tensors(kit, op, 2, 2, 9), picks=picks)


@pytest.mark.slow("triton", "pallas", "sycl")
def test_like_calls_read_their_own_tensors(kit):
    op = kit.op(heads=2)
    q, k, v = tensors(kit, op, 2, 5, 5)
    for each in (q, q, q), (k, k, k), (q, k, v), (v, q, k), (q, k, k):
        assert_same_bits(check_dense(op, *each)[0], op.dense(*each))


@pytest.mark.cuda_only
def test_a_call_only_allocates_and_launches(kit):
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.append(operator)
            return operator(*arguments, **keywords or {})

    op = kit.op(**GROUPED)
    given = tensors(kit, op, 2, 41, 41)
    with Spy():
        op.dense(*given, return_lse=True)
    assert seen and all(each.is_view or "empty" in each.name() for each in seen), seen


class Layer(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, q, k, v, **inputs):
        out, lse = self.op.dense(q, k, v, return_lse=True, **inputs)
        return out.transpose(1, 2).flatten(2) * 2, lse * 2, self.op.dense(q, k, v=v, **inputs)


@pytest.mark.lengthy
@pytest.mark.slow("triton", "pallas", "sycl")
@pytest.mark.parametrize(
    "way", ["export", "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_under_torchs_tracers(kit, way):
    layer = Layer(kit.op(*EVERYTHING, **GROUPED))
    torch.compiler.reset()
    traced = torch.compile(layer, fullgraph=True, backend=way) if way != "export" else None
    for batch, q_len in (2, 5), (3, 7):
        given = tensors(kit, layer.op, batch, q_len, 11)
        inputs = inputs_of_everything(kit, batch, q_len)
        run = torch.export.export(layer, given, inputs).module() if traced is None else traced
        assert_same_bits(run(*given, **inputs), layer(*given, **inputs))


@pytest.mark.slow("triton", "pallas", "sycl")
@pytest.mark.parametrize(("batch", "q_len"), [(2, 5), (1, 1), (0, 3)])
def test_the_operator_keeps_torchs_rules(kit, batch, q_len):
    op = kit.op(**GROUPED)
    arguments = *op.identity, *tensors(kit, op, batch, q_len, 9), "", [], [], True
    rules = "test_schema", "test_faketensor"
    torch.library.opcheck(torch.ops.attnc.dense, arguments, test_utils=rules)


@pytest.mark.gpu
def test_a_first_shape_can_be_captured_and_runs_on_any_stream(kit):
    op = kit.op(**GROUPED)
    op.dense(*tensors(kit, op, 1, 3, 3))
    q, k, v = tensors(kit, op, 3, 300, 500)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = op.dense(q, k, v, return_lse=True)
    k.neg_()
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_bits(captured, check_dense(op, q, k, v))


@pytest.mark.lengthy
@pytest.mark.parametrize("target", ["pallas"])
def test_jax_arrays_under_jit(kit):
    jax = pytest.importorskip("jax")
    op = kit.op(*EVERYTHING, **GROUPED, dtype="f32")
    given, inputs = tensors(kit, op, 2, 5, 11), inputs_of_everything(kit, 2, 5)
    arrays = jax.tree.map(
        lambda x: jax.numpy.asarray(x.numpy()) if torch.is_tensor(x) else x, (given, inputs)
    )
    result = jax.jit(lambda qkv, more: op.dense(*qkv, return_lse=True, **more))(*arrays)
    for got, exact in zip(result, reference.dense(op.variant, *given, inputs=inputs), strict=True):
        torch.testing.assert_close(torch.tensor(got.tolist()), exact.float())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda x: x[0], r"`q`: expected shape \[batch, heads=4, q_len, head_dim=64\]"),
        ("q", lambda x: x.transpose(1, 2), "heads=4"),
        ("q", lambda x: x[:1, :, :1].expand(2**15, 4, 2**15, 64), "batch=32768"),
        ("k", lambda x: x[:1], r"`k`: expected shape \[batch=2, kv_heads=2, kv_len"),
        ("k", lambda x: x.float(), "`k`: expected dtype torch.bfloat16"),
        ("k", lambda x: x.mT.contiguous().mT, "`k`: expected a last stride of 1"),
        ("v", lambda x: x[:, :, 1:], "kv_len=9"),
        ("v", lambda x: None, "`v`: expected a torch tensor, got None"),
        ("gain", lambda x: x[1:], "tokens=10"),
        ("k_scale", lambda x: 2.0, "`k_scale`: .* an unknown name"),
        ("return_lse", lambda x: 1, "True or False"),
    ],
)
@pytest.mark.parametrize("target", ["reference"])
def test_wrong_arguments_are_named(kit, name, change, message):
    op = kit.op(*EVERYTHING, **GROUPED)
    given = dict(zip("qkv", tensors(kit, op, 2, 5, 9), strict=True))
    given |= inputs_of_everything(kit, 2, 5)
    op.dense(**given)
    with pytest.raises(attnc.InputError, match=message):
        op.dense(**given | {name: change(given.get(name))})


@pytest.mark.parametrize("target", ["reference"])
def test_what_has_no_dense_call_is_refused(kit):
    op = kit.op(heads=2)
    q, k, v = tensors(kit, op, 1, 1, 1)
    with pytest.raises(attnc.InputError, match="is an indexer"):
        attnc.load("deepseek_v32_index").dense(q, k, None)
    with pytest.raises(attnc.InputError, match="`v`: expected None"):
        kit.op(heads=2, kv_heads=1, latent="true").dense(q, k[:, :1], v)
    with pytest.raises(attnc.InputError, match="only keywords"):
        op.dense(q, k, v, None)
    with pytest.raises(attnc.InputError, match="kv_len of at most"):
        op.dense(q, *(x.expand(1, 2, 2**30 + 1, 64) for x in (k, v)))
    with pytest.raises(attnc.InputError, match="q_len of at most"):
        op.dense(q.expand(1, 2, 2**30, 64), k, v)


@pytest.mark.slow("triton", "pallas", "sycl")
def test_inputs_may_have_the_names_of_its_arguments(kit):
    op = kit.op("input v: f32; input dense: f32; score = s * v + dense", heads=2)
    q, k, v = tensors(kit, op, 2, 3, 4)
    _, lse = op.dense(q, k, v, v=0.0, dense=1.0, return_lse=True)
    torch.testing.assert_close(lse, 1 + kit.floats([2, 3, 4]).log().expand(2, 2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss_local", "deepseek_v32_sparse"])
def test_bundled_variants_verify(target, device, name):
    for case in "3:140x2/dense/layout=strided", "1:300x3/dense/data=edges":
        shard = {"heads": 8, "kv_heads": 1}
        report = verify(name, target=target, device=device, overrides=shard, case=case)
        assert report.passed, report


@pytest.mark.lengthy
def test_verify_finds_and_shrinks_a_fault_of_the_dense_call_alone(monkeypatch):
    right = ReferenceKernels.dense
    monkeypatch.setattr(
        ReferenceKernels,
        "dense",
        lambda self, q, *rest, **more: right(self, q.flip(0), *rest, **more),
    )
    failure = verify(
        attnc.dsl.parse("attention a { heads = 1; head_dim = 8 }"), target="reference", device="cpu"
    ).failure
    assert failure.case.startswith("1:") and failure.case.endswith("x2/dense")


@pytest.mark.parametrize("case", ["1:3,1:4/dense", "0:3/dense", "1:3/dense/splits=2"])
def test_verify_refuses_a_dense_case_that_means_nothing(case):
    with pytest.raises(attnc.InputError, match="`case`"):
        verify("smollm2", target="reference", case=case)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "architecture"), [("cuda", "sm_90a"), ("cuda", "sm_80"), ("triton", "sm_90")]
)
def test_it_builds_for_a_device(name, architecture):
    require(targets.get(name).toolchain)
    built = targets.get(name).build(attnc.load("gpt_oss_local").variant.for_dense(), architecture)
    assert any("attend" in binary.kernel for binary in built)


@pytest.mark.slow("pallas", "sycl", "triton")
def test_an_int64_input_never_wraps(kit):
    op = kit.op("input ids: i32[_]; mask = ids[q] == ids[k]", **GROUPED)
    given, ids = tensors(kit, op, 2, 9, 9), kit.ints(range(9)) // 4
    assert_same_bits(op.dense(*given, ids=ids.long()), op.dense(*given, ids=ids))
    if ids.is_cpu:
        with pytest.raises(attnc.InputError, match="`ids`: expected values that fit in an i32"):
            op.dense(*given, ids=ids.long() << 32)
    else:
        out, lse = op.dense(*given, ids=ids.long() << 32, return_lse=True)
        assert out[..., 0].isnan().all() and lse.isnan().all()
