"""One vLLM engine. These functions run in a process that holds nothing else."""

import os
import statistics
import tempfile
import time
import traceback
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from shapes import VOCABULARY, config_of

_engines: list[Any] = []


class Speed(NamedTuple):
    # Of prompts and replies together.
    tokens_a_second: float
    # Seconds: the mean over requests that all arrive at once, and the median gap.
    to_first_token: float
    between_tokens: float


def start(model: str, changes: dict[str, Any], options: dict[str, Any]) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    from vllm import LLM, ModelRegistry
    from weights import FORMAT

    config = config_of(model, **changes)
    # Given a class, vLLM does not start a process to inspect it.
    (name,) = config.architectures
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        try:
            _engines.append(LLM(folder, load_format=FORMAT, skip_tokenizer_init=True, **options))
        except Exception as error:
            # torch.compile's errors cannot be sent to another process.
            traceback.print_exc()
            raise RuntimeError(f"vLLM did not start: {error}") from None


def prompts_of(lengths: list[int], shared: int, seed: int) -> list[list[int]]:
    random = np.random.default_rng(seed)
    opening = random.integers(3, VOCABULARY, shared).tolist()
    return [(opening + random.integers(3, VOCABULARY, n).tolist())[:n] for n in lengths]


def log_probabilities(lengths: list[int], new: int) -> tuple[list[float], list[float]]:
    """Of the prompts' tokens, and of replies that are forced, so that rounding cannot part them."""
    from vllm import SamplingParams

    forced = {"allowed_token_ids": [5], "max_tokens": new, "ignore_eos": True, "temperature": 0}
    sampling = SamplingParams(prompt_logprobs=0, logprobs=2, detokenize=False, **forced)
    prompts = [{"prompt_token_ids": each} for each in prompts_of(lengths, 0, seed=0)]
    read, written = [], []
    for output in _engines[0].generate(prompts, sampling, use_tqdm=False):
        pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        read += [found[token].logprob for token, found in pairs]
        # With tied embeddings the forced token is all but certain, and the runner-up says more.
        written += [min(x.logprob for x in found.values()) for found in output.outputs[0].logprobs]
    return read, written


def speed(lengths: list[int], shared: int, new: int, seed: int) -> Speed:
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind

    engine = _engines[0].llm_engine
    sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    sampling.output_kind = RequestOutputKind.DELTA
    arrivals: dict[str, list[float]] = {}
    for number, prompt in enumerate(prompts_of(lengths, shared, seed)):
        engine.add_request(f"{seed}-{number}", tokens_input(prompt), sampling)
    began = time.perf_counter()
    while engine.has_unfinished_requests():
        outputs = engine.step()
        now = time.perf_counter() - began
        for output in outputs:
            arrivals.setdefault(output.request_id, []).append(now)
    return Speed(
        (sum(lengths) + new * len(lengths)) / now,
        statistics.mean(times[0] for times in arrivals.values()),
        statistics.median(b - a for times in arrivals.values() for a, b in pairwise(times)),
    )
