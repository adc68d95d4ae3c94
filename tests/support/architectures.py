"""Each text architecture of transformers as a small random model, on attnc and on eager attention.

In tests/, `python -m support.architectures [TYPE ...]` prints what comes of each.
"""

import copy
import dataclasses
import re
import sys
import warnings
from functools import partial
from unittest.mock import patch

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from attnc import InputError, Op
from attnc.integrations.transformers import register

# An architecture's last class among these is the one that is tried.
_CLASSES = (
    auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
    | auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    | auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    | auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
)
KINDS = sorted(_CLASSES)
EQUAL, LEFT, REFUSED, UNTRIED = "equal", "equal but for left padding", "refused", "untried"

_VOCABULARY, _LENGTH, _MOST_PARAMETERS = 300, 12, 120e6
# Settings by the patterns of their names. None is raised.
_COUNTS = {
    r".*vocab_size.*": _VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|d_inner|n_inner|hidden_dim": 32,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 6,
    r"max_position_embeddings": 512,
    r"(mamba_)?chunk_size": 8,
    r"rotary_dim": 8,
    r"encoder_hash_byte_group_vocab|d_latents|num_latents": 64,
}
# For settings that a config leaves at None, and its model needs.
_MISSING = {"head_dim": 16, "num_key_value_heads": 4, "vocab_size": _VOCABULARY}
_MISSING |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_LOCAL = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_INDEXED = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_DRAFTING = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_ONE_STREAM = {"num_codebooks": 1, "audio_channels": 1}
_OWN = {
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 32},
    "bailing_hybrid": _HYBRID,
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    "esmc": {"vocab_size": _VOCABULARY},
    "gemma3n_audio": {"vocab_offset": 250, "vocab_size": 50, "conf_num_hidden_layers": 1},
    "gemma3n_text": _LOCAL | {"num_kv_shared_layers": 2, "intermediate_size": 32},
    "gemma3n_vision": {"vocab_offset": 200, "vocab_size": 50},
    "granitemoehybrid": _HYBRID | {"mamba_n_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "musicgen_decoder": _ONE_STREAM,
    "musicgen_melody_decoder": _ONE_STREAM,
    "qwen4_exp_text": _INDEXED | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "xmod": {"default_language": "en_XX"},
}
# What a default config needs before it can be shrunk.
_FIRST = {
    "gemma4_assistant": {"text_config": {"model_type": "gemma4_text", **_DRAFTING}},
    "musicgen": {"model_type": "musicgen_decoder"},
    "musicgen_melody": {"model_type": "musicgen_melody_decoder"},
}
_DEPTH = {r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth": 4}
_WIDTHS = {
    r"hidden_size|d_model|n_embd|emb_dim|dim|embedding_size|word_embed_proj_dim": 64,
    r"(num_|encoder_|decoder_)(attention_|key_value_|kv_)?heads|n_heads?": 4,
    r"(q|kv|o)_lora_rank": 16,
}
_HEAD = {r"head_dim|d_kv|d_head": 16}
_FILLED = _COUNTS | _DEPTH | _WIDTHS | _HEAD
# From the smallest. A model whose sizes depend on each other may need a later one.
_RECIPES = (
    _COUNTS | _DEPTH | _WIDTHS | _HEAD,
    _COUNTS | _DEPTH | _WIDTHS,
    _FILLED,
    _COUNTS | _WIDTHS | _HEAD,
    _COUNTS | _WIDTHS,
    _COUNTS | _DEPTH | _WIDTHS | {r"hidden_size": 512},
    _COUNTS | _DEPTH,
    _COUNTS | dict.fromkeys(_DEPTH, 2),
    _DEPTH,
)


def _shrunk(config, recipe):
    settings = {}
    for field in dataclasses.fields(config):
        name, value = field.name, vars(config).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, recipe)
        elif name in ("initializer_range", "init_std"):
            settings[name] = 0.1
        elif name.endswith("token_id") and isinstance(value, int | list) and recipe is not _DEPTH:
            settings[name] = 1 if name.startswith(("pad", "bos", "eos", "dec")) else _VOCABULARY - 1
        elif name in ("pad_token_id", "decoder_start_token_id") and value is None:
            settings[name] = 1
        elif name in _DRAFTING and value == 0:
            settings[name] = 0
        elif recipe is _FILLED and name in _MISSING and getattr(config, name, None) is None:
            settings[name] = _MISSING[name]
        elif type(value) is int and field.default is not None:
            for pattern, most in recipe.items():
                if re.fullmatch(pattern, name):
                    settings[name] = min(value, most)
    if getattr(config, "num_kv_shared_layers", 0) == getattr(config, "num_hidden_layers", None):
        settings["num_kv_shared_layers"] = settings.get("num_hidden_layers", 0)
    return type(config)(**settings | _OWN.get(config.model_type, {}))


