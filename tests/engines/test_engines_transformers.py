"""Models with `attn_implementation="attnc"` against the same models with eager attention."""

import inspect

import pytest
import torch
import transformers
from transformers import masking_utils

import attnc
from attnc import InputError, TargetError
from attnc.call.op import dense_series
from attnc.integrations.transformers import register
from support import recipes, spy
from support.emulator import EmulatedCuda, EmulatedModule
from support.machine import has_gpu
from support.models import (
    F32,
    LENGTH,
    MODELS,
    PADDINGS,
    SPAN,
    VOCABULARY,
    assert_same,
    assert_same_generation,
    batch,
    pair,
    small,
)


@pytest.fixture(autouse=True)
def registered():
    register()
    with torch.no_grad():
        yield


def skip_if_eager_fails_too(kind, cache):
    takes = inspect.signature(masking_utils.create_chunked_causal_mask).parameters
    if (kind, cache) == ("llama4_text", "static") and "block_sequence_ids" not in takes:
        pytest.skip("this release of transformers cannot run Llama 4 with a static cache")


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", MODELS)
def test_logits_past_a_window_and_a_chunk_border(kind, padding, device, monkeypatch):
    calls = spy.watch(monkeypatch)
    assert_same(pair(small(kind), device), batch(padding, device))
    assert [call.q_lens for call in calls] == [[LENGTH] * 3] * 2
    spec = calls[0].op.variant.listing
    assert all(words in spec for words in MODELS[kind][1])
    assert ("kept[r, k]" in spec) == (padding == "holes")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", MODELS)
def test_generate_from_a_left_padded_batch(kind, cache, device):
    skip_if_eager_fails_too(kind, cache)
    models = pair(small(kind), device)
    assert_same_generation(models, batch("left", device), cache_implementation=cache)


def test_beams(device):
    assert_same_generation(pair(small("gpt_oss"), device), batch("left", device), num_beams=2)


@pytest.mark.exhaustive
@pytest.mark.kernels_only
@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_every_target_generates(kind, target, device):
    skip_if_eager_fails_too(kind, "static")
    register(target)
    options = {"max_new_tokens": 3, "cache_implementation": "static"}
    assert_same_generation(pair(small(kind), device), batch("left", device), **options)


@pytest.mark.parametrize(
    "kind",
    [
        name if name == "gpt_oss" else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in MODELS
    ],
)
@pytest.mark.triton
def test_triton_s_kernels_generate(kind, device, monkeypatch):
    register("triton")
    calls = spy.watch(monkeypatch)
    assert_same_generation(pair(small(kind), device), batch("left", device), max_new_tokens=2)
    assert [call.op.target for call in calls] == ["triton"] * 4


@pytest.mark.exhaustive
@pytest.mark.kernels_only
def test_every_target_in_bf16(target, device):
    register(target)
    models, inputs = pair(small("gemma2", head_dim=64), device), batch("left", device)
    exact, rows = models[1](**inputs).logits, inputs["attention_mask"].bool()
    ours, eager = ((m.bfloat16()(**inputs).logits - exact)[rows].abs().max() for m in models)
    assert ours < 2 * eager


@pytest.mark.parametrize("kind", ["mistral", "llama4_text"])
def test_hidden_keys_are_not_read(kind, device):
    register("triton")
    model, _ = pair(small(kind, num_hidden_layers=1), device)
    keys, values = torch.randn(2, 3, 2, LENGTH - 1, 16, device=device)
    values[:, :, : LENGTH - SPAN] = torch.nan
    cache, inputs = transformers.DynamicCache(), batch("left", device)
    cache.update(keys, values, 0)
    logits = model(inputs["input_ids"][:, -1:], inputs["attention_mask"], past_key_values=cache)[0]
    assert logits.isfinite().all()


def test_the_cache_is_read_in_place_and_layers_share_an_op(device, monkeypatch):
    calls, (model, _) = spy.watch(monkeypatch), pair(small("llama"), device)
    cache = transformers.DynamicCache()
    model(**batch("left", device), past_key_values=cache)
    assert [call.k_cache.data_ptr() for call in calls] == [x.keys.data_ptr() for x in cache.layers]
    assert calls[0].op is calls[1].op


