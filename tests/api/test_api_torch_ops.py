"""The operations under torch.compile, torch.export and opcheck."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import attnc
import attnc.torch_ops
from attnc.targets.reference.kernels import ReferenceKernels
from support import recipes
from support.calls import SINK, Kit, assert_same_bits

KIT = Kit("reference", torch.device("cpu"))
OPS = torch.ops.attnc
INPUTS = "input span: i32; input lift: f32; input wide: bool"
FIELDS = {"heads": 4, "kv_heads": 2, "head_dim": 16}


@pytest.fixture(autouse=True)
def _fresh_graphs():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def windowed(kit=KIT, q_lens=(5, 1), kv_lens=(20, 9)):
    op = kit.op(SINK, mask="window(8)", **FIELDS)
    return kit.call(op, q_lens, kv_lens, sinks=kit.normal(4))


def new_tokens(kit, call):
    k, v = (kit.normal(3, 2, 16, dtype=torch.bfloat16, seed=seed) for seed in (1, 2))
    first = int(call.table[0, 0]) * 16
    return k, v, kit.ints([first + 14, -1, first + 15])


def states(kit):
    outs = [kit.normal(4, 3, 16, seed=seed).transpose(0, 1) for seed in (1, 2)]
    return outs[0], kit.normal(4, 3, seed=3), outs[1], kit.normal(3, 4, seed=4).T


def indexing():
    """An indexer on the reference, its arguments and its weights."""
    text = """indexer picker {
      heads = 2; head_dim = 16; top = 4
      input weight: f32[tokens, heads]
      score = weight[t, h] * max(s, 0)
    }"""
    q, cache = (KIT.normal(*shape, 16, dtype=torch.bfloat16) for shape in [(3, 2), (3, 16)])
    batch = KIT.ints([0, 2, 3]), KIT.ints([20, 3]), KIT.ints([[2, 0], [1, -1]])
    return attnc.compile(text, target="reference"), (q, cache, *batch), KIT.normal(3, 2)


def operator_calls(kit):
    call = windowed(kit)
    # opcheck takes NaN, which differs from itself, for a write.
    call = call.but(k=call.k.nan_to_num(), v=call.v.nan_to_num())
    spec, target = call.op.identity
    attention = spec, target, *call.arguments, "sinks k_scale", [call.keywords["sinks"]], [0.5]
    k, v, slots = new_tokens(kit, call)
    results = kit.normal(3, 4, 16), kit.normal(4, 3)
    picks = kit.ints([[0, 17, -1], [3, 8, 99]])
    indexer, arguments, weight = indexing()
    index = *indexer.identity, *arguments, "weight", [weight], []
    return {
        "index": index,
        "index_into": (*index, torch.zeros(3, 4, dtype=torch.int32)),
        "attention": (*attention, True),
        "attention_into": (*attention, False, torch.zeros_like(call.q)),
        "append": (spec, target, k, v, call.k, call.v, slots, "v_scale", [], [2.0]),
        "merge_states": (target, *states(kit)),
        "merge_states_into": (target, *states(kit), *results),
        "to_slots": (target, picks, kit.ints([0, 1]), call.table, 16),
    }


OPERATORS = list(operator_calls(KIT))


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.lengthy
def test_opcheck_passes(name):
    report = torch.library.opcheck(getattr(OPS, name).default, operator_calls(KIT)[name])
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.exhaustive
@pytest.mark.kernels_only
def test_opcheck_passes_on_the_kernels(target, device):
    for name, arguments in operator_calls(Kit(target, device)).items():
        report = torch.library.opcheck(getattr(OPS, name).default, arguments)
        assert set(report.values()) == {"SUCCESS"}


def check_a_compiled_layer(kit, backend):
    call = windowed(kit)
    op, sinks = call.op, call.keywords["sinks"]
    k, v, slots = new_tokens(kit, call)
    halves = kit.ints([[0, 16], [0, 4]]), kit.ints([[16, 99], [4, 99]])
    picks, rows = kit.ints([[0, 17, -1], [3, 8, 99]]), kit.ints([0, 1])

    def layer(q, k_cache, v_cache, out):
        op.append(k, v, k_cache, v_cache, slots, v_scale=2.0)
        batch = q, k_cache, v_cache, call.cu_q_lens, call.kv_lens, call.table
        first = op(*batch, key_range=halves[0], return_lse=True, out=out, sinks=sinks)
        second = op(*batch, key_range=halves[1], return_lse=True, max_q_len=5, sinks=sinks)
        whole, _ = attnc.merge_states(*first, *second, kit.target)
        _, lse = attnc.merge_states(*first, *second, kit.target, out=out)
        found = attnc.to_slots(picks, rows, call.table, 16, kit.target)
        return whole, lse, found, op(*batch, sinks=sinks)

    def run(function):
        written = call.k.clone(), call.v.clone(), call.new_out()
        return *function(call.q, *written), *written

    assert_same_bits(run(compiled(layer, backend)), run(layer))


@pytest.mark.lengthy
def test_a_compiled_layer_gives_the_eager_bits():
    check_a_compiled_layer(KIT, "aot_eager")


@pytest.mark.lengthy
def test_a_compiled_indexer_gives_the_eager_picks():
    indexer, (q, cache, *batch), weight = indexing()
    k, slots = 9 * q[0], KIT.ints([32, 33])

    def layer(cache, out):
        indexer.append(k, None, cache, None, slots)
        indexer(q, cache, *batch, weight=-weight, out=out)
        return indexer(q, cache, *batch, weight=weight)

    def run(function):
        written = cache.clone(), torch.zeros(3, 4, dtype=torch.int32)
        return function(*written), *written

    assert_same_bits(run(compiled(layer)), run(layer))


@pytest.mark.exhaustive
def test_inductor_gives_the_eager_bits(target, device):
    check_a_compiled_layer(Kit(target, device), "inductor")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_e4m3"])
def test_inductor_does_not_copy_a_cache(monkeypatch, kv_dtype):
    call = KIT.call(KIT.op(kv_dtype=kv_dtype, **FIELDS), [5, 1], [20, 9])
    k, v, slots = new_tokens(KIT, call)
    cache, seen = torch.cat([call.k, call.v], -1), []
    for name, place in ("append", 2), ("attention", 1):

        def spy(self, *arguments, run=getattr(ReferenceKernels, name), place=place, **keywords):  # noqa: B008
            seen.append(arguments[place].data_ptr())
            return run(self, *arguments, **keywords)

        monkeypatch.setattr(ReferenceKernels, name, spy)

    def layer(cache):
        k_cache, v_cache = cache.split(16, -1)
        call.op.append(k, v, k_cache, v_cache, slots)
        return call.op(call.q, k_cache, v_cache, call.cu_q_lens, call.kv_lens, call.table)

    compiled(layer, "inductor")(cache)
    assert seen == [cache.data_ptr()] * 2


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_new_batches_bounds_and_plans_share_a_graph(backend):
    op = KIT.op(INPUTS, mask="window(span) or wide", score="s + lift * k", **FIELDS)
    counter = CompileCounterWithBackend(backend)

    def layer(arguments, plan, span, lift):
        return op(*arguments, plan=plan, max_q_len=span, span=span, lift=lift, wide=False)

    graph = compiled(layer, counter, dynamic=True)
    for n in (5, 6, 7):
        call = KIT.call(op, [n] + [1] * n, [17 * n] + [9] * n)
        given = call.arguments, call.plan(), n + 20, torch.tensor(n / 8)
        assert_same_bits(graph(*given), layer(*given))
    assert counter.frame_count == 1


def test_a_copy_of_a_plan_is_a_plan_of_its_own():
    call = windowed()
    plan = call.plan()
    op, twin = copy.deepcopy((call.op, plan))
    assert twin.number != plan.number

    def layer():
        return op(*call.arguments, plan=twin, **call.keywords)

    assert_same_bits(compiled(layer)(), layer())


@pytest.mark.lengthy
def test_planning_breaks_the_graph_and_says_so():
    call = windowed()

    def step():
        return call.op(*call.arguments, plan=call.plan(), **call.keywords)

    with pytest.raises(Exception, match=r"call op\.plan outside it"):
        compiled(step)()
    torch.compiler.reset()
    assert_same_bits(torch.compile(step, backend="eager")(), step())


@pytest.mark.lengthy
def test_a_compiled_call_is_checked_as_an_eager_one_is():
    call = windowed()
    with pytest.raises(attnc.InputError, match=r"`sink`: .*did you mean `sinks`"):
        compiled(lambda: call.op(*call.arguments, sink=call.keywords["sinks"]))()


def test_a_graph_does_without_a_plan_that_is_gone():
    call = windowed()
    keywords = "sinks plan", [call.keywords["sinks"]], [call.plan().number]
    out, _ = OPS.attention(*call.op.identity, *call.arguments, *keywords, False)
    assert_same_bits(out, call.run()[0])


@pytest.mark.lengthy
def test_asking_a_paged_call_for_gradients_is_an_error():
    call = windowed()
    sinks = call.keywords["sinks"].requires_grad_()

    def layer():
        return call.op(*call.arguments, sinks=sinks)

    refusal = r"`sinks`: expected a tensor that needs no gradient \(.* has no backward pass\)"
    with pytest.raises(RuntimeError, match=refusal):
        compiled(layer)()
    with pytest.raises(attnc.InputError, match=refusal):
        OPS.attention(*call.op.identity, *call.arguments, "sinks", [sinks], [], False)
    with torch.no_grad():
        assert_same_bits(compiled(layer)(), layer())


def test_an_eager_call_goes_through_no_dispatcher():
    seen = set()

    class Namespaces(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.namespace)
            return operator(*args, **kwargs or {})

    call = windowed()
    k, v, slots = new_tokens(KIT, call)
    with Namespaces():
        call.op.append(k, v, call.k, call.v, slots)
        attnc.merge_states(*call.run(), *call.run())
    assert seen == {"aten"}


class Layer(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, *arguments):
        return self.op(*arguments[:-1], sinks=arguments[-1])


def test_an_exported_layer_holds_one_operator():
    call = windowed()
    arguments = *call.arguments, call.keywords["sinks"]
    program = torch.export.export(Layer(call.op), arguments)
    assert [node.target for node in program.graph.nodes].count(OPS.attention.default) == 1
    assert_same_bits(program.module()(*arguments), call.run()[0])


def test_a_graph_holds_a_spec_as_one_line():
    """Inductor writes an operator's arguments into comments of its source."""
    op = attnc.compile("def twice(x) = 2 * x\nattention a {\n heads = twice(1)\n head_dim = 8\n}")
    assert op.identity[0].isprintable()
    assert attnc.compile(op.identity[0]).variant.listing == op.variant.listing


