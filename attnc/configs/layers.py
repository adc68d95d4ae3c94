"""The statements of one kind of layer."""

from attnc.configs.reading import Config, ConfigError

# Each statement by what stands before its `=`; an input's has none.
Statements = dict[str, str | None]

# By the words of `layer_types`: what the block's name ends in.
KINDS = {
    "full_attention": "full",
    "sliding_attention": "local",
    "chunked_attention": "chunk",
    "indexed_attention": "sparse",
}
# What these models' code does, and their configs do not say.
_SINKS = {"gpt_oss": tuple(KINDS), "mimo_v2_flash": ("sliding_attention",)}
_TWICE_THE_LOCAL_KV_HEADS = ("mimo_v2_flash",)
_UNSCALED = ("gemma4_text",)
_ALIBI = ("bloom",)
_BIDIRECTIONAL_IMAGES = ("gemma3_text",)


def attention(config: Config, kind: str) -> Statements:
    statements = _latent_shape(config) if config.count("kv_lora_rank") else _shape(config, kind)
    if config.get("dtype", "torch_dtype") == "float16":
        statements["dtype"] = "f16"
    statements |= _logits(config)
    if kind in _SINKS.get(config.model_type, ()):
        statements |= {"input sinks: f32[heads]": None, "sink": "sinks[h]"}
    return statements | _mask(config, kind)


def indexer(config: Config) -> Statements:
    return {
        "heads": str(config.required("index_n_heads")),
        "head_dim": str(config.required("index_head_dim")),
        "page": "64",
        "top": str(config.required("index_topk")),
        "input weight: f32[tokens, heads]": None,
        "score": "weight[t, h] * max(s, 0)",
    }


def _heads(config: Config) -> int:
    return config.required("num_attention_heads", "n_head", "n_heads", "num_heads")


def _shape(config: Config, kind: str) -> Statements:
    heads = _heads(config)
    kv_heads = config.count("num_key_value_heads") or (1 if config.get("multi_query") else heads)
    if kind == "sliding_attention" and config.model_type in _TWICE_THE_LOCAL_KV_HEADS:
        kv_heads *= 2
    head_dim = config.count("head_dim")
    if head_dim is None:
        width = config.required("hidden_size", "n_embd", "n_embed", "d_model")
        if width % heads:
            raise ConfigError(f"there is no `head_dim`, and {heads} heads do not divide {width}")
        head_dim = width // heads
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    if (value_dim := config.count("v_head_dim") or head_dim) != head_dim:
        shape["value_dim"] = value_dim
    statements: Statements = {name: str(value) for name, value in shape.items()}

    if scalar := config.number("query_pre_attn_scalar"):
        statements["scale"] = f"1 / sqrt({scalar})"
    elif multiplier := config.number("attention_multiplier"):
        statements["scale"] = str(multiplier)
    elif config.get("scale_attn_weights") is False or config.model_type in _UNSCALED:
        statements["scale"] = "1.0"
    return statements


def _latent_shape(config: Config) -> Statements:
    """With the projections absorbed into the queries, the other head sizes do not appear."""
    config.get("num_key_value_heads", "head_dim", "qk_head_dim", "v_head_dim")
    rank, rotary = config.required("kv_lora_rank"), config.required("qk_rope_head_dim")
    rope, top = config.part("rope_parameters", "rope_scaling"), "1"
    factor, weight = rope.number("factor") or 1, rope.number("mscale_all_dim")
    if weight and factor > 1 and rope.get("rope_type", "type") not in (None, "default"):
        top = f"(1 + 0.1 * {weight} * log({factor})) ** 2"
    return {
        "heads": str(_heads(config)),
        "kv_heads": "1",
        "head_dim": f"{rank} + {rotary}",
        "value_dim": str(rank),
        "latent": "true",
        "page": "64",
        "scale": f"{top} / sqrt({config.required('qk_nope_head_dim') + rotary})",
    }


def _logits(config: Config) -> Statements:
    statements: Statements = {}
    score = "s"
    if cap := config.number("attn_logit_softcapping"):
        statements["let cap"], score = str(float(cap)), "softcap(s, cap)"
    if config.model_type in _ALIBI:
        statements["input slopes: f32[heads]"] = None
        score += " - slopes[h] * (q - k)"
    return statements if score == "s" else statements | {"score": score}


def _mask(config: Config, kind: str) -> Statements:
    statements: Statements = {}
    images = config.has_images and config.model_type in _BIDIRECTIONAL_IMAGES
    if images:
        statements |= dict.fromkeys(("input start: i32[tokens]", "input stop: i32[tokens]"))
    seen = "causal or start[t] <= k < stop[t]"
    if kind == "sliding_attention":
        statements["let span"] = str(config.required("sliding_window"))
        statements["mask"] = f"({seen}) and q - k < span" if images else "window(span)"
    elif kind == "chunked_attention":
        statements["let span"] = str(config.required("attention_chunk_size"))
        statements["mask"] = "chunk(span)"
    elif kind == "indexed_attention":
        statements["let top"] = str(config.required("index_topk"))
        statements |= {"input picks: i32[tokens, top]": None, "keys": "picks"}
    elif images:
        statements["mask"] = seen
    return statements
