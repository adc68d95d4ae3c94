"""Processes that can load libtpu.

Left to itself libtpu asks a cloud metadata server what machine it is on. So it is only ever loaded
in a child process that is told not to, and that has no network where the system allows that.
"""

import atexit
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from attnc.dsl.errors import TargetError

LIBTPU_VARIABLE = "ATTNC_LIBTPU"

_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "JAX_PLATFORMS": "cpu",
}


def libtpu_folder() -> Path:
    """The folder that holds the `libtpu` package."""
    if chosen := os.environ.get(LIBTPU_VARIABLE):
        if (Path(chosen) / "libtpu" / "libtpu.so").is_file():
            return Path(chosen).absolute()
    elif (found := importlib.util.find_spec("libtpu")) and found.origin:
        return Path(found.origin).parents[1]
    raise TargetError(
        "building for a TPU needs libtpu; run `pip install --no-deps --target DIR libtpu`, in the "
        f"release that your jax asks for, and set {LIBTPU_VARIABLE}=DIR"
    )


@cache
def _without_network() -> tuple[str, ...]:
    if shutil.which("unshare"):
        for prefix in ("unshare", "-n"), ("unshare", "-rn"):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return ()


def offline(arguments: Sequence[str], variables: Mapping[str, str]) -> dict[str, Any]:
    """`subprocess`'s keywords for a Python that can load libtpu, which then stays offline."""
    path = os.pathsep.join(filter(None, [str(libtpu_folder()), os.environ.get("PYTHONPATH")]))
    # No device is opened, so several compilers may run at once.
    own = {"PYTHONPATH": path, "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    # The caller's flags are for its own devices.
    own["XLA_FLAGS"] = ""
    return {
        "args": [*_without_network(), sys.executable, "-P", *arguments],
        "env": {**os.environ, **own, **variables, **_OFFLINE},
        "text": True,
    }


class Died(Exception):
    """A server's last words."""


class Server:
    """A script that answers each line of JSON with another. It is kept, as it starts slowly."""

    def __init__(self, script: Path) -> None:
        self._script, self._lock = script, threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._started_for: tuple[int, Path] | None = None
        atexit.register(self._stop)

    def ask(self, question: Any) -> Any:
        with self._lock:
            process = self._running()
            assert process.stdin and process.stdout
            try:
                print(json.dumps(question), file=process.stdin, flush=True)
                answer = process.stdout.readline()
            except BaseException:
                # Or the next question would get this one's answer.
                self._stop()
                raise
            if answer:
                return json.loads(answer)
            process.wait()
            self._log.seek(0)
            raise Died(self._log.read()[-3000:].decode(errors="replace"))

    def _running(self) -> subprocess.Popen[str]:
        wanted = os.getpid(), libtpu_folder()
        if self._process is None or self._started_for != wanted or self._process.poll() is not None:
            self._stop()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            pipe, command = subprocess.PIPE, offline([str(self._script)], {})
            self._process = subprocess.Popen(**command, stdin=pipe, stdout=pipe, stderr=self._log)
            self._started_for = wanted
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        # After a fork, the process is the parent's to stop.
        if process and self._started_for and self._started_for[0] == os.getpid():
            with suppress(BrokenPipeError), self._log, process:
                process.kill()
