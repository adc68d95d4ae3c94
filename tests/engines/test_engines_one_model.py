"""One model with a spec: trained in transformers, saved, and served by vLLM and by SGLang."""

import pytest
import torch
import transformers

from attnc.integrations.transformers import register
from support import completions, models
from support.machine import has_gpu

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
DEVICE, CHUNK = ("cuda", 256) if has_gpu() else ("cpu", 32)
LENGTHS, NEW, CONTEXT = (3 * CHUNK - 7, 3, CHUNK // 3, CHUNK + 1), 6, 1024
# Of a log-probability in f16, after two layers. Without its spec the model is off by over 0.5.
F16 = 0.02
OPTIONS = {
    "sglang": {
        **{"attention-backend": "attnc", "chunked-prefill-size": CHUNK},
        **{"max-total-tokens": 4 * CONTEXT, "max-running-requests": 4},
        **{"sampling-backend": "pytorch", "grammar-backend": "none"},
    },
    "vllm": {
        **{"attention_backend": "ATTNC", "max_num_batched_tokens": CHUNK, "max_num_seqs": 4},
        **{"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.05},
        **{"compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}},
        **{"kernel_config": {"enable_jit_warmup": False}},
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    register()
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    config = models.small("llama", **SIZES, attnc_spec=models.SPEC, max_position_embeddings=CONTEXT)
    model = models.pair(config, DEVICE)[0].train()
    optimiser, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    ids = torch.randint(3, models.VOCABULARY, (4, CHUNK), device=DEVICE)
    for _ in range(10):
        with torch.autocast(DEVICE, torch.bfloat16):
            losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
    model.half().save_pretrained(folder)
    return folder


@torch.inference_mode()
def log_probabilities(model, tokens):
    ids = torch.tensor([tokens], device=model.device)
    every = model(ids).logits[0, :-1].float().log_softmax(-1)
    return every.gather(1, ids[0, 1:, None])[:, 0].cpu()


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", OPTIONS)
def test_a_server_gives_the_log_probabilities_of_transformers(engine, saved, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    torch.manual_seed(1)
    prompts = [torch.randint(3, models.VOCABULARY, (length,)).tolist() for length in LENGTHS]
    answers = getattr(completions, engine)(saved, prompts, NEW, OPTIONS[engine], tmp_path)
    assert [len(tokens) for tokens, _ in answers] == [length + NEW for length in LENGTHS]

    def difference(model):
        errors = [log_probabilities(model, tokens) - torch.tensor(x) for tokens, x in answers]
        return float(torch.cat(errors).abs().max())

    model = load(saved, attn_implementation="attnc").to(DEVICE)
    plain = load(saved, attn_implementation="eager", attnc_spec=None).to(DEVICE)
    found = [*map(difference, (model, models.written_out(model).float(), plain))]
    print(f"{engine}, from transformers, the spec written out and no spec: {found}")
    assert found[0] < F16 and found[1] < F16 and found[2] > 25 * F16
