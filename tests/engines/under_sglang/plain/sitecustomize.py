"""What each process of SGLang needs before it starts, beside torch's build for the CPU."""

import sys
from types import SimpleNamespace

import torch

# It imports torchvision, whose operators do not load.
if not torch.backends.cuda.is_built():
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
# Its rotary embedding imports a kernel of vLLM's, and then runs in PyTorch.
sys.modules["vllm._custom_ops"] = SimpleNamespace(rotary_embedding=None)
