"""The calls of the kernels that trainers use. Flex's `BlockMask` is made untimed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attnc.bench.inductor import block_mask, compiled
from attnc.bench.suite import Mods
from attnc.bench.training.problem import Attend, Layer


@dataclass(frozen=True)
class Trainer:
    expresses: Callable[[Mods], bool]
    prepare: Callable[[ModuleType, Layer, Mods], Attend]


def _is_plain(mods: Mods) -> bool:
    return _is_built_in(mods) and not (mods.window or mods.softcap)


def _is_built_in(mods: Mods) -> bool:
    return not (mods.mask or mods.score or mods.sink)


def _anything(mods: Mods) -> bool:
    return True


def _cudnn(module: ModuleType, layer: Layer, mods: Mods) -> Attend:
    options = {"is_causal": mods.causal, "scale": layer.packed.scale(), "enable_gqa": True}
    sdpa: Attend = torch.nn.functional.scaled_dot_product_attention

    def attend(*tensors: Tensor) -> Tensor:
        with module.sdpa_kernel(module.SDPBackend.CUDNN_ATTENTION):
            return sdpa(*tensors, **options)

    return attend


def _flash_attention_3(module: ModuleType, layer: Layer, mods: Mods) -> Attend:
    call = partial(
        module.flash_attn_func,
        softmax_scale=layer.packed.scale(),
        causal=mods.causal,
        window_size=(mods.window - 1, 0) if mods.window else (-1, -1),
        softcap=float(mods.softcap),
    )

    def attend(*tensors: Tensor) -> Tensor:
        result = call(*(x.transpose(1, 2) for x in tensors))
        # Some releases also return the lse.
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out.transpose(1, 2)

    return attend


def _flex(module: ModuleType, layer: Layer, mods: Mods) -> Attend:
    inputs, own, cap, scale = layer.inputs, mods.score, mods.softcap, layer.packed.scale()
    sinks = layer.packed.sinks() if mods.sink else None
    blocks = _block_mask(module, layer, mods) if mods.causal or mods.mask else None
    flex = module.flex_attention

    def changed(s: Tensor, r: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        logit: Tensor = own(inputs, s, h, q, k) if own else cap * torch.tanh(s / cap)
        return logit

    score = changed if own or cap else None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if sinks is None:
            out: Tensor = flex(q, k, v, score, blocks, scale=scale, enable_gqa=True)
            return out
        # It has no sinks: the keys keep their share of the whole weight.
        out, lse = flex(q, k, v, score, blocks, scale=scale, enable_gqa=True, return_lse=True)
        share = torch.sigmoid(lse - sinks.view(-1, 1))
        return torch.mul(out, share.unsqueeze(-1)).to(out.dtype)

    return compiled(attend)


def _block_mask(module: ModuleType, layer: Layer, mods: Mods) -> Any:
    inputs, own, causal, window = layer.inputs, mods.mask, mods.causal, mods.window

    def mask(r: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        seen: Tensor = (k <= q) & (q - k < window) if window else k <= q
        if own:
            seen = seen & own(inputs, r, q, k) if causal else own(inputs, r, q, k)
        return seen

    requests = len(layer.q) if mods.documents else None
    return block_mask(module, mask, requests, None, layer.q.shape[2], layer.q.device)


CUDNN = Trainer(_is_plain, _cudnn)
FLASH_ATTENTION_3 = Trainer(_is_built_in, _flash_attention_3)
FLEX = Trainer(_anything, _flex)
