"""The differential fuzzer on fixed seeds. `python tests/fuzz.py` runs it for longer."""

import re
import shlex
import zlib
from contextlib import suppress

import pytest
import torch

import attnc
import fuzz
from attnc import dsl, targets
from attnc.codegen.mask.runs import Runs
from attnc.codegen.program import lower
from attnc.dsl import names, reference
from attnc.targets.triton import TritonTarget
from attnc.verify import verify
from attnc.verify.analysis import is_searched
from attnc.verify.batch import Batch
from attnc.verify.case import parse_case
from attnc.verify.tolerance import LSE_SLACK
from support.fuzzer import trials
from support.fuzzer.calls import WildBatch, draw_case
from support.fuzzer.specs import draw_spec

CPU = torch.device("cpu")
SPECS = [*range(2), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(2, 25))]


@pytest.mark.emulated
@pytest.mark.kernels_only
@pytest.mark.parametrize("number", SPECS)
@pytest.mark.slow("pallas", but={"number": [0]})
def test_a_random_spec_agrees_with_the_reference(request, target, device, number):
    name = request.node.callspec.params["target"]
    # Each target has specs of its own.
    trial = trials.Trial(name, target, device, zlib.crc32(name.encode()) % 1000 * 100 + number)
    for case in trial.cases(2, gradients=number > 1):  # the backward pass is one more build
        fault = trial.fault(case)
        assert fault is None, str(fault)


WIDER_CACHE = """attention found {
  heads = 1; head_dim = 96; value_dim = 16; page = 32; dtype = bf16; kv_dtype = f16
  input x: f32; input flag: bool[_]
  mask = causal and (floor(k / 16) <= t if flag[k] else (q - k) * 0.25 - 3 != q)
}"""

FEW_KEYS = """attention found {
  heads = 2; head_dim = 16; page = 100; layout = interleaved; dtype = bf16; kv_dtype = f16
  input n: i32; input flag: bool[_]; input start: i32[_]; input sinks: f32[heads]
  let span = start[t] <= k < start[t] + 13 if k != t // 16 else window(88)
  mask = (span or k <= n % 64) and ((start[t] <= k < q) ^ (k <= 0))
  sink = sinks[h] if flag[t] else -inf
}"""


@pytest.mark.exhaustive
@pytest.mark.kernels_only
@pytest.mark.parametrize(
    ("text", "batch", "case", "seed"),
    [
        (WIDER_CACHE, Batch, "0:64,159:144,0:0/scales=scalar/padding=5", 163),
        (FEW_KEYS, WildBatch, "4:3,92:92/layout=unaligned/scales=scalar", 6058),
    ],
    ids=["one_head", "few_keys"],
)
def test_a_wider_cache_costs_at_most_its_rounding_to_dtype(target, device, text, batch, case, seed):
    text = text.replace("= f16\n", "= f32\n") if target == "pallas" else text
    op = attnc.compile(text, target=target)
    call = batch(op.variant, parse_case(case), seed, device).clean
    q, k, *rest = call.positional
    _, lse = op(q, k, *rest, **call.keywords, **call.inputs, return_lse=True)
    errors = []
    for keys in k, k.to(q.dtype).to(k.dtype):
        _, exact = reference.attention(
            op.variant, q, keys, *rest, **call.keywords, inputs=call.inputs
        )
        errors.append(torch.where(lse == exact, 0, lse - exact).abs().max())
    assert min(errors) < LSE_SLACK


RECORDS = """attention found {
  heads = 4; kv_heads = 1; head_dim = 576; value_dim = 512; latent = true; page = 64
  dtype = f16; kv_dtype = fp8_ds_mla
}"""
MANY = "21:2025,22:854,2:1954,1:1333,1:584,21:858,1:1634,1:2325,2:1935,1:2248,7:1033,17:2007,23:917"
MANY += (
    ",2:2359,1:0,2:2259,1:2243,1:131,2:406,17:17,5:2140,3:65,1:2022,5:170,2:574,1:330,5:380,2:1780"
)


