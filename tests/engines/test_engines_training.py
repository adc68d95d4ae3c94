"""Models of transformers that train, or are compiled, with `attn_implementation="attnc"`."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from attnc import InputError, Op
from attnc.integrations.transformers import register
from support.models import (
    F32,
    SPEC,
    VOCABULARY,
    assert_same,
    assert_same_generation,
    batch,
    pair,
    small,
    written_out,
)

LENGTHS = [9, 2, 10]


@pytest.fixture(autouse=True)
def registered():
    register()
    torch.compiler.reset()


def gradients(model, loss):
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters()}


def flattened(sequences, device, **options):
    collate = transformers.DataCollatorWithFlattening(**options)
    made = collate([{"input_ids": each.tolist()} for each in sequences])
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in made.items()}


def one_by_one(model, sequences):
    losses = [model(x[None], labels=x[None]).loss * (len(x) - 1) for x in sequences]
    return sum(losses) / sum(len(x) - 1 for x in sequences)


@pytest.mark.parametrize(
    ("kind", "by_offsets", "reentrant"),
    [("gpt_oss", True, None), ("mistral", False, False), ("llama", False, True)],
)
def test_a_packed_batch_has_the_gradients_of_its_sequences(kind, by_offsets, reentrant, device):
    ours, _ = pair(small(kind), device)
    ours.config.attnc_spec = SPEC
    written, sequences = written_out(ours), torch.randint(2, VOCABULARY, (21,)).split(LENGTHS)
    if reentrant is not None:
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = flattened(sequences, device, return_flash_attn_kwargs=by_offsets)
    found = gradients(ours, ours.train()(**inputs, use_cache=False).loss)
    expected = gradients(written, one_by_one(written, [x.to(device) for x in sequences]))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_offsets_count_through_the_rows_and_need_no_other_mark(device):
    (ours, eager), ids = pair(small("mistral"), device), batch("none", device)["input_ids"][:2]
    logits = ours(ids, cu_seq_lens_q=torch.tensor([0, 9, 21, 25, 42], device=device)).logits
    expected = [eager(x[None]).logits[0] for x in ids.flatten().split([9, 12, 4, 17])]
    assert (logits.flatten(0, 1) - torch.cat(expected)).abs().max() < F32
    with pytest.raises(InputError, match="attends in chunks"):
        pair(small("llama4_text"), device)[0](ids, cu_seq_lens_q=torch.tensor([0, 21, 42]))


@pytest.mark.parametrize(
    ("offsets", "padding"),
    [
        ([0, 9, 21], "none"),  # of each row
        ([0, 21, 38, 39], "left"),  # of the tokens that are kept
        ([9, 21, 63], "none"),
        ([0, 30, 12, 63], "none"),
        ([0, 21, 64], "none"),
    ],
)
def test_offsets_that_count_in_another_way_are_refused(offsets, padding):
    model, _ = pair(small("llama"), "cpu")
    with pytest.raises(RuntimeError, match="count through every row"):
        model(**batch(padding, "cpu"), cu_seq_lens_q=torch.tensor(offsets))


@pytest.mark.exhaustive
def test_trainer_takes_the_steps_that_it_takes_with_eager_attention(tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": torch.randint(2, VOCABULARY, (n,)).tolist()} for n in LENGTHS * 2]
    models = pair(small("mistral", use_cache=False), "cpu")
    options = {"max_steps": 2, "per_device_train_batch_size": 3, "gradient_checkpointing": True}
    options |= {"optim": "sgd", "learning_rate": 0.1, "report_to": [], "save_strategy": "no"}
    before = models[0].lm_head.weight.detach().clone()
    for model, by_offsets in zip(models, (True, False), strict=True):
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=by_offsets)
        arguments = transformers.TrainingArguments(tmp_path, **options)
        transformers.Trainer(model, arguments, collate, data).train()
    torch.testing.assert_close(*(x.state_dict() for x in models), rtol=1e-4, atol=1e-5)
    assert not torch.equal(before, models[0].lm_head.weight.cpu())


def compiled(backend):
    options = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    options._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": options, "disable_compile": False}


@pytest.mark.parametrize("padding", ["left", pytest.param("none", marks=pytest.mark.exhaustive)])
@torch.no_grad()
def test_a_static_cache_s_decode_steps_are_one_graph(padding, device):
    (model, _), inputs = pair(small("llama"), device), batch(padding, device)
    model.config.attnc_spec, graphs = SPEC, []

    def backend(graph, examples):
        graphs.append(graph)
        return graph

    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options).logits
    found = model.generate(**inputs, **options, **compiled(backend)).logits
    assert (torch.stack(found) - torch.stack(expected)).abs().max() < F32
    assert [graph.code.count("torch.ops.attnc.") for graph in graphs] == [2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mistral"])
@torch.no_grad()
def test_generate_under_inductor(kind, device):
    """With a GPU, that is with CUDA graphs."""
    options = compiled("inductor")
    options["compile_config"].mode = "reduce-overhead"
    assert_same_generation(pair(small(kind), device), batch("left", device), **options)


@pytest.mark.parametrize(
    ("kind", "marks", "backend"),
    [
        ("mistral", "position_ids", "eager"),
        pytest.param("llama", "attention_mask", "aot_eager", marks=pytest.mark.exhaustive),
        pytest.param("llama", "cu_seq_lens_q", "inductor", marks=pytest.mark.exhaustive),
    ],
)
def test_a_training_step_is_one_graph_for_all_lengths(kind, marks, backend, device):
    ours, _ = pair(small(kind, attnc_spec=SPEC, num_hidden_layers=1), device)
    step = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for lengths, stance in (LENGTHS, "default"), ([5, 13, 7], "fail_on_recompile"):
        ours.zero_grad()
        written = written_out(ours)
        sequences = torch.randint(2, VOCABULARY, (sum(lengths),), device=device).split(lengths)
        inputs = flattened(sequences, device, return_flash_attn_kwargs=marks == "cu_seq_lens_q")
        if marks == "attention_mask":
            ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
            inputs = {"input_ids": ids, marks: ids > 0, "labels": ids.where(ids > 0, -100)}
        with torch.compiler.set_stance(stance):
            found = gradients(ours, step(**inputs, use_cache=False).loss)
        expected = gradients(written, one_by_one(written, sequences))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_compiled_model_follows_a_change_of_its_spec(device):
    (ours, eager), inputs = pair(small("llama"), device), batch("none", device)
    step = torch.compile(ours, fullgraph=True, backend="eager")
    for text, same in (None, eager), (SPEC, written_out(ours)), (None, eager):
        ours.config.attnc_spec = text
        assert_same([step, same], inputs)


@pytest.mark.exhaustive
@pytest.mark.kernels_only
def test_every_target_trains_on_packed_sequences(target, device):
    register(target)
    ours, _ = pair(small("mistral", attnc_spec=SPEC, num_hidden_layers=1), device)
    written = written_out(ours)
    sequences = torch.randint(2, VOCABULARY, (21,), device=device).split(LENGTHS)
    found = gradients(ours, ours(**flattened(sequences, device), use_cache=False).loss)
    expected = gradients(written, one_by_one(written, sequences))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


class Reads(TorchDispatchMode):
    """Lists the operators that bring a tensor's values to the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}:
            self.found.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["gemma2", "llama4_text"])
@torch.no_grad()
def test_a_decode_step_reads_no_value_on_the_host(kind, monkeypatch):
    model, _ = pair(small(kind, attnc_spec=SPEC, interleave_moe_layer_step=3), "cpu")
    inputs, cache = batch("holes", "cpu"), transformers.DynamicCache(config=model.config)
    model(inputs["input_ids"][:, :-1], inputs["attention_mask"][:, :-1], None, cache)
    monkeypatch.setattr(Op, "dense", lambda op, q, *others, **keywords: q)  # the reference reads
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    with Reads() as reads:
        model(inputs["input_ids"][:, -1:], inputs["attention_mask"], None, cache)
    assert reads.found == []
