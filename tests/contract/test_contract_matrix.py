"""Every feature combines with every other, at awkward head sizes and in every dtype."""

import pytest
import torch

import attnc

# head_dim, value_dim, and the value_dim of a latent cache.
SIZES = [
    (8, 8, 8),
    (24, 24, 16),
    (72, 72, 48),
    (80, 80, 64),
    (96, 96, 96),
    (100, 100, 67),
    (192, 128, 128),
    (256, 256, 192),
    (576, 512, 512),
]
DTYPES = ["bf16", "f16", "f32"]

# The first two put every pair of features together. In the others, each feature is also absent.
MIXES = {
    "all-dense": "window chunk sink softcap alibi latent fp8 unpaged key_range",
    "all-sparse": "window chunk sink softcap alibi latent fp8 unpaged key_range sparse",
    "paged-dense": "window sink softcap alibi key_range",
    "paged-sparse": "chunk sparse fp8",
}
CASES = [
    pytest.param(mix, size, dtype, id=f"{mix}-{size[0]}-{dtype}")
    for i, size in enumerate(SIZES)
    for j, mix in enumerate(MIXES)
    # With four mixes, each size meets every dtype; with nine sizes, so does each mix.
    for dtype in [DTYPES[(i + j) % 3]]
]

Q_LENS, KV_LENS = [1, 0, 7, 2], [290, 5, 135, 1]
HEADS, PICKS = 6, 70


def variant_with(kit, features, size, dtype):
    head_dim, value_dim, latent_dim = size
    fields = {"heads": HEADS, "kv_heads": 2, "head_dim": head_dim, "value_dim": value_dim}
    statements, terms, score = [], ["causal"], "s"
    if "window" in features:
        terms.append("window(100)")
    if "chunk" in features:
        terms.append("chunk(132)")
    if "softcap" in features:
        score = "softcap(s, 2.5)"
    if "alibi" in features:
        statements.append("input slopes: f32[heads]")
        score += " - slopes[h] * (q - k)"
    if "sink" in features:
        statements.append("input sinks: f32[heads]; sink = sinks[h]")
    if "sparse" in features:
        statements.append(f"input picks: i32[tokens, {PICKS}]; keys = picks")
    if "latent" in features:
        fields |= {"latent": "true", "value_dim": latent_dim}
    if "fp8" in features:
        fields["kv_dtype"] = "fp8_e4m3"
    return kit.op(*statements, mask=" and ".join(terms), score=score, dtype=dtype, **fields)


def keywords_for(kit, features):
    keywords = {"paged": "unpaged" not in features}
    if "alibi" in features:
        keywords["slopes"] = kit.floats([2.0**-n for n in range(3, 3 + HEADS)])
    if "sink" in features:
        keywords["sinks"] = 2 + kit.normal(HEADS)
    if "fp8" in features:
        keywords |= {"k_scale": kit.floats([0.75, 1.5]), "v_scale": 0.3}
    if "key_range" in features:
        keywords["key_range"] = kit.ints([[267, 288], [0, 5], [0, 134], [0, 9]])
    if "sparse" in features:
        # Near the row's own place, where the masks leave keys; some are holes and some repeat.
        places = [kv - n + i for n, kv in zip(Q_LENS, KV_LENS, strict=True) for i in range(n)]
        generator = torch.Generator().manual_seed(0)
        behind = torch.randint(-5, 120, (len(places) + 1, PICKS), generator=generator)
        keywords["picks"] = (torch.tensor([*places, 0])[:, None] - behind).int().to(kit.device)
    return keywords


@pytest.mark.slow("pallas", but={"size": [SIZES[1]], "dtype": ["f16", "f32"]})
@pytest.mark.slow("sycl", but={"size": [SIZES[5]], "dtype": ["f16", "f32"]})
@pytest.mark.slow("triton", but={"size": [SIZES[1], SIZES[5]]})
@pytest.mark.kernels_only
@pytest.mark.parametrize(("mix", "size", "dtype"), CASES)
def test_features_combine(kit, mix, size, dtype):
    features = MIXES[mix].split()
    if kit.target == "pallas" and dtype == "f16":
        with pytest.raises(attnc.TargetError, match="f16"):
            kit.call(variant_with(kit, [], size, dtype), Q_LENS, KV_LENS).run()
        return
    op = variant_with(kit, features, size, dtype)
    call = kit.call(op, Q_LENS, KV_LENS, padding=1, **keywords_for(kit, features))
    out, _ = call.check()
    assert out[:8].any(-1).all(), "the case must leave its rows some keys"
