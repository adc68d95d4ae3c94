"""Lists for each KV head, lists of blocks, and DeepSeek's 656-byte record."""

import struct
from math import log

import pytest
import torch

from support.calls import INF, assert_rows, assert_verifies

RECORD = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "latent": "true"}
RECORD["kv_dtype"] = "fp8_ds_mla"
_RECORD_TEXT = "; ".join(f"{name} = {value}" for name, value in RECORD.items())

VARIANTS = {
    "blocks_by_head": "heads = 8; kv_heads = 2; head_dim = 64; key_block = 32;"
    "input picks: i32[tokens, kv_heads, 5]; keys = picks",
    "odd_blocks": "heads = 3; head_dim = 24; page = 5; key_block = 7; mask = window(90);"
    "input picks: i32[tokens, _]; keys = picks",
    "keys_by_head": "heads = 6; kv_heads = 3; head_dim = 128; kv_dtype = fp8_e4m3; sink = 1.0;"
    "input picks: i32[tokens, kv_heads, _]; keys = picks",
    "listed_records": f"heads = 16; {_RECORD_TEXT}; input picks: i32[tokens, 70]; keys = picks",
    "dense_records": f"heads = 4; {_RECORD_TEXT}; page = 64; dtype = f16",
}


@pytest.mark.slow("pallas", "sycl", "triton")
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.lengthy
def test_a_sparse_variant_verifies(name, target, device):
    assert_verifies(f"attention a {{ {VARIANTS[name]} }}", target, device)


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.emulated("sm_80")
def test_each_kv_head_reads_its_own_blocks(kit):
    declared = "input picks: i32[tokens, kv_heads, 3]"
    op = kit.op(declared, heads=2, kv_heads=2, key_block=4, keys="picks")
    # Four times 2**30 + 1 wraps to 4. The mask and `kv_len` both cut block 2 short.
    picks = [[[0, -1, 2**30 + 1], [2, 2, 3]], [[-1, 3, 2**31 - 1], [1, 2, -(2**30)]]]
    result = kit.ramp(op, [2], [10]).run(picks=kit.ints(picks))
    assert_rows(result, [[1.5, 8], [0, 6.5]], [[log(4), log(2)], [-INF, log(6)]])


@pytest.mark.emulated("sm_90a", only={"splits": [3]})
@pytest.mark.slow("pallas", "sycl", "triton")
@pytest.mark.parametrize("splits", [None, 3])
def test_a_short_request_s_picks_may_lie_anywhere_in_a_long_list(kit, splits):
    op = kit.op("input picks: i32[tokens, 300]", keys="picks")
    picks = [[-1] * 300 for _ in range(4)]
    picks[0][:2], picks[1][299], picks[1][0], picks[2][128] = (1, 4), 7, 2, 5
    result = kit.ramp(op, [4], [10]).run(picks=kit.ints(picks), splits=splits)
    assert_rows(result, [[2.5], [4.5], [5], [0]], [[log(2)], [log(2)], [0], [-INF]])


@pytest.mark.emulated("sm_90a")
def test_the_record_has_deepseek_s_bytes(kit):
    op = kit.op("input picks: i32[tokens, 70]", heads=16, keys="picks", **RECORD)
    k = torch.zeros(1, 1, 576, dtype=torch.bfloat16, device=kit.device)
    k[0, 0, [0, 1, 128, 511, 512, 575]] = kit.floats([896, -2, 112, -448, 3, -0.5]).bfloat16()
    cache = torch.full((2, 16, 1, 656), 0x55, dtype=torch.uint8, device=kit.device)
    op.append(k, None, cache, None, kit.ints([19]))

    record = bytearray(656)
    record[0], record[1], record[128], record[511] = 0x7E, 0xB8, 0x7E, 0xFE
    least = (torch.tensor(1e-4) / torch.tensor(448.0)).item()
    record[512:528] = struct.pack("<4f", 2.0, 0.25, least, 1.0)
    record[528:530], record[654:656] = b"\x40\x40", b"\x00\xbf"
    assert bytes(cache[1, 3, 0].tolist()) == record
    assert (cache != 0x55).any(-1).sum() == 1

    # With one key, the output is its value, and the lse its logit.
    q = torch.zeros(1, 16, 576, dtype=torch.bfloat16, device=kit.device)
    q[..., 1], q[..., 512] = 1, 8
    lengths = kit.ints([0, 1]), kit.ints([4]), kit.ints([[1]])
    out, lse = op(q, cache, None, *lengths, picks=kit.ints([[3] + [-1] * 69]), return_lse=True)
    assert torch.equal(out, k[..., :512].expand_as(out))
    torch.testing.assert_close(lse, torch.full_like(lse, 22 / 24))
