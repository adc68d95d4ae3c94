"""`attnc new` as a command: what it reads, writes and refuses."""

import errno
import json
import re
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from transformers.integrations import hub_kernels
from transformers.models.rwkv import modeling_rwkv
from typer.testing import CliRunner

import attnc
from attnc.cli import app
from support import recipes

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 32}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def new(config, status=0):
    if isinstance(config, dict):
        Path("config.json").write_text(json.dumps(config))
    else:
        config.save_pretrained(".")
    result = run("new . -o - --json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def layer_ops(answer):
    ops = {}
    for block in answer["variants"]:
        op = attnc.compile(answer["spec"], block["name"], dtype="f32")
        ops |= dict.fromkeys(block["layers"], op)
    return [ops[layer] for layer in range(len(ops))]


def probe(op, **inputs):
    """The op's output for one fixed request, which is longer than the window and the chunk."""
    variant, length, generator = op.variant, 15, torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(*shape, generator=generator)
        for shape in (
            (length, variant.heads, variant.head_dim),
            (length, variant.kv_heads, variant.head_dim),
            (length, variant.kv_heads, variant.value_dim),
        )
    )
    edges = torch.tensor([0, length]).int()
    return op(q, k, v, edges, edges[1:], kv_starts=edges[:1], **inputs)


def test_a_model_of_terabytes_needs_no_weights():
    config = transformers.AutoConfig.for_model(
        "deepseek_v32", num_hidden_layers=4, n_routed_experts=2**14
    )
    answer = new(config)
    variant = layer_ops(answer)[3].variant
    assert (variant.heads, variant.head_dim, variant.value_dim) == (128, 576, 512)
    assert variant.latent and variant.inputs[0].dims == ("tokens", 2048)
    index = attnc.compile(answer["spec"], "deepseek_v32_index").variant
    assert (index.heads, index.head_dim, index.top) == (64, 128, 2048)


def test_a_config_that_leaves_out_its_defaults_and_has_images():
    text = {"model_type": "gemma3_text", "sliding_window": 4, "num_hidden_layers": 6}
    ops = layer_ops(new({"model_type": "gemma3", "text_config": text, "vision_config": {}}))
    start, stop = torch.zeros(2, 15).int()
    start[3:12], stop[3:12] = 3, 12
    local, full = (
        attnc.load("gemma3_local", span=4, dtype="f32"),
        attnc.load("gemma3_global", dtype="f32"),
    )
    for ours, bundled in ((ops[0], local), (ops[5], full)):
        assert probe(ours, start=start, stop=stop).equal(probe(bundled, start=start, stop=stop))


OWN_SPEC = """
def near(span) = q - k < span + layer_index // 2  # not `attention model`
attention cap extends model { let cap = 3.0; score = super.score + softcap(s, cap) }
attention layer extends cap {
  let span = 2
  mask = super.mask and (near(span) or first(1) or layer_index == 5)
}
"""


