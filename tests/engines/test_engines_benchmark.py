"""The benchmark of whole models runs, on the GPU if there is one."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "models.py"


@pytest.mark.exhaustive
def test_each_job_agrees_with_sdpa(device):
    small = "--layers", "1", "--width", "64", "--unit", "16", "--repeats", "1"
    command = sys.executable, SCRIPT, *small, "--device", device.type
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("speed-up") == 8
