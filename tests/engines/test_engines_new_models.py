"""`attnc new` is right or refuses, by the outputs of each model's own eager attention."""

import json
import random
import re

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
# To refuse one of these would be a loss that the count could hide.
POPULAR = (
    *("cohere2", "deepseek_v3", "gemma", "gemma2", "gemma4_text", "gpt2", "gpt_neox", "gpt_oss"),
    *("granite", "llama", "mimo_v2_flash", "mistral", "mixtral", "olmo3", "phi3", "qwen2", "qwen3"),
)
YARN = {"rope_type": "yarn", "factor": 40.0, "mscale_all_dim": 0.8, "rope_theta": 1e4}
EDGES = torch.tensor([0, LENGTH]).int()


def input_of(call, name):
    match name:
        case "start" | "stop":
            return torch.tensor([getattr(IMAGE, name) * (i in IMAGE) for i in range(LENGTH)]).int()
        case "sinks":
            return call.module.sinks.flatten()
        case "slopes":
            return build_alibi_tensor(torch.ones(1, 2), call.q.shape[1], torch.float32)[:, 0, 1]
        case "picks":
            return call.index[-1]


def replay(op, call):
    """The layer's output, by the reference running the spec."""
    rest = {x.name: input_of(call, x.name) for x in op.variant.inputs} | {"kv_starts": EDGES[:1]}
    if not op.variant.latent:
        return op(call.q, call.k, call.v, EDGES, EDGES[1:], **rest)
    up, (_, heads, width) = call.module.kv_b_proj, call.v.shape
    latent = call.seen[up][0][0].reshape(LENGTH, 1, -1)
    weights = up.weight.view(heads, -1, latent.shape[-1])
    own = weights.shape[1] - width
    absorbed = torch.einsum("thd,hdr->thr", call.q[..., :own], weights[:, :own])
    q, k = (
        torch.cat([absorbed, call.q[..., own:]], -1),
        torch.cat([latent, call.k[:, :1, own:]], -1),
    )
    out = op(q, k, None, EDGES, EDGES[1:], **rest)
    return torch.einsum("thr,hdr->thd", out, weights[:, own:])


def check_picks(spec, q, k, weight, picks):
    name = re.search(r"^indexer (\w+)", spec, re.MULTILINE)[1]
    index = attnc.compile(spec, name, dtype="f32", page=LENGTH, target="reference")
    ours = index(q, k[None], EDGES, EDGES[1:], EDGES[None, :1], weight=weight)
    assert torch.equal(ours.sort().values, picks.sort().values)


def judge(config, folder):
    """None if the spec is right, or the reason for which there is none. A wrong one raises."""
    config.save_pretrained(folder)
    result = CliRunner().invoke(app, ["new", str(folder), "-o-", "--json"], catch_exceptions=False)
    answer = json.loads(result.stdout)
    if result.exit_code:
        return answer["errors"][0]["message"]
    spec, ops, calls = answer["spec"], {}, eager_calls(config)
    assert all(int(size) < LENGTH / 2 for size in re.findall(r"let (?:span|top) += (\d+)", spec))
    for block in answer["variants"]:
        op = attnc.compile(spec, block["name"], dtype="f32", target="reference")
        ops |= dict.fromkeys(block["layers"], op)
    assert {call.layer for call in calls} == ops.keys()
    for call in calls:
        error = (replay(ops[call.layer], call) - call.out).abs().max()
        assert error < 1e-4 * call.out.abs().max(), f"layer {call.layer}"
        if call.index:
            check_picks(spec, *call.index)
    return None


@pytest.mark.parametrize(
    "kind",
    [*MISLEADING, *SPECIAL, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in POPULAR)],
)
def test_the_spec_computes_what_the_model_does(kind, tmp_path):
    assert judge(small_config(kind), tmp_path) is None


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("deepseek_v3", {"rope_parameters": YARN}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gemma4", {"use_bidirectional_attention": "vision"}),
    ],
)
def test_the_spec_follows_a_setting(kind, changes, tmp_path):
    assert judge(small_config(kind, **changes), tmp_path) is None


@pytest.mark.parametrize(
    ("kind", "changes", "said"),
    [
        ("mpt", {}, "does not go through transformers' attention interface"),
        ("gpt_neo", {}, "does not go through transformers' attention interface"),
        ("falcon", {"alibi": True}, "its mask is not one that transformers' mask builders made"),
        ("inkling_text", {}, "`position_bias`"),
        ("deepseek_v4", {}, "8 keys for 7 tokens"),
        ("qwen4_text", {}, "picks its `indices` in a way"),
        ("minimax_m3_vl_text", {"layer_types": ["indexed_attention"] * 8}, "indices`"),
        ("gemma2", {"is_causal": False}, "only causal decoders"),
        ("rwkv", {}, "no layer has softmax attention"),
    ],
)
def test_what_cannot_be_established_is_refused(kind, changes, said, tmp_path):
    assert said in judge(small_config(kind, **changes), tmp_path)


@pytest.mark.parametrize("kind", random.Random(0).sample(KINDS, 8))
def test_a_sample_of_models_is_right_or_refused(kind, tmp_path):
    refusal = judge(small_config(kind), tmp_path)
    assert refusal is None or refusal.startswith("no spec for ")


@pytest.mark.exhaustive
@pytest.mark.parametrize("with_options", [False, True])
def test_every_model_is_right_or_refused(with_options, tmp_path):
    refusals, wrong = {}, {}
    for kind in KINDS:
        try:
            refusals[kind] = judge(small_config(kind, with_options), tmp_path / kind)
        except Exception as error:
            wrong[kind] = error
    right = [kind for kind, refusal in refusals.items() if refusal is None]
    print(*(f"{kind}: {refusal}" for kind, refusal in refusals.items() if refusal), sep="\n")
    print(f"{len(right)} right, {len(refusals) - len(right)} refused, {len(wrong)} wrong")
    assert not wrong
    assert len(right) >= 120
