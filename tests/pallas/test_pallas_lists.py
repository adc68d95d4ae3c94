"""Lists for each KV head and lists of blocks, over each way that a TPU keeps a cache."""

import jax
import numpy as np
import pytest
import torch

import attnc
from attnc.targets.pallas.packing import packing
from support.calls import assert_same_bits
from support.pallas import KIT, bundled_op, device_module, fused_call, padded, run, to_jax


def some_picks(stop, *shape):
    """With holes at both ends."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-1, stop + 1, shape, generator=generator, dtype=torch.int32)


@pytest.mark.slow(but={"layout": ["concat"]})
@pytest.mark.parametrize(
    ("layout", "kv_dtype", "kv_heads", "key_block"),
    [
        ("split", "fp8_e4m3", 16, 1),
        ("split", "bf16", 3, 4),
        ("split", "f32", 2, 300),
        ("concat", "bf16", 3, 1),
        ("interleaved", "fp8_e4m3", 3, 8),
        ("interleaved", "bf16", 2, 1),
        ("interleaved", "f32", 2, 5),
    ],
)
def test_each_head_finds_its_words(layout, kv_dtype, kv_heads, key_block):
    op = KIT.op(
        "input picks: i32[tokens, kv_heads, _]; keys = picks; score = s + 0.1 * h * (k % 3)",
        **{"heads": 2 * kv_heads, "kv_heads": kv_heads, "head_dim": 192, "value_dim": 160},
        **{"layout": layout, "kv_dtype": kv_dtype, "key_block": key_block},
    )
    picks = some_picks(400 // key_block, 4, kv_heads, 5)
    call = fused_call(op, [2, 1], [400, 310], padding=1, picks=picks)
    call.check(run(device_module(op), call))


@pytest.mark.exhaustive
@pytest.mark.parametrize("paged", [True, False], ids=["paged", "unpaged"])
@pytest.mark.parametrize(
    ("kv_dtype", "key_block", "page"),
    [("bf16", 6, 32), ("bf16", 1100, 1280), ("fp8_ds_mla", 40, 64)],
)
def test_blocks_of_a_matrix(kv_dtype, key_block, page, paged):
    sizes = {"heads": 4, "top": 7, "key_block": key_block, "page": page}
    op = bundled_op("deepseek_v32_sparse", kv_dtype=kv_dtype, **sizes)
    assert packing(op.variant).matrix
    picks = some_picks(9, 2, 7)
    picks[:, 0] = 8
    call = KIT.call(op, [1, 1], [9 * key_block - 1, 8 * key_block + 3], paged=paged, picks=picks)
    for r, length in enumerate(call.kv_lens.tolist()):
        call.poison(r, [k for k in range(length) if k // key_block not in picks[r].tolist()])
    call.check(run(device_module(op), padded(call)))


@pytest.mark.exhaustive
def test_a_mask_may_read_the_list():
    op = KIT.op("input picks: i32[tokens, 5]; keys = picks; mask = k >= picks[t, 0]")
    call = KIT.call(op, [2], [40], picks=KIT.ints([[9, 3, 30, -1, 12], [20, 39, 19, 21, 0]]))
    call.check(run(device_module(op), call))


def test_append_to_padded_records_is_append_to_plain_ones():
    op = bundled_op("deepseek_v32_sparse", kv_dtype="fp8_ds_mla")
    call = KIT.call(op, [1], [70])
    k, slots = KIT.normal(6, 1, 576, dtype=torch.bfloat16), KIT.ints([65, -1, 66, 255, 256, 0])
    arrays = to_jax(k), None, to_jax(padded(call).k), None, to_jax(slots)
    cache, _ = jax.jit(op.append)(*arrays, k_scale=0.3)
    reference = attnc.Op(op.variant, attnc.targets.get("reference"))
    reference.append(k, None, call.k, None, slots, k_scale=0.3)
    assert_same_bits(torch.tensor(np.asarray(cache))[..., :656], call.k)
