"""Runs the checks in tests/engines/under_NAME/ in a child process, beside that engine's wheel."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from attnc import TargetError
from support.toolchains import require

TESTS = Path(__file__).parents[1]
# By default vLLM reports its use, and both ask a public address for the route to it.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def wheel(name):
    def find():
        folder = Path(os.environ.get(variable := f"ATTNC_{name.upper()}", ""))
        if not (folder / name / "version.py").is_file():
            raise TargetError(f"needs the wheel of {name} in ${variable}, as `make test` has it")
        return folder

    return require(find)


def advertise(folder, more):
    """The entry points that pyproject.toml has now, and the checks' own."""
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    lines = []
    for group, entries in (project["entry-points"] | more).items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    metadata = folder / "checks-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: checks\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(lines) + "\n")


def run_checks(name, marks, tmp_path, entry_points, **variables):
    advertise(tmp_path, entry_points)
    folder, own = TESTS / "engines" / f"under_{name}", ("PYTEST_", "VLLM_", "SGLANG_")
    path = [os.environ.get("PYTHONPATH"), wheel(name), tmp_path, folder]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(own)} | OFFLINE
    environment |= variables | {
        "PYTHONPATH": os.pathsep.join(str(each) for each in path if each),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
    }
    options = "-q", "-m", marks, "-p", "no:cacheprovider", "--basetemp", tmp_path / "checks"
    command = sys.executable, "-m", "pytest", *options, *sorted(folder.glob("check_*.py"))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]
