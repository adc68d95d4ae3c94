"""A real model, through the generated kernels, says what transformers says."""

import pytest
import torch
from transformers import AutoTokenizer

from generate import MODEL, PROMPTS, encode, generate, load_model

STEPS = 10

pytestmark = pytest.mark.network


@pytest.fixture(scope="module")
def prompts():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return [encode(tokenizer, prompt) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def expected(prompts):
    """Each prompt alone, with transformers' own attention, cache and decoding loop."""
    model = load_model("eager")
    return [
        model.generate(torch.tensor([prompt]), max_new_tokens=STEPS, do_sample=False)[
            0, len(prompt) :
        ].tolist()
        for prompt in prompts
    ]


def test_the_prompts_make_a_ragged_batch(prompts, expected):
    assert len(set(map(len, prompts))) == len(prompts)
    assert min(map(len, expected)) < STEPS == max(map(len, expected)), "one must end early"
    pages = [
        (len(p) // 16, (len(p) + len(e) - 2) // 16) for p, e in zip(prompts, expected, strict=True)
    ]
    assert any(first < last for first, last in pages), "one must decode into a new page"


@pytest.mark.slow("pallas", "triton")
def test_greedy_tokens_equal_those_of_transformers(target, device, prompts, expected):
    assert generate(prompts, STEPS, target, str(device)) == expected


@pytest.mark.triton
def test_the_first_tokens_in_tritons_interpreter(prompts, expected):
    """The whole batch takes it minutes, and is left to `make test-all`."""
    prompt, tokens = min(zip(prompts, expected, strict=True), key=lambda pair: len(pair[0]))
    assert generate([prompt], 2, "triton", "cpu") == [tokens[:2]]