@pytest.mark.parametrize("kind", ["mistral", "llama4_text"])
def test_sequences_packed_into_one_row(kind, device):
    positions = torch.cat([torch.arange(length) for length in (9, 1, 11)]).to(device)[None]
    inputs = batch("none", device) | {"position_ids": positions, "use_cache": False}
    assert_same(pair(small(kind), device), inputs)


def test_gemma3_s_images(device):
    vision = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 1, "image_size": 12, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=small("gemma3_text"),
        vision_config=vision,
        mm_tokens_per_image=9,
        image_token_index=1,
        initializer_range=0.2,
    )
    inputs = batch("none", device)
    for row, start in enumerate([0, 5, 12]):  # each image is longer than the window
        inputs["input_ids"][row, start : start + 9] = 1
    inputs["token_type_ids"] = (inputs["input_ids"] == 1).long()
    inputs["pixel_values"] = torch.randn(3, 3, 12, 12, device=device)
    models = pair(config, device, transformers.AutoModelForImageTextToText)
    assert_same(models, inputs)
    assert_same_generation(models, inputs, max_new_tokens=2)


def test_an_encoder_with_a_two_sided_window(device):
    config = small("modernbert", local_attention=SPAN, global_attn_every_n_layers=2, head_dim=8)
    models = pair(config, device, transformers.AutoModel)
    assert_same(models, batch("right", device), "last_hidden_state")


@pytest.mark.filterwarnings("error::attnc.SpecWarning")
def test_cross_attention(device):
    sizes = {
        f"{part}coder_{name}": 2 for part in ("en", "de") for name in ("layers", "attention_heads")
    }
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "d_model": 32}
    config = transformers.BartConfig(vocab_size=VOCABULARY, init_std=0.2, **sizes)
    models = pair(config, device, transformers.AutoModelForSeq2SeqLM)
    assert_same_generation(models, batch("holes", device))


def test_autocast(device, monkeypatch):
    calls, (ours, eager) = spy.watch(monkeypatch), pair(small("mistral"), device)
    inputs = batch("none", device)
    exact = eager(**inputs).logits
    with torch.autocast(device.type, torch.bfloat16):
        errors = [(model(**inputs).logits - exact).abs().max() for model in (ours, eager)]
    assert errors[0] < 2 * errors[1]
    assert {str(call.op.variant.dtype) for call in calls} == {"bf16"}


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"attention_mask": torch.ones(3, 1, LENGTH, 2)}, "`attention_mask`"),
        ({"output_attentions": True}, "`output_attentions`"),
        ({"cu_seq_lens_q": torch.tensor([[0, 9, 21]])}, "`cu_seq_lens_q`"),
        ({"cu_seq_lens_k": torch.tensor([0, 9, 63])}, "`cu_seq_lens_q`"),
        ({"cu_seq_lens_q": torch.tensor([0])}, "at least two offsets"),
        ({"position_bias": torch.zeros(1)}, "`position_bias`"),
        ({"a_new_idea": 0}, "`a_new_idea`"),
    ],
)
def test_a_keyword_that_it_cannot_honour_is_refused_by_name(keywords, named):
    model, _ = pair(small("mistral"), "cpu")
    with pytest.raises(InputError, match=named):
        model(**batch("none", "cpu"), **keywords)


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss"])
def test_gradients_are_eager_attention_s(kind, device):
    inputs, found = batch("none", device), []
    for model in pair(small(kind), device):
        with torch.enable_grad():
            model(**inputs, labels=inputs["input_ids"]).loss.backward()
        found.append({name: each.grad for name, each in model.named_parameters()})
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_dropout_and_other_dtypes_are_refused():
    model, _ = pair(small("mistral", attention_dropout=0.1), "cpu")
    inputs = batch("none", "cpu")
    with pytest.raises(InputError, match="float64"):
        model.double()(**inputs)
    with pytest.raises(InputError, match="`dropout`"):
        model.float().train()(**inputs)


def test_a_mask_function_of_a_model_s_own_is_traced_or_refused_by_name(device):
    def outputs(predicate):
        for model in pair(small("mistral"), device):
            embeds = model.model.embed_tokens(torch.arange(2, 12, device=device)[None])
            mask = masking_utils.create_causal_mask(
                model.config, embeds, None, None, and_mask_function=predicate
            )
            places = model.model.rotary_emb(embeds, torch.arange(10, device=device)[None])
            yield model.model.layers[0].self_attn(embeds, places, mask)[0]

    ours, eager = outputs(lambda batch, head, q, k: (q - k) % 2 == 0)
    assert (ours - eager).abs().max() < F32
    with pytest.raises(InputError, match="`atan`"):
        next(outputs(lambda batch, head, q, k: torch.atan(k) > 1))