def test_a_model_s_own_spec_is_part_of_its_layers():
    sizes = {"num_hidden_layers": 6, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = {"model_type": "gemma2", "head_dim": 16, "query_pre_attn_scalar": 16, **sizes}
    config |= {"sliding_window": 6, "attn_logit_softcapping": 1.5, "attnc_spec": OWN_SPEC}
    for number, op in enumerate(layer_ops(new(config))):
        seen = "causal" if number == 5 else f"causal and (q - k < {2 + number // 2} or k < 1)"
        expected = attnc.compile(f"""attention a {{
          heads = 2; kv_heads = 1; head_dim = 16; dtype = f32
          mask = {seen} and q - k < {99 if number % 2 else 6}
          score = softcap(s, 1.5) + softcap(s, 3.0)
        }}""")
        assert probe(op).equal(probe(expected))


def test_a_mask_s_text_does_not_depend_on_a_spec_that_was_read_before():
    windowed = LLAMA | {"model_type": "mistral", "num_key_value_heads": 4}
    new(windowed | {"attnc_spec": "attention layer extends model { mask = k <= q and k > 0 }"})
    assert "window(span)" in new(windowed | {"sliding_window": 77})["spec"]


def test_layers_that_a_model_s_spec_leaves_alike_share_a_block():
    spec = "attention layer extends model { mask = causal if layer_index == 1 else window(4) }"
    answer = new(LLAMA | {"num_hidden_layers": 3, "attnc_spec": spec})
    assert answer["variants"] == [
        {"name": "llama_0", "layers": [0, 2]},
        {"name": "llama_1", "layers": [1]},
    ]


@pytest.mark.parametrize(
    ("kind", "spec", "said"),
    [
        ("llama", 3, "expected a spec's text"),
        ("llama", "attention layer extends model { page = 8 }", "sets `page`"),
        ("llama", 'use "other.attn"', "`use` is refused"),
        ("deepseek_v3", "attention layer extends model { scale = 1 / head_dim }", "`head_dim`"),
    ],
)
def test_a_spec_that_would_mean_something_else_is_refused(kind, spec, said):
    config = {"model_type": kind, "num_hidden_layers": 1, "attnc_spec": spec}
    assert said in str(new(config, status=1))


def test_the_recipe():
    transformers.GptOssConfig().save_pretrained(".")
    page = (recipes.DOCS / "command.md").read_text().partition("## new\n")[2]
    command, spec = re.findall(r"```(?:sh|attn)\n(.*?)```", page, re.DOTALL)[:2]
    result = run(command.removeprefix("attnc"))
    assert (result.exit_code, result.stdout, result.stderr) == (0, "model.attn\n", "")
    assert Path("model.attn").read_text() == spec
    assert recipes.run("command.md", "new")["op"].variant.heads == 8
    assert json.loads(run("check model.attn --json").stdout)["warnings"] == []


def test_a_file_is_replaced_only_with_force():
    Path("config.json").write_text(json.dumps(LLAMA))
    Path("llama.attn").write_text("mine")
    refused = run("new config.json")
    assert refused.exit_code == 1 and "--force" in refused.stderr
    assert Path("llama.attn").read_text() == "mine"
    assert run("new config.json --force").exit_code == 0
    assert attnc.load("llama.attn").variant.head_dim == 32


def test_a_full_disk_leaves_the_file_that_force_would_replace(monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("config.json").write_text(json.dumps(LLAMA))
    Path("llama.attn").write_text("mine")
    monkeypatch.setattr("os.fsync", fsync)
    assert "llama.attn: No space left" in run("new config.json --force").stderr
    assert Path("llama.attn").read_text() == "mine"
    assert run("new config.json -o other.attn").exit_code == 1 and not Path("other.attn").exists()


def test_it_names_the_layers_that_have_no_block():
    config = {"model_type": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1]}
    Path("config.json").write_text(json.dumps(config | {"torch_dtype": "float16"}))
    result = run("new config.json -o -")
    assert "no block for layers 0, 2" in result.stderr and "# Layer 1." in result.stdout
    assert str(attnc.compile(result.stdout).variant.dtype) == "f16"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(encoding):
    Path("saved.json").write_text(json.dumps(LLAMA, indent=2), encoding, newline="\r\n")
    assert run("new saved.json -o -").stdout == new(LLAMA)["spec"]


@pytest.mark.parametrize(
    "change",
    [
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation": "sdpa"},
        {"quantization_config": {"quant_method": "fp8"}},
        {"attention_dropout": 0.1, "output_attentions": True, "return_dict": False},
    ],
)
def test_how_a_checkpoint_was_run_changes_nothing(change):
    assert new(LLAMA | change) == new(LLAMA)


def test_it_needs_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'attnc[transformers]'" in new(LLAMA, status=1)["errors"][0]["message"]


def test_a_repository_s_code_is_never_run():
    Path("own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    config = LLAMA | {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert "not the code that `auto_map` names" in new(config)["notes"][0]
    for change in ({"model_type": "own"}, {"architectures": ["OwnForCausalLM"]}):
        assert "own is never run" in new(config | change, status=1)["errors"][0]["message"]
    assert not Path("ran").exists()


def test_no_kernel_is_fetched_beside_a_gpu(monkeypatch):
    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: fetched.append(name))
    for name in ("is_ninja_available", "is_torch_cuda_available", "is_kernels_available"):
        monkeypatch.setattr(modeling_rwkv, name, lambda: True)
    new({"model_type": "rwkv", "num_hidden_layers": 2}, status=1)
    assert fetched == []


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"num_attention_heads": "4"}, "num_attention_heads"),
        ({"hidden_size": "wide"}, "transformers rejects"),
        ({"head_dim": 1024}, "no valid spec: `head_dim` is 1024"),
        ({"num_key_value_heads": 3}, "no valid spec"),
        ({"num_hidden_layers": 10**12}, "at most"),
        ({"num_hidden_layers": 0}, "no layer has"),
        ({"is_encoder_decoder": True}, "only causal decoders"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "only causal decoders"),
        ({"model_type": "modernbert"}, "only causal decoders"),
        ({"model_type": "vit"}, "only causal decoders"),
        ({"model_type": "../up }\nattention other {"}, "has no code for"),
        ({"model_type": 7}, "not a model's config"),
    ],
)
def test_a_config_that_gives_no_spec(change, said):
    (error,) = new(LLAMA | change, status=1)["errors"]
    assert said in error["message"]


def test_an_encoder_s_type_may_be_a_decoder():
    assert "attention bert {" in new({"model_type": "bert", "is_decoder": True})["spec"]


def test_a_source_that_is_no_config(monkeypatch):
    def absent(name, file):
        raise RuntimeError(f"404 for {name}/{file}\nmore")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", absent)
    Path("broken.json").write_text("{")
    for source, said in {
        "broken.json": "is not JSON",
        "missing.json": "missing.json: No such file",
        ".": "config.json: No such file",
        "some/model": "the Hub gave no config: 404 for some/model/config.json\n",
    }.items():
        result = run(f"new {source}")
        assert result.exit_code == 1 and said in result.stderr


@pytest.mark.network
def test_a_name_on_the_hub():
    assert run("new HuggingFaceTB/SmolLM2-135M-Instruct").stderr == ""
    ours, bundled = (attnc.load(spec, dtype="f32") for spec in ("llama.attn", "smollm2"))
    assert probe(ours).equal(probe(bundled))
