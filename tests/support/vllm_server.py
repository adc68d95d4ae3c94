"""`vllm serve` on localhost, in a child process."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from support import engines


class Server:
    def __init__(self, port, log):
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def is_up(self):
        with suppress(httpx.TransportError):
            return self._client.get("/health").is_success
        return False

    def metric(self, name):
        found = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self._client.get("/metrics").text, re.M)
        assert found, f"vLLM reports no `{name}`"
        return sum(map(float, found))

    def usage(self):
        """What `Probe` finds in the worker."""
        reply = self._client.post("/collective_rpc", json={"method": "usage"})
        return reply.raise_for_status().json()["results"][0]


@contextmanager
def serving(model, options, folder, **variables):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        server = Server(port := spare.getsockname()[1], folder / "server.log")
    engines.advertise(folder, {})
    path = (
        os.environ.get("PYTHONPATH"),
        engines.wheel("vllm"),
        folder,
        engines.TESTS / "engines/under_vllm",
    )
    environment = os.environ | engines.OFFLINE | variables
    environment |= {
        "PYTHONPATH": os.pathsep.join(str(each) for each in path if each),
        "ATTNC_CACHE_DIR": str(folder / "kernels"),
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_CONFIG_ROOT": str(folder / "config"),
        # For `/collective_rpc`.
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *options]
    command += ["--host=127.0.0.1", f"--port={port}", "--worker-extension-cls=probe.Probe"]
    with server.log.open("w") as log:
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 900
        while not server.is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"vLLM did not start:\n{server.log.read_text()[-8000:]}")
            time.sleep(0.5)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
