"""Finding the toolchain, loading the runtime beside torch, and reaching a device's queue."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import attnc
from attnc import dsl, targets
from attnc.call import dispatch
from attnc.dsl.errors import TargetError
from attnc.targets.sycl import kernels, runtime, toolchain
from support.calls import Kit, assert_rows, assert_same_bits

CPU = torch.device("cpu")
SYCL = targets.get("sycl")

ONE_CALL = """
import os, torch, attnc
op = attnc.compile("attention case {\\nhead_dim = 64\\nheads = 1\\n}\\n", target="sycl")
ints = lambda *values: torch.tensor(values, dtype=torch.int32)
cache = torch.full((1, 16, 1, 64), 3, dtype=torch.bfloat16)
call = cache[0, :1], cache, cache, ints(0, 1), ints(9), ints(0)[None]
print(op(*call).unique().item(), flush=True)
if os.fork() == 0:
    try:
        op(*call)
    except attnc.TargetError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.parametrize("first", ["torch", "sycl"])
def test_either_library_may_be_loaded_first_and_a_fork_is_refused(icpx, first):
    library = icpx.prefix / "lib" / "libsycl.so"
    start = "import torch" if first == "torch" else f"import ctypes; ctypes.CDLL('{library}')"
    command = [sys.executable, "-c", start + ONE_CALL]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    value, refusal = done.stdout.splitlines()
    assert value == "3.0" and "does not survive a fork" in refusal


def test_an_xpu_call_goes_to_torchs_current_queue(icpx, monkeypatch):
    """There is no XPU here, so the stream that torch hands out holds the CPU device's queue."""
    call = Kit("sycl", CPU).ramp(Kit("sycl", CPU).op(), [1, 2], [10, 3])
    expected = call.run()
    cpu, xpu, asked = runtime.cpu_device(icpx), torch.device("xpu", 1), []

    def current_stream(device):
        asked.append(device)
        return SimpleNamespace(sycl_queue=cpu.queue.value)

    monkeypatch.setattr(torch.xpu, "current_stream", current_stream)
    monkeypatch.setattr(torch.version, "xpu", icpx.version.split("(")[-1][:4] + "0000")
    variant = call.op.variant
    module = runtime.load(icpx, SYCL.sources(variant), (), xpu, whole=False)
    entries = kernels.Kernels(variant, module)
    # The call does not wait, so its plan must outlive it.
    plan = entries.plan(call.cu_q_lens, call.kv_lens, tokens=3)
    result = entries.attention(*call.arguments, plan=plan, return_lse=True)
    cpu.wait()
    assert set(asked) == {xpu}
    assert_rows(result, [4.5, 0.5, 1])
    torch.testing.assert_close(result, expected)


def test_auto_takes_sycl_for_xpu_tensors():
    assert dispatch.fastest(torch.device("xpu")) is SYCL


def test_a_queue_is_not_shared_between_years():
    found = toolchain.Toolchain(Path("icpx"), "Intel(R) oneAPI DPC++/C++ Compiler 2025.3.2")
    runtime.require_same_runtime(found, "20250101")
    with pytest.raises(TargetError, match="this torch uses oneAPI 2026"):
        runtime.require_same_runtime(found, "20260000")


def test_threads_may_share_an_op(icpx):
    kit = Kit("sycl", CPU)
    calls = [kit.call(kit.op(), [1, 9], [300, 40], seed=seed) for seed in range(4)]
    expected = [call.check() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda call: call.run(), calls * 10)
    for result, each in zip(results, expected * 10, strict=True):
        assert_same_bits(result, each)


def test_a_missing_compiler_is_named_with_a_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNC_ONEAPI", str(tmp_path))
    with pytest.raises(TargetError, match=r"ATTNC_ONEAPI is .* no bin/icpx"):
        SYCL.toolchain()
    monkeypatch.delenv("ATTNC_ONEAPI")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(TargetError, match=r"needs Intel's icpx.*micromamba create"):
        SYCL.shared_kernels(CPU)


def test_a_compiler_on_path_is_found(icpx, monkeypatch):
    monkeypatch.delenv("ATTNC_ONEAPI", raising=False)
    monkeypatch.setenv("PATH", f"{icpx.compiler.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "prefix", os.devnull)
    assert toolchain.find() == icpx


@pytest.mark.parametrize(
    ("body", "device", "complaint"),
    [
        ("fast", "cpu", "use one of: auto, cpu, portable, xmx"),
        ("xmx", "cpu", "the CPU has no XMX units"),
        ("xmx", "xpu", "XMX multiplies 16-bit operands"),
        ("auto", "meta", "runs on an Intel GPU or the CPU"),
    ],
)
def test_an_impossible_choice_is_refused(monkeypatch, body, device, complaint):
    monkeypatch.setenv("ATTNC_SYCL_BODY", body)
    variant = dsl.parse("attention a { heads = 1; head_dim = 8; dtype = f32 }").variant()
    with pytest.raises(attnc.TargetError, match=complaint):
        SYCL.kernels(variant, torch.device(device))


@pytest.mark.timing
def test_decode_keeps_up_with_torch(icpx):
    """The CPU device runs thirty times slower once it takes a loop to differ between lanes."""
    script = Path(__file__).parents[2] / "benchmarks" / "sycl_cpu.py"
    command = [sys.executable, str(script), "--case", "decode", "--repeats", "3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
