"""vLLM's calls against a plain torch model of their conventions, and against vLLM on a GPU."""

import inspect
import math
from itertools import accumulate, pairwise

import pytest
import torch

from attnc import InputError, compat
from attnc.bench.rivals import find_rivals
from attnc.compat import ops
from attnc.verify.tolerance import APPROXIMATE_LSE_SLACK, LSE_SLACK, compare_lse, compare_out
from support import recipes
from support.calls import Kit, assert_same_bits

KIT = Kit("reference", torch.device("cpu"))
HEADS, KV_HEADS, DIM, PAGE, WIDTH = 6, 2, 64, 16, 4
# The last request has more rows than keys, so its first causal rows see nothing.
Q_LENS, KV_LENS = [19, 1, 4, 3], [19, 50, 37, 2]
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


def batch(kit=KIT, paged=True, dtype=BF16):
    """As vLLM's backend passes it: K and V are halves of one head-major cache."""
    requests = len(Q_LENS)
    keywords = {
        "q": kit.normal(sum(Q_LENS), HEADS, DIM, dtype=dtype),
        "cu_seqlens_q": kit.ints([0, *accumulate(Q_LENS)]),
        "max_seqlen_q": max(Q_LENS),
        "max_seqlen_k": max(KV_LENS),
    }
    if paged:
        cache = kit.normal(requests * WIDTH, KV_HEADS, PAGE, 2 * DIM, dtype=dtype, seed=1)
        k, v = cache.transpose(1, 2).split(DIM, -1)
        order = torch.randperm(requests * WIDTH, generator=torch.Generator().manual_seed(0))
        table = kit.ints(order.view(requests, WIDTH).tolist())
        return keywords | {"k": k, "v": v, "block_table": table, "seqused_k": kit.ints(KV_LENS)}
    k, v = kit.normal(2, sum(KV_LENS), KV_HEADS, DIM, dtype=dtype, seed=1)
    return keywords | {"k": k, "v": v, "cu_seqlens_k": kit.ints([0, *accumulate(KV_LENS)])}


def model(given, precision):
    """(out, lse), a request at a time, from the original's docstring."""
    outs, lses = [], []
    for r, (first, last) in enumerate(pairwise(given["cu_seqlens_q"].tolist())):
        if "block_table" in given:
            pages = given["block_table"][r].long()
            k, v = (given[name].to(precision)[pages].flatten(0, 1) for name in "kv")
        else:
            span = slice(*given["cu_seqlens_k"][r : r + 2].tolist())
            k, v = (given[name][span].to(precision) for name in "kv")
        length = int(given["seqused_k"][r]) if "seqused_k" in given else len(k)
        group = HEADS // k.shape[1]
        k, v = (x[:length].repeat_interleave(group, 1) for x in (k, v))
        q = given["q"][first:last].to(precision)
        s = torch.einsum("qhd,khd->hqk", q, k)
        if "q_v" in given:
            s = s + torch.einsum("qhd,khd->hqk", given["q_v"][first:last].to(precision), v)
        s = s.to(torch.promote_types(precision, torch.float32))
        s = s * given.get("softmax_scale", q.shape[2] ** -0.5)
        descales = {
            name: given[f"{name}_descale"][r].repeat_interleave(group)[:, None, None]
            for name in "qkv"
            if f"{name}_descale" in given and given[name].dtype is FP8
        }
        s = s * descales.get("q", 1) * descales.get("k", 1)
        if cap := given.get("softcap"):
            s = cap * torch.tanh(s / cap)
        j = torch.arange(length, device=q.device)
        i = torch.arange(length - len(q), length, device=q.device)[:, None]
        if "alibi_slopes" in given:
            s = s - given["alibi_slopes"].expand(len(Q_LENS), -1)[r, :, None, None] * (i - j).abs()
        left, right = given.get("window_size", (-1, -1))
        for applies, hidden in [
            (given.get("causal"), j > i),
            (left >= 0, j < i - left),
            (right >= 0, j > i + right),
        ]:
            s = s.masked_fill(hidden, -math.inf) if applies else s
        lse = s.logsumexp(-1)
        if "s_aux" in given:
            lse = lse.logaddexp(given["s_aux"][:, None].to(lse.dtype))
        weights = (s - lse[..., None]).exp().nan_to_num(0).to(precision)
        out = torch.einsum("hqk,khd->hqd", weights, v) * descales.get("v", 1)
        outs.append(out.transpose(0, 1).to(precision))
        lses.append(lse)
    return torch.cat(outs), torch.cat(lses, 1)


