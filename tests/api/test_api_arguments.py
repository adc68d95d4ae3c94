"""A wrong argument is named, with what was expected and what came, before any kernel runs."""

import math

import numpy as np
import pytest
import torch

import attnc
from attnc import InputError, targets

SPEC = """
attention probe {
  heads = 4; kv_heads = 2; head_dim = 16; value_dim = 8; page = 4; dtype = f32
  input sinks: f32[heads]
  input span: i32
  input on: bool
  input prefix: i32[requests]
  input tree: bool[tokens, _]
  mask = window(span) or k < prefix[r] or (on and tree[t, k])
  sink = sinks[h]
}
"""
LATENT = "attention latent { heads = 2; kv_heads = 1; head_dim = 16; latent = true; page = 4 }"


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


class Unreachable:
    """A target whose kernels must never be asked for."""

    name = "unreachable"

    def plan_inputs(self, variant):
        return ("span",)

    def kernels(self, variant, on):
        raise AssertionError("a wrong argument reached the target")

    def shared_kernels(self, on):
        raise AssertionError("a wrong argument reached the target")


def arguments():
    random = torch.Generator().manual_seed(0)
    return {
        "q": torch.randn(5, 4, 16, generator=random),
        "k_cache": torch.randn(6, 4, 2, 16, generator=random),
        "v_cache": torch.randn(6, 4, 2, 8, generator=random),
        "cu_q_lens": ints(0, 1, 5),
        "kv_lens": ints(7, 9),
        "block_table": ints([0, 1, 2], [3, 4, 5]),
        "out": torch.full((5, 4, 8), math.nan),
        "sinks": torch.zeros(4),
        "span": 3,
        "on": True,
        "prefix": ints(1, 2),
        "tree": torch.zeros(5, 9, dtype=torch.bool),
    }


WRONG_CALLS = [
    ("q", np.zeros((5, 4, 16)), "expected a torch tensor, got a value of type ndarray"),
    ("q", torch.zeros(5, 4, 16).half(), "expected dtype torch.float32, got torch.float16"),
    ("q", torch.zeros(5, 64), "expected shape [tokens, heads=4, head_dim=16], got [5, 64]"),
    ("q", torch.zeros(5, 2, 16), "expected shape [tokens, heads=4, head_dim=16], got [5, 2, 16]"),
    ("q", torch.zeros(5, 4, 32)[..., ::2], "expected a last stride of 1, got strides [128, 32, 2]"),
    ("q", torch.zeros(5, 4, 16).to_sparse(), "expected a dense tensor"),
    ("q", torch.zeros(5, 4, 16, requires_grad=True), "torch.no_grad()"),
    ("k_cache", torch.zeros(()), "expected shape [pages, page=4, kv_heads=2, head_dim=16], got []"),
    ("k_cache", torch.zeros(6, 2, 4, 16), "page=4, kv_heads=2, head_dim=16], got [6, 2, 4, 16]"),
    ("k_cache", torch.zeros(6, 4, 2, 16, device="meta"), "on cpu, the call's device, got one on m"),
    ("k_cache", torch.zeros(6, 4, 2, 16, dtype=torch.uint8), "got torch.uint8"),
    ("v_cache", None, "expected a torch tensor, got None"),
    ("v_cache", torch.zeros(5, 4, 2, 8), "[pages=6, page=4, kv_heads=2, value_dim=8], got [5,"),
    ("v_cache", torch.zeros(6, 4, 8, 2).mT, "expected a last stride of 1"),
    ("cu_q_lens", [0, 1, 5], "got a value of type list"),
    ("cu_q_lens", ints(1, 5), "expected shape [requests + 1=3], got [2]"),
    ("kv_lens", torch.tensor([7, 9]), "expected dtype torch.int32, got torch.int64"),
    ("kv_lens", ints([7, 9]), "expected shape [requests], got [1, 2]"),
    ("block_table", None, "got neither"),
    ("block_table", ints([0, 1, 2]), "expected shape [requests=2, any], got [1, 3]"),
    ("key_range", ints(0, 4), "expected shape [requests=2, 2], got [2]"),
    ("k_scale", "1.0", "expected a number or a tensor"),
    ("k_scale", 10**400, "expected a number that fits a float"),
    ("v_scale", torch.ones(4), "expected one element or shape [kv_heads=2], got shape [4]"),
    ("v_scale", torch.ones(2).double(), "got torch.float64"),
    ("out", torch.zeros(4, 4, 8), "[tokens=5, heads=4, value_dim=8], got [4, 4, 8]"),
    ("out", torch.zeros(5, 4, 8).half(), "got torch.float16"),
    ("out", torch.zeros(1, 4, 8).expand(5, 4, 8), "a tensor whose elements do not overlap"),
    ("splits", 0, "expected an int from 1 to 2147483647, got 0"),
    ("splits", 2**31 - 1, "expected at most 65536 for tokens=5"),
    ("splits", True, "expected a Python int, got True"),
    ("max_q_len", torch.tensor([4, 4]), "or an integer tensor of one element, got a torch.int64"),
    ("max_q_len", -1, "got -1"),
    ("check", "yes", "expected True or False"),
    ("return_lse", None, "expected True or False, got None"),
    ("plan", {}, "expected a plan from op.plan(...), got a value of type dict"),
    ("sinks", torch.zeros(2), "expected shape [4], got [2]"),
    ("sinks", 0.0, "expected a torch tensor, got 0.0"),
    ("sinks", torch.nn.Parameter(torch.zeros(4)), "requires_grad=True"),
    ("span", 2.5, "expected a Python int, got 2.5"),
    ("span", 2**31, "got 2147483648"),
    ("span", ints(1, 2), "expected a scalar i32, got shape [2]"),
    ("on", 1, "expected a bool or a tensor, got 1"),
    ("prefix", ints(1, 2, 3), "expected shape [requests=2], got [3]"),
    ("tree", torch.zeros(4, 9, dtype=torch.bool), "expected shape [tokens=5, _], got [4, 9]"),
    ("tree", torch.zeros(5, 9), "expected dtype torch.bool"),
    ("sink", torch.zeros(4), "did you mean `sinks`?"),
    ("kscale", 1.0, "did you mean `k_scale`?"),
    ("causal", True, "an input of probe (sinks, span, on, prefix, tree)"),
]


