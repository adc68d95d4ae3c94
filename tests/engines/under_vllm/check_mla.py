"""DeepSeek V3 and V3.2 in the whole engine, against transformers."""

from functools import partial

import pytest
import torch
import transformers
from collector import no_earlier_engine  # noqa: F401
from vllm import LLM, ModelRegistry, SamplingParams, _cpu_ops, _custom_ops
from vllm.model_executor.layers import mla
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM

from attnc import Indexer, Op
from attnc.integrations.transformers import register
from attnc.tuned import stored
from support import models, spy

SMALL = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 256},
    **{"qk_nope_head_dim": 16, "v_head_dim": 24, "max_position_embeddings": 128},
    **{"initializer_range": 0.1, "eos_token_id": None},
}
TOP, NEW, F32 = 12, 3, 2e-5
BF16 = 5e-3  # what rounding the keys' rotary part may cost

ModelRegistry.register_model("DeepseekV3ForCausalLM", DeepseekV3ForCausalLM)
ModelRegistry.register_model("DeepseekV32ForCausalLM", DeepseekV32ForCausalLM)


def write_rows(latent, rotary, cache, slots, kv_cache_dtype, scale, skip_scale):
    rows, kept = torch.cat([latent, rotary], -1)[: len(slots)], slots >= 0
    if kv_cache_dtype == "fp8":
        rows = (rows / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    cache[slots[kept] // cache.shape[1], slots[kept] % cache.shape[1]] = rows[kept]


def gather_rows(seq_starts, token_to_seq, num_tokens, kv_cache_dtype, scale, **tensors):
    _cpu_ops.gather_mla_context_cache_cpu(starts=seq_starts, **tensors)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """vLLM's two kernels that move latent rows are CUDA's. Prefills of over 4 rows expand."""
    monkeypatch.setattr(_custom_ops, "concat_and_cache_mla", write_rows)
    monkeypatch.setattr(_custom_ops, "gather_and_maybe_dequant_cache", gather_rows)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr("attnc.integrations.vllm.mla.metadata._MOST_ABSORBED_ROWS", 4)


def saved(kind, folder, implementation="eager", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    model.save_pretrained(folder)
    return model.eval()


def engine(folder, **options):
    options = {"dtype": "float32", "max_num_batched_tokens": 24, "max_num_seqs": 4} | options
    return LLM(str(folder), attention_backend="ATTNC", skip_tokenizer_init=True, **options)


def replies(llm, *lengths):
    """Each request's tokens, and the log-probabilities of those that it made."""
    prompts = [{"prompt_token_ids": torch.randint(3, 64, (n,)).tolist()} for n in lengths]
    sampling = SamplingParams(temperature=0, max_tokens=NEW, logprobs=8, detokenize=False)
    return [
        (each.prompt_token_ids + list(each.outputs[0].token_ids)[:-1], each.outputs[0].logprobs)
        for each in llm.generate(prompts, sampling, use_tqdm=False)
    ]


@torch.inference_mode()
def worst(model, answered):
    errors = []
    for tokens, found in answered:
        expected = model(torch.tensor([tokens])).logits[0, -NEW:].log_softmax(-1)
        for ours, theirs in zip(found, expected, strict=True):
            errors += [ours[token].logprob - theirs[token] for token in ours]
    return torch.stack(errors).abs().max()


def steps(calls):
    """Of the first layer's calls: how it ran, and its requests."""
    kinds = {True: "absorbed", False: "expanded"}
    return {(kinds[x.op.variant.latent], *zip(x.q_lens, x.kv_lens, strict=True)) for x in calls}


def test_deepseek_v3_in_mixed_steps_with_chunked_prompts(tmp_path, monkeypatch):
    model, llm = saved("deepseek_v3", tmp_path), engine(tmp_path, block_size=16)
    calls = spy.watch(monkeypatch)
    assert worst(model, replies(llm, 3, 40, 9)) < F32
    assert steps(calls) >= {
        ("absorbed", (3, 3)),
        ("expanded", (21, 21)),
        ("absorbed", (1, 4), (4, 4)),
        ("expanded", (19, 21)),  # the context of a prompt's second part
    }


@pytest.mark.exhaustive
def test_a_latent_model_s_spec_means_what_it_does_in_transformers(tmp_path, monkeypatch):
    register()
    spec = models.SPEC.replace("(4 * heads)", "(heads + kv_heads + head_dim / 10 + g)")
    model = saved("deepseek_v3", tmp_path, "attnc", attnc_spec=spec)
    answered = replies(engine(tmp_path), 30, 5)
    assert worst(model, answered) < F32
    model.config.attnc_spec = None
    assert worst(model, answered) > 100 * F32


@pytest.mark.exhaustive
def test_a_window_holds_after_its_blocks_are_freed(tmp_path, monkeypatch):
    register()
    monkeypatch.setattr(mla, "MLAAttention", partial(mla.MLAAttention, sliding_window=7))
    model = saved("deepseek_v3", tmp_path, "attnc")
    model.config.attnc_spec = "attention layer extends model { mask = super.mask and window(7) }"
    assert worst(model, replies(engine(tmp_path, block_size=16), 60, 5)) < F32


@pytest.mark.exhaustive
def test_deepseek_v32_reads_the_656_byte_rows_that_vllm_writes(tmp_path, monkeypatch):
    sizes = {"index_topk": 32, "index_n_heads": 4, "num_hidden_layers": 1, "kv_lora_rank": 512}
    model, pages, attend = saved("deepseek_v32", tmp_path, **sizes), [], Op.__call__
    options = {"kv_cache_dtype": "fp8_ds_mla", "additional_config": {"attnc_indexer": True}}
    llm = engine(tmp_path, block_size=64, **options)

    def watched(op, q, cache, values, cu_q_lens, kv_lens, table, **keywords):
        pages.append(cache[table[0, 0], : kv_lens[0], 0].clone())
        return attend(op, q, cache, values, cu_q_lens, kv_lens, table, **keywords)

    monkeypatch.setattr(Op, "__call__", watched)
    answered = replies(llm, 4)
    codes, scales, _ = pages[-1].split([512, 16, 128], 1)
    values = codes.view(torch.float8_e4m3fn).float().view(-1, 4, 128)
    latent = (values * scales.contiguous().view(torch.float32)[..., None]).view(1, -1, 512)
    model.model.layers[0].self_attn.kv_a_layernorm.register_forward_hook(lambda *call: latent)
    assert worst(model, answered) < BF16


def test_deepseek_v32_picks_and_attends_as_transformers_does(tmp_path, monkeypatch):
    sizes = {"index_topk": TOP, "index_n_heads": 4, "num_hidden_layers": 1}
    model, picked, pick = saved("deepseek_v32", tmp_path, **sizes), [], Indexer.__call__
    llm = engine(tmp_path, block_size=64, additional_config={"attnc_indexer": True})
    monkeypatch.setattr(Indexer, "__call__", lambda *a, **k: picked.append(pick(*a, **k).clone()))
    calls = spy.watch(monkeypatch)

    # Every key of a short prompt is picked.
    assert worst(model, replies(llm, TOP - NEW)) < F32
    assert ("expanded", (9, 9)) in steps(calls)

    # vLLM's indexer rounds to fp8, so near ties fall otherwise. transformers is given its picks.
    picked.clear()
    answered, own = replies(llm, 33), []
    ours = torch.cat(picked)

    def replaced(module, arguments, theirs):
        own.append(theirs[0])
        return ours.where(ours >= 0, ours[:, :1])[None]

    model.model.layers[0].self_attn.indexer.register_forward_hook(replaced)
    assert worst(model, answered) < F32
    rows = zip(ours[TOP:].tolist(), own[0][TOP:].tolist(), strict=True)
    assert sum(len({*a} & {*b}) for a, b in rows) > 0.9 * ours[TOP:].numel()


def test_deepseek_v4_is_refused_as_it_would_take_another_backend(tmp_path):
    ModelRegistry.register_model("DeepseekV4ForCausalLM", DeepseekV3ForCausalLM)
    names = {"architectures": ["DeepseekV4ForCausalLM"]}
    transformers.AutoConfig.for_model("deepseek_v4", **names).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not support `deepseek_v4`"):
        engine(tmp_path)


@pytest.mark.exhaustive
def test_kernels_are_built_before_the_first_request(tmp_path, monkeypatch):
    model = saved("deepseek_v3", tmp_path, num_hidden_layers=1)
    llm = engine(tmp_path, additional_config={"attnc_target": "triton"})
    calls = spy.watch(monkeypatch)
    monkeypatch.setattr(stored, "kernels", None)  # which would build
    assert worst(model, replies(llm, 30)) < F32
    assert {call.op.target for call in calls} == {"triton"}


@pytest.mark.exhaustive
def test_an_fp8_cache_is_read_with_the_layer_s_scale(tmp_path):
    model, llm = saved("deepseek_v3", tmp_path), engine(tmp_path, kv_cache_dtype="fp8")
    for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        layer._k_scale.fill_(0.25)
    assert F32 < worst(model, replies(llm, 3, 11)) < 0.05