def assert_follows_the_model(result, given):
    exact, plain = model(given, torch.float64), model(given, result[0].dtype)
    slack = APPROXIMATE_LSE_SLACK if given.get("softcap") else LSE_SLACK
    for comparison in (
        compare_out(result[0], exact[0], plain[0]),
        compare_lse(result[1], exact[1], plain[1], slack),
    ):
        assert comparison.passed, str(comparison)


def attend(given, target="reference"):
    return compat.flash_attn_varlen_func(**given, return_softmax_lse=True, target=target)


def with_options(kit, given, options):
    return given | {name: x(kit) if callable(x) else x for name, x in options.items()}


def sinks(kit):
    return kit.normal(HEADS, dtype=BF16, seed=2) + 2


EVERYTHING = {"causal": True, "window_size": [7, 0], "softcap": 3.0, "s_aux": sinks}
# What FlashAttention-3 has too.
OPTIONS = {
    "defaults": {},
    "causal": {"causal": True, "softmax_scale": 0.3},
    "window": {"causal": True, "window_size": (7, 0)},
    "own key only": {"window_size": (0, 0)},
    "two sides": {"window_size": (5, 2)},
    "left side": {"window_size": (5, -1)},
    "right side": {"window_size": (-1, 2)},
    "causal cuts the right side": {"causal": True, "window_size": (5, 2)},
    "softcap": {"causal": True, "softcap": 1.5},
    "sinks": {"causal": True, "s_aux": sinks},
    "everything": EVERYTHING,
    "splits": EVERYTHING | {"num_splits": 3},
}
MORE_OPTIONS = {
    "widest window": {"window_size": (2**31 - 1, 2**31 - 1)},
    "alibi": {"softcap": 2.0, "alibi_slopes": lambda kit: kit.normal(HEADS).abs()},
    "alibi by request": {"causal": True, "alibi_slopes": lambda kit: kit.normal(4, HEADS).abs()},
}


@pytest.mark.parametrize("paged", [True, False], ids=["paged", "unpaged"])
@pytest.mark.parametrize("name", OPTIONS | MORE_OPTIONS)
def test_attention_follows_the_conventions(name, paged):
    given = with_options(KIT, batch(paged=paged), (OPTIONS | MORE_OPTIONS)[name])
    assert_follows_the_model(attend(given), given)


def test_the_model_notices_a_window_off_by_one():
    given = batch() | OPTIONS["window"]
    with pytest.raises(AssertionError, match="expected"):
        assert_follows_the_model(attend(given | {"window_size": (8, 0)}), given)


@pytest.mark.triton
def test_attention_runs_on_triton(device):
    kit = Kit("triton", device)
    given = with_options(kit, batch(kit), EVERYTHING)
    assert_follows_the_model(attend(given, "triton"), given)


@pytest.mark.exhaustive
@pytest.mark.kernels_only
@pytest.mark.parametrize("name", ["splits", "two sides", "left side", "alibi by request"])
def test_attention_runs_on_every_target(target, device, name):
    kit = Kit(target, device)
    given = with_options(kit, batch(kit, name != "two sides"), (OPTIONS | MORE_OPTIONS)[name])
    assert_follows_the_model(attend(given, target), given)


