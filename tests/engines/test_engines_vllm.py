"""The vLLM backend, under vLLM's official wheel.

vLLM rewrites parts of torch as it is imported, so the checks in under_vllm/ run in a child process.
"""

import os
import subprocess
import sys
import tomllib
from enum import Enum
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

from attnc import TargetError
from attnc.integrations.vllm import register
from support.toolchains import require

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
PROJECT = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
# By default vLLM reports its use, and asks a public address for the route to it.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def wheel():
    folder = Path(os.environ.get("ATTNC_VLLM", ""))
    if not (folder / "vllm" / "version.py").is_file():
        raise TargetError("needs vLLM's wheel in $ATTNC_VLLM, as `make test` has it")
    return folder


def advertise(folder):
    """The entry points that pyproject.toml has now, and that of the checks' platform."""
    groups = PROJECT["entry-points"] | {"vllm.platform_plugins": {"plain": "plain_cpu:platform"}}
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    metadata = folder / "checks-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: checks\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(lines) + "\n")


def run_checks(marks, tmp_path, **variables):
    advertise(tmp_path)
    path = [os.environ.get("PYTHONPATH"), require(wheel), tmp_path, HERE / "under_vllm"]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "VLLM_"))}
    environment = inherited | OFFLINE | variables
    environment |= {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in path if folder),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "VLLM_CONFIG_ROOT": str(tmp_path / "config"),
    }
    checks = sorted((HERE / "under_vllm").glob("check_*.py"))
    options = "-q", "-m", marks, "-p", "no:cacheprovider", "--basetemp", tmp_path / "checks"
    command = sys.executable, "-m", "pytest", *options, *checks
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]


def test_the_checks_under_vllm_pass(tmp_path):
    run_checks("not exhaustive", tmp_path)


@pytest.mark.exhaustive
@pytest.mark.network
def test_the_slow_checks_under_vllm_pass(tmp_path):
    from huggingface_hub import snapshot_download

    require(wheel)
    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    run_checks("exhaustive", tmp_path, SMOLLM2=model)


@pytest.mark.parametrize("has_registry", [True, False])
def test_the_plugin_does_not_stop_an_older_vllm(has_registry, monkeypatch, caplog):
    backends = ModuleType("vllm.v1.attention.backends")
    if has_registry:
        backends.registry = SimpleNamespace(AttentionBackendEnum=Enum("Backends", ["CUSTOM"]))
    for name in ("vllm", "vllm.v1", "vllm.v1.attention", backends.__name__):
        monkeypatch.setitem(sys.modules, name, backends)
    assert register() is None
    assert "needs vLLM 0.35" in caplog.text
