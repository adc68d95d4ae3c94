"""What a model does to a head before attention: RMS norm and rotary embedding, both in f32."""

import torch
from torch import Tensor


def normalised(heads: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = heads.float()
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight.float()


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, offset: int, interleaved: bool) -> Tensor:
    """`cos` and `sin` are [tokens, pairs], and turn the `2 * pairs` channels from `offset`."""
    pairs = cos.shape[1]
    x, cos, sin = heads.float(), cos.float()[:, None], sin.float()[:, None]
    before, turning, after = x.tensor_split([offset, offset + 2 * pairs], -1)
    axis = -1 if interleaved else -2
    a, b = turning.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([before, turned, after], -1)
