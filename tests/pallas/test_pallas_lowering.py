"""JAX lowers the kernels to Mosaic.

It finds an operation or a block shape that the interpreter takes and a TPU does not. It cannot
find what only libtpu knows: a bad layout or DMA, too much VMEM, or a copy of the cache.
"""

import jax.numpy as jnp
import pytest

from attnc import TargetError, dsl
from attnc.specs import bundled_blocks
from attnc.targets.pallas import compiler
from support.fuzzer.formats import ODD_FORMATS
from support.fuzzer.specs import draw_spec
from support.lowering import lower, lower_backward
from support.pallas import KIT, SEARCHED, SHOWCASE, bundled_op, in_place, module_of, searched_op
from support.scores import SCORES

UNLIKE_THEM = ["bloom", "gemma2_local", "gemma3_local", "block_sparse", "draft_tree", "phi3"]
UNLIKE_THEM += ["nsa_selected", "deepseek_v32_index"]


@pytest.mark.slow(but={"name": [*SHOWCASE, *UNLIKE_THEM]})
@pytest.mark.parametrize("name", bundled_blocks())
def test_a_bundled_variant_lowers_for_v6e(name):
    assert "@tpu_custom_call" in lower(in_place(name), "v6e")


@pytest.mark.slow(but={"name": ["gpt_oss_local", "deepseek_v32_sparse"]})
@pytest.mark.parametrize("architecture", ["v5e", "tpu7x"])
@pytest.mark.parametrize("name", SHOWCASE)
def test_a_showcase_variant_lowers_for_other_tpus(name, architecture):
    assert "@tpu_custom_call" in lower(in_place(name), architecture)


@pytest.mark.parametrize(
    ("name", "kv_dtype"),
    [("deepseek_v32_index", "fp8_ds_index"), ("deepseek_v32_sparse", "fp8_ds_mla")],
)
def test_deepseek_s_bytes_lower(name, kv_dtype):
    assert "@tpu_custom_call" in lower(bundled_op(name, kv_dtype=kv_dtype).variant, "v6e")


@pytest.mark.slow(but={"fields": ["kv_heads = 8; kv_dtype = int4_groups; v_dtype = halves"]})
@pytest.mark.parametrize(
    "fields",
    [
        "kv_heads = 8; kv_dtype = int4_groups; v_dtype = halves",
        "kv_heads = 4; kv_dtype = int8_per_token_head; v_dtype = unaligned",
        "kv_heads = 1; page = 32; kv_dtype = mxfp4; v_dtype = inverse",
    ],
)
def test_a_format_lowers(fields):
    text = f"{ODD_FORMATS}attention a {{ heads = 8; head_dim = 128; {fields} }}"
    assert "@tpu_custom_call" in lower(dsl.parse(text).variant(), "v6e")


def test_a_format_that_a_tpu_cannot_read_in_place_is_refused():
    with pytest.raises(TargetError, match=r"in place.*not planar"):
        compiler.variant_calls(bundled_op("llama3", kv_dtype="nvfp4").variant)

    module = module_of(bundled_op("llama3", kv_dtype="int4_groups").variant)
    module.SETTINGS = module.ON_DEVICE
    q, unpadded = jnp.zeros((1, 32, 128), jnp.bfloat16), jnp.zeros((2, 16, 8, 80), jnp.uint8)
    ends = jnp.arange(2)
    with pytest.raises(module.LimitError, match="pad its rows to 128 bytes"):
        module.attention(q, unpadded, unpadded, ends, ends[1:], ends[None])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["clamped", "buckets", "forgetting"])
def test_a_staged_score_lowers(name):
    text = f"attention a {{ heads = 4; kv_heads = 2; head_dim = 128\n{SCORES[name]} }}"
    assert "@tpu_custom_call" in lower(dsl.parse(text).variant(), "v6e")


@pytest.mark.lengthy
@pytest.mark.slow(but={"name": ["dilated"], "fields": [{"kv_heads": 2}]})
@pytest.mark.parametrize(
    "fields",
    [{"kv_heads": 2}, {"kv_heads": 1}, {"kind": "indexer", "top": 64}],
    ids=["lines", "matrix", "indexer"],
)
@pytest.mark.parametrize("name", SEARCHED)
def test_a_search_lowers(name, fields):
    op = searched_op(name, heads=8, head_dim=128, **fields)
    assert "@tpu_custom_call" in lower(op.variant, "v6e")


def test_an_input_that_lives_in_pages_lowers():
    op = KIT.op("input gate: f32[slots]", "score = s + gate[q_slot] - gate[k_slot]", head_dim=128)
    assert "@tpu_custom_call" in lower(op.variant)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::attnc.SpecWarning")
@pytest.mark.parametrize("seed", range(60))
def test_a_drawn_spec_lowers_or_is_refused_for_its_cache(seed):
    variant = dsl.parse(draw_spec(seed, lacks="f16")).variant()
    try:
        assert "@tpu_custom_call" in lower(variant)
    except TargetError as refusal:
        assert "in place" in str(refusal)
    if variant.has_plain_cache and not (variant.is_indexer or variant.keys):
        assert "@tpu_custom_call" in lower_backward(variant)


def test_an_operation_that_a_tpu_lacks_is_found(monkeypatch):
    monkeypatch.setattr(jnp, "exp2", jnp.sort)
    with pytest.raises(NotImplementedError, match="sort"):
        lower(in_place("llama3"), "v6e")
