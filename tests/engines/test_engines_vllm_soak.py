"""`vllm serve` under mixed requests, with too small a cache.

On a GPU it is compiled, runs CUDA graphs, and takes 2,000 requests. On the CPU, where vLLM's own
kernels are interpreted, it takes a few short ones.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from support.machine import has_gpu
from support.vllm_server import serving


class Load(NamedTuple):
    requests: int
    # How many the server runs at once. Its cache has room for about half of them.
    running: int
    blocks: int
    # The most tokens of a request, and of its reply.
    longest: int
    reply: int


LOAD = Load(2000, 32, 200, 2048, 48) if has_gpu() else Load(24, 8, 10, 128, 20)
VOCABULARY, MEBIBYTE = 512, 1 << 20
SMALL = {
    **{"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 256, "head_dim": 128},
    **{"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2},
    **{"max_position_embeddings": LOAD.longest, "initializer_range": 0.08},
}
WINDOWED = transformers.Qwen2Config(
    **SMALL, use_sliding_window=True, sliding_window=LOAD.longest // 10, max_window_layers=1
)
# A model and its drafter. The second model drafts for itself.
SETUPS = {
    "windows": (WINDOWED, {"method": "ngram_gpu", "prompt_lookup_min": 1, "prompt_lookup_max": 3}),
    "drafter": (transformers.Qwen3Config(**SMALL), {"method": "draft_model"}),
}
OPTIONS = [
    *("--attention-backend=ATTNC", "--dtype=float16", "--served-model-name=small"),
    *(f"--max-num-seqs={LOAD.running}", f"--max-num-batched-tokens={LOAD.longest // 4}"),
    *(
        "--enable-prefix-caching",
        "--block-size=16",
        f"--max-cudagraph-capture-size={4 * LOAD.running}",
    ),
    *("--gpu-memory-utilization=0.02", f"--kv-cache-memory-bytes={256 * MEBIBYTE}"),
    '--kernel-config={"enable_jit_warmup": false}',
]
TOLERANCE = 0.05  # of a log-probability in f16, against f32


def saved(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.half().save_pretrained(folder)
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    # A cast would round the rotary frequencies too.
    return type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def options_for(config):
    """Layers with a window have blocks of their own."""
    blocks = LOAD.blocks * (3 if "sliding_attention" in config.layer_types else 2) // 2
    return [*OPTIONS, f"--num-gpu-blocks-override={blocks}"]


def request_of(number):
    """Its body, and after how many chunks the client hangs up, if it does."""
    draw, unit, words = random.Random(number), LOAD.longest // 20, range(3, VOCABULARY)
    openings = random.Random(-draw.randint(1, 4))
    opening = openings.choices(words, k=draw.choice([0, 0, 2, 7]) * unit)
    own = draw.choices(words, k=draw.randint(1, draw.choice([8, unit, unit, 11 * unit])))
    body = {"model": "small", "prompt": opening + own, "max_tokens": draw.randint(1, LOAD.reply)}
    body |= {"temperature": draw.choice([0, 0, 1]), "n": 1, "logprobs": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "stream": True}
    if body["temperature"] and draw.random() < 0.2:
        body["n"] = 3
    return body, draw.randint(1, 3) if draw.random() < 0.1 else None


def ask(server, number):
    """The tokens and log-probabilities of each reply, or None if the client hung up."""
    body, patience = request_of(number)
    replies = [([], []) for _ in range(body["n"])]
    with server.asking("/v1/completions", body) as response:
        lines = (line for line in response if line.startswith(b"data: {"))
        for count, line in enumerate(lines, 1):
            chunk = json.loads(line.removeprefix(b"data: "))
            assert "error" not in chunk, chunk
            for choice in chunk["choices"]:
                tokens, scores = replies[choice["index"]]
                tokens += choice["token_ids"]
                scores += choice["logprobs"]["token_logprobs"]
            if count == patience:
                return None
    assert all(len(tokens) == len(scores) == body["max_tokens"] for tokens, scores in replies)
    return replies


def ask_all(server, numbers):
    with ThreadPoolExecutor(LOAD.running * 3 // 2) as users:
        return dict(zip(numbers, users.map(partial(ask, server), numbers), strict=True))


@torch.inference_mode()
def differences(model, answers):
    model, found = model.to("cuda" if has_gpu() else "cpu"), []
    for number, replies in answers.items():
        prompt = request_of(number)[0]["prompt"]
        for tokens, scores in replies or ():
            ids = torch.tensor([prompt + tokens], device=model.device)
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=len(tokens)).logits[0]
            exact = logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
            found.append(exact - exact.new_tensor(scores))
    return torch.cat(found).abs()


@pytest.mark.exhaustive
@pytest.mark.parametrize("setup", SETUPS)
def test_a_server_holds_mixed_requests_with_cancellations_and_preemption(setup, tmp_path):
    config, drafter = SETUPS[setup]
    model = saved(config, folder := tmp_path / "model")
    drafter = drafter | {"num_speculative_tokens": 3}
    if drafter["method"] == "draft_model":
        drafter |= {"model": str(folder), "attention_backend": "ATTNC"}
    options = *options_for(config), f"--speculative-config={json.dumps(drafter)}"
    with serving(folder, options, tmp_path) as server:
        kernels = sorted((tmp_path / "kernels").rglob("*"))
        answers = ask_all(server, range(LOAD.requests // 2))
        half = server.usage()
        answers |= ask_all(server, range(LOAD.requests // 2, LOAD.requests))
        end = server.usage()
        names = "num_preemptions", "prefix_cache_hits", "spec_decode_num_draft_tokens"
        counts = {name: server.metric(f"{name}_total") for name in names}
        counts["cancelled"] = sum(replies is None for replies in answers.values())
        log = server.log.read_text()
        if has_gpu():
            assert server.metric("corrupted_requests_total") == 0
    wrong = differences(model, answers)
    print(counts, half, end, f"{len(wrong)} tokens differ by at most {wrong.max():.4f}")

    assert min(counts.values()) > 0 and "ERROR" not in log
    assert wrong.max() < TOLERANCE
    assert end["late_builds"] == 0 and sorted((tmp_path / "kernels").rglob("*")) == kernels
    assert end["device_held"] <= half["device_held"] + MEBIBYTE
    assert end["device_reserved"] <= half["device_reserved"] + 20 * MEBIBYTE
    assert end["host"] <= half["host"] + 20 * MEBIBYTE
    if has_gpu():
        assert kernels and "Capturing CUDA graphs (FULL)" in log


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_with_batch_invariance_a_reply_is_the_same_alone_and_in_a_crowd(tmp_path):
    """In the crowd, prompts are cut elsewhere, found in the cache, or preempted and run again.

    Only on a GPU are vLLM's products invariant. under_vllm/check_engine.py has a check for the CPU.
    """
    model = saved(WINDOWED, folder := tmp_path / "model")
    asked = {number: request_of(number) for number in range(300)}
    greedy = [n for n, (body, patience) in asked.items() if not (body["temperature"] or patience)]
    with serving(folder, options_for(WINDOWED), tmp_path, VLLM_BATCH_INVARIANT="1") as server:
        alone = {number: ask(server, number) for number in greedy[::3]}
        crowd = ask_all(server, asked)
        preemptions = server.metric("num_preemptions_total")
    changed = [number for number in alone if alone[number] != crowd[number]]
    wrong = differences(model, alone).max()
    print(f"{preemptions} preemptions, {len(changed)} of {len(alone)} changed, off by {wrong:.4f}")
    assert preemptions > 0 and wrong < TOLERANCE and changed == []
