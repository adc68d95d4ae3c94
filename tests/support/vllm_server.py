"""`vllm serve` on localhost, in a child process. With no GPU, it takes the checks' platform."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import pytest

from support import engines
from support.machine import has_gpu

CPU_PLATFORM = {"vllm.platform_plugins": {"plain": "plain_cpu:platform"}}
# vLLM's own sampler needs no FlashInfer, and its kernel that counts NaNs needs a GPU.
ON_GPU = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_COMPUTE_NANS_IN_LOGITS": "1"}
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


class Server:
    def __init__(self, port, log):
        self.port, self.log = port, log

    @contextmanager
    def asking(self, path, body=None):
        """The response. Leaving before its end hangs up."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            method, sent = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, sent, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                yield response

    def is_up(self):
        with suppress(ConnectionError), self.asking("/health"):
            return True
        return False

    def metric(self, name):
        with self.asking("/metrics") as response:
            found = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", response.read().decode(), re.M)
        assert found, f"vLLM reports no `{name}`"
        return sum(map(float, found))

    def usage(self):
        """What `Probe` finds in the worker."""
        with self.asking("/collective_rpc", {"method": "usage"}) as response:
            return json.load(response)["results"][0]


@contextmanager
def serving(model, options, folder, **variables):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        server = Server(spare.getsockname()[1], folder / "server.log")
    engines.advertise(folder, {} if has_gpu() else CPU_PLATFORM)
    checks = engines.TESTS / "engines" / "under_vllm"
    path = os.environ.get("PYTHONPATH"), engines.wheel("vllm"), folder, checks
    environment = os.environ | engines.OFFLINE | (ON_GPU if has_gpu() else ON_CPU) | variables
    environment |= {
        "PYTHONPATH": os.pathsep.join(str(each) for each in path if each),
        "ATTNC_CACHE_DIR": str(folder / "kernels"),
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_CONFIG_ROOT": str(folder / "config"),
        "VLLM_SERVER_DEV_MODE": "1",  # for `/collective_rpc`
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *options]
    command += ["--host=127.0.0.1", f"--port={server.port}", "--worker-extension-cls=probe.Probe"]
    with server.log.open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 900
        while not server.is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"vLLM did not start:\n{server.log.read_text()[-8000:]}")
            time.sleep(0.5)
        yield server
    finally:
        process.terminate()  # after which vLLM ends its engine's process
        process.wait(120)
