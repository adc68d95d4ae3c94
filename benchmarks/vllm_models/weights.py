"""The load format `random`. With vLLM's `dummy`, attention is too faint to reach the logits."""

import zlib
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

FORMAT = "random"
# By a part of a weight's name. Scores spread by 2, so that an output is no mere mean of its keys.
# The last expert that a token takes gets little weight, as rounding may decide which that is.
GAINS = dict.fromkeys(["qkv_proj", "q_norm", "k_norm", "q_b_proj", "kv_a_layernorm"], 2**0.5)
GAINS["mlp.router"] = 3.0


@register_model_loader(FORMAT)
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        # Gemma's norms add 1 to their weights.
        offset = model_config.hf_text_config.model_type.startswith("gemma")
        for name, weight in model.named_parameters():
            seeded = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            gain = next((gain for part, gain in GAINS.items() if part in name), 1.0)
            if name.endswith("bias"):
                weight.data.zero_()
            elif name.endswith("sinks"):
                weight.data.normal_(8, 2, generator=seeded)
            elif weight.dim() == 1:
                weight.data.fill_(gain - offset)
            else:
                weight.data.normal_(0, gain * weight.shape[-1] ** -0.5, generator=seeded)
