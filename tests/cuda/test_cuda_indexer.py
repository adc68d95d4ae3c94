"""The indexer's splits, slices and radix select, and indexers drawn at random."""

import random
import re

import numpy as np
import pytest
import torch

import attnc
from attnc import dsl
from attnc.targets.cuda.index_schedule import index_tiles, slices
from support.calls import Kit
from support.random_masks import HEADER, drawn_mask, input_values

INPUTS = HEADER.split("head_dim = 16")[1] + "input weight: f32[tokens, heads]\n"
SCORES = [
    "s",
    "weight[t, h] * max(s, 0)",
    "tanh(s) * weight[t, h] + merit[k] - abs(q - k) / 64",
    "s if flag[by_head[h]] else weight[t, by_head[h] % 3] * (s - prefix[r] % 5)",
]
SHAPES = [(1, 576), (20, 320), (5, 24), (64, 128), (70, 48), (9, 100), (130, 16), (16, 256)]


@pytest.fixture
def kit(target, device):
    return Kit(target, device)


def by_position(kit, top):
    return kit.op("input sums: f32[_]", kind="indexer", top=top, score="sums[k]", head_dim=16)


@pytest.mark.cuda_only
@pytest.mark.parametrize("digits", [0, 5, 15, 24], ids="{}_bits_differ".format)
def test_the_cut_falls_in_any_digit_of_a_long_row(kit, digits):
    """Rows of several splits, and of more keys than a block takes at once."""
    keys, top = 9000, 3000
    low = torch.randint(1 << digits, (keys,), generator=torch.Generator().manual_seed(digits))
    sums = -(low.int() + 0x3F000000).view(torch.float32)
    picks = kit.call(by_position(kit, top), [2], [keys]).index(sums=sums.to(kit.device))
    for row, seen in zip(picks, (keys - 1, keys), strict=True):
        best = sums[:seen].sort(descending=True, stable=True).indices[:top]
        assert row.tolist() == sorted(best.tolist())


@pytest.mark.cuda_only
def test_more_requests_than_the_indexer_s_planner_has_threads(kit):
    q_lens = [0 if r % 50 else 1 + r // 100 for r in range(601)]
    kv_lens = [1 + r * 7 % 90 for r in range(601)]
    call = kit.call(by_position(kit, 3000), q_lens, kv_lens, padding=1)
    call.check_index(sums=kit.normal(90))


@pytest.mark.parametrize(
    ("tokens", "requests", "table_width", "expected"),
    [
        (32, 32, 512, 32),
        (2048, 1, 512, 1024),
        (8192, 65536, 2048, 482),
        (3, 1, 2**20, 1),
        (3, 1, 2**31 - 1, 1),
    ],
)
def test_scratch_is_256_mib_or_one_row(tokens, requests, table_width, expected):
    variant = dsl.parse("indexer a { heads = 1; head_dim = 64; page = 64; top = 9 }").variant()
    each, size = slices(variant, index_tiles(variant), tokens, requests, table_width)
    assert each == expected
    assert size <= max(256 << 20, 4 * min(64 * table_width, 2**31) + 256)


@pytest.mark.cuda_only
@pytest.mark.parametrize("number", range(32))
def test_a_random_indexer(target, device, number):
    draw, numbers = random.Random(number), np.random.default_rng(number)
    (heads, head_dim), mask = SHAPES[number % len(SHAPES)], drawn_mask(200 + number)
    dtype = draw.choice(["bf16", "bf16", "f16"])
    fields = {
        "heads": heads,
        "head_dim": head_dim,
        "top": draw.choice([1, 30, 200]),
        "dtype": dtype,
        "kv_dtype": draw.choice([dtype, "fp8_ds_index", "fp8_ds_index", "fp8_e4m3", "f32", "f16"]),
        "page": draw.choice([1, 6, 16, 48, 64, 256]),
        "mask": draw.choice([mask, f"causal and {mask}", f"window(70) or {mask}"]),
        "score": draw.choice(SCORES),
    }
    fields["mask"] = re.sub(r"\bh\b", "r", fields["mask"])  # it cannot read the head
    lines = "\n".join(f"{name} = {value}" for name, value in fields.items())
    print(text := f"indexer drawn {{{INPUTS}{lines}\n}}")
    op = attnc.compile(text, target=target)
    q_lens = [1, draw.randint(5, 11), 0, 2]
    kv_lens = [draw.randint(200, 1300), draw.randint(70, 200), 9, draw.randint(1, 140)]
    values = input_values(numbers, extreme=True)
    values["by_head"] = np.resize(values["by_head"], heads)
    values["merit"] = values["merit"].clip(-4, 4)
    values["weight"] = numbers.standard_normal((sum(q_lens), heads), dtype=np.float32)
    inputs = {name: torch.tensor(value, device=device) for name, value in values.items()}
    Kit(target, device).call(op, q_lens, kv_lens, **inputs).check_index()
