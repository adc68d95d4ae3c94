"""The backward pass at a trainer's sizes: its bits, its memory and its first call."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import attnc
from attnc.bench.suite import spread
from attnc.bench.training.cases import bundled
from attnc.bench.training.judge import TrainingJudge
from attnc.bench.training.problem import layer_of
from support.calls import bits
from support.gradients import flat
from support.machine import CACHES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.kernels_only,
    pytest.mark.usefixtures("has_backward", "any_order"),
]

CASES = {case.name.split("/")[0]: case for case in bundled()}
# Each adds to a gradient in another way, or walks in another way.
KINDS = "causal_8k", "causal_d256", "gpt_oss_local", "documents", "learned_bias"


def op_of(name, target):
    return attnc.compile(CASES[name].spec, target=target, heads=8, kv_heads=2)


def layer_at(name, op, device, batch, length):
    case = replace(CASES[name], batch=spread([(batch, length, length, length)]))
    layer = layer_of(replace(case, mods=replace(case.mods, documents=())), op.variant, device)
    if "doc" in layer.inputs:
        layer.inputs["doc"] = (torch.arange(length, device=device) // 1500).int().repeat(batch, 1)
    return layer, partial(op.dense, **layer.inputs)


@pytest.mark.parametrize("name", KINDS)
def test_deterministic_mode_gives_the_same_bits_1000_times(target, device, name):
    layer, attend = layer_at(name, op_of(name, target), device, 2, 3000)
    judge, differing = TrainingJudge(layer), 0
    torch.use_deterministic_algorithms(True, warn_only=True)
    out, first = layer.both(attend)
    assert judge.fault_of_ours(attend, (out, first)) is None
    for _ in range(1000):
        pairs = zip(flat(layer.both(attend)[1]), flat(first), strict=True)
        differing += torch.stack([(bits(a) != bits(b)).any() for a, b in pairs]).any().int()
    assert int(differing) == 0


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_memory_beyond_the_gradients_is_linear_in_the_length(target, device, name, deterministic):
    op, extra = op_of(name, target), {}
    for length in 8192, 131072:
        layer, attend = layer_at(name, op, device, 1, length)
        torch.use_deterministic_algorithms(deterministic, warn_only=True)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        out, found = layer.both(attend)
        results = sum(x.nbytes for x in (out, *flat(found)))
        extra[length] = torch.cuda.max_memory_allocated() - before - results
        print(
            f"\n{name}, {length} tokens: {extra[length] / 2**20:.1f} MiB beyond "
            f"{results / 2**20:.0f} MiB of `out` and gradients"
        )
        torch.use_deterministic_algorithms(False)
        assert TrainingJudge(layer).fault_of_ours(attend, (out, found)) is None
        del layer, attend, out, found
    # The allocator may hand out a block that is up to 1 MiB larger than was asked for.
    assert extra[131072] <= 16 * extra[8192] + 8 * 2**20


FIRST_CALL = """
import sys, time, torch
import attnc
from attnc.bench.training.cases import bundled
from attnc.bench.training.problem import layer_of

name, target, device = sys.argv[1], sys.argv[2], torch.device(sys.argv[3])
(case,) = (case for case in bundled() if case.name == f"{name}/both")
layer = layer_of(case, attnc.compile(case.spec, target="reference").variant, device)
start = time.perf_counter()
op = attnc.compile(case.spec, target=target)
_, found = layer.both(lambda *tensors: op.dense(*tensors, **layer.inputs))
is_finite = bool(found.q.isfinite().all())
print(time.perf_counter() - start)
assert is_finite
"""


@pytest.mark.timing
@pytest.mark.parametrize("name", KINDS)
def test_a_cold_first_step_takes_at_most_fifteen_seconds(target, device, name, tmp_path):
    if not isinstance(target, str):
        pytest.skip("another process cannot name this target")
    done = subprocess.run(
        [sys.executable, "-c", FIRST_CALL, name, target, str(device)],
        env=os.environ | {variable: str(tmp_path / variable) for variable in CACHES},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    print(f"\n{name}: {float(done.stdout):.1f} s")
    assert float(done.stdout) <= 15