@pytest.mark.parametrize("kind", ["bloom", "openai-gpt", "mamba", "gpt_neo"])
def test_a_model_that_would_run_without_attnc_is_refused(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_layers": 1, "attention_types": [[["global"], 1]]}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes)
    make = transformers.AutoModelForCausalLM.from_config
    model = make(config, attn_implementation="eager")
    for choice in "attnc", {"": "attnc"}:
        with pytest.raises(InputError, match=type(model).__name__):
            model.set_attn_implementation(choice)
    with pytest.raises(InputError, match="code of its own"):
        make(config, attn_implementation="attnc")


@pytest.mark.parametrize("kind", ["bools", "floats", "by_head"])
def test_a_ready_made_mask(kind, device):
    ours, eager = pair(small("gemma2"), device)
    shape = (1, 4, LENGTH, LENGTH) if kind == "by_head" else (3, 1, LENGTH, LENGTH)
    seen = (torch.rand(shape) < 0.5).logical_or(torch.eye(LENGTH)).to(device)
    added = torch.randn(shape, device=device) * (kind != "bools")
    added = added.where(seen, torch.finfo(torch.float32).min)
    ids = batch("none", device)["input_ids"]
    logits = ours(ids, attention_mask=seen if kind == "bools" else added).logits
    assert (logits - eager(ids, attention_mask=added).logits).abs().max() < F32


def test_pixtral_s_images_see_only_themselves(device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "patch_size": 4}
    config = transformers.PixtralVisionConfig(num_hidden_layers=1, initializer_range=0.2, **sizes)
    inputs = {"pixel_values": torch.randn(2, 3, 12, 12, device=device)}
    inputs["image_sizes"] = torch.tensor([[12, 12], [8, 12]])
    assert_same(pair(config, device, transformers.AutoModel), inputs, "last_hidden_state")


def test_the_mask_of_the_last_queries_stays_a_spec(device):
    embeds, config = torch.empty(1, 9, 0, device=device), pair(small("llama"), device)[0].config
    mask = masking_utils.create_causal_mask(config, embeds, None, None)
    assert not torch.is_tensor(last := mask[:, :, -2:]) and torch.is_tensor(mask[:, :, :2])
    assert (last == 0)[0, 0].tolist() == [[True] * 8 + [False], [True] * 9]


def test_t5_s_position_bias_and_its_gradient(device):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=1, **sizes)
    models, inputs = (
        pair(config, device, transformers.AutoModelForSeq2SeqLM),
        batch("right", device),
    )
    inputs["attention_mask"][:, 0] = 1
    assert_same_generation(models, inputs, max_new_tokens=2)
    found = []
    for model in models:
        with torch.enable_grad():
            model(**inputs, labels=inputs["input_ids"][:, :5].clone()).loss.backward()
        found.append({name: each.grad for name, each in model.named_parameters()})
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_model_that_computes_with_its_mask_gets_eager_attention_s(device, monkeypatch):
    calls = spy.watch(monkeypatch)
    assert_same(pair(small("doge", keep_window_size=LENGTH), device), batch("left", device))
    assert len(calls) == 2


def test_deepseek_v32_attends_to_its_indices(device, monkeypatch):
    widths = {"q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8, "index_head_dim": 16}
    widths |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "head_dim": 8}
    config = small("deepseek_v32", num_key_value_heads=4, index_topk=5, **widths)
    calls = spy.watch(monkeypatch)
    assert_same(pair(config, device), batch("none", device))
    assert [call.keywords["picks"].shape for call in calls] == [(3 * LENGTH, 5)] * 2


def test_a_wrong_target_fails_at_once():
    with pytest.raises(TargetError, match="tritan"):
        attnc.integrations.transformers.register("tritan")


@pytest.mark.network
def test_the_recipe_gives_smollm2_s_greedy_tokens(device, monkeypatch):
    calls, options = spy.watch(monkeypatch), {"max_new_tokens": 8, "do_sample": False}
    names = recipes.run("transformers.md", "Use")
    model, inputs, tokens = names["model"].to(device), names["batch"].to(device), names["tokens"]
    if device.type != "cpu":
        calls.clear()
        tokens = model.generate(**inputs, **options)
    model.set_attn_implementation("eager")
    assert tokens.tolist() == model.generate(**inputs, **options).tolist()
    assert not inputs["attention_mask"][:, 0].all()
    assert len(calls) == 8 * model.config.num_hidden_layers