def test_a_stored_program_may_hold_a_spec_of_several_lines_with_a_slip():
    spec = "attention a {\n  heads = 1\n  head_dim = 64\n  mask = window(2 ^ 6)\n}\n"
    call = KIT.ramp(KIT.op(), [1], [10])
    out, _ = OPS.attention(spec, "auto", *call.arguments, "check", [], [False], False)
    assert (out == 7.5).all()


@pytest.mark.lengthy
def test_an_exported_layer_runs_in_another_process(tmp_path):
    call = windowed()
    arguments = *call.arguments, call.keywords["sinks"]
    torch.export.save(torch.export.export(Layer(call.op), arguments), tmp_path / "layer.pt2")
    torch.save(arguments, tmp_path / "arguments.pt")
    script = (
        "import torch, attnc.torch_ops; layer = torch.export.load('layer.pt2').module();"
        "torch.save(layer(*torch.load('arguments.pt')), 'out.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same_bits(torch.load(tmp_path / "out.pt"), call.run()[0])


@pytest.mark.lengthy
def test_an_exported_call_may_pass_numbers_of_every_type(tmp_path):
    op = KIT.op("input n: i32; input x: f32; input on: bool", "score = s * x", mask="on and k < n")
    call = KIT.call(op, [3], [20], n=7, x=0.5, on=True, splits=2, k_scale=2.0)

    class Mixed(torch.nn.Module):
        def forward(self, *arguments):
            return op(*arguments, **call.keywords)

    torch.export.save(torch.export.export(Mixed(), tuple(call.arguments)), tmp_path / "a.pt2")
    assert_same_bits(torch.export.load(tmp_path / "a.pt2").module()(*call.arguments), call.run()[0])


@pytest.mark.exhaustive
def test_the_first_call_of_a_process_may_be_a_compiled_one():
    script = """
import torch, attnc
op = attnc.compile("attention a { heads = 1; head_dim = 8; dtype = f32; page = 1 }")
x, ints = torch.ones(1, 1, 1, 8), torch.tensor([0, 1], dtype=torch.int32)
layer = lambda: op(x[0], x, 3 * x, ints, ints[1:], ints[None, :1])
print(torch.compile(layer, fullgraph=True, backend="eager")().mean().item())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0\n"


@pytest.mark.lengthy
def test_the_manual_s_recipe(monkeypatch):
    # Inductor takes seconds to start, and the tests above run it.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    call = windowed()
    k, v, slots = new_tokens(KIT, call)
    names = "q", "k_cache", "v_cache", "cu_q_lens", "kv_lens", "block_table"
    given = dict(zip(names, call.arguments, strict=True)) | call.keywords
    before = call.run()[0]
    made = recipes.run("calling.md", "torch.compile", op=call.op, k=k, v=v, slots=slots, **given)
    assert_same_bits(made["out"], call.run()[0])
    assert not torch.equal(made["out"], before)
