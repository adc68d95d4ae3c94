"""`vllm serve` on localhost, in a child process. With no GPU, it takes the checks' platform."""

import json
import re
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

from support import engines
from support.machine import has_gpu


class Server:
    def __init__(self, port, log):
        self.port, self.log = port, log

    @contextmanager
    def asking(self, path, body=None):
        """The response. Leaving before its end hangs up."""
        with closing(HTTPConnection(engines.HOST, self.port, timeout=600)) as connection:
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
    port = engines.free_port()
    arguments = ["-m", "vllm.entrypoints.cli.main", "serve", model, *options]
    arguments += [f"--host={engines.HOST}", f"--port={port}", "--worker-extension-cls=probe.Probe"]
    variables["ATTNC_CACHE_DIR"] = str(folder / "kernels")
    variables["VLLM_SERVER_DEV_MODE"] = "1"  # for `/collective_rpc`
    if has_gpu():  # which its kernel that counts NaNs needs
        variables["VLLM_COMPUTE_NANS_IN_LOGITS"] = "1"
    with engines.running("vllm", arguments, folder, **variables) as child:
        server = Server(port, child.log)
        child.wait_until(server.is_up)
        yield server
