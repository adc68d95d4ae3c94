"""`attnc new` is right or refuses, by the outputs of each model's own eager attention."""

import json
import random
from collections import Counter

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from typer.testing import CliRunner

import attnc
from attnc.cli import app
from support.small_models import IMAGE, LENGTH, eager_calls, small_config

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Their configs mislead: on the scale, the window, sinks, the head size, the layers and the softcap.
MISLEADING = ("gemma3n_text", "minimax", "granite_swa", "jetmoe", "jamba", "gemma3_text")
# ALiBi, latent attention with an indexer, images, and chunks.
SPECIAL = ("bloom", "deepseek_v32", "gemma3", "llama4_text")
EDGES = torch.tensor([0, LENGTH]).int()


def inputs_of(call, names):
    module, start, stop = call.module, *torch.zeros(2, LENGTH).int()
    start[IMAGE], stop[IMAGE] = IMAGE.start, IMAGE.stop
    makers = {
        "start": lambda: start,
        "stop": lambda: stop,
        "sinks": lambda: module.sinks.flatten(),
        "slopes": lambda: build_alibi_tensor(torch.ones(1, 2), module.num_heads, torch.float32)[
            :, 0, 1
        ],
        "picks": lambda: [
            out for made, (_, out) in call.seen.items() if type(made).__name__.endswith("Indexer")
        ][-1][0].int(),
    }
    return {name: makers[name]() for name in names}


def replay(op, call):
    """The layer's output, by the reference running the spec."""
    inputs = inputs_of(call, [declared.name for declared in op.variant.inputs])
    rest = {"kv_starts": EDGES[:1], **inputs}
    if not op.variant.latent:
        return op(call.q, call.k, call.v, EDGES, EDGES[1:], **rest)
    up, (_, heads, width) = call.module.kv_b_proj, call.v.shape
    latent = call.seen[up][0][0].reshape(LENGTH, 1, -1)
    weights = up.weight.view(heads, -1, latent.shape[-1])
    own = weights.shape[1] - width
    q = torch.cat([call.q[..., :own].transpose(0, 1).bmm(weights[:, :own]).transpose(0, 1), call.q[..., own:]], -1)
    out = op(q, torch.cat([latent, call.k[:, :1, own:]], -1), None, EDGES, EDGES[1:], **rest)
    return torch.einsum("thr,hdr->thd", out, weights[:, own:])


def judge(config, folder):
    """None if the spec is right, or the reason for which there is none. A wrong one raises."""
    config.save_pretrained(folder)
    result = CliRunner().invoke(app, ["new", str(folder), "-o-", "--json"], catch_exceptions=False)
    answer = json.loads(result.stdout)
    if result.exit_code:
        return answer["errors"][0]["message"]
    ops = {}
    for block in answer["variants"]:
        op = attnc.compile(answer["spec"], block["name"], dtype="f32", target="reference")
        ops |= dict.fromkeys(block["layers"], op)
    calls = eager_calls(config)
    assert {call.layer for call in calls} == ops.keys()
    for call in calls:
        error = (replay(ops[call.layer], call) - call.out).abs().max()
        assert error < 1e-4 * call.out.abs().max(), f"layer {call.layer}"
    return None


@pytest.mark.parametrize("kind", MISLEADING + SPECIAL)
def test_the_spec_computes_what_the_model_does(kind, tmp_path):
    assert judge(small_config(kind), tmp_path) is None


@pytest.mark.parametrize("kind", random.Random(0).sample(KINDS, 6))
def test_a_sample_of_models_is_right_or_refused(kind, tmp_path):
    refusal = judge(small_config(kind), tmp_path)
    assert refusal is None or kind in refusal
