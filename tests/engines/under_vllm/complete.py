"""Reads an engine's options and some prompts from a JSON file, and puts the answers there."""

import json
import sys
from pathlib import Path

from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.models.llama import LlamaForCausalLM

# Given a class, vLLM does not start a process to inspect it.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)

file, answers = Path(sys.argv[1]), []
options, prompts, new = json.loads(file.read_text())
kept = {"logprobs": 0, "prompt_logprobs": 0, "detokenize": False}
sampling = SamplingParams(temperature=0, max_tokens=new, **kept)
for output in LLM(**options).generate([{"prompt_token_ids": x} for x in prompts], sampling):
    (reply,) = output.outputs
    tokens = [*output.prompt_token_ids, *reply.token_ids]
    pairs = zip(tokens[1:], [*output.prompt_logprobs[1:], *reply.logprobs], strict=True)
    answers.append((tokens, [found[token].logprob for token, found in pairs]))
file.write_text(json.dumps(answers))
