"""The short ways from codes to operands lose no bit, whatever the cache's bytes."""

import pytest
import torch

from attnc.dsl.reference import formats
from support.calls import compiled
from support.fuzzer.formats import ODD_FORMATS

pytestmark = pytest.mark.cuda_only
ROWS = 64
SLOW = [
    *(("bf16", name) for name in ("nvfp4", "mxfp4", "straddling", "offset_bytes", "fp8_e4m3fnuz")),
    *(("f16", name) for name in ("nvfp4", "fp8_e5m2", "fp8_e4m3fnuz")),
]


@pytest.mark.parametrize(
    ("dtype", "name"),
    [("bf16", "int4_groups"), *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in SLOW)],
)
def test_a_lone_key_is_read_exactly(target, device, dtype, name):
    """With one key, `out` is its value. Against a query of one channel, `lse` is that channel."""
    fields = f"dtype = {dtype}; kv_dtype = {name}; page = 1; scale = 1; mask = true"
    op = compiled(
        f"{ODD_FORMATS}attention a {{ heads = 8; kv_heads = 2; head_dim = 128; {fields} }}", target
    )
    own = {"bf16": torch.bfloat16, "f16": torch.float16}[dtype]
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(256, (ROWS * 1024, *op.variant.shape_of("k")), generator=generator).byte()
    # Codes of NaN and infinity need not be read as such.
    drawn[drawn & 0x7C == 0x7C] -= 0x08
    drawn[drawn == 0x80] = 0
    values = formats.read_all(op.variant.kv_dtype, drawn)[:, 0]
    sizes = values.abs().flatten(1)
    is_normal = ((sizes < 1e7) & ((sizes > 1e-30) | (sizes == 0))).all(1)
    cache, values = drawn[is_normal][:ROWS].to(device), values[is_normal][:ROWS].float().to(own)
    assert len(cache) == ROWS

    requests = torch.arange(ROWS + 1, dtype=torch.int32, device=device)
    for q_len in 1, 5:  # Hopper's teams take the first, and its copying warps the second
        channels = torch.arange(ROWS * q_len * 8).view(-1, 8) * 7 % 128
        q = torch.nn.functional.one_hot(channels, 128).to(device, own)
        metadata = requests * q_len, torch.ones_like(requests[1:]), requests[:-1, None]
        _, lse = op(q, cache, cache, *metadata, return_lse=True)
        expected = values.repeat_interleave(q_len, 0).repeat_interleave(4, 1)
        keys = expected.gather(2, channels[..., None])[..., 0].float()
        torch.testing.assert_close(lse.T.cpu(), keys, rtol=1e-5, atol=1e-6)
        # A large logit's weight is not quite 1.
        out = op(torch.zeros_like(q), cache, cache, *metadata)
        assert torch.equal(out.cpu(), expected)
