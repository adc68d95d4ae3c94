"""The masks and scores of attn-gym through `attnc.compat`, beside torch's eager FlexAttention."""

import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as theirs

from attnc import InputError
from attnc.compat import create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

B, H, L, DIM = 2, 4, 256, 32
PARENTS = [-1, *(n // 2 for n in range(L - 1))]


@pytest.fixture(scope="module")
def gym():
    """Without the package's own start-up, which imports kernels for GPUs."""
    root = Path(os.environ.get("ATTNC_ATTN_GYM", "")) / "attn_gym"
    if not root.is_dir():
        pytest.skip("needs attn-gym's wheel in $ATTNC_ATTN_GYM, as `make test` has it")
    sys.modules.setdefault("attn_gym", ModuleType("attn_gym")).__path__ = [str(root)]
    masks, mods = import_module("attn_gym.masks"), import_module("attn_gym.mods")
    return SimpleNamespace(**vars(masks.vsa) | vars(masks.causal) | vars(masks) | vars(mods))


def ints(high, *shape):
    return torch.randint(high, shape)


def offsets():
    return torch.tensor([0, 40, 41, 130, L])


def picks():
    return torch.rand(B, H, 8, 8).argsort()[..., :3].int()


# Each gives the arguments of attn-gym's function of this name.
MASKS = {
    "batchify_mask_mod": lambda g: (g.causal_mask, 48),
    "generate_block_diffusion_mask": lambda g: (L // 2, 8),
    "generate_dilated_sliding_window": lambda g: (40, 3),
    "generate_doc_mask_mod": lambda g: (g.generate_sliding_window(20), offsets()),
    "generate_global_sliding_window": lambda g: (9, ints(30, L) == 0),
    "generate_jetspec_training_mask_mod": lambda g: (50, 16),
    "generate_jetspec_tree_causal_mask_mod": lambda g: (
        40,
        g.build_tree_ancestor_matrix(PARENTS, torch.get_default_device()),
    ),
    "generate_morton_natten": lambda g: (16, 16, 5, 3),
    "generate_natten": lambda g: (16, 16, 5, 3),
    "generate_packed_causal_doc_mask_mod": lambda g: (offsets(),),
    "generate_prefix_lm_mask": lambda g: (70,),
    "generate_shared_prefix_mask_mod": lambda g: (offsets(), torch.tensor([0, 0, 2, 2])),
    "generate_sliding_window": lambda g: (33,),
    "generate_spatial_head_mask_mod": lambda g: (6, 5, 50, 1, True, 16),
    "generate_sta_mask_mod_2d": lambda g: ((12, 20), (4, 12), (4, 4), 10),
    "generate_sta_mask_mod_3d": lambda g: ((4, 6, 10), (2, 4, 6), (2, 2, 2), 16),
    "generate_temporal_head_mask_mod": lambda g: (6, 5, 50, 1),
    "generate_tiled_natten": lambda g: (16, 16, 5, 3, 4, 4),
    "generate_vision_cross_attention_mask_mod": lambda g: (ints(L, 8, 2).sort().values, 32),
    "generate_vsa_mask_mod": lambda g: (picks(), 32, 20 + ints(13, 8)),
}
SCORES = {
    "generate_activation_score_mod": lambda g: (F.gelu,),
    "generate_alibi_bias": lambda g: (H,),
    "generate_graphormer_edge_bias": lambda g: (
        torch.randn(H, 3, 5),
        ints(5, B, L, L, 3).int(),
        ints(4, B, L, L).int(),
    ),
    "generate_graphormer_spatial_bias": lambda g: (torch.randn(H, 6), ints(6, B, L, L).int()),
    "generate_mla_rope_score_mod": lambda g: (
        torch.randn(B, H, L, 16),
        torch.randn(B, 1, L, 16),
        H,
        0.2,
    ),
    "generate_sandwich_bias": lambda g: (H, L, 32, torch.get_default_device()),
    "generate_tanh_softcap": lambda g: (2,),
}
SAMPLE = {"name": ["generate_doc_mask_mod", "generate_vsa_mask_mod"]}


def made(gym, name, device):
    torch.manual_seed(0)
    with device:
        return getattr(gym, name)(*(MASKS | SCORES)[name](gym))


def check(target, device, score_mod=None, mask_mod=None, mask=None, q_len=L, kv_len=L):
    """In bf16 on a GPU, where that is what the fast kernels take. `mask` replaces our own."""
    generator = torch.Generator().manual_seed(1)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    q, k, v = (torch.randn(B, H, n, DIM, generator=generator) for n in (q_len, kv_len, kv_len))
    given = [x.to(device, dtype) for x in (q, k, v)]
    tables = mask_mod and theirs.create_block_mask(mask_mod, B, H, q_len, kv_len, device)
    torch._dynamo.reset()  # eager Flex traces each mod, and only so many
    with torch.no_grad():
        exact = [x.float() for x in given]
        expected = theirs.flex_attention(*exact, score_mod, tables)
    mask = mask or (mask_mod and create_block_mask(mask_mod, B, H, q_len, kv_len, device))
    out = flex_attention(*given, score_mod, mask, target=target)
    # Two roundings to bf16, of the probabilities and of the result.
    bound = 2e-5 if dtype is torch.float32 else 2**-7
    assert (out - expected).abs().max() <= bound * expected.abs().max()


def test_every_mod_is_here(gym):
    offered = {name for name in vars(gym) if name.startswith("generate_")}
    assert offered - {*MASKS, *SCORES} == {"generate_vsa_padding_mask_mod"}  # in the block masks


@pytest.mark.lengthy
@pytest.mark.slow("reference", but=SAMPLE)
@pytest.mark.slow("cuda", "triton", "pallas", "sycl")
@pytest.mark.parametrize("name", [*MASKS, *SCORES])
def test_a_mod_gives_flex_s_result(gym, name, target, device):
    mod = made(gym, name, device)
    kv_len = L + 40 if "tree" in name else L
    check(target, device, **{"mask_mod" if name in MASKS else "score_mod": mod}, kv_len=kv_len)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["causal", "vsa", "vsa_flash"])
def test_a_block_mask_gives_flex_s_result(gym, name, target, device):
    """Eager Flex reads only a mask's `mask_mod`, so it gets one that says what the blocks do."""
    torch.manual_seed(0)
    chosen, sizes = picks().to(device), torch.tensor([32, 20, 32, 9, 16, 32, 31, 32], device=device)
    mod = gym.causal_mask if name == "causal" else gym.generate_vsa_mask_mod(chosen, 32, sizes)
    mask = {
        "causal": partial(gym.create_causal_block_mask_fast, None, None, L, L, device, 64),
        "vsa": partial(gym.create_vsa_block_mask, chosen, 32, 8, sizes),
        "vsa_flash": partial(gym.create_vsa_flash_block_mask, chosen, 32, 8, 16, sizes),
    }[name]()
    check(target, device, mask_mod=mod, mask=mask)


@pytest.mark.exhaustive
def test_the_approximate_softcap_is_refused(gym):
    with pytest.raises(InputError, match=r"`approx\.tanh`"):
        flex_attention(*[torch.zeros(1, 1, 4, 8)] * 3, gym.generate_tanh_softcap(2, approx=True))