def _inputs(model, padded):
    ids = torch.randint(5, 100, (2, _LENGTH), generator=torch.Generator().manual_seed(0))
    kept = torch.ones_like(ids)
    kept[1, padded] = 0
    inputs = {"input_ids": ids, "attention_mask": kept}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.flip(0)
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    if model.config.model_type == "voxtral_realtime":
        bins, frames = model.config.audio_config.num_mel_bins, model.config.audio_length_per_tok
        inputs["input_features"] = noise(2, bins, frames * _LENGTH)
    if model.config.model_type.endswith("_assistant"):
        # A drafter reads the states and the cache of the model that it drafts for.
        text = model.config.text_config
        widths = {x: text.per_layer_config[i].head_dim for i, x in enumerate(text.layer_types)}
        inputs["shared_kv_states"] = {x: noise(2, 2, 4, _LENGTH, n) for x, n in widths.items()}
        inputs["inputs_embeds"] = noise(2, _LENGTH, model.pre_projection.in_features)
    return inputs


def _forward(model, padded):
    inputs = _inputs(model, padded)
    out = model(**inputs)[0]
    return out[inputs["attention_mask"].bool()] if out.shape[:2] == (2, _LENGTH) else out


def _generated(model):
    inputs = _inputs(model, slice(0))
    inputs.pop("decoder_input_ids", None)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    return torch.stack(model.generate(**inputs, max_new_tokens=2, **options).logits)


_RUNS = {
    "right": lambda model: _forward(model, slice(-3, None)),
    "generate": _generated,
    "left": lambda model: _forward(model, slice(3)),
}


def _eager_models(kind):
    name = _CLASSES[kind]
    maker = getattr(transformers, name if isinstance(name, str) else name[0])
    for recipe in _RECIPES:
        try:
            first = {"model_type": kind} | copy.deepcopy(_FIRST.get(kind, {}))
            config = transformers.AutoConfig.for_model(**first)
            config = config if isinstance(config, maker.config_class) else config.get_text_config()
            config = _shrunk(config, recipe)
            if getattr(config, "is_encoder_decoder", False) and "CausalLM" in maker.__name__:
                config.is_encoder_decoder = False
            options = {"attn_implementation": "eager", "dtype": torch.float32}
            with torch.device("meta"):
                size = maker._from_config(copy.deepcopy(config), **options).num_parameters()
            if size > _MOST_PARAMETERS:
                raise MemoryError(f"it has {size} parameters")
            torch.manual_seed(0)
            model = maker._from_config(config, **options).eval()
            assert _RUNS["right"](model).isfinite().all()
            yield model
        except Exception as error:  # a model's code may raise anything
            yield error


def _on_attnc(eager):
    config = copy.deepcopy(eager.config)
    model = type(eager)._from_config(config, attn_implementation="attnc", dtype=torch.float32)
    model.load_state_dict(eager.state_dict())
    for ours, theirs in zip(model.buffers(), eager.buffers(), strict=True):
        ours.data = theirs.data
    return model.eval()


def _compared(eager):
    ops, dense = [], Op.dense

    def watched(op, *arguments, **keywords):
        ops.append(op)
        return dense(op, *arguments, **keywords)

    ours, verdict = _on_attnc(eager), EQUAL
    with patch.object(Op, "dense", watched):
        for name, run in _RUNS.items():
            try:
                expected = run(eager)
            except Exception:  # it cannot generate
                continue
            error = (run(ours) - expected).abs().max() / expected.abs().max()
            assert ops, "it ran without attnc"
            if not error < 1e-4 and name == "left":
                verdict = LEFT
            else:
                assert error < 1e-4, f"{name} differs by {error:.1e}"
        ops.clear()
        ours.config.attnc_spec = "attention layer extends model { sink = 0.25 }"
        try:
            _RUNS["right"](ours)
        except InputError:
            return verdict, "takes no spec"
    assert ops and all("0.25" in op.variant.listing.split("sink =")[-1] for op in ops), "no spec"
    return verdict, ""


def _part(config, make=transformers.AutoModel.from_config, **options):
    """Gemma 3n's vision tower needs timm, and text does not pass through it."""
    return torch.nn.Identity() if config.model_type == "gemma3n_vision" else make(config, **options)


@torch.no_grad()
@patch.object(transformers.AutoModel, "from_config", _part)
def outcome(kind):
    """A verdict and a note. A wrong result, or any error but a refusal, is raised."""
    register()
    found = UNTRIED, ""
    for eager in _eager_models(kind):
        if isinstance(eager, Exception):
            found = (UNTRIED, found[1] or repr(eager)) if found[0] == UNTRIED else found
            continue
        try:
            return _compared(eager)
        except InputError as error:
            found = REFUSED, str(error)
            # A hybrid that was cut short may have lost its attention.
            if not hasattr(sys.modules[type(eager).__module__], "ALL_ATTENTION_FUNCTIONS"):
                break
            if "code of its own" not in found[1] and "must be" not in found[1]:
                break
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for each in sys.argv[1:] or KINDS:
        try:
            result = outcome(each)
        except Exception as failure:
            result = "FAILED", repr(failure)
        print(each, result[0], result[1].replace("\n", " ")[:200], sep="\t", flush=True)
