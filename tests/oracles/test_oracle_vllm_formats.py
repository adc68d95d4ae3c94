"""The prelude's formats beside vLLM's own kernels for storing them, in Triton's interpreter."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnc
from attnc.dsl.errors import TargetError
from support.toolchains import require

pytestmark = pytest.mark.lengthy

# Each file's definitions that are wanted. Importing the files themselves needs vLLM's own torch.
WANTED = {
    "v1/attention/ops/triton_reshape_and_cache_flash.py": ["_reshape_cache_per_token_head"],
    "v1/attention/ops/mxfp4_mla/store.py": [
        *("_ceil_pow2_exponent", "_quantize_e2m1", "_mxfp4_mla_store_kernel")
    ],
    "models/deepseek_v4/common/ops/cache_utils.py": ["quantize_and_insert_k_kernel"],
}
OPENING = """import sys, torch, triton, triton.language as tl
E8M0_BIAS, _E2M1_MAX = tl.constexpr(127), tl.constexpr(6.0)
_M0, _M1, _M2, _M3, _M4, _M5, _M6 = map(tl.constexpr, (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0))
"""
CALLS = """
rows, slots = torch.load(sys.argv[1])
n, x, made = len(slots), rows.float(), {}

cache = made["int8_per_token_head"] = torch.zeros(2, 4, 2, 264, dtype=torch.uint8)
k, v = x.view(n, 4, 128).split(2, 1)
codes = cache.view(torch.int8)[..., :128], cache.view(torch.int8)[..., 132:260]
scales = cache.view(torch.float32)[..., 32], cache.view(torch.float32)[..., 65]
strides = [*k.stride()[:2], *v.stride()[:2], *(s for t in codes + scales for s in t.stride()[:3])]
_reshape_cache_per_token_head[n, 2](
    k, v, *codes, *scales, slots, *strides, 4, 128, 128, 128, IS_INT_QUANT=True
)

cache = made["mxfp4"] = torch.zeros(2, 4, 1, 272, dtype=torch.uint8)
_mxfp4_mla_store_kernel[(n,)](x, slots, cache, 512, 8, 4, 4, 512, 32, 16, 16, 272, 256)

cache = made["fp8_ds_v4"] = torch.zeros(2, 4, 1, 584, dtype=torch.uint8)
quantize_and_insert_k_kernel[(n,)](
    rows, slots, cache, n, input_dim=512, fp8_dim=448, bf16_dim=64, scale_dim=8, quant_block=64,
    cache_block_size=4, token_data_size=576, block_stride=4 * 584, fp8_max=448.0, n_quant_blocks=8,
)
torch.save(made, sys.argv[1])
"""
SLOTS = torch.tensor([5, 0, 7, 2, 3, 6])


def vllm_folder():
    folder = Path(os.environ.get("ATTNC_VLLM", "")) / "vllm"
    if not all((folder / file).is_file() for file in WANTED):
        raise TargetError("needs vLLM's wheel in $ATTNC_VLLM, as `make test` has it")
    return folder


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Rows of 512 channels, and the caches that vLLM makes of them."""
    require(vllm_folder)
    random = torch.Generator().manual_seed(0)
    rows = (torch.randn(6, 512, generator=random) * torch.logspace(-3, 3, 6)[:, None]).bfloat16()
    rows[2] = 0
    rows[3, :128] = torch.arange(128) / 2
    rows[3, 127] = 127  # so that half of the others are ties
    sources = (ast.parse((vllm_folder() / file).read_text()) for file in WANTED)
    kernels = [
        ast.unparse(node)
        for source, names in zip(sources, WANTED.values(), strict=True)
        for node in source.body
        if getattr(node, "name", None) in names
    ]
    folder = tmp_path_factory.mktemp("vllm")
    (folder / "store.py").write_text("\n".join([OPENING, *kernels, CALLS]))
    torch.save((rows, SLOTS), folder / "data.pt")
    command = [sys.executable, folder / "store.py", folder / "data.pt"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    return rows, torch.load(folder / "data.pt")


def op_for(format, shape):
    return attnc.compile(
        f"attention a {{ {shape}; page = 4; kv_dtype = {format} }}", target="reference"
    )


def latent_cache(format, rows, like):
    op = op_for(format, "heads = 1; head_dim = 512; latent = true")
    return op.append(rows[:, None], None, torch.zeros_like(like), None, SLOTS)[0]


def test_int8_keys_and_values_share_a_row(stored):
    rows, theirs = stored[0], stored[1]["int8_per_token_head"]
    ours = torch.zeros_like(theirs)
    op = op_for("int8_per_token_head", "heads = 2; head_dim = 128")
    op.append(*rows.view(-1, 4, 128).split(2, 1), *ours.view(torch.int8).split(132, -1), SLOTS)
    assert torch.equal(ours, theirs)


def test_mxfp4(stored):
    rows, theirs = stored[0], stored[1]["mxfp4"]
    assert torch.equal(latent_cache("mxfp4", rows, theirs), theirs)


def test_deepseek_v4s_page(stored):
    rows, theirs = stored[0], stored[1]["fp8_ds_v4"]
    pages = (x.flatten(1) for x in (latent_cache("fp8_ds_v4", rows, theirs), theirs))
    (our_rows, our_scales), (their_rows, their_scales) = (x.split(4 * 576, 1) for x in pages)
    assert torch.equal(our_scales, their_scales)
    our_rows, their_rows = our_rows.reshape(8, 576), their_rows.reshape(8, 576)
    assert torch.equal(our_rows[:, 448:], their_rows[:, 448:])
    # The interpreter rounds a tie away from zero, and drops a carry into the exponent.
    ours, theirs = our_rows[:, :448].int(), their_rows[:, :448].int()
    is_alike = (ours == theirs) | (ours + 1 == theirs) | (ours % 8 == 0)
    assert is_alike.all() and (ours == theirs).float().mean() > 0.9
