"""The reference against transformers' eager attention, under the masks that transformers builds."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.models.bloom import modeling_bloom
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama4 import modeling_llama4

HEADS, KV_HEADS, DIM, SPAN = 6, 2, 16, 5
LENGTHS = [(23, 23), (1, 16), (7, 18), (2, 3)]  # (new, all)
FLOAT64 = 1e-12
FLOAT32 = 2e-6  # Gemma's softmax is in f32 whatever it is given

CAUSAL = masking_utils.create_causal_mask
SLIDING = masking_utils.create_sliding_window_causal_mask
CHUNKED = masking_utils.create_chunked_causal_mask


def make_request(new, total):
    return 2 * torch.randn(HEADS, new, DIM).double(), *torch.randn(2, KV_HEADS, total, DIM).double()


def mask_arguments(config, request):
    """What a model passes to its mask builder, with the request's earlier tokens in the cache."""
    q, k, v = request
    new = q.shape[1]
    cache = transformers.DynamicCache()
    cache.update(k[None, :, :-new], v[None, :, :-new], 0)
    config._attn_implementation = "eager"
    return config, torch.zeros(1, new, 1).double(), None, cache, None


def eager(model, request, mask, sinks=None, **keywords):
    layer = SimpleNamespace(num_key_value_groups=HEADS // KV_HEADS, training=False, sinks=sinks)
    q, k, v = (x[None] for x in request)
    return model.eager_attention_forward(layer, q, k, v, mask, scaling=DIM**-0.5, **keywords)[0][0]


def expected(model, config, builder, requests, **keywords):
    masks = [builder(*mask_arguments(config, request)) for request in requests]
    return torch.cat(
        [eager(model, *pair, **keywords) for pair in zip(requests, masks, strict=True)]
    )


@pytest.fixture
def requests(attend):
    return [make_request(*lengths) for lengths in LENGTHS]


@pytest.mark.parametrize(
    ("name", "builder", "overrides"),
    [("gpt_oss_full", CAUSAL, {}), ("gpt_oss_local", SLIDING, {"span": SPAN})],
)
def test_gpt_oss(attend, requests, name, builder, overrides):
    sinks = 2 * torch.randn(HEADS)
    config = transformers.GptOssConfig(sliding_window=SPAN)
    theirs = expected(modeling_gpt_oss, config, builder, requests, sinks=sinks.double())
    assert (attend(name, requests, {"sinks": sinks}, **overrides) - theirs).abs().max() < FLOAT64


@pytest.mark.parametrize(
    ("name", "builder", "overrides"),
    [("llama4_global", CAUSAL, {}), ("llama4_chunk", CHUNKED, {"span": SPAN})],
)
def test_llama4(attend, requests, name, builder, overrides):
    config = transformers.Llama4TextConfig(attention_chunk_size=SPAN)
    theirs = expected(modeling_llama4, config, builder, requests)
    assert (attend(name, requests, **overrides) - theirs).abs().max() < FLOAT64


def test_a_chunk_is_not_a_window(attend, requests):
    config = transformers.Llama4TextConfig(attention_chunk_size=SPAN)
    theirs = expected(modeling_llama4, config, CHUNKED, requests)
    assert (attend("mistral", requests, span=SPAN) - theirs).abs().max() > 0.1


@pytest.mark.parametrize(
    ("name", "builder", "overrides"),
    [("gemma2_global", CAUSAL, {}), ("gemma2_local", SLIDING, {"span": SPAN})],
)
def test_gemma2(attend, requests, name, builder, overrides):
    config = transformers.Gemma2Config(sliding_window=SPAN)
    theirs = expected(
        modeling_gemma2, config, builder, requests, softcap=config.attn_logit_softcapping
    )
    assert (attend(name, requests, **overrides) - theirs).abs().max() < FLOAT32


@pytest.mark.parametrize(
    ("name", "layer", "overrides"),
    [
        ("gemma3_global", "full_attention", {}),
        ("gemma3_local", "sliding_attention", {"span": SPAN}),
    ],
)
def test_gemma3_images(attend, name, layer, overrides):
    request = make_request(23, 23)
    is_image, start, stop = torch.zeros(3, 23).int()
    for first, last in [(2, 5), (9, 19)]:  # the second is longer than the window
        is_image[first:last], start[first:last], stop[first:last] = 1, first, last
    masks = modeling_gemma3.create_masks_for_vision_model(
        *mask_arguments(transformers.Gemma3TextConfig(sliding_window=SPAN), request),
        modeling_gemma3.get_block_sequence_ids_for_mask(is_image[None]),
    )
    ours = attend(name, [request], {"start": start, "stop": stop}, **overrides)
    assert (ours - eager(modeling_gemma3, request, masks[layer])).abs().max() < FLOAT32


def test_bloom_alibi(attend):
    request = make_request(7, 18)
    bias = modeling_bloom.build_alibi_tensor(torch.ones(1, 18), HEADS, torch.float32)
    mask = CAUSAL(*mask_arguments(transformers.BloomConfig(), request)) + bias
    ours = attend("bloom", [request], {"slopes": bias[:, 0, 1]})
    assert (ours - eager(modeling_llama4, request, mask)).abs().max() < FLOAT32
