"""Decode context parallelism: its ops alone, and a whole engine of two ranks."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from check_engine import SMALL, assert_same_as_eager, saved, staggered
from vllm import LLM

import attnc
from attnc.integrations.vllm.context import Share
from attnc.integrations.vllm.specs import Kind, op_of

HEADS, DIM, PAGE, RANKS = 6, 16, 16, 3
SPEC = """attention layer extends model {
  mask = super.mask and (k % 5 != 2 or q - k < 3); score = s + q % 4 * k / 99; sink = h / 2
}"""
LAYERS = {
    "plain": {},
    "sinks_and_alibi": {"sinks": torch.arange(HEADS) / 2, "slopes": 0.5 ** torch.arange(HEADS)},
    "spec": {"spec": SPEC},
}


def layer_op(share, causal, spec=None, **given):
    impl = {"num_heads": HEADS // (share.ranks if share else 1), "num_kv_heads": 1}
    impl |= {"head_size": DIM, "scale": 0.3, "alibi_sqrt": False}
    impl |= dict.fromkeys(["window", "logits_soft_cap", "sinks", "slopes"]) | given
    names = {"head_size_v": DIM, "is_draft_layer": False, "layer_name": "layers.0"}
    hf = SimpleNamespace(attnc_spec=spec)
    config = SimpleNamespace(
        model_config=SimpleNamespace(hf_config=hf, hf_text_config=hf),
        parallel_config=SimpleNamespace(tensor_parallel_size=1),
        speculative_config=None,
    )
    kind = Kind(torch.float32, torch.float32, PAGE, causal, False, share)
    return op_of(SimpleNamespace(impl=SimpleNamespace(**impl), **names), kind, "reference", config)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("run", [1, 4])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_ranks_parts_merge_to_the_whole(layer, run, causal):
    torch.manual_seed(0)
    edges, lengths = torch.tensor([0, 1, 12, 13, 20]).int(), torch.tensor([1, 11, 30, 47]).int()
    q, (k, v) = torch.randn(20, HEADS, DIM), torch.randn(2, 4, 3 * PAGE, 1, DIM)
    inputs = {name: x for name, x in LAYERS[layer].items() if name != "spec"}

    def attend(share, kept, **more):
        caches = (x[:, kept].reshape(-1, PAGE, 1, DIM) for x in (k, v))
        own = (kept < lengths[:, None]).sum(1).int()
        table = torch.arange(4 * len(kept) // PAGE).view(4, -1).int()
        op = layer_op(share, causal, **LAYERS[layer])
        return op(q, *caches, edges, own, table, return_lse=True, **inputs, **more)

    places, merged = torch.arange(3 * PAGE), None
    for rank in range(RANKS):
        kept = places[places // run % RANKS == rank]
        part = attend(Share(rank, RANKS, run, False), kept, length=lengths)
        merged = part if merged is None else attnc.merge_states(*merged, *part, target="reference")
    torch.testing.assert_close(merged, attend(None, places), atol=1e-5, rtol=0)


def test_a_window_over_keys_that_ranks_share_is_refused():
    with pytest.raises(attnc.InputError, match=r"context parallelism .* `window\(7\)`"):
        layer_op(Share(0, RANKS, 1, False), True, window=7)


@pytest.mark.exhaustive
def test_an_engine_of_two_ranks(tmp_path):
    config = transformers.Qwen3Config(**SMALL | {"num_key_value_heads": 1, "num_hidden_layers": 2})
    model = saved(config, tmp_path)
    llm = LLM(
        str(tmp_path),
        attention_backend="ATTNC",
        dtype="float32",
        tensor_parallel_size=2,
        decode_context_parallel_size=2,
        distributed_executor_backend="mp",
        max_num_batched_tokens=32,
        max_num_seqs=4,
    )
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in (1, 53, 30)]
    assert_same_as_eager(model, prompts, staggered(llm, prompts))
