"""Generated source as a product: current, tidy, and able to run without attnc."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from attnc.cli import app
from attnc.specs import bundled

ROOT = Path(__file__).parents[2]
SHOWCASE = ["gpt_oss_local", "llama3", "llama4_chunk", "deepseek_v3_mla", "deepseek_v32_sparse"]

STAND_ALONE = """
import sys
sys.modules["attnc"] = None
import torch, gpt_oss_local, shared_ops

device = "cuda" if torch.cuda.is_available() else "cpu"
ints = lambda *values: torch.tensor(values, dtype=torch.int32, device=device)
zeros = lambda *shape: torch.zeros(shape, dtype=torch.bfloat16, device=device)
k_cache, v_cache = zeros(2, 10, 16, 8, 64)
ramp = torch.arange(150, device=device)
values = (zeros(150, 8, 64) + ramp[:, None, None]).bfloat16()
gpt_oss_local.append(zeros(150, 8, 64), values, k_cache, v_cache, ramp)
call = zeros(1, 64, 64), k_cache, v_cache, ints(0, 1), ints(150), ints(*range(10))[None]
sinks = torch.full((64,), 128.0, device=device).log()
halves = [
    gpt_oss_local.attention(*call, key_range=ints(*span)[None], return_lse=True, sinks=sinks)
    for span in [(0, 86), (86, 150)]
]
out, lse = shared_ops.merge_states(*halves[0], *halves[1])
print(out.unique().item(), round(lse.exp().mean().item(), 2))
"""


def generate(names, folder):
    result = CliRunner().invoke(app, ["gen", *names, "-o", str(folder)])
    assert result.exit_code == 0, result.output


def sources(folder):
    files = (path for path in folder.glob("*/*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_the_committed_kernels_are_current(tmp_path):
    generate(SHOWCASE, tmp_path)
    assert sources(ROOT / "generated") == sources(tmp_path), "run `make generated`"


def test_generated_python_has_no_long_line_and_no_unused_or_undefined_name(tmp_path):
    generate(bundled(), tmp_path)
    options = ["--isolated", "--no-cache", "--select", "E,F,W,I", "--line-length", "100"]
    command = [sys.executable, "-m", "ruff", "check", *options, str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_generated_cuda_has_no_long_line():
    lines = "".join(path.read_text() for path in (ROOT / "generated" / "cuda").iterdir())
    assert [line for line in lines.splitlines() if len(line) > 100] == []


@pytest.mark.triton
def test_generated_triton_runs_without_attnc(device):
    environment = os.environ | {"TRITON_INTERPRET": str(int(device.type == "cpu"))}
    result = subprocess.run(
        [sys.executable, "-B", "-c", STAND_ALONE],
        cwd=ROOT / "generated" / "triton",
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    # Keys 22 to 149 average 85.5, and the sink weighs as much as those 128 keys.
    assert result.stdout.split() == ["42.75", "256.0"]