@pytest.mark.emulated
@pytest.mark.cuda_only
@pytest.mark.parametrize(
    ("text", "case", "seed"),
    [
        (WIDER_CACHE, "0:64,159:144,0:0/scales=scalar/padding=5", 163),
        pytest.param(RECORDS, f"{MANY}/scales=heads/unpaged", 0, marks=pytest.mark.exhaustive),
    ],
    ids=["f16", "records"],
)
def test_keys_that_are_rounded_before_their_scale_pass(target, device, text, case, seed):
    """Rounded after it, plain PyTorch's keys would err unlike these, and at times far less."""
    report = verify(dsl.parse(text), target=target, device=device, case=case, seed=seed)
    assert report.passed, report


def test_drawn_specs_are_right_and_use_every_field():
    texts = [draw_spec(seed) for seed in range(100)]
    for text in texts:
        dsl.parse(text).variant()
    used = set(re.findall(r"\w+", "".join(texts)))
    assert used >= {*names.FIELDS, *names.INDEXER_FIELDS, "indexer"}
    assert used >= names.WORDS - {"split"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["triton", "pallas", "sycl"])
@pytest.mark.parametrize("first", range(0, 200, 25))
def test_drawn_specs_have_source_or_a_reason(name, first):
    """It reaches far more specs than can be run. tests/cuda has the same, with NVRTC."""
    target, written = targets.get(name), []
    for seed in range(first, first + 25):
        variant = dsl.parse(draw_spec(seed, trials.LACKS.get(name))).variant()
        with suppress(attnc.TargetError):
            written.append(target.sources(variant))
            if not variant.is_indexer:
                written.append(target.backward_sources(variant.for_dense()))
    assert len(written) > 25


@pytest.mark.lengthy
def test_drawn_specs_and_calls_reach_every_stage_of_the_analysis():
    reached = set()
    for seed in range(150):
        variant = dsl.parse(draw_spec(seed)).variant()
        if not is_searched(variant):
            continue
        lowered, cases = lower(variant), [draw_case(variant, seed, n, size=1) for n in range(6)]
        runs, requests = lowered.runs or Runs(), [each for case in cases for each in case.requests]
        has = {
            "far keys": lowered.search and any(n and keys > 2048 for n, keys in requests),
            "sorted tables": lowered.summaries and any(x.tables == "sorted" for x in cases),
            "boxes": runs.stride == 1 < runs.height and max(requests).q_len > 2 * runs.period,
            "strides": runs.stride > 1 and max(requests).q_len > 2 * runs.period,
            "many intervals": lowered.analysis.keys.coarse and lowered.runs,
        }
        if (reached := reached | {name for name in has if has[name]}) == has.keys():
            break
    assert reached == has.keys()


def test_most_drawn_calls_leave_a_row_some_keys():
    """A call whose rows see nothing would pass whatever a kernel did with keys."""
    variants = (dsl.parse(draw_spec(seed)).variant() for seed in range(24))
    seen = []
    for seed, variant in enumerate(v for v in variants if not v.is_indexer):
        call = WildBatch(variant, draw_case(variant, seed, 0, size=1), seed, CPU).clean
        out, _ = reference.attention(variant, *call.positional, **call.keywords, inputs=call.inputs)
        seen.append(bool(out.any()))
    assert sum(seen) > 0.6 * len(seen)


class Unmasked(TritonTarget):
    def sources(self, variant):
        ((name, text),) = super().sources(variant).items()
        text, count = re.subn(r"s = tl\.where\(_visible\(.*", "pass", text)
        assert count, "the source has changed: plant this fault another way"
        return {name: text}


def test_a_planted_fault_is_found_and_its_command_repeats_it(monkeypatch, capsys):
    def run(target, words):
        monkeypatch.setattr(fuzz, "all_targets", lambda: {"triton": target})
        return fuzz.main(words), capsys.readouterr().out

    monkeypatch.setattr(trials, "draw_spec", lambda *_: "attention a { heads = 8; head_dim = 8 }\n")
    status, printed = run(Unmasked(), ["--seed", "3", "--specs", "1"])
    what, command = re.search(r"^((?:out|lse)\[.*)\nrepeat it with: (.*)", printed, re.M).groups()
    assert status == 1 and command.startswith("python tests/fuzz.py ")
    status, printed = run(Unmasked(), shlex.split(command)[2:])
    assert status == 1 and what in printed
    assert run(targets.get("triton"), shlex.split(command)[2:])[0] == 0
