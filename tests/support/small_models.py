"""Small copies of transformers' models, and what their eager attention really computes."""

import inspect
import re
from copy import deepcopy
from dataclasses import dataclass
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode

LENGTH, DEPTH, IMAGE = 23, 8, range(3, 12)

# By a pattern for the setting's name. The first that fits holds.
SIZES = {
    r"(num_hidden|num|n|decoder|encoder)_layers|n_layer|depth": DEPTH,
    r"hidden_size|d_model|n_embd|embedding_size|word_embed_proj_dim|emb_dim": 128,
    r"adapter_(\w+_dim|input_size)": 128,
    r".*vocab_size.*": 300,
    r"(pad|bos|eos|decoder_start)_token_id": 0,
    r".*(intermediate|ffn|ffn_hidden|mlp)_(size|dim).*|dff": 32,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_group|topk_group|num_expert_group": 1,
    r"(.*_)?num_attention_heads|n_heads?|num_heads|(.*coder_)?attention_heads": 4,
    r"(swa_)?num_key_value_heads|kv_n_heads": 2,
    r"(.*_)?kv_lora_rank|q_lora_rank": 48,
    r"index_topk|local_attention": 6,
    r"index_n_heads": 16,
    r"rotary_dim": 16,
    r"max_position_embeddings": 4096,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"mamba_d_head|mamba_head_dim": 32,
    r"mamba_d_ssm": 256,
    r"mamba_d_state|ssm_state_size|(mamba_)?chunk_size": 8,
    r"linear_num_(key_|value_)?heads|num_kv_shared_layers|max_window_layers": 2,
    r"hidden_size_per_layer_input": 16,
    r"first_k_dense_replace|n_shared_experts": 1,
}
# What a config may set, whether or not its model's code heeds it.
OPTIONS = {
    r"(swa_|sliding_|attention_)?window(_size)?|attention_chunk_size": 6,
    r"attn_logit_softcapping": 1.5,
    r"query_pre_attn_scalar": 9,
    r"attention_multiplier": 0.3,
    r"use_sliding_window|scale_attn_by_inverse_layer_idx": True,
}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
# Where the defaults describe no model that runs, or none with attention in its first layers.
REPAIRS = {
    "gemma4_assistant": {"num_kv_shared_layers": DEPTH},
    **{kind: {"head_dim": 32} for kind in ("helium", "hunyuan_v1_dense", "hunyuan_v1_moe")},
    "bamba": {"attn_layer_indices": [1, 5]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [6, 5, 5],
            }
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 4, "n_output_layers": 2},
    "emu3": {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 2}},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 4]],
        "attention_layers": ["global", "local"] * 4,
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 4},
    "hrm_text": {"H_cycles": 1, "L_cycles": 2},
    "kolibri1_1": {
        "index_layers": [4],
        "kv_source_layers": None,
        "index_num_heads": 2,
        "mlp_only_layers": [0],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 4},
    "mamba2": {"num_heads": 8, "head_dim": 32},
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 2},
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _INDEXER),
    "reformer": {"axial_pos_embds_dim": [64, 64]},
    "xmod": {"default_language": "en_XX"},
    "xlnet": {"d_head": 32},
    "zamba": {"attention_hidden_size": 256, "attention_head_dim": 64, "mamba_dt_rank": 8},
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"] * 4,
        "n_mamba_heads": 8,
        "attention_head_dim": 64,
        "attention_hidden_size": 256,
        "mamba_headdim": 32,
        "hybrid_layer_ids": [1, 3, 5, 7],
    },
}

# These have no defaults without their parts.
_CODECS = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}}
PARTS = {
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    **{kind: _CODECS | {"decoder": {}} for kind in ("musicgen", "musicgen_melody")},
}


def _shrunk(settings, with_options):
    depth = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        size, option = (
            next((new for pattern, new in table.items() if re.fullmatch(pattern, str(name))), None)
            for table in (SIZES, OPTIONS)
        )
        if name == "per_layer_config" and value:
            # Gemma 4's last layer has full attention, whatever the list says.
            own = next(iter(value.values()))
            value = {i: own for i in range(DEPTH) if i in (*map(int, value), DEPTH - 1)}
        elif isinstance(value, dict):
            value = _shrunk(value, with_options)
        elif option and (with_options or value):
            value = option
        elif isinstance(value, list) and len(value) == depth:
            value = [size or each for each in value[:DEPTH]]
        elif size is not None and (type(value) is int or (value is None and "expert" in name)):
            value = size if value is None or (value and size > DEPTH) else min(size, value)
        small[name] = value
    if "kv_lora_rank" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small