@pytest.mark.exhaustive
@pytest.mark.network
@pytest.mark.parametrize("target", ["triton", "sycl"], indirect=True)
def test_generated_kernels_give_smollm2_s_greedy_tokens(target, device, monkeypatch):
    """The recipe's `auto` is the reference on a CPU."""
    names = recipes.run("transformers.md", "Use")
    model, inputs = names["model"].to(device), names["batch"].to(device)
    register(target)
    calls, options = spy.watch(monkeypatch), {"max_new_tokens": 8, "do_sample": False}
    tokens = model.generate(**inputs, **options)
    assert [call.op.target for call in calls] == [target] * 8 * model.config.num_hidden_layers
    model.set_attn_implementation("eager")
    assert tokens.tolist() == model.generate(**inputs, **options).tolist()


@pytest.mark.exhaustive
@pytest.mark.cuda
@pytest.mark.parametrize("padding", ["left", "holes"])
def test_on_cuda_a_pass_plans_once_and_then_launches_one_kernel_a_layer(padding, monkeypatch):
    module, target, device = EmulatedModule, EmulatedCuda("sm_90a"), "cpu"
    if has_gpu():
        from attnc.targets.cuda.driver import Module as module

        target = device = "cuda"
    register(target)
    launched, launch = [], module.launch
    monkeypatch.setattr(module, "launch", lambda *a: launched.append(len(a[2])) or launch(*a))
    model, _ = pair(small("llama", head_dim=64, num_hidden_layers=3), device)
    options = batch(padding, device) | {"max_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found = model.bfloat16().generate(**options).logits
    first, *others = launched[-3:]
    assert first > 1 and others == [1, 1]

    monkeypatch.setattr(
        "attnc.integrations.transformers.attention.dense_series", lambda *a, **k: None
    )
    assert all(map(torch.equal, found, model.generate(**options).logits))
    assert launched[-3:] == [first] * 3


@pytest.mark.exhaustive
@pytest.mark.cuda
@torch.no_grad()
def test_on_cuda_a_mask_that_is_used_again_follows_a_new_spec():
    target, device = ("cuda", "cuda") if has_gpu() else (EmulatedCuda("sm_90a"), "cpu")
    register(target)
    model = pair(small("llama", head_dim=64), device)[0].bfloat16()
    ids = torch.arange(3, 23, device=device)[None]
    mask = masking_utils.create_causal_mask(model.config, model.model.embed_tokens(ids), None, None)
    before = model(ids, attention_mask=mask).logits
    model.config.attnc_spec = "attention layer extends model { mask = super.mask and window(2) }"
    after = model(ids, attention_mask=mask).logits
    assert torch.equal(after, model(ids).logits) and not torch.equal(after, before)


@pytest.mark.exhaustive
@pytest.mark.cuda
@pytest.mark.parametrize("q_len", [1, 40])
def test_on_cuda_a_series_follows_a_cache_that_grows_and_refuses_other_tensors(q_len):
    target, device = ("cuda", "cuda") if has_gpu() else (EmulatedCuda("sm_90a"), "cpu")
    op = attnc.compile("attention a { heads = 4; kv_heads = 2; head_dim = 64 }", target=target)
    q = torch.randn(2, 4, q_len, 64, device=device).bfloat16()
    pool = torch.randn(2, 2, 2, 2, 300, 68, device=device).bfloat16()
    for length, is_aligned in (50, True), (51, True), (300, True), (170, False):
        layers = pool[..., :length, :64].contiguous() if is_aligned else pool[..., :length, :64]
        series = dense_series(op, q, *layers[0])
        for k, v in layers:
            assert series.fits((q, k, v))
            assert torch.equal(series.attend(q, k, v), op.dense(q, k, v).transpose(1, 2))
    for other in v[:, :, 1:], v.contiguous(), v.half(), v.detach().requires_grad_():
        assert not series.fits((q, k, other))
    with pytest.raises(InputError, match="kv_len"):
        dense_series(op, q, k, v[:, :, 1:])
