"""`paged_attention` against GroupQueryAttention, as ONNX Runtime has no CPU PagedAttention."""

import inspect
from itertools import accumulate, pairwise

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from attnc import InputError, compat
from support import recipes
from support.calls import Kit, assert_same_bits
from support.onnx_oracle import group_query_attention

KIT = Kit("reference", torch.device("cpu"))
HEADS, KV_HEADS, DIM, PAGE, WIDTH = 6, 2, 32, 16, 3
NEW, PAST = [19, 1, 5], [0, 32, 14]
TOLERANCE = {"rtol": 0, "atol": 5e-6}  # the oracle works in f32


def inputs(rotary_dim=0, sink=False, packed=False, **attributes):
    tokens, pages = sum(NEW), len(NEW) * WIDTH
    qkv = KIT.normal(tokens, (HEADS + 2 * KV_HEADS) * DIM)
    split = qkv.split([HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM], 1)
    given = dict(
        zip(("query", "key", "value"), (qkv, None, None) if packed else split, strict=True)
    )
    given["key_cache"], given["value_cache"] = KIT.normal(2, pages, PAGE, KV_HEADS, DIM, seed=1)
    given["cumulative_sequence_length"] = KIT.ints([0, *accumulate(NEW)])
    given["past_seqlens"] = KIT.ints(PAST)
    given["block_table"] = KIT.ints([[4, 7, -1], [2, 0, 8], [5, 1, -1]])
    if rotary_dim:
        angles = torch.arange(WIDTH * PAGE)[:, None] * 0.7 ** torch.arange(rotary_dim // 2)
        given |= {"cos_cache": angles.cos(), "sin_cache": angles.sin(), "do_rotary": 1}
    if sink:
        given["head_sink"] = 2 * KIT.normal(HEADS, seed=2)
    return given | {"num_heads": HEADS, "kv_num_heads": KV_HEADS} | attributes


def oracle(given):
    """The output and both caches, a request at a time."""
    attributes = {name: x for name, x in given.items() if isinstance(x, int | float)}
    caches, outputs = [given["key_cache"].clone(), given["value_cache"].clone()], []
    for r, rows in enumerate(pairwise(accumulate(NEW, initial=0))):
        total = PAST[r] + NEW[r]
        keys = torch.arange(total)
        at = given["block_table"][r].long()[keys // PAGE], keys % PAGE
        new = [given[name] for name in ("query", "key", "value")]
        feeds = [None if x is None else x[None, slice(*rows)] for x in new]
        feeds += [cache[at][None, : PAST[r]].transpose(1, 2) for cache in caches]
        feeds += [KIT.ints([total - 1]), KIT.ints(total)]
        feeds += [given.get(name) for name in ("cos_cache", "sin_cache", "", "", "head_sink")]
        output, *present = group_query_attention(feeds, attributes)
        outputs.append(output)
        for cache, grown in zip(caches, present, strict=True):
            cache[at] = grown.transpose(0, 1)
    return torch.cat(outputs), *caches


def run(given, target="reference", device="cpu"):
    """The output and both caches, with `given` left as it was."""
    given = {n: x.to(device, copy=True) if torch.is_tensor(x) else x for n, x in given.items()}
    output = compat.paged_attention(**given, target=target)
    return tuple(
        x.cpu() for x in (output, given["key_cache"], given["value_cache"]) if x is not None
    )


EVERYTHING = {
    "rotary_dim": DIM,
    "sink": True,
    "packed": True,
    "local_window_size": 9,
    "softcap": 2.0,
}
CASES = {
    "defaults": {},
    "scale": {"scale": 0.1},
    "packed": {"packed": True},
    "window": {"local_window_size": 4},
    "own key only": {"local_window_size": 1},
    "softcap": {"softcap": 1.5},
    "sink": {"sink": True},
    "rotary": {"rotary_dim": DIM},
    "interleaved rotary": {"rotary_dim": DIM, "rotary_interleaved": 1},
    "partial rotary": {"rotary_dim": 16},
    "partial interleaved rotary": {"rotary_dim": 16, "rotary_interleaved": 1, "packed": True},
    "everything": EVERYTHING,
}


@pytest.mark.parametrize("name", CASES)
def test_output_and_caches_agree(name):
    given = inputs(**CASES[name])
    torch.testing.assert_close(run(given), oracle(given), **TOLERANCE)


@pytest.mark.triton
def test_they_agree_on_triton(device):
    given = inputs(**EVERYTHING)
    torch.testing.assert_close(run(given, "triton", device), oracle(given), **TOLERANCE)


@pytest.mark.exhaustive
@pytest.mark.kernels_only
def test_they_agree_on_every_target(target, device):
    given = inputs(**EVERYTHING)
    torch.testing.assert_close(run(given, target, device), oracle(given), **TOLERANCE)


def test_the_oracle_notices_the_other_pairing():
    given = inputs(rotary_dim=DIM)
    assert (run(given | {"rotary_interleaved": 1})[0] - oracle(given)[0]).abs().max() > 0.1


def test_the_signature_is_the_operator_s():
    (schema,) = (each for each in get_all_operator_schema() if each.name == "PagedAttention")
    ours = inspect.signature(compat.paged_attention).parameters
    theirs = [each.name for each in schema.inputs]
    assert list(ours)[: len(theirs)] == theirs
    assert set(schema.attributes) <= set(ours)


def test_the_norm_comes_before_the_rotation():
    given, weights = inputs(rotary_dim=DIM), KIT.normal(2, DIM, seed=3)
    normed = {
        name: torch.nn.functional.rms_norm(given[name].unflatten(1, (-1, DIM)), [DIM], w, 0.5)
        for name, w in zip(("query", "key"), weights, strict=True)
    }
    expected = oracle(given | {name: x.flatten(1) for name, x in normed.items()})
    given |= {"q_norm_weight": weights[0], "k_norm_weight": weights[1], "qk_norm_epsilon": 0.5}
    torch.testing.assert_close(run(given), expected, **TOLERANCE)


def test_a_latent_cache_with_rotary_on_its_last_channels():
    """The oracle turns the first channels, so it gets heads whose halves have changed places."""
    given = inputs(rotary_dim=16, scale=0.2, kv_num_heads=1)
    key, cache = given["key"][:, :DIM], given["key_cache"][:, :, :1]
    given |= {"key": key, "value": key, "key_cache": cache, "value_cache": cache}
    output, stored, _ = oracle(given)

    def swapped(x):
        return x.unflatten(-1, (-1, DIM)).roll(16, -1).flatten(-2)

    given |= {name: swapped(given[name]) for name in ("query", "key", "key_cache")}
    given |= {"value": None, "value_cache": None, "kv_cache_layout": "LATENT"}
    result = run(given | {"v_head_size": 16, "rotary_offset": 16})
    expected = output.unflatten(1, (HEADS, DIM))[..., 16:].flatten(1), swapped(stored)
    torch.testing.assert_close(result, expected, **TOLERANCE)


def test_an_fp8_cache_holds_scaled_values():
    given, scales = inputs(), {"key": 0.5, "value": 0.25}
    quantised = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"}
    for name, scale in scales.items():
        stored = (given[f"{name}_cache"] / scale).to(torch.float8_e4m3fn)
        quantised |= {f"{name}_cache": stored, f"{name[0]}_scale": torch.tensor([scale])}
        quantised |= {name: given[name], f"{name[0]}_cache_dtype": "float8e4m3fn"}
        given[f"{name}_cache"] = stored.float() * scale
        given[name] = (given[name] / scale).to(torch.float8_e4m3fn).float() * scale
    output, keys, values = run(given | quantised)
    result = output, keys.float() * scales["key"], values.float() * scales["value"]
    torch.testing.assert_close(result, oracle(given), **TOLERANCE)


def test_with_no_causal_mask_a_window_bounds_the_left_side_only():
    given = inputs(is_causal=0, local_window_size=3, scale=0.25)
    output, *caches = run(given)
    op = KIT.op(
        "scale = 0.25", heads=HEADS, kv_heads=KV_HEADS, head_dim=DIM, dtype="f32", mask="k >= q - 2"
    )
    kv_lens = KIT.ints(PAST) + KIT.ints(NEW)
    batch = given["cumulative_sequence_length"], kv_lens, given["block_table"]
    assert_same_bits(output, op(given["query"].unflatten(1, (-1, DIM)), *caches, *batch).flatten(1))


def test_a_slot_mapping_replaces_the_derived_slots():
    given, slots = inputs(), KIT.ints([-1] * sum(NEW))
    slots[3] = 3 * PAGE + 2
    expected = given["key_cache"].clone()
    expected[3, 2] = given["key"][3].view(KV_HEADS, DIM)
    assert_same_bits(run(given | {"slot_mapping": slots})[1], expected)


@pytest.mark.parametrize("past", [-1, WIDTH * PAGE, 2**31 - 1])
def test_a_senseless_length_stores_nothing_and_gives_zeros(past):
    given = inputs(**EVERYTHING)
    expected = oracle(given)
    expected[0][NEW[0]] = 0
    expected[1][8], expected[2][8] = given["key_cache"][8], given["value_cache"][8]
    given["past_seqlens"][1] = past
    torch.testing.assert_close(run(given), expected, **TOLERANCE)


@pytest.mark.parametrize("target", ["reference", "triton"], indirect=True)
def test_the_keys_of_a_block_that_is_not_mapped_are_hidden(target, device):
    given = inputs()
    moved = given | {
        "past_seqlens": KIT.ints([0, 16, 14]),
        "block_table": given["block_table"].clone(),
    }
    moved["block_table"][1] = KIT.ints([2, 8, -1])
    given["block_table"][1, 1] = -1
    torch.testing.assert_close(run(given, target, device), run(moved), **TOLERANCE)


def test_padding_rows_are_not_stored():
    given = inputs(**EVERYTHING)
    output, *caches = oracle(given)
    given["query"] = torch.nn.functional.pad(given["query"], (0, 0, 0, 2), value=torch.nan)
    given["attention_metadata"] = KIT.ints([max(NEW), 0])
    expected = torch.nn.functional.pad(output, (0, 0, 0, 2)), *caches
    torch.testing.assert_close(run(given), expected, **TOLERANCE)


def test_a_batch_may_be_empty():
    given = inputs(**EVERYTHING)
    given |= {name: given[name][:0] for name in ("query", "past_seqlens", "block_table")}
    output, keys, _ = run(given | {"cumulative_sequence_length": KIT.ints([0])})
    assert output.shape == (0, HEADS * DIM)
    assert_same_bits(keys, given["key_cache"])


ONE = torch.ones(1)
WRONG = [
    ("k_quant_type", {"k_quant_type": "PER_CHANNEL"}),
    ("v_quant_type", {"v_quant_type": "PER_TENSOR"}),
    ("k_cache_dtype", {"k_cache_dtype": "int4"}),
    ("key_cache", {"key_cache": torch.ones(9, PAGE, KV_HEADS, DIM, dtype=torch.int8)}),
    ("k_scale", {"k_scale": ONE}),
    ("kv_cache_layout", {"kv_cache_layout": "latent"}),
    ("value", {"kv_cache_layout": "LATENT", "value_cache": None}),
    ("value", {"value": None}),
    ("query", {"key": None, "value": None}),
    ("v_head_size", {"v_head_size": 16}),
    ("scale", {"kv_cache_layout": "LATENT", "v_head_size": 16}),
    ("local_window_size", {"local_window_size": 0}),
    ("is_causal", {"is_causal": 2}),
    ("cos_cache", {"do_rotary": 1}),
    ("cos_cache", {"cos_cache": ONE}),
    ("rotary_offset", {"rotary_offset": 8}),
    ("k_norm_weight", {"q_norm_weight": torch.ones(DIM)}),
    ("head_sink", {"head_sink": ONE}),
    ("slot_mapping", {"slot_mapping": KIT.ints([0])}),
    ("past_seqlens", {"past_seqlens": torch.tensor(PAST)}),
    ("attention_metadata", {"attention_metadata": [1]}),
]


@pytest.mark.parametrize(("name", "changes"), WRONG, ids=[name for name, _ in WRONG])
def test_a_refusal_names_the_argument_and_writes_nothing(name, changes):
    given = inputs() | changes
    before = given["key_cache"].clone()
    with pytest.raises(InputError, match=f"^`{name}`: "):
        compat.paged_attention(**given)
    assert_same_bits(given["key_cache"], before)


@pytest.mark.lengthy
def test_it_compiles_to_one_graph():
    given = inputs(**EVERYTHING)
    graph = torch.compile(compat.paged_attention, fullgraph=True, backend="aot_eager")
    given |= {name: given[name].clone() for name in ("key_cache", "value_cache")}
    expected = oracle(given)
    result = graph(**given), given["key_cache"], given["value_cache"]
    torch.testing.assert_close(result, expected, **TOLERANCE)


def test_the_manual_s_recipe():
    given = inputs(rotary_dim=DIM, sink=True, packed=True, local_window_size=32)
    expected = oracle(given)
    made = recipes.run("compat.md", "ONNX Runtime", qkv=given["query"], **given)
    result = made["output"], given["key_cache"], given["value_cache"]
    torch.testing.assert_close(result, expected, **TOLERANCE)
