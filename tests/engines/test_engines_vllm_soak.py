"""`vllm serve` under 2,000 mixed requests, compiled and in CUDA graphs, with too small a cache."""

import asyncio
import json
import random
from collections import Counter

import httpx
import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from support.vllm_server import serving

REQUESTS, AT_ONCE, LONGEST, VOCABULARY = 2000, 48, 2048, 512
SMALL = {
    **{"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 256, "head_dim": 128},
    **{"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2},
    **{"max_position_embeddings": LONGEST, "initializer_range": 0.08},
}
# The model, its drafter, and blocks for about a third of the requests that are under way.
SETUPS = {
    "windows": (
        transformers.Qwen2Config(
            **SMALL, use_sliding_window=True, sliding_window=200, max_window_layers=1
        ),
        {"method": "ngram_gpu", "prompt_lookup_min": 1, "prompt_lookup_max": 3},
        500,
    ),
    "drafter": (transformers.Qwen3Config(**SMALL), {"method": "draft_model"}, 400),
}
OPTIONS = [
    *("--attention-backend=ATTNC", "--dtype=float16", "--served-model-name=small"),
    *("--max-num-seqs=32", "--max-num-batched-tokens=512", "--enable-prefix-caching"),
    *("--block-size=16", "--max-cudagraph-capture-size=128"),
    '--kernel-config={"enable_jit_warmup": false}',
    *("--gpu-memory-utilization=0.02", f"--kv-cache-memory-bytes={1 << 28}"),
]
# Of a log-probability in f16, against f32. One wrong key in a window of 200 moves some by more.
TOLERANCE = 0.05
MEBIBYTE = 1 << 20


def saved(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.half().save_pretrained(folder)
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model.float().eval()


def words(draw, count):
    return draw.choices(range(3, VOCABULARY), k=count)


def request_of(number):
    """Its body, and after how many chunks the client hangs up, if it does."""
    draw = random.Random(number)
    opening = words(random.Random(-draw.randint(1, 4)), 700)[: draw.choice([0, 0, 100, 700])]
    own = words(draw, draw.randint(1, draw.choice([8, 100, 100, 1100])))
    body = {"model": "small", "prompt": opening + own, "max_tokens": draw.randint(1, 48)}
    body |= {"temperature": draw.choice([0, 0, 1]), "n": 1, "logprobs": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "stream": True}
    if body["temperature"] and draw.random() < 0.2:
        body["n"] = 3
    return body, draw.randint(1, 3) if draw.random() < 0.1 else None


async def ask(client, number):
    """The tokens and log-probabilities of each reply, or None if the client hung up."""
    (body, patience), chunks = request_of(number), 0
    replies = [([], []) for _ in range(body["n"])]
    async with client.stream("POST", "/v1/completions", json=body) as response:
        assert response.is_success, await response.aread()
        async for line in response.aiter_lines():
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            assert "error" not in chunk, chunk
            for choice in chunk["choices"]:
                tokens, scores = replies[choice["index"]]
                tokens += choice["token_ids"]
                scores += choice["logprobs"]["token_logprobs"]
            if (chunks := chunks + 1) == patience:
                return None
    assert all(len(tokens) == len(scores) == body["max_tokens"] for tokens, scores in replies)
    return replies


async def ask_all(url, numbers):
    left, answers = iter(numbers), {}

    async def user(client):
        for number in left:
            answers[number] = await ask(client, number)

    # A connection that the server closes as idle would fail the next request on it.
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=url, timeout=120, trust_env=False, limits=limits
    ) as client:
        await asyncio.gather(*(user(client) for _ in range(AT_ONCE)))
    return answers


@torch.inference_mode()
def differences(model, answers):
    model, found = model.to("cuda" if torch.cuda.is_available() else "cpu"), []
    for number, replies in answers.items():
        prompt = request_of(number)[0]["prompt"]
        for tokens, scores in replies or ():
            ids = torch.tensor([prompt + tokens], device=model.device)
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=len(tokens)).logits[0]
            exact = logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
            found.append(exact - exact.new_tensor(scores))
    return torch.cat(found).abs()


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("setup", SETUPS)
def test_a_server_holds_mixed_requests_with_cancellations_and_preemption(setup, tmp_path):
    config, drafter, blocks = SETUPS[setup]
    model = saved(config, folder := tmp_path / "model")
    drafter = drafter | {"num_speculative_tokens": 3}
    if drafter["method"] == "draft_model":
        drafter |= {"model": str(folder), "attention_backend": "ATTNC"}
    options = f"--speculative-config={json.dumps(drafter)}", f"--num-gpu-blocks-override={blocks}"
    with serving(folder, [*OPTIONS, *options], tmp_path) as server:
        kernels = sorted((tmp_path / "kernels").rglob("*"))
        answers = asyncio.run(ask_all(server.url, range(REQUESTS // 2)))
        half = server.usage()
        answers |= asyncio.run(ask_all(server.url, range(REQUESTS // 2, REQUESTS)))
        end = server.usage()
        names = "num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens"
        counts = Counter({name: server.metric(f"{name}_total") for name in names})
        counts["cancelled"] = sum(replies is None for replies in answers.values())
        corrupted = server.metric("corrupted_requests_total")
        log = server.log.read_text()
    wrong = differences(model, answers)
    print(counts, half, end, f"{len(wrong)} tokens differ by at most {wrong.max():.4f}")

    assert len(answers) == REQUESTS and min(counts.values()) > 0
    assert "ERROR" not in log and not corrupted
    assert "FULL" in "".join(line for line in log.splitlines() if "Capturing" in line)
    assert wrong.max() < TOLERANCE
    assert kernels and sorted((tmp_path / "kernels").rglob("*")) == kernels
    assert end["late_builds"] == 0
    assert end["device_held"] <= half["device_held"] + MEBIBYTE
    assert end["device_reserved"] <= half["device_reserved"] + 20 * MEBIBYTE
    assert end["host"] <= half["host"] + 20 * MEBIBYTE


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_with_batch_invariance_a_reply_is_the_same_alone_and_in_a_crowd(tmp_path):
    """In the crowd prompts are cut elsewhere, found in the cache, or preempted and run again."""
    config, _, blocks = SETUPS["windows"]
    model = saved(config, folder := tmp_path / "model")
    options = [*OPTIONS, f"--num-gpu-blocks-override={blocks}"]
    asked = {number: request_of(number) for number in range(300)}
    greedy = [n for n, (body, patience) in asked.items() if not (body["temperature"] or patience)]
    with serving(folder, options, tmp_path, VLLM_BATCH_INVARIANT="1") as server:
        alone = {n: asyncio.run(ask_all(server.url, [n]))[n] for n in greedy[::3]}
        crowd = asyncio.run(ask_all(server.url, asked))
        assert server.metric("num_preemptions_total") > 0
    assert differences(model, alone).max() < TOLERANCE
    assert [number for number in alone if alone[number] != crowd[number]] == []
