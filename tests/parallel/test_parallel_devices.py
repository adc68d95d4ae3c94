"""Several processes, or several JAX devices, give the result of one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from parallel_processes import WORLDS, whole_call

from support.calls import assert_same_bits
from support.gradients import flat, gradients

HERE = Path(__file__).parent
slow = pytest.mark.exhaustive


def run(script, *arguments):
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, HERE / script, *arguments]
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.check_output(command, env=environment, text=True, timeout=900)


@pytest.mark.parametrize(
    ("ours", "dtype"),
    [
        ("reference", "f32"),
        pytest.param("reference", "bf16", marks=slow),
        pytest.param("triton", "f32", marks=slow),
    ],
)
def test_two_and_four_processes_give_the_result_of_one(tmp_path, ours, dtype):
    run("parallel_processes.py", tmp_path, ours, dtype)
    call = whole_call(ours, dtype)
    expected = flat(gradients(whole_call("reference", "f32", paged=False)))
    for world in WORLDS:
        found = torch.load(tmp_path / f"gradients 1 of {world}.pt")
        torch.testing.assert_close(found, [expected] * 2)
        first, *others = (torch.load(tmp_path / f"{rank} of {world}.pt") for rank in range(world))
        assert len(first) == 4
        for case, result in first.items():
            call.check(result)
            for other in others:
                assert_same_bits(other[case], result)


@pytest.mark.parametrize(
    "case",
    ["recipe", pytest.param("under_jit", marks=slow), pytest.param("one_kv_head", marks=slow)],
)
def test_four_jax_devices_give_the_result_of_one(case):
    assert run("parallel_mesh.py", case) == "agreed on 4 devices\n"
