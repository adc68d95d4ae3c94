"""A saved model's greedy replies from vLLM's engine and SGLang's server, on a GPU if there is one.

Each function gives a pair for each prompt: its tokens with `new` more, and the log-probabilities
of all but the first.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

from support import engines
from support.machine import has_gpu

HOST, PATIENCE = "127.0.0.1", 900
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_PLATFORM = {"vllm.platform_plugins": {"plain": "plain_cpu:platform"}}


@contextmanager
def _running(name, arguments, folder, plain, entry_points, **variables):
    """`plain` and `entry_points` are what the engine needs to run with no GPU."""
    engines.advertise(folder, {} if has_gpu() else entry_points)
    path = [os.environ.get("PYTHONPATH"), engines.wheel(name), folder]
    if not has_gpu():
        path.append(engines.TESTS / "engines" / plain)
        variables |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(str(each) for each in path if each)
    with (log := folder / f"{name}.log").open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | engines.OFFLINE | variables,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield process, lambda: log.read_text()[-6000:]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def vllm(model, prompts, new, options, folder):
    options = {"model": str(model), "skip_tokenizer_init": True} | options
    (file := folder / "exchange.json").write_text(json.dumps([options, prompts, new]))
    arguments = engines.TESTS / "engines" / "under_vllm" / "complete.py", file
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    variables |= {"VLLM_CACHE_ROOT": str(folder), "VLLM_CONFIG_ROOT": str(folder)}
    with _running("vllm", arguments, folder, "under_vllm", _PLATFORM, **variables) as (child, log):
        assert child.wait(PATIENCE) == 0, log()
    return json.loads(file.read_text())


def sglang(model, prompts, new, options, folder):
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    options = {"model-path": model, "host": HOST, "port": port} | options
    arguments = ["-m", "sglang.launch_server", "--skip-tokenizer-init"]
    arguments += [f"--{name}={value}" for name, value in options.items()]
    arguments += ["--device=cpu"] * (not has_gpu())
    # Its tree in Rust is built for one release of torch.
    variables = {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}
    variables |= {"SGLANG_CACHE_DIR": str(folder)}
    request = {"input_ids": prompts, "return_logprob": True, "logprob_start_len": 0}
    request["sampling_params"] = {"max_new_tokens": new, "temperature": 0}
    with _running("sglang", arguments, folder, "under_sglang/plain", {}, **variables) as (
        child,
        log,
    ):
        deadline = time.monotonic() + PATIENCE
        while not _is_up(port):
            assert child.poll() is None and time.monotonic() < deadline, log()
            time.sleep(0.5)
        replies = [each["meta_info"] for each in _ask(port, "generate", request)]
    answers = []
    for prompt, reply in zip(prompts, replies, strict=True):
        given, made = reply["input_token_logprobs"], reply["output_token_logprobs"]
        answers.append((prompt + [row[1] for row in made], [row[0] for row in given[1:] + made]))
    return answers


def _is_up(port):
    with suppress(OSError):
        _ask(port, "health")
        return True
    return False


def _ask(port, path, request=None):
    body, kind = request and json.dumps(request).encode(), {"Content-Type": "application/json"}
    sent = urllib.request.Request(f"http://{HOST}:{port}/{path}", body, kind)
    with _DIRECT.open(sent, timeout=PATIENCE) as reply:
        return json.loads(reply.read() or "null")
