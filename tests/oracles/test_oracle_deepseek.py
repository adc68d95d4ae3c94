"""Sparse attention from index to output: V3.2 against transformers, and V4 against one softmax."""

from itertools import accumulate

import pytest
import torch
import transformers
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

import attnc
from support import recipes
from support.calls import Kit

HEADS, LATENT, ROTARY, PLAIN, PAGE, TOP = 4, 32, 8, 16, 4, 6
CONFIG = {
    **{"vocab_size": 50, "hidden_size": 48, "intermediate_size": 16, "num_hidden_layers": 1},
    **{"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "q_lora_rank": 24},
    **{"kv_lora_rank": LATENT, "qk_rope_head_dim": ROTARY, "qk_nope_head_dim": PLAIN},
    **{"v_head_dim": 12, "index_n_heads": 16, "index_head_dim": 16, "index_topk": TOP},
    "initializer_range": 0.3,
}


def run_layer(model, length):
    """One request through the model: what its attention layer was given, and what it gave."""
    seen = {}

    def keep(_, arguments, keywords, result):
        seen.update(keywords, result=result[0][0])

    with model.layers[0].self_attn.register_forward_hook(keep, with_kwargs=True):
        model(torch.randint(50, (1, length)), use_cache=False)
    return seen["hidden_states"], seen["position_embeddings"], seen["result"]


def projections(layer, x, angles):
    """By token: the absorbed query and its key, then the indexer's query, key and weights."""
    low = layer.q_a_layernorm(layer.q_a_proj(x))
    q, q_turned = layer.q_b_proj(low).unflatten(-1, (HEADS, -1)).split([PLAIN, ROTARY], -1)
    k, k_turned = layer.kv_a_proj_with_mqa(x)[:, :, None].split([LATENT, ROTARY], -1)
    turned = v32.apply_rotary_pos_emb_interleave(q_turned, k_turned, *angles, unsqueeze_dim=2)
    to_keys = layer.kv_b_proj.weight.unflatten(0, (HEADS, -1))[:, :PLAIN]
    q = torch.cat([torch.einsum("bthp,hpl->bthl", q, to_keys), turned[0]], -1)
    k = torch.cat([layer.kv_a_layernorm(k), turned[1]], -1)

    indexer = layer.indexer
    pair = indexer.wq_b(low).unflatten(-1, (16, -1)), indexer.k_norm(indexer.wk(x))[:, :, None]
    turned = v32.apply_rotary_pos_emb(*(y[..., :ROTARY] for y in pair), *angles, unsqueeze_dim=2)
    pair = [torch.cat([a, b[..., ROTARY:]], -1) for a, b in zip(turned, pair, strict=True)]
    return [y[0] for y in (q, k, *pair, indexer.weights_proj(x))]


@pytest.mark.slow("sycl")
@torch.no_grad()
def test_the_v32_layer_of_transformers(target, device):
    torch.manual_seed(0)
    config = transformers.DeepseekV32Config(**CONFIG, attn_implementation="eager")
    model = transformers.DeepseekV32Model(config).eval()
    layer = model.layers[0].self_attn
    shared = {"target": target, "page": PAGE, "top": TOP, "dtype": "f32"}
    index = attnc.load("deepseek_v32_index", heads=16, head_dim=16, **shared)
    shape = {"heads": HEADS, "head_dim": LATENT + ROTARY, "value_dim": LATENT}
    attend = attnc.load("deepseek_v32_sparse", scale=layer.scaling, **shape, **shared)

    lengths = [(9, 9), (1, 30), (4, 21)]  # (new, all)
    table = torch.randperm(3 * 8).view(3, 8).int().to(device)
    caches = [torch.full((24, PAGE, 1, n), torch.nan, device=device) for n in (LATENT + ROTARY, 16)]
    rows, expected = [], []
    for pages, (new, total) in zip(table, lengths, strict=True):
        x, angles, result = run_layer(model, total)
        q, k, index_q, index_k, weight = (y.to(device) for y in projections(layer, x, angles))
        position = torch.arange(total, device=device)
        slots = pages[position // PAGE] * PAGE + position % PAGE
        attend.append(k, None, caches[0], None, slots)
        index.append(index_k, None, caches[1], None, slots)
        rows.append([y[-new:] for y in (q, index_q, weight)])
        expected.append(result[-new:])

    q, index_q, weight = map(torch.cat, zip(*rows, strict=True))
    new, total = zip(*lengths, strict=True)
    batch = [*map(Kit(target, device).ints, ([0, *accumulate(new)], total)), table]
    picks = index(index_q, caches[1], *batch, weight=weight)
    out = attend(q, caches[0], None, *batch, picks=picks).cpu()
    to_values = layer.kv_b_proj.weight.unflatten(0, (HEADS, -1))[:, PLAIN:]
    got = layer.o_proj(torch.einsum("thl,hvl->thv", out, to_values).flatten(1))
    torch.testing.assert_close(got, torch.cat(expected), rtol=1e-4, atol=1e-4)


def test_the_manual_s_v32_step():
    names = recipes.run("sparse.md", "DeepSeek V3.2")
    assert names["picks"].unique().numel() == 64 and names["picks"].min() >= 0
    assert names["out"].shape == (1, 16, 512) and names["out"].isfinite().all()


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.parametrize("total", [3, 150], ids=["no entries", "many"])
def test_the_manual_s_v4_is_one_softmax(target, device, total):
    kit, new, top, span = Kit(target, device), 3, 8, 20
    attend = recipes.run("sparse.md", "DeepSeek V4")["load_v4"](target, top, span, heads=4)
    sizes = (new, 4, 512), (192, 512), (64, 512), (new, 64, 128), (64, 128)
    q, tokens, entries, index_q, index_k = (
        kit.normal(*size, dtype=torch.bfloat16, seed=n) for n, size in enumerate(sizes)
    )
    weight, sinks = kit.normal(new, 64), kit.floats([0, 1, 2, 3])
    position = kit.ints(range(total - new, total))
    got = attend(
        q,
        kit.ints([0, new]),
        (tokens.view(3, 64, 1, 512), kit.ints([total]), kit.ints([[0, 1, 2]])),
        (entries.view(1, 64, 1, 512), kit.ints([total // 4]), kit.ints([[0]])),
        index_q,
        index_k[None],
        position=position,
        weight=weight,
        sinks=sinks,
    )
    for t, at in enumerate(position.tolist()):
        complete = index_k[: (at + 1) // 4].double()
        sums = weight[t].double() @ (index_q[t].double() @ complete.T).relu()
        best = sums.topk(min(top, len(sums))).indices
        keys = torch.cat([tokens[max(at + 1 - span, 0) : at + 1], entries[best]]).double()
        logits = torch.cat([q[t].double() @ keys.T / 512**0.5, sinks[:, None]], 1)
        exact = logits.softmax(1)[:, :-1] @ keys
        # Three roundings to bf16: the probabilities, each part, and the merge.
        torch.testing.assert_close(
            got[t].double(), exact, rtol=0, atol=3 * 2**-8 * exact.abs().max()
        )
