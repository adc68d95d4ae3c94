"""vLLM's attention layers on the backend, against attention written out in float64."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from rig import DIM, HEADS, KV_HEADS, REQUESTS, SCALE, Rig, engine_config
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
    chunked_local_attention,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_layout import KVCacheLayout

from attnc import InputError, SpecError, TargetError
from attnc.integrations.vllm import register, settings
from attnc.tuned import stored
from support import spy

# New tokens by request: a prefill, a mixed step, and a decode with a padding request.
STEPS = ([23, 5, 37], [1, 16, 1, 9], [1, 1, 1, 0])
SINKS, SLOPES = torch.tensor([-1.0, 0.0, 1.0, 2.0]), [0.5, 0.25, 0.125, 0.0625]
F32 = 1e-5


def causal(q, k):
    return k <= q


def window(q, k):
    return (k <= q) & (q - k < 7)


def chunk(q, k):
    return (k <= q) & (q // 12 == k // 12)


def alibi(s, q, k):
    return s + torch.tensor(SLOPES)[:, None, None] * (k - q)


def alibi_sqrt(s, q, k):
    return s - torch.tensor(SLOPES)[:, None, None] * (q - k).clamp(min=0).sqrt()


# A layer's class, its keywords, and what those mean to `written_out`.
FULL = Attention, {}, {}
GPT_OSS = (
    Attention,
    {"per_layer_sliding_window": 7, "sinks": SINKS},
    {"mask": window, "sink": SINKS},
)
CHUNKED = ChunkedLocalAttention, {"attention_chunk_size": 12}, {"mask": chunk}
CAPPED = Attention, {"logits_soft_cap": 1.5}, {"score": lambda s, q, k: 1.5 * (s / 1.5).tanh()}
ALIBI = Attention, {"alibi_slopes": SLOPES}, {"score": alibi}
ALIBI_SQRT = Attention, {"alibi_slopes": SLOPES, "use_alibi_sqrt": True}, {"score": alibi_sqrt}


def written_out(q, k, v, mask=causal, score=None, sink=None):
    """One request, whose queries are its last tokens."""
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    places = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
    logits = torch.einsum("qhd,khd->hqk", q.double(), k) * SCALE
    logits = (score(logits, *places) if score else logits).where(mask(*places), -torch.inf)
    sink = torch.full((HEADS,), -torch.inf) if sink is None else sink
    weights = torch.cat([logits, sink[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], v)


class Conversation:
    """Feeds a rig random tokens, keeps each request's past, and compares every layer's output."""

    def __init__(self, config, layers, layout="LBNHC", value_dim=DIM, stored=lambda k, v: (k, v)):
        torch.manual_seed(0)
        self.rig = Rig(config, [layer[:2] for layer in layers], layout)
        self.meanings, self.stored = [layer[2] for layer in layers], stored
        self.shapes = (HEADS, DIM), (KV_HEADS, DIM), (KV_HEADS, value_dim)
        self.past = [[torch.empty(0, *shape) for shape in self.shapes[1:]] for _ in range(REQUESTS)]

    def errors(self, q_lens, metadata, slots, padding=0):
        dtype = self.rig.config.model_config.dtype
        q, k, v = (torch.randn(sum(q_lens) + padding, *shape).to(dtype) for shape in self.shapes)
        outs = self.rig.run(metadata, slots, q, k, v)
        queries, *new = (x.split([*q_lens, padding])[:-1] for x in (q, *self.stored(k, v)))
        for request, rows in enumerate(zip(*new, strict=True)):
            self.past[request] = [torch.cat(x) for x in zip(self.past[request], rows, strict=True)]
        errors = []
        for out, meaning in zip(outs, self.meanings, strict=True):
            parts = [written_out(x, *self.past[r], **meaning) for r, x in enumerate(queries)]
            expected = torch.cat([*parts, torch.zeros(padding, *out.shape[1:])])
            errors.append((out - expected).abs().max())
        return torch.stack(errors)

    def worst(self, steps=STEPS, **keywords):
        errors = [self.errors(n, *self.rig.schedule(n, 3, **keywords), padding=3) for n in steps]
        return torch.stack(errors).max()


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_prefill_mixed_and_decode_in_every_layout(layout, tmp_path, monkeypatch):
    calls, layers = spy.watch(monkeypatch), [FULL, GPT_OSS, CHUNKED, CAPPED, ALIBI, ALIBI_SQRT]
    talk = Conversation(engine_config(tmp_path), layers, layout)
    assert talk.worst() < F32
    assert [call.q_lens for call in calls] == [q_lens for q_lens in STEPS for _ in layers]
    for call, layer in zip(calls, talk.rig.layers, strict=False):
        assert call.k_cache.data_ptr() == layer.kv_cache.data_ptr()


@pytest.mark.parametrize(
    "target", ["triton", pytest.param("sycl", marks=pytest.mark.exhaustive)], indirect=True
)
def test_generated_kernels_serve_the_three_steps(target, tmp_path, monkeypatch):
    calls = spy.watch(monkeypatch)
    config = engine_config(tmp_path, additional_config={"attnc_target": target})
    talk = Conversation(config, [GPT_OSS, CHUNKED], "BLHNC")
    at_start_up = {call.op for call in calls}
    calls.clear()
    monkeypatch.setattr(stored, "kernels", None)  # which would build
    assert talk.worst() < F32
    assert [call.op.target for call in calls] == [target] * 6
    assert {call.op for call in calls} == at_start_up


def test_a_chunked_layer_keeps_full_cuda_graphs_and_other_backends_do_not_change(tmp_path):
    config = engine_config(tmp_path)
    rig = Rig(config, [CHUNKED[:2], FULL[:2]])
    assert rig.graphs.min_cg_support is AttentionCGSupport.ALWAYS
    theirs = chunked_local_attention.create_chunked_local_attention_backend(
        TritonAttentionBackend, 16
    )
    assert theirs.get_builder_cls().get_cudagraph_support(config, None) is AttentionCGSupport.NEVER


def test_metadata_that_was_built_once_follows_tensors_that_change_in_place(tmp_path, monkeypatch):
    """As in a captured graph. Layers that are alike share a plan, and each pass makes its own."""
    config = engine_config(tmp_path, additional_config={"attnc_target": "triton"})
    talk, calls = Conversation(config, [CHUNKED, CHUNKED]), spy.watch(monkeypatch)
    captured, slots = talk.rig.schedule([11, 1], for_cudagraph_capture=True)
    assert talk.errors([11, 1], captured, slots).max() < F32
    later, slots = talk.rig.schedule([2, 10])
    for name, step in captured.items():
        step.query_start_loc.copy_(later[name].query_start_loc)
        step.seq_lens.copy_(later[name].seq_lens)
    for (group,) in talk.rig.groups:
        assert group.supports_draft_decode_metadata_update
        group.update_draft_decode_metadata(captured)
    assert talk.errors([2, 10], captured, slots).max() < F32
    plans = [call.keywords["plan"] for call in calls]
    assert plans[0] is plans[1] is not plans[2] is plans[3]


def test_groups_of_caches_share_a_plan_and_a_drafter_s_pass_makes_its_own(tmp_path, monkeypatch):
    config = engine_config(tmp_path, additional_config={"attnc_target": "triton"})
    rig, calls = Rig(config, [GPT_OSS[:2], GPT_OSS[:2], FULL[:2]]), spy.watch(monkeypatch)
    (metadata, slots), rows = rig.schedule([2]), torch.randn(2, HEADS + 2 * KV_HEADS, DIM)
    rows = rows.split([HEADS, KV_HEADS, KV_HEADS], 1)
    assert metadata["layers.0"] is not metadata["layers.1"]
    rig.run(metadata, slots, *rows)
    rig.layers = rig.layers[1:2]
    rig.run(metadata, slots, *rows)
    first, second, _, drafter = (call.keywords["plan"] for call in calls)
    assert first is second is not drafter


@pytest.mark.parametrize(("wish", "caches"), [(True, True), (True, False), (False, True)])
def test_a_plan_gets_the_table_if_prefixes_may_be_shared(wish, caches, tmp_path, monkeypatch):
    options = {"additional_config": {"attnc_shared_prefixes": wish}}
    rig = Rig(engine_config(tmp_path, enable_prefix_caching=caches, **options), [FULL[:2]])
    tables, (metadata, slots) = spy.tables(monkeypatch), rig.schedule([1, 1])
    rows = torch.randn(2, HEADS + 2 * KV_HEADS, DIM).split([HEADS, KV_HEADS, KV_HEADS], 1)
    rig.run(metadata, slots, *rows)
    (table,) = tables
    assert table is (metadata["layers.0"].block_table if wish and caches else None)


@pytest.mark.parametrize("scales", [(0.5, 2.0), ([0.5, 0.25], [2.0, 4.0])], ids=["one", "by_head"])
def test_an_fp8_cache_applies_the_layer_s_scales(scales, tmp_path):
    scales = [torch.tensor(scale) for scale in scales]

    def stored(*rows):
        pairs = zip(rows, (scale.view(-1, 1) for scale in scales), strict=True)
        return [(x / scale).to(torch.float8_e4m3fn).float() * scale for x, scale in pairs]

    talk = Conversation(engine_config(tmp_path, kv_cache_dtype="fp8"), [FULL], stored=stored)
    talk.rig.layers[0]._k_scale, talk.rig.layers[0]._v_scale = scales
    assert talk.worst() < F32


def by_row(peak, rounded):
    def stored(x):
        scale = x.abs().amax(-1, keepdim=True) / peak
        return rounded(x * (1 / scale)).float() * scale

    return stored


def nvfp4(x):
    groups, grid = x.unflatten(-1, (-1, 16)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scale = (groups.abs().amax(-1, keepdim=True) / 6).to(torch.float8_e4m3fn).float()
    nearest = ((groups / scale).abs()[..., None] - grid).abs().argmin(-1)
    return (grid[nearest] * groups.sign() * scale).flatten(-2)


# What a row of 16 channels reads as, its bytes, and whether the layer's scale applies.
QUANTISED = {
    "fp8_e5m2": (lambda x: x.to(torch.float8_e5m2).float(), 16, True),
    "int8_per_token_head": (by_row(127, torch.round), 20, False),
    "fp8_per_token_head": (by_row(448, lambda x: x.to(torch.float8_e4m3fn)), 20, False),
    "nvfp4": (nvfp4, 9, True),
}


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_caches(name, layout, tmp_path):
    rounded, row_bytes, is_scaled = QUANTISED[name]
    scale = 0.25 if is_scaled else 1

    def stored(*rows):
        return [rounded(x / scale) * scale for x in rows]

    config = engine_config(tmp_path, kv_cache_dtype=name)
    talk = Conversation(config, [FULL, GPT_OSS], layout, stored=stored)
    for layer in talk.rig.layers:
        layer._k_scale = layer._v_scale = torch.tensor(0.25)
        assert layer.kv_cache.shape[-1] == 2 * row_bytes and layer.kv_cache.itemsize == 1
    assert talk.worst() < F32


def test_fp8_is_amd_s_own_on_its_devices(tmp_path, monkeypatch):
    monkeypatch.setattr(type(current_platform), "fp8_dtype", lambda *_: torch.float8_e4m3fnuz)

    def stored(*rows):
        return [x.to(torch.float8_e4m3fnuz).float() for x in rows]

    talk = Conversation(engine_config(tmp_path, kv_cache_dtype="fp8"), [FULL], stored=stored)
    assert talk.worst() < F32
    assert [op.variant.formats["k"].name for op in talk.rig.layers[0].impl._ops.values()] == [
        "fp8_e4m3fnuz"
    ]


def test_batch_invariance_takes_one_split_and_no_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    calls = spy.watch(monkeypatch)
    assert Conversation(engine_config(tmp_path), [FULL, GPT_OSS]).worst() < F32
    assert len(calls) == 6 and all(call.op.variant.batch_invariant for call in calls)
    assert all(call.keywords["splits"] == 1 and "plan" not in call.keywords for call in calls)


@pytest.mark.parametrize("scale", [0.5, [0.5, 2.0]], ids=["one", "by_head"])
def test_a_drafter_s_fp8_queries(scale, tmp_path):
    rig, scale = Rig(engine_config(tmp_path), [FULL[:2]]), torch.tensor(scale)
    (layer,), (metadata, slots) = rig.layers, rig.schedule([9])
    q, (k, v) = torch.randn(9, HEADS, DIM).to(torch.float8_e4m3fn), torch.randn(2, 9, KV_HEADS, DIM)
    layer._q_scale = scale
    with set_forward_context(metadata, rig.config, slot_mapping=slots):
        out = layer(q.flatten(1), k, v, output_dtype=torch.float32).view(9, HEADS, DIM)
    real = q.float() * scale.expand(KV_HEADS).repeat_interleave(HEADS // KV_HEADS)[:, None]
    assert (out - written_out(real, k, v)).abs().max() < F32


def with_spec(folder, statements, **options):
    text = f"attention layer extends model {{ {statements} }}"
    return engine_config(folder, {"attnc_spec": text}, **options)


def test_a_model_s_spec_changes_each_layer(tmp_path):
    statements = "mask = super.mask and (layer_index == 1 or k % 3 != 1); sink = h / 2"
    sinks = torch.arange(HEADS) / 2
    layers = [
        (*GPT_OSS[:2], {"mask": lambda q, k: window(q, k) & (k % 3 != 1), "sink": sinks}),
        (*ALIBI[:2], {"score": alibi, "sink": sinks}),
        (*CHUNKED[:2], {"mask": lambda q, k: chunk(q, k) & (k % 3 != 1), "sink": sinks}),
    ]
    assert Conversation(with_spec(tmp_path, statements), layers).worst() < F32


def test_a_multimodal_model_s_spec_reaches_its_text_part(tmp_path):
    whole = with_spec(tmp_path, "mask = window(7)", is_multimodal=True)
    part = whole.with_hf_config(whole.model_config.hf_config.text_config)
    assert Conversation(part, [(*FULL[:2], {"mask": window})]).worst() < F32


@pytest.mark.parametrize(
    ("mask", "layer", "message"),
    [
        ("super.mask or first(4)", GPT_OSS, "which the cache drops"),
        ("window(12)", CHUNKED, "which the cache drops"),
        ("abs(q - k) < 4", FULL, "after the query"),
    ],
)
def test_a_spec_that_sees_keys_that_vllm_lacks_stops_the_start(mask, layer, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Rig(with_spec(tmp_path, f"mask = {mask}"), [layer[:2]])


def test_a_model_with_a_spec_does_not_start_without_attnc(tmp_path):
    for name in None, "TRITON_ATTN":
        with pytest.raises(ValueError, match="would ignore; pass --attention-backend ATTNC"):
            with_spec(tmp_path, "", attention_backend=name)
    with pytest.raises(SpecError, match="`use` is refused"):
        engine_config(tmp_path, hf_overrides={"attnc_spec": 'use "other.attn"'})
    theirs = Attention, {"attn_backend": TritonAttentionBackend}
    for layers in [FULL[:2], theirs], [theirs]:
        with pytest.raises(InputError, match=rf"`TRITON_ATTN` in `layers\.{len(layers) - 1}`"):
            Rig(with_spec(tmp_path, ""), layers)
    config, own = with_spec(tmp_path, ""), {"get_attn_backend": lambda: TritonAttentionBackend}
    config.compilation_config.static_forward_context["own"] = SimpleNamespace(**own)
    with pytest.raises(InputError, match="its layers in vLLM would ignore"):
        Rig(config, [])


def test_bf16_with_narrower_values(tmp_path):
    config, layer = engine_config(tmp_path, dtype="bfloat16"), (Attention, {"head_size_v": 8}, {})
    # One rounding of an output under 4.
    assert Conversation(config, [layer], value_dim=8).worst() <= 2**-7


def test_sinks_of_16_bits_are_widened_once_and_follow_new_weights(tmp_path, monkeypatch):
    sinks, calls = torch.zeros(HEADS).bfloat16(), spy.watch(monkeypatch)
    talk = Conversation(engine_config(tmp_path), [(Attention, {"sinks": sinks}, {"sink": sinks})])
    for step in [9], [3]:
        sinks += SINKS
        talk.rig.layers[0].process_weights_after_loading()
        assert talk.worst([step]) < F32
    first, second = (call.keywords["sinks"] for call in calls)
    assert first is second and first.dtype == torch.float32


def test_a_step_that_is_not_causal(tmp_path):
    both_ways = {"mask": lambda q, k: (q - k).abs() < 7, "sink": SINKS}
    layers = [(*FULL[:2], {"mask": lambda q, k: k >= 0}), (*GPT_OSS[:2], both_ways)]
    assert Conversation(engine_config(tmp_path), layers).worst(causal=False) < F32


def test_the_tokens_of_an_image_see_each_other(tmp_path):
    def image(q, k):
        return (q >= 4) & (q <= 19) & (k >= 4) & (k <= 19)

    local = {"per_layer_sliding_window": 7}
    clamped = local | {"mm_prefix_clamp_sliding_window": True}
    layers = [
        (Attention, {}, {"mask": lambda q, k: causal(q, k) | image(q, k)}),
        (Attention, local, {"mask": lambda q, k: window(q, k) | image(q, k)}),
        (Attention, clamped, {"mask": lambda q, k: window(q, k) | image(q, k) & (q - k < 7)}),
    ]
    talk = Conversation(engine_config(tmp_path, {"is_mm_prefix_lm": True}), layers)
    assert talk.worst([[2], [21]], mm_req_doc_ranges={0: [(4, 19)]}) < F32
    assert talk.worst([[9]]) < F32


def test_an_encoder_has_no_cache(tmp_path):
    config, lengths = engine_config(tmp_path), [9, 20]
    with set_current_vllm_config(config):
        layer = EncoderOnlyAttention(
            HEADS, DIM, SCALE, num_kv_heads=KV_HEADS, per_layer_sliding_window=7, prefix="encoder"
        )
    edges, unused = torch.tensor([0, 9, 29]).int(), torch.zeros(2, 1).int()
    common = CommonAttentionMetadata(edges, edges, edges.diff(), 2, 29, 20, 20, unused, unused)
    builder = layer.attn_backend.get_builder_cls()(None, ["encoder"], config, edges.device)
    rows = torch.randn(29, HEADS, DIM), *torch.randn(2, 29, KV_HEADS, DIM)
    with set_forward_context({"encoder": builder.build(0, common)}, config, slot_mapping={}):
        out = layer(*(x.flatten(1) for x in rows)).view(29, HEADS, DIM)
    requests = zip(*(x.split(lengths) for x in rows), strict=True)
    expected = [written_out(*x, mask=lambda q, k: (q - k).abs() < 7) for x in requests]
    assert (out - torch.cat(expected)).abs().max() < F32


def test_cross_attention_writes_and_reads_the_encoder_s_rows(tmp_path):
    config, lengths = engine_config(tmp_path), torch.tensor([9, 20]).int()
    with set_current_vllm_config(config):
        layer = CrossAttention(HEADS, DIM, SCALE, num_kv_heads=KV_HEADS, prefix="cross")
    layer.kv_cache = torch.full((4, KV_HEADS, 16, 2 * DIM), torch.nan)
    edges, table = torch.tensor([0, 12, 13]).int(), torch.tensor([[2, 0], [3, 1]]).int()
    common = CommonAttentionMetadata(edges, edges, edges.diff(), 2, 13, 12, 12, table, None)
    common.encoder_seq_lens, common.encoder_seq_lens_cpu = lengths, lengths.numpy()
    common.seq_lens_cpu_upper_bound = common.seq_lens
    spec = SimpleNamespace(block_size=16)
    builder = layer.attn_backend.get_builder_cls()(spec, ["cross"], config, edges.device)
    q, k, v = torch.randn(13, HEADS, DIM), *torch.randn(2, 29, KV_HEADS, DIM)
    with set_forward_context({"cross": builder.build(0, common)}, config, slot_mapping={}):
        out = layer(*(x.flatten(1) for x in (q, k, v))).view(13, HEADS, DIM)
    requests = zip(q.split([12, 1]), k.split([9, 20]), v.split([9, 20]), strict=True)
    expected = [written_out(*x, mask=lambda q, k: k >= 0) for x in requests]
    assert (out - torch.cat(expected)).abs().max() < F32


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        Rig(engine_config(tmp_path, kv_cache_dtype="int4_per_token_head"), [FULL[:2]])
    with pytest.raises(InputError, match="`block_m`"):
        Rig(engine_config(tmp_path), [(Attention, {"block_m": 16})])
    with pytest.raises(InputError, match="blocks have gaps"):
        Conversation(engine_config(tmp_path, kv_cache_dtype="nvfp4"), [FULL] * 2, "BHLNC").worst()
    with pytest.raises(TargetError, match="tritan"):
        Rig(engine_config(tmp_path, additional_config={"attnc_target": "tritan"}), [FULL[:2]])
    with pytest.raises(InputError, match="no setting `attnc_targets`"):
        Rig(engine_config(tmp_path, additional_config={"attnc_targets": "triton"}), [FULL[:2]])
    with pytest.raises(InputError, match="true or false"):
        settings.wants_indexer(SimpleNamespace(additional_config={"attnc_indexer": "false"}))
    rig = Rig(engine_config(tmp_path), [FULL[:2]])
    with pytest.raises(InputError, match="`causal`"):
        rig.schedule([1, 1], causal=torch.tensor([True, False]))
    with pytest.raises(InputError, match="`mm_req_doc_ranges`"):
        rig.schedule([5], mm_req_doc_ranges={0: [(1, 3)]})
    with pytest.raises(InputError, match="`output_scale`"):
        rig.layers[0].impl.forward(*[None] * 7, output_scale=torch.ones(1))


@pytest.mark.parametrize("wish", ["mla", "sparse", "pcp", "rswa"])
def test_vllm_is_told_what_the_backend_lacks(wish):
    backend = register().get_class()
    plain = AttentionSelectorConfig(64, torch.bfloat16, "auto", None)

    def reasons(asked, major=9):
        capability = DeviceCapability(major, 0)
        return backend.validate_configuration(**asked._asdict(), device_capability=capability)

    assert reasons(plain) == []
    assert len(reasons(plain._replace(**{f"use_{wish}": True}))) == len(reasons(plain, 7)) == 1


@pytest.mark.exhaustive
def test_a_spawned_process_can_unpickle_the_choice_of_backend(tmp_path):
    sent = pickle.dumps(engine_config(tmp_path).attention_config)
    read = "import pickle, sys; print(pickle.load(sys.stdin.buffer).backend.name)"
    done = subprocess.run([sys.executable, "-c", read], input=sent, capture_output=True)
    assert done.stdout.split()[-1:] == [b"ATTNC"], done.stderr.decode()


@pytest.mark.exhaustive
def test_the_command_line_takes_its_name(tmp_path):
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    engine_config(tmp_path)
    words = ["--model", str(tmp_path), "--attention-backend", "ATTNC", "--skip-tokenizer-init"]
    words += ["--additional-config", '{"attnc_target": "triton"}']
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words)
    config = EngineArgs.from_cli_args(parsed).create_engine_config()
    assert config.attention_config.backend.name == "ATTNC"
    assert config.additional_config == {"attnc_target": "triton"}
