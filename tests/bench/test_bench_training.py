"""The part `training` on the CPU: small layers, mock rivals and a scripted stopwatch."""

import json
import pickle
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, flex_attention
from typer.testing import CliRunner

import attnc
from attnc.bench import page, rivals, session, timing
from attnc.bench.results import Ceilings
from attnc.bench.suite import spread
from attnc.bench.training import cases, run
from attnc.bench.training import rivals as trainers
from attnc.bench.training.judge import TrainingJudge
from attnc.bench.training.problem import layer_of
from attnc.bench.warm import builds_of, run_once
from attnc.call import dispatch
from attnc.call.visibility import shown
from attnc.cli import app
from attnc.dsl import parse

CPU = torch.device("cpu")
CEILINGS = Ceilings(launch_us=5, flops_per_us=1e6, bytes_per_us=1e4)
BUNDLED = {case.name.split("/")[0]: case for case in cases.bundled()}


def plain(q, k, v, scale, seen, score=None):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = q.float() @ k.mT * scale
    s = (score(s, *indices(q)) if score else s).masked_fill(~seen, -torch.inf)
    return (s.softmax(-1) @ v).to(q.dtype), s.logsumexp(-1)


def indices(q):
    return torch.meshgrid(*map(torch.arange, (*q.shape[:3], q.shape[2])), indexing="ij")


def flash_attn_func(q, k, v, softmax_scale, causal, window_size, softcap):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    _, _, row, key = indices(q)
    seen = ((key <= row) | (not causal)) & ((row - key <= window_size[0]) | (window_size[0] < 0))
    score = (lambda s, *_: softcap * torch.tanh(s / softcap)) if softcap else None
    return plain(q, k, v, softmax_scale, seen, score)[0].transpose(1, 2)


