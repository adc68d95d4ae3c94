"""The whole engine, with its scheduler, cache manager and model runner, against transformers."""

import os
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from collector import no_earlier_engine  # noqa: F401
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from vllm import LLM, ModelRegistry, SamplingParams, envs
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.models import gemma2, llama, llama4

from attnc.integrations.vllm import guards
from support import models, recipes, spy

SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}
# The chunk is no multiple of the block size, which virtual batches would need.
LLAMA4 = transformers.Llama4TextConfig(
    **SMALL, attention_chunk_size=24, intermediate_size_mlp=64, interleave_moe_layer_step=5
)
GEMMA2 = transformers.Gemma2Config(
    **SMALL, sliding_window=20, attn_logit_softcapping=1.0, query_pre_attn_scalar=9
)
F32 = 2e-5  # of a log-probability, after four layers

# Given a class, vLLM does not start a process to inspect it.
for _model in (gemma2.Gemma2ForCausalLM, llama.LlamaForCausalLM, llama4.Llama4ForCausalLM):
    ModelRegistry.register_model(_model.__name__, _model)


def saved(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(config.vocab_size)}, unk_token="w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model.eval()


def staggered(llm, prompts):
    """The last prompt arrives a step late, and so shares a step with the others' decodes."""
    engine, finished = llm.llm_engine, {}
    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=10)
    for number, prompt in enumerate(prompts):
        if 0 < number == len(prompts) - 1:
            engine.step()
        engine.add_request(f"staggered{number}", {"prompt_token_ids": prompt}, sampling)
    while engine.has_unfinished_requests():
        finished |= {out.request_id: out.outputs[0] for out in engine.step() if out.finished}
    return [finished[name] for name in sorted(finished)]


@torch.inference_mode()
def assert_same_as_eager(model, prompts, replies):
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = list(reply.token_ids)
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert tokens == logits.argmax(-1).tolist()
        for ours, theirs in zip(reply.logprobs, logits.log_softmax(-1), strict=True):
            assert max(abs(ours[token].logprob - theirs[token]) for token in ours) < F32


def test_the_recipe_serves_llama4_across_chunk_borders(tmp_path, monkeypatch):
    model = saved(LLAMA4, tmp_path)
    # vLLM takes a checkpoint in f32 down to 16 bits, unless it is told not to.
    monkeypatch.setattr("vllm.LLM", lambda *a, **k: LLM(*a, dtype="float32", **k))
    names = recipes.run("vllm.md", "Use", model=str(tmp_path), prompts=["w7"])
    assert names["outputs"][0].outputs[0].token_ids

    calls = spy.watch(monkeypatch)
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in (22, 53, 30)]
    assert_same_as_eager(model, prompts, staggered(names["llm"], prompts))

    layers = LLAMA4.num_hidden_layers
    steps = [sorted(zip(call.q_lens, call.kv_lens, strict=True)) for call in calls[::layers]]
    assert steps[:3] == [
        [(22, 22), (53, 53)],
        [(1, 23), (1, 54), (30, 30)],
        [(1, 24), (1, 31), (1, 55)],
    ]
    assert len(calls) == 5 * layers
    assert ["chunk(24)" in call.op.variant.listing for call in calls[:layers]] == [1, 1, 1, 0]


def test_a_model_that_transformers_trained_with_a_spec_is_served_with_it(tmp_path, monkeypatch):
    model, guard = models.trained_with_spec(tmp_path), Mock(wraps=guards._require_layers)
    monkeypatch.setattr(guards, "_require_layers", guard)
    llm = LLM(str(tmp_path), attention_backend="ATTNC", dtype="float32", skip_tokenizer_init=True)
    assert guard.call_count == 1
    prompts = [torch.randint(3, models.VOCABULARY, (length,)).tolist() for length in (22, 9)]
    replies = staggered(llm, prompts)
    assert_same_as_eager(model, prompts, replies)
    assert_same_as_eager(models.written_out(model), prompts, replies)


@pytest.mark.exhaustive
def test_gemma2_on_generated_kernels_with_freed_and_shared_blocks(tmp_path, monkeypatch):
    model, calls = saved(GEMMA2, tmp_path), spy.watch(monkeypatch)
    llm = LLM(
        str(tmp_path),
        attention_backend="ATTNC",
        additional_config={"attnc_target": "triton"},
        dtype="float32",
        max_num_batched_tokens=48,
        max_num_seqs=4,
    )
    calls.clear()
    shared = torch.randint(3, 256, (70,)).tolist()
    for prompts in ([shared, [5, 6, 7]], [[*shared, 9, 9]]):
        assert_same_as_eager(model, prompts, staggered(llm, prompts))
    assert {call.op.target for call in calls} == {"triton"}
    steps = [(call.q_lens, call.kv_lens) for call in calls]
    # The first prompt is prefilled in two parts, and the last finds four blocks in the cache.
    assert steps[0] == ([48], [48]) and ([8], [72]) in steps


@pytest.mark.exhaustive
def test_with_batch_invariance_a_prompt_s_cuts_and_company_change_no_bit(
    tmp_path, monkeypatch, request
):
    """A CPU's products round a row by its place in the matrix, so here they are made in float64.

    That goes for the model's, in place of vLLM's invariant operators, and for the interpreter's.
    """

    def matmul(a, b, dtype, plain=np.matmul):
        return plain(a, b, dtype=np.float64).astype(dtype)

    def linear(x, weight, bias=None, plain=torch.nn.functional.linear):
        return plain(x.double(), weight.double(), bias).float()

    monkeypatch.setattr(np, "matmul", matmul)
    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    for name in "enable_batch_invariant_mode", "override_envs_for_invariance":
        monkeypatch.setattr(batch_invariant, name, lambda: None)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    request.addfinalizer(envs.disable_envs_cache)
    sizes = SMALL | {"num_hidden_layers": 2, "sliding_window": 20}
    model = saved(transformers.Gemma2Config(**sizes), tmp_path)
    options = {"dtype": "float32", "max_num_batched_tokens": 48, "max_num_seqs": 4}
    options["additional_config"] = {"attnc_target": "triton"}
    llm = LLM(str(tmp_path), attention_backend="ATTNC", **options)
    calls, (prompt, other) = spy.watch(monkeypatch), torch.randint(3, 256, (2, 75)).tolist()
    (alone,), (cached,) = (staggered(llm, [prompt]) for _ in range(2))
    assert llm.reset_prefix_cache()
    _, crowded = staggered(llm, [other[:5], prompt])
    cuts = {each for call in calls for each in zip(call.q_lens, call.kv_lens, strict=True)}
    assert cuts >= {(48, 48), (11, 75), (47, 47)}
    assert all(call.op.variant.batch_invariant and call.keywords["splits"] == 1 for call in calls)
    assert_same_as_eager(model, [prompt], [alone])
    assert list(alone.logprobs) == list(cached.logprobs) == list(crowded.logprobs)


@pytest.mark.exhaustive
def test_smollm2_gives_the_greedy_tokens_of_transformers(monkeypatch):
    folder, calls = os.environ["SMOLLM2"], spy.watch(monkeypatch)
    llm = LLM(folder, attention_backend="ATTNC", dtype="float32", max_model_len=256)
    texts = ["The capital of France is", "One, two, three, four, five, six, seven,"]
    outputs = llm.generate(texts, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    for output in outputs:
        prompt, reply = output.prompt_token_ids, list(output.outputs[0].token_ids)
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        assert reply == logits.argmax(-1).tolist()
    assert len(calls) == 8 * model.config.num_hidden_layers