def small_config(kind, with_options=True, **changes):
    maker = transformers.CONFIG_MAPPING[kind]
    settings = _shrunk(maker(**deepcopy(PARTS.get(kind, {}))).to_dict(), with_options)
    if "is_decoder" in settings or maker.is_encoder_decoder or settings.get("is_encoder_decoder"):
        settings |= {"is_decoder": True, "is_encoder_decoder": False}
    own = settings if kind == "emu3" else settings.get("text_config") or settings
    own.update(deepcopy(REPAIRS.get(kind, {})), **changes)
    return maker.from_dict(settings)


@dataclass
class Call:
    """`q`, `k`, `v` and `out` are `[tokens, heads, dim]`."""

    layer: int
    module: torch.nn.Module
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    # The last arguments and result of each module of the model, at the time.
    seen: dict
    # The last indexer's queries, keys, weights and picks.
    index: tuple | None


class _Watcher(TorchFunctionMode):
    """Counts softmaxes over keys, so that no layer is missed, and keeps the last two products."""

    softmaxes, products, index = 0, (), None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") == "softmax" and args[0].dim() > 2:
            self.softmaxes += args[0].shape[-2] == LENGTH <= args[0].shape[-1] <= LENGTH + 1
        if getattr(func, "__name__", "") == "matmul":
            self.products = (*self.products[-1:], args)
        return func(*args, **kwargs or {})

    def after_indexer(self, module, given, picks):
        (q, k), (weight, _) = self.products
        self.index = q[0], k.squeeze().T.contiguous(), weight.squeeze(), picks[0].int()


def eager_calls(config):
    """Every attention of one forward pass with random weights."""
    if config.model_type == "gemma3n":  # whose part for images needs timm
        config = config.text_config
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        assert auto.from_config(config, **options).num_parameters() < 2e8, "not small"
    model = auto.from_config(config, dtype=torch.float32, **options).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.add_(0.3 * torch.randn_like(weight))
    names, calls, seen = {module: name for name, module in model.named_modules()}, [], {}
    watcher = _Watcher()
    for module in names:
        module.register_forward_hook(lambda module, *both: seen.update({module: both}))

    def record(module, q, k, v, out):
        layer = int(re.search(r"\.(\d+)\.", names[module])[1])
        q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
        out = out.reshape(*q.shape[:2], -1)
        calls.append(Call(layer, module, q, k, v, out, dict(seen), watcher.index))

    def watched(interface, name, eager):
        def attend(module, query, key, value, *more, **keywords):
            out, weights = eager(module, query, key, value, *more, **keywords)
            record(module, query, key, value, out.clone())
            return out, weights

        return attend

    def after_bloom(module, *hooked):
        record(module, *module._reshape(seen[module.query_key_value][1]), seen[module.dense][0][0])

    def after_japanese(module, *hooked):
        record(module, *module._attn.call_args.args[:3], seen[module.dense][0][0])

    for module in names:
        match type(module).__name__:
            case "BloomAttention":
                module.register_forward_hook(after_bloom)
            case "GPTNeoXJapaneseAttention":
                module._attn = mock.Mock(wraps=module._attn)
                module.register_forward_hook(after_japanese)
            case name if name.endswith("Indexer"):
                module.register_forward_hook(watcher.after_indexer)
    ids = torch.randint(3, 200, (1, LENGTH))
    image = torch.tensor([[i in IMAGE for i in range(LENGTH)]]).long()
    takes = inspect.signature(model.forward).parameters
    marks = {name: image for name in takes if name.endswith("token_type_ids")}
    with mock.patch.object(transformers.AttentionInterface, "get_interface", watched), watcher:
        model(input_ids=ids, use_cache=False, **marks)
    assert watcher.softmaxes == len(calls)
    return calls
