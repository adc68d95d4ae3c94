"""Masks and scores as FlexAttention's users write them. Each is made for a length and a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Mod = Callable[..., Any]
Mods = tuple[Mod | None, Mod | None]  # a mask's and a score's


@dataclass(frozen=True)
class Case:
    mods: Callable[[int, str], Mods]
    batch: int
    heads: int
    kv_heads: int
    length: int
    dim: int


CASES: dict[str, Case] = {}


def case(*shape: int) -> Callable[[Callable[[int, str], Mods]], None]:
    return lambda mods: CASES.update({mods.__name__: Case(mods, *shape)})


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(1)


def _spans(length: int, least: int, most: int, device: str) -> torch.Tensor:
    """The number of each position's span."""
    sizes = torch.randint(least, most, (length // least,), generator=_seeded())
    return torch.repeat_interleave(sizes)[:length].to(device)


@case(4, 12, 12, 16384, 64)
def longformer(length: int, device: str) -> Mods:
    """Beltagy et al., 2020: a window both ways, and a question whose tokens are global."""
    return lambda b, h, q, k: ((q - k).abs() <= 256) | (q < 24) | (k < 24), None


@case(8, 12, 12, 4096, 64)
def bigbird(length: int, device: str) -> Mods:
    """Zaheer et al., 2020: blocks of 64, which are near, global, or three drawn for each head."""
    drawn = torch.rand(12, length // 64, length // 64, generator=_seeded())
    picked = (drawn <= drawn.kthvalue(3, keepdim=True).values).to(device)

    def mask(b: Any, h: Any, q: Any, k: Any) -> Any:
        row, column = q // 64, k // 64
        return ((row - column).abs() <= 1) | (row < 2) | (column < 2) | picked[h, row, column]

    return mask, None


@case(4, 16, 16, 144 * 144, 64)
def swin(length: int, device: str) -> Mods:
    """Liu et al., 2021: windows of 24 by 24, shifted by half."""

    def mask(b: Any, h: Any, q: Any, k: Any) -> Any:
        same_rows = (q // 144 + 12) // 24 == (k // 144 + 12) // 24
        return same_rows & ((q % 144 + 12) // 24 == (k % 144 + 12) // 24)

    return mask, None


@case(4, 16, 16, 96 * 96, 64)
def cswin(length: int, device: str) -> Mods:
    """Dong et al., 2022: half of the heads attend in rows of stripes, and half in columns."""

    def mask(b: Any, h: Any, q: Any, k: Any) -> Any:
        return torch.where(h < 8, q // 96 // 12 == k // 96 // 12, q % 96 // 12 == k % 96 // 12)

    return mask, None


@case(1, 24, 24, 5 * 6 * 6 * 384, 128)
def sliding_tile(length: int, device: str) -> Mods:
    """Zhang et al., 2025: a video in tiles of 384 tokens, each seeing 3 by 3 by 3 of them."""

    def near(q: Any, k: Any, side: int) -> Any:
        return (q.clamp(1, side - 2) - k).abs() <= 1

    def mask(b: Any, h: Any, q: Any, k: Any) -> Any:
        q, k = q // 384, k // 384
        return near(q // 36, k // 36, 5) & near(q // 6 % 6, k // 6 % 6, 6) & near(q % 6, k % 6, 6)

    return mask, None


@case(1, 16, 16, 24 * 1200, 128)
def radial(length: int, device: str) -> Mods:
    """Li et al., 2025: a band in each frame, whose width halves as the time between doubles."""

    def mask(b: Any, h: Any, q: Any, k: Any) -> Any:
        apart = (q // 1200 - k // 1200).abs()
        far = torch.where(apart < 8, 300, torch.where(apart < 16, 150, 75))
        width = torch.where(apart < 2, 1200, torch.where(apart < 4, 600, far))
        return ((q % 1200 - k % 1200).abs() < width) | (k < 1200)

    return mask, None


@case(4, 16, 16, sum(n * n for n in (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64)), 128)
def next_scale(length: int, device: str) -> Mods:
    """Tian et al., 2024: a token sees its own scale of the image, and all coarser ones."""
    sides = torch.tensor([1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64])
    scale = torch.repeat_interleave(sides**2).to(device)
    return lambda b, h, q, k: scale[k] <= scale[q], None


@case(2, 32, 8, 8192, 128)
def transfusion(length: int, device: str) -> Mods:
    """Zhou et al., 2024: text is causal, and an image's patches all see each other."""
    span = _spans(length, 200, 1100, device)
    return lambda b, h, q, k: (k <= q) | ((span[q] % 2 == 1) & (span[q] == span[k])), None


@case(1, 32, 32, 32768, 128)
def shifted_sparse(length: int, device: str) -> Mods:
    """Chen et al., 2023: groups of 4,096, which half of the heads shift by half."""

    def mask(b: Any, h: Any, q: Any, k: Any) -> Any:
        shift = torch.where(h < 16, 0, 2048)
        return (k <= q) & ((q + shift) // 4096 == (k + shift) // 4096)

    return mask, None


@case(1, 32, 8, 32768, 128)
def star(length: int, device: str) -> Mods:
    """Acharya et al., 2024: a block sees itself and the first, and the query sees everything."""

    def mask(b: Any, h: Any, q: Any, k: Any) -> Any:
        return (k <= q) & ((q // 4000 == k // 4000) | (k < 4000) | (q >= 32000))

    return mask, None


@case(1, 32, 8, 16384, 128)
def duo(length: int, device: str) -> Mods:
    """Xiao et al., 2024: a quarter of the heads retrieve, and the others stream."""
    retrieves = (torch.arange(32) // 4 % 4 == 1).to(device)
    return lambda b, h, q, k: (k <= q) & (retrieves[h] | (k < 64) | (q - k < 256)), None


@case(8, 8, 8, 4096, 64)
def gaussian(length: int, device: str) -> Mods:
    """Sperber et al., 2018: a Gaussian bias, whose width each head learns."""
    width = (20 + 200 * torch.rand(8, generator=_seeded())).to(device)
    return None, lambda s, b, h, q, k: s - (q - k).float() ** 2 / (2 * width[h] ** 2)
