"""The reference against ONNX Runtime's GroupQueryAttention on the CPU."""

import pytest
import torch

from support import onnx_oracle

HEADS, KV_HEADS, DIM = 6, 2, 16
LENGTHS = [(12, 12), (1, 14), (5, 14)]  # (new, all): prefill, decode, and a later chunk
TOLERANCE = 5e-6  # the oracle works in f32


def group_query_attention(q, k, v, sinks=None, **attributes):
    """One request, each tensor [heads, length, dim]; returns [new tokens, heads, dim]."""
    new, total = q.shape[1], k.shape[1]
    feeds = [x[:, -new:].transpose(0, 1).reshape(1, new, -1) for x in (q, k, v)]
    feeds += [k[None, :, :-new], v[None, :, :-new]]
    feeds += [torch.tensor([total - 1]).int(), torch.tensor(total).int()]
    if sinks is not None:
        feeds += [None, None, None, None, sinks]
    attributes |= {"num_heads": HEADS, "kv_num_heads": KV_HEADS}
    return onnx_oracle.group_query_attention(feeds, attributes)[0].view(new, HEADS, DIM)


def error(attend, name, overrides, attributes):
    requests = [
        (2 * torch.randn(HEADS, new, DIM), *torch.randn(2, KV_HEADS, total, DIM))
        for new, total in LENGTHS
    ]
    inputs = {"sinks": 2 * torch.randn(HEADS)} if name.startswith("gpt_oss") else {}
    expected = torch.cat([group_query_attention(*r, **inputs, **attributes) for r in requests])
    return (attend(name, requests, inputs, **overrides) - expected).abs().max()


@pytest.mark.parametrize(
    ("name", "overrides", "attributes"),
    [
        ("llama3", {}, {}),
        ("llama3", {"scale": 0.1}, {"scale": 0.1}),
        ("mistral", {"span": 4}, {"local_window_size": 4}),
        ("mistral", {"span": 1}, {"local_window_size": 1}),
        ("gpt_oss_full", {}, {}),
        ("gpt_oss_local", {"span": 4}, {"local_window_size": 4}),
        ("gemma2_global", {"cap": 1.5}, {"softcap": 1.5}),
        ("gemma2_local", {"cap": 1.5, "span": 4}, {"softcap": 1.5, "local_window_size": 4}),
    ],
)
def test_agreement(attend, name, overrides, attributes):
    assert error(attend, name, overrides, attributes) < TOLERANCE


def test_a_sink_is_neither_scaled_nor_capped(attend):
    requests = [(2 * torch.randn(HEADS, 5, DIM), *torch.randn(2, KV_HEADS, 14, DIM))]
    expected = group_query_attention(
        *requests[0], sinks=torch.full((HEADS,), 3.0), softcap=1.5, local_window_size=4
    )
    actual = attend("gemma2_local", requests, cap=1.5, span=4, sink=3.0)
    assert (actual - expected).abs().max() < TOLERANCE


def test_a_window_off_by_one_is_noticed(attend):
    assert error(attend, "mistral", {"span": 5}, {"local_window_size": 4}) > 0.1
