"""Specs drawn at random, on each of the cuda target's kernels."""

import random

import numpy as np
import pytest
import torch

import attnc
from support.calls import Kit
from support.random_masks import HEADER, drawn_mask, input_values

INPUTS = HEADER.split("head_dim = 16")[1]
SCORES = ["s", "s", "softcap(s, 20)", "s - abs(q - k) / (8 + h)", "s + merit[k]"]
SIZES = [(64, 64), (128, 128), (256, 256), (192, 128), (80, 80), (8, 40), (96, 160), (320, 384)]


def draw_spec(draw, mask):
    kv_heads, (head_dim, value_dim) = draw.choice([1, 2]), draw.choice(SIZES)
    dtype = draw.choice(["bf16", "f16"])
    fields = {
        "heads": kv_heads * draw.choice([1, 2, 5, 8]),
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "value_dim": value_dim,
        "latent": str(value_dim <= head_dim and draw.random() < 0.25).lower(),
        "dtype": dtype,
        "kv_dtype": draw.choice([dtype, dtype, dtype, "fp8_e4m3"]),
        "page": draw.choice([1, 6, 16, 16, 48, 64, 256]),
        "mask": draw.choice([mask, mask, f"causal and {mask}", f"window(70) or {mask}"]),
        "score": draw.choice(SCORES),
        "sink": draw.choice(["none", "h - 2"]),
        "keys": draw.choice(["none", "none", "none", "picks"]),
    }
    lines = "\n".join(f"{name} = {value}" for name, value in fields.items())
    return f"attention drawn {{{INPUTS}input picks: i32[tokens, 90]\n{lines}\n}}"


@pytest.mark.cuda_only
@pytest.mark.parametrize("number", range(50))
def test_a_random_spec(target, device, number):
    draw, numbers = random.Random(number), np.random.default_rng(number)
    text = draw_spec(draw, drawn_mask(100 + number))
    print(text)
    op = attnc.compile(text, target=target)
    q_lens = [1, draw.randint(17, 70), 0, draw.randint(2, 6)]
    kv_lens = [draw.randint(200, 700), draw.randint(70, 300), 9, draw.randint(1, 40)]
    values = input_values(numbers, extreme=True)
    values["by_head"] = np.resize(values["by_head"], op.variant.heads)
    values["merit"] = np.nan_to_num(values["merit"]).clip(-4, 4)
    values["picks"] = numbers.integers(-1, 250, (sum(q_lens), 90), dtype=np.int32)
    inputs = {name: torch.tensor(value, device=device) for name, value in values.items()}
    call = Kit(target, device).call(op, q_lens, kv_lens, paged=draw.random() < 0.8, **inputs)
    call.check(splits=draw.choice([None, None, 1, 3]))
