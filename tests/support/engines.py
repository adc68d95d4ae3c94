"""Child processes that have an engine's wheel, and are kept off the network."""

import os
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from attnc import TargetError
from support.machine import has_gpu
from support.toolchains import require

TESTS = Path(__file__).parents[1]
HOST, PATIENCE = "127.0.0.1", 900
_CPU_PLATFORM = {"vllm.platform_plugins": {"plain": "plain_cpu:platform"}}
_FOLDERS = "VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "SGLANG_CACHE_DIR"
# By default vLLM reports its use, and both ask a public address for the route to it.
_OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,
    "SGLANG_HOST_IP": HOST,
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
}


def wheel(name):
    def find():
        folder = Path(os.environ.get(variable := f"ATTNC_{name.upper()}", ""))
        if not (folder / name / "version.py").is_file():
            raise TargetError(f"needs the wheel of {name} in ${variable}, as `make test` has it")
        return folder

    return require(find)


def _advertise(folder, more):
    """The entry points that pyproject.toml has now, and the checks' own."""
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    lines = []
    for group, entries in (project["entry-points"] | more).items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    metadata = folder / "checks-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: checks\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(lines) + "\n")


def _environment(name, folder, on_gpu, helpers):
    """`helpers` is a folder of modules that the child may import."""
    _advertise(folder, _CPU_PLATFORM if name == "vllm" and not on_gpu else {})
    path = [os.environ.get("PYTHONPATH"), wheel(name), folder, helpers]
    own = "PYTEST_", "VLLM_", "SGLANG_"
    variables = {k: v for k, v in os.environ.items() if not k.startswith(own)} | _OFFLINE
    variables |= dict.fromkeys(_FOLDERS, str(folder / "cache"))
    variables["PYTHONPATH"] = os.pathsep.join(str(each) for each in path if each)
    return variables | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"})


def run_checks(name, marks, tmp_path, **variables):
    """Those in tests/engines/under_NAME/, on the CPU."""
    checks = TESTS / "engines" / f"under_{name}"
    environment = _environment(name, tmp_path, False, checks) | variables
    options = "-q", "-m", marks, "-p", "no:cacheprovider", "--basetemp", tmp_path / "checks"
    command = sys.executable, "-m", "pytest", *options, *sorted(checks.glob("check_*.py"))
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]


class Child(NamedTuple):
    process: subprocess.Popen
    log: Path

    def last_words(self):
        return self.log.read_text()[-8000:]

    def wait_until(self, is_up):
        deadline = time.monotonic() + PATIENCE
        while not is_up():
            assert self.process.poll() is None and time.monotonic() < deadline, self.last_words()
            time.sleep(0.5)


@contextmanager
def running(name, arguments, folder, **variables):
    """Python beside the engine, on a GPU if there is one. Its own children end with it."""
    helpers = TESTS / "engines" / f"under_{name}"
    if name == "sglang":
        helpers = None if has_gpu() else helpers / "plain"
    # vLLM's own sampler needs no FlashInfer. SGLang's tree in Rust is for one release of torch.
    variables |= {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    variables |= {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}
    with (log := folder / f"{name}.log").open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=_environment(name, folder, has_gpu(), helpers) | variables,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield Child(process, log)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port():
    with socket.create_server((HOST, 0)) as spare:
        return spare.getsockname()[1]
