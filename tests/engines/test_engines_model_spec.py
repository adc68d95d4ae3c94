"""`attnc_spec`: what it makes of a layer, and models of transformers that have one."""

import copy

import pytest
import torch
import transformers

import attnc
from attnc import InputError, SpecError
from attnc.integrations import KEY
from attnc.integrations.layers import Custom, Layer, op_for
from attnc.integrations.transformers import register
from support import recipes, spy
from support.models import F32, LENGTH, SPEC, batch, pair, small, written_out

LAYER = Layer((4, 2, 8, 8), torch.float32, torch.float32, 0.3, "window(16)", has_sinks=True)
SHAPE = "heads = 4; kv_heads = 2; head_dim = 8; dtype = f32; scale = 0.3"


@pytest.fixture(autouse=True)
def registered():
    register()
    with torch.no_grad():
        yield


def block(statements):
    return f"attention layer extends model {{ {statements} }}"


def layer_op(statements, index=0, layer=LAYER, **settings):
    return op_for("layer", "reference", layer, Custom(block(statements), index, **settings))


def with_spec(kind, device, **settings):
    model, _ = pair(small(kind, **settings), device)
    model.config.attnc_spec = SPEC
    return model, written_out(model)


@pytest.mark.parametrize(
    "statements",
    [
        "mask = super.mask or first(2) and not k == 1",
        "mask = causal and (q - k) % 3 != 1 and (k >> 1 ^ (h & 1)) < q ** 2 // 5 - -1",
        "mask = causal and floor(k * 0.1 * 3) * 1.0 <= q / 3 and k > -2147483647 - 1",
        "score = -inf if k == 3 else softcap(s, 2.0) * max(g, 0.5, k / 9) - abs(q - k) ** 0.5",
        "let x0 = 2; let sinks_ = -1e-3; scale = super.scale / x0; sink = super.sink + sinks_ * q",
        "sink = none; score = s + exp(-k) + log2(q + 1) - sigmoid(h) * (q - k)",
    ],
)
def test_a_layer_means_what_the_same_text_means_in_a_file(statements):
    model = (
        f"attention model {{ {SHAPE}; mask = window(16)\ninput sinks: f32[4]; sink = sinks[h] }}"
    )
    plain = attnc.compile(f"{model}\n{block(statements)}", "layer", target="reference")
    q, (k, v), sinks = torch.randn(1, 4, 24, 8), torch.randn(2, 1, 2, 24, 8), torch.randn(4)
    ours = layer_op(statements).dense(q, k, v, sinks=sinks)
    torch.testing.assert_close(ours, plain.dense(q, k, v, sinks=sinks), rtol=0, atol=1e-6)


def test_layers_that_come_out_alike_share_an_op():
    ops = [
        layer_op("mask = super.mask and (layer_index % 4 == 3 or first(4))", n) for n in range(8)
    ]
    assert [ops.index(op) for op in ops] == [0, 0, 0, 3, 0, 0, 0, 3]


def test_a_spec_s_own_layer_index_wins():
    assert layer_op("let layer_index = 2; mask = window(layer_index)", 5) is layer_op(
        "mask = window(2)"
    )


def test_a_shard_counts_heads_as_the_whole_model_does():
    statements = "score = s - (h + 3 * g) * (q - k) / heads"
    whole = LAYER._replace(has_sinks=False)
    shard = layer_op(statements, layer=whole._replace(shape=(2, 1, 8, 8)), shard=(2, 4, 2))
    q, (k, v) = torch.randn(1, 4, 9, 8), torch.randn(2, 1, 2, 9, 8)
    expected = layer_op(statements, layer=whole).dense(q, k, v)[:, 2:]
    torch.testing.assert_close(shard.dense(q[:, 2:], k[:, 1:], v[:, 1:]), expected)


