"""How Triton's planner divides prompts, on the four cores that the interpreter stands for."""

import pytest
import torch

from attnc import dsl, targets

pytestmark = pytest.mark.triton

TILE_TOKENS, WAVE = 32, 4
SPLITS, HEAVY_FIRST = 6, 8


def tall_items(mask, q_len, kv_len):
    text = f"attention a {{ heads = 8; kv_heads = 4; head_dim = 16; mask = {mask} }}"
    kernels = targets.get("triton").kernels(dsl.parse(text).variant(), torch.device("cpu"))
    lengths = (torch.tensor(values, dtype=torch.int32) for values in ([0, q_len], [kv_len]))
    items = kernels.plan(*lengths, tokens=q_len).items[1]
    return items[items[:, 2] > 0]


@pytest.mark.parametrize(
    ("mask", "tiles", "kv_len", "splits", "heavy_first"),
    [
        pytest.param("causal", WAVE + 1, 9000, 2, False, id="a thin second wave"),
        pytest.param("causal", WAVE, 9000, 1, False, id="one wave"),
        pytest.param("causal", 2 * WAVE - 1, 9000, 1, False, id="nearly two waves"),
        pytest.param("causal", WAVE + 1, 1000, 1, False, id="too short to repay a merge"),
        pytest.param("chunk(8192)", 10, 8192 + 160, 2, True, id="light tiles do not count"),
    ],
)
def test_a_prompt_is_halved_only_to_fill_a_wave(mask, tiles, kv_len, splits, heavy_first):
    items = tall_items(mask, tiles * TILE_TOKENS, kv_len)
    assert len(items) == tiles * splits
    assert items[:, [SPLITS, HEAVY_FIRST]].unique(dim=0).tolist() == [[splits, heavy_first]]
