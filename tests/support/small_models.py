"""Small copies of transformers' models, and what their eager attention really computes."""

import inspect
import re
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
    r".*vocab_size.*": 300,
    r"(pad|bos|eos|decoder_start)_token_id": 0,
    r".*(intermediate|ffn|ffn_hidden|mlp)_(size|dim).*|dff": 32,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_group|topk_group|num_expert_group": 1,
    r"(.*_)?num_attention_heads|n_heads?|num_heads|(.*coder_)?attention_heads": 4,
    r"(swa_)?num_key_value_heads|kv_n_heads": 2,
    r"(.*_)?kv_lora_rank|q_lora_rank": 48,
    r"index_topk": 6,
    r"index_n_heads": 16,
    r"rotary_dim": 16,
    r"max_position_embeddings": 4096,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"mamba_d_head|mamba_head_dim": 32,
    r"mamba_d_ssm": 256,
    r"mamba_d_state|ssm_state_size|(mamba_)?chunk_size": 8,
    r"linear_num_(key_|value_)?heads|num_kv_shared_layers|max_window_layers": 2,
    r"hidden_size_per_layer_input": 16,
    r"first_k_dense_replace": 1,
}
# What a config may set, whether or not its model's code heeds it.
OPTIONS = {
    r"(swa_|sliding_|attention_)?window(_size)?|attention_chunk_size": 6,
    r"attn_logit_softcapping": 1.5,
    r"query_pre_attn_scalar": 9,
    r"attention_multiplier": 0.3,
    r"use_sliding_window|scale_attn_by_inverse_layer_idx": True,
}
# Where the defaults describe no model that runs, or none with attention in its first layers.
REPAIRS = {}


def _shrunk(settings, with_options):
    depth = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        size, option = (
            next((new for pattern, new in table.items() if re.fullmatch(pattern, str(name))), None)
            for table in (SIZES, OPTIONS)
        )
        if name == "per_layer_config" and value:
            value = {layer: own for layer, own in value.items() if int(layer) < DEPTH}
        elif isinstance(value, dict):
            value = _shrunk(value, with_options)
        elif option and (with_options or value):
            value = option
        elif isinstance(value, list) and len(value) == depth:
            value = [size or each for each in value[:DEPTH]]
        elif size is not None and (type(value) is int or (value is None and "expert" in name)):
            value = size if size > DEPTH or value is None else min(size, value)
        small[name] = value
    if "kv_lora_rank" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small


def small_config(kind, with_options=True, **changes):
    maker = transformers.CONFIG_MAPPING[kind]
    settings = _shrunk(maker().to_dict(), with_options)
    if "is_decoder" in settings:
        settings |= {"is_decoder": True, "is_encoder_decoder": False}
    return maker.from_dict(settings | REPAIRS.get(kind, {}) | changes)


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


class _Softmaxes(TorchFunctionMode):
    """Counts those over keys, so that a layer with attention code of its own is not missed."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") == "softmax" and args[0].dim() > 2:
            self.count += args[0].shape[-2] == LENGTH <= args[0].shape[-1] <= LENGTH + 1
        return func(*args, **kwargs or {})


def eager_calls(config):
    """Every attention of one forward pass with random weights, and whether it had an image."""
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
    for module in names:
        module.register_forward_hook(lambda module, *both: seen.update({module: both}))

    def record(module, q, k, v, out):
        layer = int(re.search(r"\.(\d+)\.", names[module])[1])
        q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
        calls.append(Call(layer, module, q, k, v, out.reshape(*q.shape[:2], -1), dict(seen)))

    def watched(interface, name, eager):
        def attend(module, query, key, value, *more, **keywords):
            out, weights = eager(module, query, key, value, *more, **keywords)
            record(module, query, key, value, out.clone())
            return out, weights

        return attend

    def after_bloom(module, *hooked):
        record(module, *module._reshape(seen[module.query_key_value][1]), seen[module.dense][0][0])

    for module in names:
        if type(module).__name__ == "BloomAttention":
            module.register_forward_hook(after_bloom)
    ids = torch.randint(3, 200, (1, LENGTH))
    image = torch.tensor([[i in IMAGE for i in range(LENGTH)]]).long()
    takes = inspect.signature(model.forward).parameters if "gemma" in config.model_type else ()
    marks = {name: image for name in takes if name.endswith("token_type_ids")}
    with (
        mock.patch.object(transformers.AttentionInterface, "get_interface", watched),
        _Softmaxes() as softmaxes,
    ):
        model(input_ids=ids, use_cache=False, **marks)
    assert softmaxes.count == len(calls)
    return calls