def flex(q, k, v, score_mod, block_mask, scale, enable_gqa, return_lse=False):
    """torch's has no backward pass on a CPU. This one also heeds the lists of blocks."""
    seen = torch.tensor(True)
    if block_mask is not None:
        r, h, row, key = indices(q)
        visited = block_mask.to_dense().expand(*q.shape[:2], -1, -1)[r, h, row // 128, key // 128]
        seen = visited.bool() & block_mask.mask_mod(r, h, row, key)
    out, lse = plain(q, k, v, scale, seen, score_mod)
    return (out, lse) if return_lse else out


@pytest.fixture
def mocked(monkeypatch):
    modules = {
        "torch.nn.attention": SimpleNamespace(sdpa_kernel=nullcontext, SDPBackend=SDPBackend),
        "flash_attn_interface": SimpleNamespace(flash_attn_func=flash_attn_func),
        "torch.nn.attention.flex_attention": SimpleNamespace(
            **vars(flex_attention) | {"flex_attention": flex}
        ),
    }
    monkeypatch.setattr(rivals, "import_module", modules.__getitem__)
    monkeypatch.setattr(trainers, "compiled", lambda function: function)
    monkeypatch.setattr("attnc.bench.inductor.MASKED_ROWS", 128)


def stopwatch(*times):
    readings = cycle(times)
    return lambda step: next(readings)


def small(case, length=140, target="reference"):
    case = replace(case, batch=spread([(2, length, length, length)]))
    if case.mods.documents:
        case = replace(case, mods=replace(case.mods, documents=(30, 1, 200)))
    # The slopes are those of the first two of 32 heads.
    spec = case.spec.replace("/ heads", "/ 32")
    return case, attnc.compile(spec, target=target, heads=2, kv_heads=1, head_dim=16)


def test_each_rival_is_asked_for_the_layers_that_it_can_express():
    def asked(name):
        chosen = rivals.find_rivals([name])
        return [name for name, case in BUNDLED.items() if rivals.contenders(case, chosen)]

    assert len(BUNDLED) == 16 and asked("flex") == list(BUNDLED) and not asked("fa3")
    assert asked("cudnn") == list(BUNDLED)[:6]
    assert asked("fa3_training") == [*asked("cudnn"), "window_4k", "softcap"]
    builds = builds_of(list(BUNDLED.values()), rivals.find_rivals())
    assert [str(build).split()[0] for build in builds] == ["flex"] * 16 + ["ours"] * 16
    assert len(pickle.loads(pickle.dumps(builds))) == 32


@pytest.mark.parametrize("name", [name for name, case in BUNDLED.items() if case.mods.mask])
def test_flex_s_mask_is_the_spec_s_at_full_length(name):
    case = BUNDLED[name]
    variant, length = parse(case.spec).variant(), case.batch.q_lens[0]
    inputs = {}
    if case.mods.documents:
        inputs["doc"] = torch.repeat_interleave(torch.tensor(case.mods.documents))[None, :length]
        assert inputs["doc"].shape == (1, length)
    q, k = torch.linspace(0, length - 1, 30).long(), torch.arange(length)
    theirs = case.mods.mask(inputs, 0, q[:, None], k) & ((k <= q[:, None]) | (not case.mods.causal))
    assert theirs.equal(shown(variant, 0, range(length), length, q, k, inputs)[:, 0])
    if size := {"image_2d": 17 * 17, "video_3d": 5 * 17 * 17}.get(name):
        assert set(theirs.sum(1).tolist()) == {size}


LAYERS = {
    **{name: BUNDLED[name] for name in ("causal_8k", "mla_192", "full_16k", "gpt_oss_local")},
    **{name: BUNDLED[name] for name in ("softcap", "documents", "alibi", "learned_bias")},
    "diffusion": cases.block_diffusion("a", 2, (2, 1, 16), tokens=70, block=5),
    "grid": cases.grid("a", 2, (2, 1, 16), (4, 1), (5, 1), (7, 2)),
}


@pytest.mark.lengthy
@pytest.mark.filterwarnings("ignore::attnc.SpecWarning")
@pytest.mark.parametrize("name", LAYERS)
def test_every_rival_is_given_the_same_layer(mocked, name):
    case, op = small(LAYERS[name])
    results = run.run_training(case, op, rivals.find_rivals(), CEILINGS, CPU, stopwatch(10))
    assert all(result.passed for result in results), results
    for result in results[:2]:
        assert {measurement.status for measurement in result.rivals.values()} == {"ok"}, result


@pytest.mark.lengthy
def test_flex_s_call_can_be_traced_whole(mocked, monkeypatch):
    """With torch's own function, and so forward only."""
    monkeypatch.setattr(
        trainers, "compiled", partial(torch.compile, backend="eager", fullgraph=True)
    )
    for name in "gpt_oss_local", "grid", "learned_bias", "documents":
        case, op = small(LAYERS[name])
        layer = layer_of(case, op.variant, CPU)
        for tensor in layer.q, layer.k, layer.v, *layer.learned.values():
            tensor.requires_grad_(False)
        out = layer.forward(trainers.FLEX.prepare(flex_attention, layer, case.mods))
        assert TrainingJudge(layer).error((out, None)) < 0.01


@pytest.mark.kernels_only
@pytest.mark.slow("triton", "pallas", "sycl")
def test_generated_kernels_pass_the_checks(target, device):
    if not dispatch.has_backward(dispatch.named(target)):
        pytest.skip("this target has no backward pass on torch tensors")
    case, op = small(BUNDLED["gpt_oss_local"], 300, target)
    results = run.run_training(case, op, (), CEILINGS, device, stopwatch(10))
    assert all(result.passed for result in results), results


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks"])
def test_each_wrong_gradient_is_caught(name):
    case, op = small(BUNDLED["gpt_oss_local"], 40)
    layer = layer_of(case, op.variant, CPU)
    judge, attend = TrainingJudge(layer), partial(op.dense, **layer.inputs)
    assert judge.fault_of_ours(attend, layer.both(attend)) is None
    layer.learned.get(name, getattr(layer, name, None)).register_hook(lambda d: d * 1.5)
    assert judge.fault_of_ours(attend, layer.both(attend)).startswith(f"d_{name}[")
    assert bool(judge.fault_of_rival(attend, layer.both(attend))) == (name == "q")


def test_compiling_ahead_runs_both_modes_and_puts_torch_s_back(mocked, monkeypatch):
    modes, (case, _) = [], small(cases.grid("a", 1, (2, 1, 16), (4, 1), (5, 1)), 20)
    right = run.Layer.both

    def both(*arguments):
        modes.append(torch.are_deterministic_algorithms_enabled())
        return right(*arguments)

    monkeypatch.setattr(run.Layer, "both", both)
    for build in builds_of([case], rivals.find_rivals()):
        run_once(build, "reference", CPU)
    assert modes == [False, False, True] and not torch.are_deterministic_algorithms_enabled()


@pytest.fixture
def bench(monkeypatch, mocked):
    timer = stopwatch(10, 30, 36, 12, 45, 14, 90, 20, 60)
    monkeypatch.setattr(timing, "require_gpu", lambda: CPU)
    monkeypatch.setattr(session, "measure_ceilings", lambda device: CEILINGS)
    monkeypatch.setattr(session, "run_training", partial(run.run_training, timer=timer))
    monkeypatch.setattr(cases, "SHAPES", {"short": (2, 24)})
    options = ["--part", "training", "--target", "reference", "--jobs", "1", "--set", "heads=8"]
    return lambda *arguments: CliRunner().invoke(app, ["bench", *options, *arguments])


def test_a_spec_s_three_lines_and_their_means(bench, tmp_path):
    done = bench("llama3", "--save", str(tmp_path / "run.jsonl"))
    assert done.exit_code == 0, done.output
    rows = {words[0]: words[2:-1] for line in done.stdout.splitlines() if (words := line.split())}
    assert rows["case"] == ["ours", "+planning", "cudnn", "fa3_training", "flex", "speed-up"]
    assert rows["llama3_short/forward"] == ["10.0", "10.0", "*12.0", "14.0", "20.0", "1.20x"]
    assert rows["llama3_short/both"] == ["30.0", "30.0", "*45.0", "90.0", "60.0", "1.50x"]
    assert "1.50x cudnn on 1, 3.00x fa3_training on 1, 2.00x flex on 1" in done.stdout
    assert "llama3_short/deterministic: 1.20x the time of llama3_short/both" in done.stdout
    saved = page.read_run(tmp_path / "run.jsonl")
    forward, both, _ = saved.results
    assert forward.flops == 2 * (2 * 24 * 25 // 2) * 8 * 256 and both.flops == 3.5 * forward.flops
    assert "- Training, forward and backward: **1.50" in page.markdown(saved)


def test_a_spec_gets_the_rivals_that_can_express_it(bench):
    specs = "llama4_chunk", "streaming", "bloom", "deepseek_v3_mla"
    done = bench(*specs, "--json")
    assert done.exit_code == 0, done.output
    _, *found, _ = map(json.loads, done.stdout.splitlines())
    assert [case["rival"] for case in found[1::3]] == ["flex", "flex", None, None]
