"""The example trains as plain PyTorch attention does, and generates what it has learned."""

import copy
import math
from functools import partial

import pytest
import torch
from train import HEAD_DIM, HEADS, KV_HEADS, SPEC, Model, dense, generate, train

import attnc
from attnc.call import dispatch


def plainly(doc):
    seen = (doc[:, :, None] == doc[:, None]).tril()[:, None]

    def attend(_, q, k, v, sinks):
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
        logits = (q @ k.mT / math.sqrt(HEAD_DIM)).masked_fill(~seen, -math.inf)
        sink = sinks.view(-1, 1, 1).expand(*q.shape[:3], 1)
        return torch.cat([logits, sink], -1).softmax(-1)[..., :-1] @ v

    return attend


@pytest.mark.lengthy
@pytest.mark.slow("triton", "pallas", "sycl")
@pytest.mark.parametrize("steps", [8, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_training_and_then_generating(target, device, steps):
    if not dispatch.has_backward(dispatch.named(target)):
        pytest.skip("this target has no backward pass on torch tensors")
    if steps > 8 and device.type == "cpu" and target not in ("reference", "sycl"):
        pytest.skip("an interpreter takes seconds for each step")
    ours, op = Model().to(device), attnc.compile(SPEC, target=target)
    plain = copy.deepcopy(ours)
    losses = list(train(ours, partial(dense, op), steps))
    expected = list(train(plain, plainly, steps))
    apart = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
    print(f"\nloss {losses[0]:.3f} to {losses[-1]:.3f}, at most {apart:.1e} from plain attention's")
    assert losses == pytest.approx(expected, abs=1e-3)
    assert losses[-1] < losses[0] * (0.2 if steps > 8 else 0.9)
    for layer, theirs in zip(ours.layers, plain.layers, strict=True):
        assert layer.sinks.all()
        torch.testing.assert_close(layer.sinks, theirs.sinks, rtol=0, atol=1e-3)

    prompts = torch.tensor([[0, 1, 2, 3], [5, 7, 9, 11]], device=device)
    tokens, chances = generate(ours, op, prompts, 7)
    positions = torch.arange(tokens.shape[1], device=device)
    trainer = ours(tokens, positions, dense(op, torch.zeros_like(tokens)))
    print(f"log-probabilities at most {(chances - trainer[:, 3:-1]).abs().max():.1e} apart")
    torch.testing.assert_close(chances, trainer[:, 3:-1], rtol=0, atol=1e-4)
