"""The models. Each keeps its widths and its pattern of layers, and has few layers."""

from typing import Any

import transformers

# A whole vocabulary would take most of the time of so few layers.
VOCABULARY = 32000
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}


def _widths(hidden: int, mlp: int, heads: int, kv_heads: int, layers: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 131072,
    }


# vLLM's class, transformers' type, and the config. A token meets as many experts as in the real
# model, but chooses among fewer.
SHAPES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama3": (
        "LlamaForCausalLM",
        "llama",
        _widths(4096, 14336, 32, 8, 6) | {"rope_parameters": {"rope_theta": 5e5}},
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        "gpt_oss",
        _widths(2880, 2880, 64, 8, 6) | {"num_local_experts": 8},
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        "gemma3_text",
        _widths(3840, 15360, 16, 8, 6) | {"sliding_window": 1024},
    ),
    "llama4": (
        "Llama4ForCausalLM",
        "llama4_text",
        _widths(5120, 8192, 40, 8, 4) | {"num_local_experts": 2},
    ),
    # Its first three layers have no experts, and as many operations a token as the others.
    "deepseek_v32": (
        "DeepseekV32ForCausalLM",
        "deepseek_v32",
        _widths(7168, 18432, 128, 128, 3)
        | {"rope_parameters": _YARN | {"factor": 32.0, "original_max_position_embeddings": 4096}},
    ),
}


def config_of(model: str, **changes: Any) -> Any:
    architecture, kind, settings = SHAPES[model]
    settings = settings | {"architectures": [architecture], "dtype": "bfloat16"} | changes
    return transformers.AutoConfig.for_model(kind, **settings)
