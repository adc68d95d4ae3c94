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
def test_the_first_tokens_in_tritons_interpreter(prompts, monkeypatch):
    """The whole batch and all layers take it minutes, and are left to `make test-all`."""

    def shallow(*arguments):
        model = load_model(*arguments)
        del model.model.layers[4:]
        return model

    monkeypatch.setattr("generate.load_model", shallow)
    prompt = min(prompts, key=len)
    tokens = shallow("eager").generate(torch.tensor([prompt]), max_new_tokens=2, do_sample=False)
    assert generate([prompt], 2, "triton", "cpu") == [tokens[0, len(prompt) :].tolist()]
