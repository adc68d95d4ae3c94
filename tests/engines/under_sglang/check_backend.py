"""SGLang's layers and its Llama on the backend, against attention written out and transformers."""

import argparse
from types import SimpleNamespace

import pytest
import torch
from pools import DIM, KV_HEADS, REQUESTS, Bench
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from attnc import InputError
from attnc.tuned import stored
from support import models, spy

HEADS, SCALE, F32 = 4, 0.3, 1e-5
# New tokens by request: a prefill, an extension of cached prefixes, and a decode.
STEPS = [23, 5, 17], [1, 16, 2, 9], [1, 1, 1]
SINKS = torch.tensor([-1.0, 0.0, 1.0, 2.0])
# A layer's keywords, and what they mean to `written_out`.
FULL = {}, {}
LOCAL = {"sliding_window_size": 6}, {"mask": lambda q, k: q - k < 7, "sinks": SINKS}
CHUNKED = {"use_irope": True}, {"mask": lambda q, k: q // 12 == k // 12}
CAPPED = {"logit_cap": 1.5}, {"cap": 1.5}


@pytest.fixture(autouse=True)
def one_rank():
    torch.manual_seed(0)
    reset_context()
    publish(
        ServerArgs(model_path="dummy", device="cpu"), role="test", ranks=SpawnRanks(world_rank=0)
    )


def written_out(q, k, v, mask=None, cap=None, sinks=None):
    """One request, whose queries are its last tokens."""
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    at_q, at_k = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
    logits = torch.einsum("qhd,khd->hqk", q.double(), k) * SCALE
    logits = cap * (logits / cap).tanh() if cap else logits
    logits = logits.where((at_k <= at_q) & (mask(at_q, at_k) if mask else True), -torch.inf)
    sinks = torch.full((HEADS,), -torch.inf) if sinks is None else sinks
    weights = torch.cat([logits, sinks[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], v)


class Conversation:
    """Feeds layers random tokens, keeps each request's past, and compares every output."""

    def __init__(self, layers, rounded=lambda x: x, **settings):
        self.owners, self.rounded = torch.nn.ModuleList(), rounded
        for index, (keywords, meaning) in enumerate(layers):
            self.owners.append(owner := torch.nn.Module())
            owner.attn = RadixAttention(HEADS, DIM, SCALE, KV_HEADS, index, **keywords)
            owner.sinks, owner.meaning = meaning.get("sinks"), meaning
        self.bench = Bench(self.owners, len(layers), **settings)
        self.past = [torch.empty(2, 0, KV_HEADS, DIM)] * REQUESTS

    def error(self, q_lens, batch):
        q, new = torch.randn(sum(q_lens), HEADS, DIM), torch.randn(2, sum(q_lens), KV_HEADS, DIM)
        for request, rows in enumerate(self.rounded(new).split(q_lens, 1)):
            self.past[request] = torch.cat([self.past[request], rows], 1)
        errors = []
        for owner in self.owners:
            sinks = {} if owner.sinks is None else {"sinks": owner.sinks}
            out = owner.attn(q.flatten(1), *new.flatten(2).clone(), batch, **sinks)
            requests = zip(q.split(q_lens), self.past, strict=False)
            expected = torch.cat([written_out(x, *past, **owner.meaning) for x, past in requests])
            errors.append((out - expected.flatten(1)).abs().max())
        return torch.stack(errors).max()

    def worst(self, steps=STEPS):
        errors = []
        for q_lens in steps:
            with self.bench.step(q_lens) as batch:
                errors.append(self.error(q_lens, batch))
        return torch.stack(errors).max()


def with_spec(statements):
    return SimpleNamespace(attnc_spec=f"attention layer extends model {{ {statements} }}")


@pytest.mark.parametrize("windowed", [[], [1, 2]], ids=["one_pool", "window_pool"])
@pytest.mark.parametrize("page", [1, 4])
def test_prefill_extend_and_decode(page, windowed, monkeypatch):
    calls, layers = spy.watch(monkeypatch), [FULL, LOCAL, CHUNKED, CAPPED]
    talk = Conversation(layers, page=page, windowed=windowed)
    assert talk.worst() < F32
    assert [call.q_lens for call in calls] == [q_lens for q_lens in STEPS for _ in layers]
    pool = talk.bench.backend.token_to_kv_pool
    assert calls[1].k_cache.data_ptr() == pool.get_key_buffer(1).data_ptr()


def test_sglang_s_own_backend_means_the_same_by_a_window():
    layers = [FULL, (LOCAL[0], {"mask": LOCAL[1]["mask"]})]
    assert Conversation(layers, name="torch_native").worst() < F32


def test_kernels_are_built_before_the_first_batch(monkeypatch):
    monkeypatch.setenv("ATTNC_TARGET", "triton")
    talk, calls = Conversation([LOCAL], page=4), spy.watch(monkeypatch)
    monkeypatch.setattr(stored, "kernels", None)  # which would build
    assert talk.worst([[9, 2]]) < F32
    assert [call.op.target for call in calls] == ["triton"]


@pytest.mark.parametrize("wish", "01")
def test_a_plan_gets_the_table_if_prefixes_are_shared(wish, monkeypatch):
    monkeypatch.setenv("ATTNC_SHARED_PREFIXES", wish)
    talk, tables = Conversation([FULL], page=4), spy.tables(monkeypatch)
    assert talk.worst([[9, 2]]) < F32
    (table,) = tables
    assert table is (talk.bench.backend.forward_metadata.tables[0] if wish == "1" else None)


def test_a_captured_decode_step_follows_later_batches():
    talk = Conversation([FULL, LOCAL], page=4, windowed=[1])
    backend = talk.bench.backend
    backend.init_cuda_graph_state(REQUESTS, REQUESTS)
    assert talk.worst([[3, 8], [1, 1]]) < F32
    captured = backend.forward_metadata
    assert talk.worst([[9, 5]]) < F32
    with talk.bench.step([1, 1]) as batch:
        backend.forward_metadata = captured
        assert talk.error([1, 1], batch) < F32


def test_an_fp8_cache_applies_the_layer_s_scales():
    fp8 = torch.float8_e4m3fn
    talk = Conversation([FULL], lambda x: (x / 0.5).to(fp8).float() * 0.5, kv_dtype=fp8)
    talk.owners[0].attn.k_scale_float = talk.owners[0].attn.v_scale_float = 0.5
    assert talk.worst() < F32


def test_what_it_cannot_do_stops_the_start():
    for message, layer, settings in [
        ("MLA", FULL, {"use_mla_backend": True}),
        ("speculative decoding", FULL, {"spec_algorithm": SpeculativeAlgorithm.EAGLE}),
        ("cross-attention", ({"is_cross_attention": True}, {}), {}),
        ("not causal", ({"attn_type": AttentionType.DECODER_BIDIRECTIONAL}, {}), {}),
        ("which the cache drops", LOCAL, {"config": with_spec("mask = super.mask or first(4)")}),
        ("after the query", FULL, {"config": with_spec("mask = true")}),
        ("`torch_native` would ignore", FULL, {"config": with_spec(""), "name": "torch_native"}),
    ]:
        with pytest.raises(InputError, match=message):
            Conversation([layer], **settings)
    gemma3 = SimpleNamespace(prepare_attn_masks=None)
    config = SimpleNamespace(hf_config=None, hf_text_config=None, is_multimodal=True)
    with pytest.raises(InputError, match="images whose tokens see each other"):
        Bench(gemma3, 1, model_config=config)
    talk = Conversation([FULL])
    with talk.bench.step([2]) as batch, pytest.raises(InputError, match="`rel_bias`"):
        talk.owners[0].attn(torch.zeros(2, HEADS * DIM), None, None, batch, rel_bias=SINKS)


def test_the_command_line_takes_its_name():
    Conversation([FULL])
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    words = ["--model-path", "any", "--attention-backend", "attnc"]
    assert parser.parse_args(words).attention_backend == "attnc"


def test_a_model_that_transformers_trained_with_a_spec_gives_the_same_logits(tmp_path):
    from sglang.srt.models.llama import LlamaForCausalLM

    trained, store = models.trained_with_spec(tmp_path), f"file://{tmp_path}/store"
    parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    model = LlamaForCausalLM(config := type(trained.config).from_pretrained(tmp_path))
    model.load_weights(trained.state_dict().items())
    bench, ids = Bench(model, 2, config=config), torch.randint(3, models.VOCABULARY, (2, 15))
    expected = trained(ids).logits.log_softmax(-1)
    for first, last in (0, 9), (9, 14), (14, 15):
        with bench.step([last - first] * 2) as batch:
            hidden = model.model(ids[:, first:last].flatten(), batch.positions, batch)
        found = (hidden @ model.lm_head.weight.T).view(2, last - first, -1).log_softmax(-1)
        assert (found - expected[:, first:last]).abs().max() < 2 * F32
