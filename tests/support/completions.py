"""A saved model's greedy replies from vLLM's engine and SGLang's server, on a GPU if there is one.

Each function gives a pair for each prompt: its tokens with `new` more, and the log-probabilities
of all but the first.
"""

import json
import urllib.request
from contextlib import suppress

from support import engines
from support.engines import HOST, PATIENCE
from support.machine import has_gpu

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def vllm(model, prompts, new, options, folder):
    options = {"model": str(model), "skip_tokenizer_init": True} | options
    (file := folder / "exchange.json").write_text(json.dumps([options, prompts, new]))
    arguments = engines.TESTS / "engines" / "under_vllm" / "complete.py", file
    with engines.running("vllm", arguments, folder, VLLM_ENABLE_V1_MULTIPROCESSING="0") as child:
        assert child.process.wait(PATIENCE) == 0, child.last_words()
    return json.loads(file.read_text())


def sglang(model, prompts, new, options, folder):
    port = engines.free_port()
    options = {"model-path": model, "host": HOST, "port": port} | options
    arguments = ["-m", "sglang.launch_server", "--skip-tokenizer-init"]
    arguments += [f"--{name}={value}" for name, value in options.items()]
    arguments += ["--device=cpu"] * (not has_gpu())
    request = {"input_ids": prompts, "return_logprob": True, "logprob_start_len": 0}
    request["sampling_params"] = {"max_new_tokens": new, "temperature": 0}
    with engines.running("sglang", arguments, folder) as child:
        child.wait_until(lambda: _is_up(port))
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
