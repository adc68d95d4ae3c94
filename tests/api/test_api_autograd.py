"""Gradients within torch's machinery: checkpoints, graphs, autocast, and what is refused."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import attnc
from attnc import InputError, TargetError, dsl, targets
from attnc.call import dispatch
from attnc.call.torch.backward import Backward
from attnc.dsl.errors import KernelError
from attnc.targets.reference import ReferenceTarget
from attnc.targets.reference.kernels import ReferenceKernels
from attnc.verify import build, verify
from support import recipes
from support.calls import SINK, Kit, assert_same_bits
from support.fuzzer.trials import Trial
from support.gradients import gradients, with_keywords

KIT = Kit("reference", torch.device("cpu"))
SPEC = SINK, "input cap: f32; input lift: f32; input skip: i32[requests]"
SPEC += "mask = causal and k >= skip[r]", "score = cap * tanh(s / cap) + lift * k"
FIELDS = {"heads": 2, "kv_heads": 1, "head_dim": 8}


class Layer(torch.nn.Module):
    def __init__(self, is_dense):
        super().__init__()
        self.op, self.is_dense = KIT.op(*SPEC, **FIELDS), is_dense
        self.sinks = torch.nn.Parameter(KIT.normal(2, dtype=torch.bfloat16))
        self.cap = torch.nn.Parameter(torch.tensor(2.0))
        self.skip, self.offsets = KIT.ints([1, 0]), KIT.ints([0, 5, 10])

    def forward(self, x):
        q, k, v = x.split([2, 1, 1], 2)
        inputs = {"sinks": self.sinks, "cap": self.cap, "lift": 0.25, "skip": self.skip}
        if self.is_dense:
            return self.op.dense(*(x.transpose(1, 2) for x in (q, k, v)), **inputs).transpose(1, 2)
        batch = *(x.flatten(0, 1) for x in (q, k, v)), self.offsets, self.offsets.diff()
        return self.op(*batch, kv_starts=self.offsets[:-1], **inputs).view(q.shape)


def activations():
    return KIT.normal(2, 5, 4, 8, dtype=torch.bfloat16)


def trained(layer, run=None):
    x = activations().requires_grad_()
    layer.zero_grad()
    (layer if run is None else run)(x).sum().backward()
    return x.grad, layer.sinks.grad, layer.cap.grad


def under_autocast(layer):
    def run(x):
        with torch.autocast("cpu", torch.float16):
            return layer(x)

    return run


def exported_for_serving(layer):
    with torch.no_grad():
        return torch.export.export(layer, (activations(),)).module()


WRAPPERS = {
    "reentrant": lambda layer: partial(checkpoint, layer, use_reentrant=True),
    "not_reentrant": lambda layer: partial(checkpoint, layer, use_reentrant=False),
    "autocast": under_autocast,
    "exported": exported_for_serving,
    "compiled": partial(torch.compile, fullgraph=True, backend="aot_eager"),
    "dynamic": partial(torch.compile, fullgraph=True, backend="aot_eager", dynamic=True),
    "inductor": partial(torch.compile, fullgraph=True),
}
MARKS = dict.fromkeys(("exported", "compiled"), pytest.mark.lengthy)
MARKS |= dict.fromkeys(("dynamic", "inductor"), pytest.mark.exhaustive)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in WRAPPERS])
def test_gradients_are_the_same_under(name, is_dense):
    torch.compiler.reset()
    layer = Layer(is_dense)
    expected = trained(layer)
    assert all(x.any() for x in expected)
    assert_same_bits(trained(layer, WRAPPERS[name](layer)), expected)
    assert_same_bits(trained(Layer(not is_dense)), expected)


@pytest.mark.parametrize("changed", ["x", "out", "sinks", "cap", "skip", "offsets"])
def test_a_change_in_place_before_the_backward_pass_is_caught(changed):
    layer, x = Layer(False), activations().requires_grad_()
    out = layer(x)
    with torch.no_grad():
        ({"x": x, "out": out}[changed] if changed in "x out" else getattr(layer, changed)).zero_()
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        out.sum().backward()


def unpaged(target="reference", **fields):
    kit = Kit(target, KIT.device)
    return kit.call(kit.op(head_dim=8, **fields), [3], [5], paged=False)


def test_what_has_no_gradient_is_refused():
    call, paged = unpaged(), KIT.call(KIT.op(head_dim=8), [3], [5])
    scale = torch.ones(1, requires_grad=True)
    fused = call.but(
        op=KIT.op(head_dim=8, layout="concat"), k=call.k.new_zeros(9, 1, 2, 128), v=None
    )
    refused = {
        "`q`: .*paged cache has no backward pass.*kv_starts": paged,
        "`k_cache`: .*`kv_dtype = fp8_e4m3`.*op.dense": unpaged(kv_dtype="fp8_e4m3"),
        "`k_cache`: .*`layout = concat`": fused,
        "`out`: expected None, as `q` needs a gradient": with_keywords(call, out=call.new_out()),
        "`k_scale`: .*needs no gradient": with_keywords(call, k_scale=scale),
        "`v_scale`: .*needs no gradient": with_keywords(call, v_scale=scale),
    }
    for message, each in refused.items():
        q = each.q.detach().requires_grad_()
        with pytest.raises(InputError, match=message):
            each.op(q, *each.arguments[1:], **each.keywords)
        with torch.no_grad():
            each.op(q, *each.arguments[1:], **each.keywords)


def test_a_second_derivative_is_refused():
    x = activations().requires_grad_()
    (d_x,) = torch.autograd.grad(Layer(True)(x).sum(), x, create_graph=True)
    with pytest.raises(InputError, match="no second derivative"):
        d_x.sum().backward()


class ForwardOnly:
    name = "forward_only"
    kernels = ReferenceTarget().kernels


def test_a_target_with_no_backward_pass_says_so_at_the_forward_call(monkeypatch):
    call = unpaged(ForwardOnly())
    with pytest.raises(TargetError, match=r"forward_only target has no backward pass.*reference"):
        call.op(call.q.requires_grad_(), *call.arguments[1:], **call.keywords)
    monkeypatch.setattr(dispatch, "fastest", lambda *_: ForwardOnly())
    assert dispatch.with_backward(None, KIT.device, call.op.variant) == [targets.get("reference")]


@pytest.mark.parametrize(("mode", "invariant"), [(False, False), (True, False), (False, True)])
def test_kernels_are_told_when_the_order_must_be_fixed(monkeypatch, mode, invariant):
    told, backward = [], ReferenceKernels.backward

    def spy(*arguments, **keywords):
        told.append(arguments[-1])
        return backward(*arguments, **keywords)

    monkeypatch.setattr(ReferenceKernels, "backward", spy)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: mode)
    gradients(unpaged(batch_invariant=str(invariant).lower()))
    assert told == [mode or invariant]


def test_merged_parts_have_the_gradients_of_the_whole():
    """The first rows see nothing of the second part, and one request has no keys."""
    op = KIT.op(SINK, dtype="f32", **FIELDS)
    call = KIT.call(op, [9, 2], [12, 0], paged=False, padding=1, sinks=KIT.floats([1, -math.inf]))

    def in_parts(*arguments, **keywords):
        ranges = (KIT.ints([span] * 2) for span in ([0, 7], [7, 99]))
        a, b = (op(*arguments, **keywords, key_range=each) for each in ranges)
        return attnc.merge_states(*a, *b)

    in_parts.variant = op.variant
    torch.testing.assert_close(gradients(call.but(op=in_parts)), gradients(call))


def test_a_merge_that_needs_a_gradient_is_not_written_in_place():
    out, lse = torch.zeros(1, 1, 8, requires_grad=True), torch.zeros(1, 1)
    with pytest.raises(InputError, match="`lse_out`: expected None, as `out_a` needs a gradient"):
        attnc.merge_states(out, lse, out, lse, lse_out=lse)


@pytest.mark.lengthy
@pytest.mark.parametrize("fields", ["", "kv_dtype = fp8_e4m3"])
def test_verify_finds_a_wrong_gradient(monkeypatch, fields):
    backward = ReferenceKernels.backward

    def wrong(*arguments, **keywords):
        *found, inputs = backward(*arguments, **keywords)
        return *found, {"sinks": -inputs["sinks"]}

    program = dsl.parse(f"attention a {{ heads = 2; head_dim = 8; {SINK}; {fields} }}")
    monkeypatch.setattr(ReferenceKernels, "backward", wrong)
    failure = verify(program, target="reference", device="cpu").failure
    assert failure.message.startswith("d_sinks") and failure.case.endswith("/gradients")
    monkeypatch.undo()
    assert verify(program, target="reference", device="cpu", case=failure.case).passed


class Unable(ReferenceTarget):
    """Its backward pass raises, when it is run and when it is built."""

    def __init__(self, error):
        self.error = error

    def build(self, variant, architecture):
        return ()

    def backward_kernels(self, variant, on):
        raise self.error(variant.name)

    build_backward = backward_kernels


@pytest.mark.parametrize(("fields", "name"), [("", "a"), ("kv_dtype = fp8_e4m3", "a_dense")])
@pytest.mark.parametrize(
    "check",
    [partial(build, architecture="any"), partial(verify, device="cpu")],
    ids=["arch", "run"],
)
def test_verify_notes_a_backward_limit_but_not_a_failed_build(monkeypatch, check, fields, name):
    monkeypatch.setattr("attnc.verify.suite.make_cases", lambda *_: [])
    monkeypatch.setattr("attnc.verify.suite.limits", lambda *_: [])
    monkeypatch.setattr("attnc.verify.run.large_cases", lambda *_: [])
    program = dsl.parse(f"attention a {{ heads = 1; head_dim = 16; {fields} }}")
    report = check(program, target=Unable(TargetError))
    assert report.passed and report.notes[-1].endswith(f"was left out: {name}")
    with pytest.raises(KernelError):
        check(program, target=Unable(KernelError))


def test_auto_steps_past_a_backward_limit_but_not_a_failed_build(monkeypatch):
    def kernels(error):
        monkeypatch.setattr(
            dispatch, "with_backward", lambda *_: [Unable(error), ReferenceTarget()]
        )
        return Backward(unpaged().op.variant, None).kernels(KIT.device)

    assert isinstance(kernels(TargetError), ReferenceKernels)
    with pytest.raises(KernelError):
        kernels(KernelError)


@pytest.mark.parametrize("seed", range(4))
def test_the_fuzzer_checks_gradients(seed):
    trial = Trial("reference", "reference", KIT.device, seed)
    cases = [case for case in trial.cases(1)[:-1] if case.gradients]
    assert len(cases) == (not trial.op.variant.is_indexer)
    assert [str(fault) for fault in map(trial.fault, cases) if fault] == []


def test_the_manual_s_recipe():
    made = recipes.run("training.md")
    assert made["q"].grad.any() and made["sinks"].grad.all()


def dual(x):
    return forward_ad.make_dual(x, torch.ones_like(x))


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_a_tangent_is_refused_though_a_like_call_has_passed(is_dense, trains):
    layer, x = Layer(is_dense).requires_grad_(trains), activations().requires_grad_(trains)
    expected = layer(x)
    with forward_ad.dual_level():
        assert_same_bits(layer(x), expected)
        with pytest.raises(InputError, match=r"`q`: expected a tensor with no tangent"):
            layer(dual(x))
        for name, value in layer.named_parameters():
            with pytest.raises(InputError, match=rf"`{name}`: expected a tensor with no tangent"):
                torch.func.functional_call(layer, {name: dual(value)}, x)


def test_a_tangent_or_a_batch_is_refused_in_the_backward_pass():
    x = activations().requires_grad_()
    out = Layer(is_dense=True)(x)
    with pytest.raises(InputError, match=r"`d_out`: expected one gradient, got a batch"):
        torch.autograd.grad(out, x, torch.ones_like(out)[None], is_grads_batched=True)
    with forward_ad.dual_level(), pytest.raises(InputError, match=r"`d_out`: .* no tangent"):
        out.backward(dual(torch.ones_like(out)))


def test_a_tangent_is_refused_by_a_merge():
    out, lse = KIT.normal(3, 2, 8), KIT.normal(2, 3)
    with forward_ad.dual_level(), pytest.raises(InputError, match=r"`lse_b`: .* no tangent"):
        attnc.merge_states(out, lse, out, dual(lse), target="reference")


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("name", ["grad", "jvp", "vmap", "grad of something else"])
def test_the_transforms_of_torch_func_are_refused(is_dense, name):
    layer, x = Layer(is_dense).requires_grad_(False), activations()
    layer(x)
    run = {
        "grad": lambda: torch.func.grad(lambda x: layer(x).sum())(x),
        "jvp": lambda: torch.func.jvp(layer, (x,), (x,)),
        "vmap": lambda: torch.vmap(layer)(x[None]),
        "grad of something else": lambda: torch.func.grad(lambda w: (layer(x) * w).sum())(x),
    }[name]
    with pytest.raises(InputError, match=r"under torch\.func .* use torch\.autograd\.grad"):
        run()


def test_an_eager_step_skips_the_operators_unless_a_mode_watches_them():
    """Their dispatch takes longer than a short layer's kernels."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(str(function))
            return function(*args, **kwargs or {})

    op, seen = attnc.compile("attention a { heads = 1; head_dim = 16 }"), set()
    x = torch.randn(1, 1, 5, 16, dtype=torch.bfloat16, requires_grad=True)

    def step():
        return torch.autograd.grad(op.dense(x, x, x).sum(), x)[0]

    with torch.profiler.profile() as profile:
        quick = step()
    assert not [event.name for event in profile.events() if event.name.startswith("attnc::")]
    with Watcher():
        assert torch.equal(step(), quick)
    assert {"attnc.differentiable.default", "attnc.backward.default"} <= seen