def refusal(function, *positional, **keywords):
    with pytest.raises(InputError) as caught:
        function(*positional, **keywords)
    return str(caught.value)


@pytest.fixture(scope="module")
def op():
    return attnc.compile(SPEC, target=Unreachable())


@pytest.fixture(scope="module")
def working():
    return attnc.compile(SPEC, target="reference")


@pytest.mark.parametrize(("name", "value", "text"), WRONG_CALLS, ids=[c[0] for c in WRONG_CALLS])
def test_a_wrong_argument_stops_the_call(op, name, value, text):
    good = arguments()
    message = refusal(op, **good | {name: value})
    assert message.startswith(f"`{name}`: expected ")
    assert text in message
    assert good["out"].isnan().all()


@pytest.mark.parametrize(("name", "value", "text"), WRONG_CALLS, ids=[c[0] for c in WRONG_CALLS])
def test_a_right_call_excuses_no_later_one(working, name, value, text):
    working(**arguments())
    assert text in refusal(working, **arguments() | {name: value})


def test_the_arguments_that_are_spoiled_above_are_right(working):
    good = arguments()
    assert working(**good, check=True) is good["out"]
    assert good["out"].isfinite().all()


def test_a_missing_input_is_shown_with_its_type(op):
    good = arguments()
    del good["tree"]
    assert "expected the input tree: bool[tokens, _] of probe, got nothing" in refusal(op, **good)


def test_paged_and_unpaged_arguments_do_not_mix(op):
    unpaged = arguments() | {"kv_starts": ints(0, 7)}
    assert "got both" in refusal(op, **unpaged)
    unpaged["block_table"] = None
    assert "`k_cache`: expected shape [rows, kv_heads=2, head_dim=16]" in refusal(op, **unpaged)
    unpaged["kv_starts"] = ints(0, 7, 16)
    assert "`kv_starts`: expected shape [requests=2], got [3]" in refusal(op, **unpaged)


def test_a_latent_variant_takes_no_values():
    latent = attnc.compile(LATENT, target=Unreachable())
    q, cache = torch.zeros(1, 2, 16).bfloat16(), torch.zeros(1, 4, 1, 16).bfloat16()
    text = refusal(latent, q, cache, cache, ints(0, 1), ints(1), ints([0]))
    assert text.startswith("`v_cache`: expected None")
    k = q[:, :1]
    assert refusal(latent.append, k, k, cache, None, ints(0)).startswith("`v`: expected None")


def test_out_may_interleave_with_q_but_not_overlap_it(working):
    good = arguments()
    expected = working(**good).clone()
    fused = torch.zeros(5, 4, 24)
    fused[..., :16] = good["q"]
    good["q"] = fused[..., :16]
    assert torch.equal(working(**good | {"out": fused[..., 16:]}), expected)
    assert "overlaps `q`" in refusal(working, **good | {"out": fused[..., 15:23]})
    inside_cache = good["v_cache"].view(-1)[8:168].view(5, 4, 8)
    assert "overlaps `v_cache`" in refusal(working, **good | {"out": inside_cache})


def test_other_spellings_of_scalars_and_parameters_are_accepted(working):
    expected = working(**arguments(), k_scale=2.0)
    numpy = {"span": np.int64(3), "on": np.True_, "k_scale": np.float32(2), "splits": np.int32(2)}
    tensors = {"span": ints(3), "on": torch.tensor(True), "k_scale": torch.tensor(2.0)}
    for spelling in numpy, tensors, {"k_scale": 2, "sinks": torch.zeros(4).bfloat16()}:
        assert torch.equal(working(**arguments() | spelling), expected)
    with torch.no_grad():
        learned = {"sinks": torch.nn.Parameter(torch.zeros(4)), "k_scale": 2.0}
        assert torch.equal(working(**arguments() | learned), expected)