@pytest.mark.gpu
@pytest.mark.parametrize("paged", [True, False], ids=["paged", "unpaged"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("ours", ["triton", "cuda"])
def test_flash_attention_3_agrees(device, ours, name, paged):
    try:
        (rival,) = find_rivals(["fa3"])
        theirs = rival.load()
    except ImportError as missing:
        pytest.skip(f"needs vLLM: {missing}")
    if not theirs.is_fa_version_supported(3):
        pytest.skip("FlashAttention-3 needs a Hopper GPU")
    kit = Kit(ours, device)
    given = with_options(kit, batch(kit, paged), OPTIONS[name]) | {"fa_version": 3}
    expected = theirs.flash_attn_varlen_func(**given, return_softmax_lse=True)
    result = attend(given, ours)
    assert_follows_the_model(result, given)
    # Each lies within twice plain PyTorch's error of the exact result, and one rounding.
    exact, plain = model(given, torch.float64)[0], model(given, BF16)[0]
    bound = 2 * (2 * (plain - exact).abs().max() + 2**-8 * exact.abs().max())
    torch.testing.assert_close(result[0], expected[0], rtol=0, atol=float(bound))
    slack = 2 * (APPROXIMATE_LSE_SLACK if given.get("softcap") else LSE_SLACK)
    torch.testing.assert_close(result[1], expected[1], rtol=slack, atol=slack)
    names = list(inspect.signature(theirs.flash_attn_varlen_func).parameters)
    assert set(names) <= set(inspect.signature(compat.flash_attn_varlen_func).parameters)


DESCALES = {
    "one value": lambda seed: (KIT.normal(1, seed=seed).abs() + 0.5).expand(4, KV_HEADS),
    "by head": lambda seed: (KIT.normal(KV_HEADS, seed=seed).abs() + 0.5).expand(4, KV_HEADS),
    "by request": lambda seed: KIT.normal(4, KV_HEADS, seed=seed).abs() + 0.5,
}


@pytest.mark.parametrize("quantised", ["", "kv", "qkv"])
@pytest.mark.parametrize("kind", DESCALES)
def test_a_descale_applies_to_an_fp8_tensor(kind, quantised):
    given = with_options(KIT, batch(), EVERYTHING)
    given |= {name: given[name].to(FP8) for name in quantised}
    given |= {f"{name}_descale": DESCALES[kind](seed) for seed, name in enumerate("qkv")}
    result = attend(given)
    assert result[0].dtype is BF16
    assert_follows_the_model(result, given)


def latent_batch():
    cache = KIT.normal(4 * WIDTH, PAGE, 1, DIM + 16, dtype=BF16)
    q_v, q = KIT.normal(sum(Q_LENS), HEADS, DIM + 16, dtype=BF16, seed=3).split([DIM, 16], -1)
    return batch() | {"q": q, "q_v": q_v, "k": cache[..., DIM:], "v": cache[..., :DIM]}


def test_q_v_meets_the_values_of_a_latent_cache():
    given = latent_batch() | {"causal": True}
    result = attend(given)
    assert_follows_the_model(result, given)
    assert_same_bits(attend(given | {"fa_version": 4})[1].T.contiguous(), result[1])
    with pytest.raises(InputError, match="`q_v`: a `k` that lies apart from `v` is not supported"):
        attend(given | {"k": given["k"].clone()})


def test_used_lengths_may_be_shorter_than_the_offsets():
    given = batch(paged=False) | {"seqused_k": KIT.ints([10, 50, 0, 1]), "fa_version": 4}
    assert_follows_the_model(attend(given), given)


def test_version_2_marks_an_empty_row_with_plus_infinity():
    given = batch() | {"causal": True}
    lse, second = attend(given)[1], attend(given | {"fa_version": 2})[1]
    assert (lse[:, -3] == -math.inf).all() and (second[:, -3] == math.inf).all()
    assert_same_bits(second[:, :-3], lse[:, :-3])


def test_arguments_come_in_the_original_s_order_and_out_is_written():
    given = batch(paged=False)
    order = "q", "k", "v", "max_seqlen_q", "cu_seqlens_q", "max_seqlen_k", "cu_seqlens_k"
    out = torch.full_like(given["q"], math.nan)
    assert compat.flash_attn_varlen_func(*(given[name] for name in order), out=out) is out
    assert_same_bits(out, attend(given)[0])


def test_new_values_compile_no_new_spec():
    given = with_options(KIT, batch(), EVERYTHING)
    attend(given)
    before = ops.compiled.cache_info().misses
    attend(given | {"softmax_scale": 0.7, "s_aux": given["s_aux"] + 1, "max_seqlen_q": 99})
    assert ops.compiled.cache_info().misses == before


SOME = torch.ones(4, dtype=torch.int32)
REFUSED = {
    "dropout_p": 0.1,
    "return_attn_probs": True,
    "output_scale": SOME,
    "cp_world_size": 2,
    "cp_rank": 1,
    "cp_tot_seqused_k": SOME,
    "mask_mod": abs,
    "block_sparse_tensors": SOME,
    "aux_tensors": [SOME],
    "aux_tensor_leading_dims": [1],
    "dynamic_causal": SOME,
    "gather_kv_indices": SOME,
    "gather_kv_valid_length": SOME,
}
WRONG = {
    "fa_version": 5,
    "max_seqlen_q": None,
    "max_seqlen_k": -1,
    "cu_seqlens_q": SOME.long(),
    "cu_seqlens_k": SOME,
    "seqused_k": None,
    "causal": SOME,
    "window_size": 8,
    "softcap": -1.0,
    "softmax_scale": "1",
    "num_splits": -1,
    "alibi_slopes": torch.ones(5),
    "s_aux": torch.ones(5),
    "k": torch.ones(2, PAGE, KV_HEADS, DIM, dtype=torch.float8_e5m2),
    "v": torch.ones(16, PAGE, KV_HEADS, DIM),
    "out": torch.ones(3),
}


@pytest.mark.parametrize("name", REFUSED | WRONG)
def test_attention_refuses_by_name(name):
    given = batch() | {name: (REFUSED | WRONG)[name]}
    if name == "k":
        given["v"] = given["k"]
    reason = ".* is not supported" if name in REFUSED else "expected"
    with pytest.raises(InputError, match=f"^`{name}`: {reason}"):
        attend(given)


def test_shapes_that_make_no_variant_are_an_input_error():
    with pytest.raises(InputError, match=r"describe no variant: .*kv_heads"):
        attend(batch() | {"q": KIT.normal(sum(Q_LENS), 5, DIM, dtype=BF16)})


def parts():
    """A prefix and a suffix. Row 1 has an empty prefix, and row 2 two empty parts."""
    outs, lses = KIT.normal(2, 5, HEADS, DIM), KIT.normal(2, HEADS, 5, seed=1)
    lses[0, :, 1:3], lses[1, :, 2] = math.inf, -math.inf
    known = lses.double().masked_fill(lses.isinf(), -math.inf)
    out = (known.softmax(0).nan_to_num(0).mT[..., None] * outs).sum(0)
    return (outs[0], lses[0], outs[1], lses[1]), (out.float(), known.logsumexp(0).float())


@pytest.mark.parametrize("count", [None, 0, 3, 9])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_merge_writes_its_outputs(count, in_place):
    given, (out, lse) = parts()
    if count is not None:
        out[count:], lse[:, count:] = given[2][count:], given[3][:, count:]
    output = given[0] if in_place else torch.full_like(out, math.nan)
    output_lse = torch.full_like(lse, math.nan)
    assert compat.merge_attn_states(output, *given, output_lse, count) is None
    torch.testing.assert_close((output, output_lse), (out, lse))


def test_a_merge_may_be_quantised():
    given, (out, _) = parts()
    output = torch.empty_like(out, dtype=FP8)
    compat.merge_attn_states(output, *given, output_scale=torch.tensor(2.0**-8))
    assert (out.abs() * 256).max() > 448
    assert_same_bits(output, (out * 256).clamp(-448, 448).to(FP8))


def test_a_merge_refuses_by_name():
    given, (out, _) = parts()
    with pytest.raises(InputError, match=r"^`output`: expected dtype torch\.float32"):
        compat.merge_attn_states(out.to(FP8), *given)
    with pytest.raises(InputError, match=r"^`suffix_lse`: expected shape \[heads=6, tokens=5\]"):
        compat.merge_attn_states(out, *given[:3], given[3][:, :4], None, 2)


@pytest.mark.parametrize(
    ("kv_cache_dtype", "stored"),
    [("auto", BF16), ("bfloat16", BF16), ("fp8", torch.uint8), ("fp8_e4m3", FP8)],
)
def test_a_cache_write_touches_only_its_slots(kv_cache_dtype, stored):
    real = BF16 if stored is BF16 else FP8
    cache = KIT.normal(3, KV_HEADS, PAGE, 2 * DIM).to(real)
    expected, new = cache.clone(), KIT.normal(2, 4, KV_HEADS, DIM, dtype=BF16, seed=1)
    scales = torch.tensor(0.5), torch.tensor([0.25, 2.0])
    slots = torch.tensor([33, -1, 5])
    caches = cache.view(stored).transpose(1, 2).split(DIM, -1)
    compat.reshape_and_cache_flash(*new, *caches, slots, kv_cache_dtype, *scales)
    if real is FP8:
        new = new[0] / scales[0], new[1] / scales[1][:, None]
    rows = torch.cat(tuple(new), -1).to(real)
    expected[2, :, 1], expected[0, :, 5] = rows[0], rows[2]
    assert_same_bits(cache, expected)


@pytest.mark.parametrize(
    ("kv_cache_dtype", "error"),
    [("fp8_e5m2", "`kv_cache_dtype`: 'fp8_e5m2' is not"), ("fp8", "`key_cache`: expected dtype")],
)
def test_a_cache_write_refuses_by_name(kv_cache_dtype, error):
    given, new, one = batch(), KIT.normal(1, KV_HEADS, DIM, dtype=BF16), torch.ones(())
    with pytest.raises(InputError, match=error):
        compat.reshape_and_cache_flash(
            new, new, given["k"], given["v"], torch.tensor([0]), kv_cache_dtype, one, one
        )


@pytest.mark.lengthy
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_calls_compile_to_one_graph(dynamic):
    given, one = with_options(KIT, batch(), EVERYTHING), torch.ones(())
    new, slots = KIT.normal(2, KV_HEADS, DIM, dtype=BF16), torch.tensor([0, 1])

    def layer(given):
        compat.reshape_and_cache_flash(new, new, given["k"], given["v"], slots, "auto", one, one)
        out, lse = attend(given)
        merged = torch.empty_like(out)
        compat.merge_attn_states(merged, out, lse, *attend(given | {"window_size": (2, 0)}))
        return merged

    given |= {name: given[name].clone() for name in "kv"}
    torch.compiler.reset()
    graph = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for softcap in 3.0, 0.5:
        assert_same_bits(graph(given | {"softcap": softcap}), layer(given | {"softcap": softcap}))


def test_the_manual_s_recipe():
    given = with_options(KIT, batch(), {"s_aux": sinks})
    key, value = KIT.normal(2, 1, KV_HEADS, DIM, dtype=BF16, seed=5)
    page = int(given["block_table"][1, 3])
    names = given | {"key_cache": given["k"], "value_cache": given["v"], "key": key, "value": value}
    made = recipes.run("compat.md", "vLLM", slot_mapping=torch.tensor([page * PAGE + 1]), **names)
    assert_same_bits((given["k"][page, 1], given["v"][page, 1]), (key[0], value[0]))
    given |= {"causal": True, "window_size": (31, 0)}
    assert_follows_the_model((made["out"], made["lse"]), given)