@pytest.mark.parametrize(
    ("mask", "refusal"),
    [
        ("super.mask and (k % 2 == 0 or first(1))", None),
        ("window(16)", None),
        ("k <= q and not k + 15 < q", None),
        ("abs(q - k) < 16 and causal", None),
        ("window(4) if h < 2 else super.mask", None),
        ("window(17)", "which the cache drops"),
        ("super.mask or first(4)", "which the cache drops"),
        ("window(4) if h < 2 else causal", "which the cache drops"),
        ("super.mask or q - k == 20", "which the cache drops"),
        ("abs(q - k) < 4", "after the query"),
        ("super.mask or k == q + 1", "after the query"),
    ],
)
def test_keys_that_an_engine_lacks_are_refused(mask, refusal):
    if refusal is None:
        assert layer_op(f"mask = {mask}", kept=16, is_stepwise=True) is layer_op(f"mask = {mask}")
    else:
        with pytest.raises(InputError, match=refusal):
            layer_op(f"mask = {mask}", kept=16, is_stepwise=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\nuse "other.attn"\n' + block(""), "attnc_spec:2:5: `use` is refused"),
        ("attention other extends model {}", "no block named `layer`"),
        ("attention layer { heads = 4; head_dim = 16 }", "does not extend `model`"),
        ("attention model {}\n" + block(""), "the engine's block"),
        (block("input x: f32; score = s * x"), "no engine has a value for the input `x`"),
        (block("mask = " + "(" * 500 + "true" + ")" * 500), "nest"),
        ("def f(page) = page\n" + block("mask = k < f(page)"), "attnc_spec:2:46: `page` differs"),
        (7, "expected a spec's text"),
    ],
    ids=range(8),
)
def test_a_text_that_no_engine_could_run_is_refused_as_the_model_is_built(text, message):
    config = small("llama", attnc_spec=text)
    with pytest.raises(attnc.AttncError, match=message):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attnc")


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("heads = 8", "sets `heads` to 8"),
        ("kv_dtype = fp8_e4m3", "sets `kv_dtype`"),
        ("v_dtype = fp8_e5m2", "sets `v_dtype`"),
        ("mask = super.mask and kv_len - k < 9", "`kv_len` depends on how an engine batches"),
        ("\n\nmask = windw(3)", "attnc_spec:3:8"),
    ],
)
def test_what_is_the_engine_s_to_say_is_refused(statements, message):
    with pytest.raises((InputError, SpecError), match=message):
        layer_op(statements)


def test_a_spec_may_permit_e4m3_products_on_an_engine_s_fp8_cache():
    layer = Layer((4, 2, 64, 64), torch.bfloat16, torch.float8_e4m3fn, 0.3, "causal")
    assert layer_op("product_dtype = fp8_e4m3", layer=layer).variant.e4m3_products
    assert not layer_op("", layer=layer).variant.e4m3_products


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2"])
@pytest.mark.parametrize("padding", ["left", "right"])
def test_positions_count_from_the_first_real_token(kind, padding, device):
    (model, written), inputs = with_spec(kind, device), batch(padding, device)
    for ids, kept, logits in zip(*inputs.values(), model(**inputs).logits, strict=True):
        if (kept := kept.bool()).any():
            assert (logits[kept] - written(ids[None, kept]).logits[0]).abs().max() < F32


@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens_q"])
def test_positions_count_from_each_packed_sequence(marked_by, device):
    (model, written), lengths = with_spec("mistral", device), [9, 1, 11]
    ids = batch("none", device)["input_ids"][:1]
    marks = {"position_ids": torch.cat([*map(torch.arange, lengths)]).to(device)[None]}
    marks["use_cache"] = marked_by != "position_ids"
    if marked_by == "cu_seq_lens_q":
        marks[marked_by] = torch.tensor([0, 9, 10, 21], device=device)
    expected = torch.cat([written(part).logits for part in ids.split(lengths, 1)], 1)
    assert (model(ids, **marks).logits - expected).abs().max() < F32


def test_positions_skip_the_padding_before_each_packed_sequence(device):
    (model, written), ids = with_spec("llama", device), batch("none", device)["input_ids"][:2]
    kept, parts = torch.zeros_like(ids), [(0, slice(3, 9)), (0, slice(11, 21)), (1, slice(1, 15))]
    for part in parts:
        kept[part] = 1
    logits = model(ids, kept, cu_seq_lens_q=torch.tensor([0, 9, 21, 36], device=device)).logits
    for part in parts:
        assert (logits[part] - written(ids[part][None]).logits[0]).abs().max() < F32