WRONG_APPENDS = [
    ("k", torch.zeros(3, 4, 16), "expected shape [tokens, kv_heads=2, head_dim=16]"),
    ("v", torch.zeros(2, 2, 8), "expected shape [tokens=3, kv_heads=2, value_dim=8]"),
    ("slots", ints(0, 1, 2, 3), "expected shape [at most tokens=3], got [4]"),
    ("slots", torch.zeros(3), "expected dtype torch.int32 or torch.int64"),
    ("k_cache", torch.zeros(1, 4, 2, 16).expand(6, 4, 2, 16), "elements do not overlap"),
    ("k_scale", torch.ones(3), "[kv_heads=2]"),
]


@pytest.mark.parametrize(("name", "value", "text"), WRONG_APPENDS)
def test_a_wrong_argument_stops_append(op, name, value, text):
    good = {"k": torch.ones(3, 2, 16), "v": torch.ones(3, 2, 8), "slots": ints(0, 1, 2)}
    good |= {"k_cache": torch.zeros(6, 4, 2, 16), "v_cache": torch.zeros(6, 4, 2, 8)}
    message = refusal(op.append, **good | {name: value})
    assert message.startswith(f"`{name}`") and text in message


def test_append_takes_the_halves_of_one_buffer_but_not_the_same_half(working):
    k, v, fused = torch.ones(1, 2, 16), torch.full((1, 2, 8), 2.0), torch.zeros(6, 4, 2, 24)
    text = refusal(working.append, k, v, fused[..., :16], fused[..., :8], ints(5))
    assert "overlaps `k_cache`" in text
    assert not fused.any()
    working.append(k, v, fused[..., :16], fused[..., 16:], ints(5))
    assert fused[1, 1, 0].tolist() == [1] * 16 + [2] * 8


def test_a_wrong_argument_stops_merge_states():
    outs, lses = torch.zeros(2, 4, 2, 8), torch.zeros(2, 2, 4)
    good = {"out_a": outs[0], "lse_a": lses[0], "out_b": outs[1], "lse_b": lses[1]}
    for name, value, text in [
        ("out_a", outs, "expected shape [tokens, heads, value_dim]"),
        ("out_b", outs[1].half(), "expected dtype torch.float32, got torch.float16"),
        ("lse_b", lses[1].T, "expected shape [heads=2, tokens=4], got [4, 2]"),
        ("out", outs.view(8, 2, 8)[1:5], "overlaps `out_a`"),
        ("lse_out", lses.view(4, 4)[1:3], "overlaps `lse_a`"),
    ]:
        message = refusal(attnc.merge_states, **good | {name: value}, target=Unreachable())
        assert message.startswith(f"`{name}`") and text in message


def test_a_wrong_argument_stops_to_slots():
    good = {"picks": ints([0, 5]), "request_of_row": ints(0), "block_table": ints([7]), "page": 4}
    for name, value, text in [
        ("picks", ints(0, 5), "expected shape [tokens, any]"),
        ("request_of_row", ints(0, 0), "expected shape [tokens=1]"),
        ("block_table", ints(7), "expected shape [requests, any]"),
        ("page", 0, "expected an int from 1"),
    ]:
        message = refusal(attnc.to_slots, **good | {name: value}, target=Unreachable())
        assert message.startswith(f"`{name}`") and text in message


def test_a_plan_needs_only_the_inputs_that_its_target_reads(op):
    lengths = ints(0, 1, 5), ints(7, 9)
    assert refusal(op.plan, *lengths, tokens=5).startswith("`span`: expected the input span: i32")
    assert "`sinks`" in refusal(op.plan, *lengths, tokens=5, span=3, sinks=torch.zeros(1))
    with pytest.raises(AssertionError, match="reached the target"):
        op.plan(*lengths, tokens=5, span=3)


def test_splits_are_bounded_by_the_memory_of_their_results(op):
    text = refusal(op.plan, ints(0, 1, 5), ints(7, 9), tokens=1 << 20, span=3, splits=456)
    assert text.startswith("`splits`: expected at most 455 for tokens=1048576")


def test_an_fp8_cache_may_be_bytes():
    fp8 = attnc.compile(LATENT, target=targets.get("reference"), kv_dtype="fp8_e4m3")
    cache, k = torch.zeros(1, 4, 1, 16, dtype=torch.uint8), torch.full((1, 1, 16), 1.5).bfloat16()
    assert fp8.append(k, None, cache, None, ints(0))[0] is cache
    out = fp8(torch.zeros(1, 2, 16).bfloat16(), cache, None, ints(0, 1), ints(1), ints([0]))
    assert (out == 1.5).all()


@pytest.mark.parametrize("target", ["reference", "triton"])
def test_an_input_that_no_field_reads_is_optional(target):
    op = attnc.compile(SPEC, target=target, sink=None)
    given = arguments() | {"out": None}
    without = {name: value for name, value in given.items() if name != "sinks"}
    assert torch.equal(op(**without, check=True), op(**given))
    with pytest.raises(InputError, match="`sinks`: expected shape"):
        op(**without, sinks=torch.zeros(3))
    with pytest.raises(InputError, match="pass sinks="):
        attnc.compile(SPEC, target=target)(**without)
