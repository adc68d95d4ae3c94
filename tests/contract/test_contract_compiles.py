"""How often a kernel is compiled, and how long the first call takes."""

import os
import subprocess
import sys
from itertools import cycle

import pytest

from support.calls import misaligned
from support.machine import CACHES

pytestmark = pytest.mark.kernels_only


def test_new_lengths_tables_batches_and_inputs_never_recompile(kit, tmp_path, monkeypatch):
    """In an interpreter this watches only attnc's own cache; on a GPU, the compiler's too."""
    for name in CACHES[:2]:
        monkeypatch.setenv(name, str(tmp_path / name))
    # No other test has this variant, so none of it is in memory yet.
    op = kit.op(
        "input span: i32; input bias: f32[tokens, _]", mask="window(span)", score="s + bias[t, k]"
    )

    def run(requests, q_len, kv_len, width, span, aligned):
        q_lens = [q_len] + [1] * (requests - 1)
        call = kit.call(op, q_lens, [kv_len] * requests)
        table = call.table.new_full((requests, width), -1)
        table[:, : call.table.shape[1]] = call.table
        call = call.but(
            table=table, keywords={"span": span, "bias": kit.normal(len(call.q), width)}
        )
        if not aligned:
            names = ("q", "k", "v", "cu_q_lens", "kv_lens", "table")
            call = call.but(**{name: misaligned(getattr(call, name)) for name in names})
        call.check(call.run(out=call.new_out() if aligned else misaligned(call.new_out())))

    def built():
        return {path for path in tmp_path.rglob("*") if path.is_file()}

    for aligned in (True, False):
        run(requests=3, q_len=40, kv_len=40, width=7, span=9, aligned=aligned)
    after_warm_up = built()
    assert after_warm_up

    calls = 50 if kit.device.type == "cuda" else 6
    requests, q_lens, spans = cycle([1, 2, 16, 17]), cycle([1, 16, 70]), cycle([1, 16, 33, 0, 100])
    for i in range(calls):
        kv_len = 1 + i * 15 % 112
        run(next(requests), next(q_lens), kv_len, 8 + 3 * i, next(spans), aligned=i % 5 < 3)
    assert built() == after_warm_up


FIRST_CALL = """
import sys, time, torch
import attnc
from attnc.bench.problem import make_problem
from attnc.bench.suite import Batch

name, target, device = sys.argv[1], sys.argv[2], torch.device(sys.argv[3])
variant = attnc.load(name, target="reference").variant
problem = make_problem(variant, Batch(q_lens=(1, 2), kv_lens=(70, 2)), device)
start = time.perf_counter()
out = attnc.load(name, target=target)(*problem.arguments, **problem.inputs).cpu()
print(time.perf_counter() - start)
assert out.isfinite().all()
"""


@pytest.mark.timing
@pytest.mark.parametrize(
    "name",
    [
        "gpt_oss_local",
        *(
            pytest.param(name, marks=pytest.mark.gpu)
            for name in ("llama3", "gemma2_local", "deepseek_v3_mla", "deepseek_v32_sparse")
        ),
    ],
)
def test_a_cold_first_call_takes_at_most_ten_seconds(target, device, name, tmp_path):
    if not isinstance(target, str):
        pytest.skip("another process cannot name this target")
    empty_caches = {variable: str(tmp_path / variable) for variable in CACHES}
    done = subprocess.run(
        [sys.executable, "-c", FIRST_CALL, name, target, str(device)],
        env=os.environ | empty_caches,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    print(f"{name}: {float(done.stdout):.1f} s")
    assert float(done.stdout) <= 10
