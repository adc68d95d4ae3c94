"""Small random models of transformers, and an `attnc_spec` with its meaning written out."""

import copy

import torch
import transformers

from attnc.integrations.transformers import register

SPAN, LENGTH, VOCABULARY = 6, 21, 64
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
LOCAL = {"sliding_window": SPAN, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
# A model's type, its settings, and what the spec of its first layer must hold.
MODELS = {
    "gpt_oss": (LOCAL | EXPERTS, ["- 6", "sink"]),
    "llama4_text": (
        EXPERTS
        | {"attention_chunk_size": SPAN, "no_rope_layer_interval": 2, "intermediate_size_mlp": 32},
        ["// 6"],
    ),
    "gemma2": (LOCAL | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9}, ["softcap"]),
    "gemma3_text": (LOCAL | {"query_pre_attn_scalar": 9}, ["- 6"]),
    "mistral": ({"sliding_window": SPAN}, ["- 6"]),
}
PADDINGS = {
    "none": None,
    "left": [range(0), range(4), range(LENGTH - 1)],
    "right": [range(0), range(14, LENGTH), range(LENGTH)],
    "holes": [range(0), range(8, 11), [0, 1, 9, 20]],
}
F32 = 5e-5  # of logits of about 4, after two layers
SPEC = """
def near(n) = window(n) or first(2)

attention layer extends model {
  mask  = super.mask and (layer_index % 2 == 1 or near(3) or k % 4 == 0)
  score = super.score - (h + 1) * (q - k) / (4 * heads)
}
"""


def pair(config, device, auto=transformers.AutoModelForCausalLM):
    """One random model on attnc, and on eager attention."""
    ours, eager = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name).to(device).eval()
        for name in ("attnc", "eager")
    )
    for name, parameter in eager.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(1, 1)
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def small(kind, **settings):
    return transformers.AutoConfig.for_model(kind, **SMALL | MODELS.get(kind, [{}])[0] | settings)


def batch(padding, device):
    ids = torch.randint(2, VOCABULARY, (3, LENGTH), device=device)
    if PADDINGS[padding] is None:
        return {"input_ids": ids}
    kept = torch.ones_like(ids)
    for row, dropped in enumerate(PADDINGS[padding]):
        kept[row, list(dropped)] = 0
    return {"input_ids": ids, "attention_mask": kept}


def assert_same(models, inputs, result="logits", kept="attention_mask"):
    ours, eager = (model(**inputs)[result] for model in models)
    assert ours.isfinite().all()
    rows = inputs[kept].bool() if kept in inputs else ...
    assert (ours - eager)[rows].abs().max() < F32


def assert_same_generation(models, inputs, **options):
    options = {"max_new_tokens": SPAN + 2, "do_sample": False, "disable_compile": True} | options
    ours, eager = (
        model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        for model in models
    )
    assert ours.sequences.tolist() == eager.sequences.tolist()
    assert (torch.stack(ours.logits) - torch.stack(eager.logits)).abs().max() < F32


def _spec_written_out(module, query, key, value, mask, scaling, softcap=None, s_aux=None, **others):
    heads, length = query.shape[1:3]
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    k = torch.arange(length, device=query.device)
    q, h = k[:, None], torch.arange(heads, device=query.device)[:, None, None]
    logits = query @ key.mT * scaling
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    logits = logits + mask - (h + 1) * (q - k) / (4 * heads)
    if module.layer_idx % 2 == 0:
        logits = logits.where((q - k < 3) | (k < 2) | (k % 4 == 0), -torch.inf)
    sinks = torch.full_like(h, -torch.inf, dtype=query.dtype) if s_aux is None else s_aux
    sinks = sinks.view(-1, 1, 1).expand(len(query), -1, length, 1)
    weights = torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]
    return (weights @ value).transpose(1, 2), None


def written_out(model):
    """A copy that computes `SPEC` in plain PyTorch, for whole sequences with no padding."""
    transformers.AttentionInterface.register("written", _spec_written_out)
    transformers.AttentionMaskInterface.register("written", transformers.masking_utils.eager_mask)
    model = copy.deepcopy(model)
    model.config.attnc_spec = None
    model.set_attn_implementation("written")
    return model


def trained_with_spec(folder):
    """A model with `SPEC`, after two steps of training on attnc. It is saved there."""
    register()
    torch.manual_seed(0)
    config = small("llama", attnc_spec=SPEC, max_position_embeddings=128, initializer_range=0.1)
    model, ids = pair(config, "cpu")[0].train(), batch("none", "cpu")["input_ids"]
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    model.save_pretrained(folder)
    return model.eval()