def test_a_spec_that_ignores_the_model_s_mask_sees_only_its_own_sequence(device):
    (model, _), ids = pair(small("llama"), device), batch("none", device)["input_ids"][:1]
    model.config.attnc_spec = block("mask = true")
    expected = torch.cat([model(part).logits for part in ids.split([9, 12], 1)], 1)
    places = torch.cat([torch.arange(9), torch.arange(12)]).to(device)[None]
    assert (model(ids, position_ids=places, use_cache=False).logits - expected).abs().max() < F32
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    static, dynamic = (
        model.generate(ids, **options, cache_implementation=name, disable_compile=True).logits
        for name in ("static", "dynamic")
    )
    assert (torch.stack(static) - torch.stack(dynamic)).abs().max() < F32


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, device):
    (model, written), inputs = with_spec("gemma2", device), batch("left", device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(**inputs, **options, cache_implementation=cache, disable_compile=True)
    for row, padding in enumerate((inputs["attention_mask"] == 0).sum(1)):
        expected = written(made.sequences[None, row, padding:-1]).logits[0, -4:]
        assert (torch.stack(made.logits)[:, row] - expected).abs().max() < F32


def test_a_cache_that_has_dropped_keys_of_the_spec_s_is_refused(device):
    (model, _), ids = pair(small("mistral"), device), batch("none", device)["input_ids"]
    model.config.attnc_spec = block("mask = super.mask or first(2)")
    with pytest.raises(InputError, match="which the cache drops"):
        model.generate(ids, max_new_tokens=2)


def test_a_mask_tensor_is_refused(device):
    model, _ = with_spec("llama", device)
    with pytest.raises(InputError, match="where sequences begin"):
        model(**batch("none", device), attention_mask=torch.zeros(3, 1, LENGTH, LENGTH))


def test_a_saved_model_keeps_its_spec_and_does_not_run_without_attnc(tmp_path, monkeypatch):
    (model, written), inputs = with_spec("llama", "cpu"), batch("none", "cpu")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(InputError, match="which `sdpa` would ignore"):
        loaded(**inputs)
    loaded.set_attn_implementation("attnc")
    assert (loaded(**inputs).logits - written(**inputs).logits).abs().max() < F32
    loaded.config.attnc_spec, calls = None, spy.watch(monkeypatch)
    loaded(**inputs)
    assert calls[0].op is calls[1].op


def with_images(device):
    vision = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(text_config=small("gemma3_text"), vision_config=vision)
    return pair(config, device, transformers.AutoModelForImageTextToText)[0]


def test_the_spec_of_a_model_with_images_is_for_its_text(device):
    model = with_images(device)
    pixels = torch.randn(1, 3, 224, 224, device=device)[..., :32, :32]
    model.config.attnc_spec, inputs = SPEC, batch("none", device)
    assert (model(**inputs).logits - written_out(model)(**inputs).logits).abs().max() < F32
    tower = model.model.vision_tower
    seen = tower(pixels, interpolate_pos_encoding=True)[0]
    model.config.attnc_spec = None
    assert torch.equal(seen, tower(pixels, interpolate_pos_encoding=True)[0])


def test_every_way_into_a_model_runs_the_spec_that_its_configs_have_now():
    model, ids = with_images("cpu"), batch("none", "cpu")["input_ids"]
    whole, text, part = model.config, model.config.text_config, model.model.language_model
    plain, changed = part(ids)[0], written_out(model).model.language_model(ids)[0]
    for texts in (SPEC, None), (SPEC, SPEC), (None, SPEC), (None, None), (SPEC, None):
        whole.attnc_spec, text.attnc_spec = texts
        for way in part.forward, part, model.model:
            assert (way(ids)[0] - (changed if any(texts) else plain)).abs().max() < F32
    text.attnc_spec = block("")
    with pytest.raises(InputError, match="differ in `attnc_spec`"):
        model(ids)
    text.attnc_spec = None
    model.set_attn_implementation("sdpa")
    with pytest.raises(InputError, match="which `sdpa` would ignore"):
        part(ids)


def test_a_layer_that_is_put_in_later_runs_the_spec():
    (model, _), inputs = with_spec("llama", "cpu"), batch("none", "cpu")
    model(**inputs)
    model.model.layers[0] = type(model.model.layers[0])(model.config, 0)
    assert (model(**inputs).logits - written_out(model)(**inputs).logits).abs().max() < F32
    model.config = copy.deepcopy(model.config)
    with pytest.raises(InputError, match="no text layer reads the model's config"):
        model(**inputs)


def test_a_text_part_that_is_loaded_alone_keeps_the_whole_model_s_spec(tmp_path):
    part, auto = small("llama4_text"), transformers.AutoModelForCausalLM
    auto.from_config(part).save_pretrained(tmp_path)
    whole = transformers.Llama4Config(text_config=part.to_dict(), attnc_spec=SPEC)
    whole.save_pretrained(tmp_path)
    assert auto.from_config(whole).config.attnc_spec == SPEC
    for kind in auto, transformers.Llama4ForCausalLM:
        assert kind.from_pretrained(tmp_path).config.attnc_spec == SPEC
        assert getattr(kind.from_pretrained(tmp_path, attnc_spec=None).config, KEY, None) is None
    assert not hasattr(transformers.AutoConfig.from_pretrained(tmp_path).text_config, KEY)


@torch.enable_grad()
def test_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = recipes.run("models.md", "Use")
    saved = transformers.AutoConfig.from_pretrained("my-model")
    assert saved.attnc_spec == names["model"].config.attnc_spec
