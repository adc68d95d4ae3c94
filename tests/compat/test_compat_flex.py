"""`flex_attention` and its mods mean what they mean in torch."""

import math
import warnings

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as theirs

import attnc
from attnc import InputError
from attnc.compat import create_block_mask, flex_attention, flex_spec, ops
from attnc.dsl import parse, reference
from attnc.verify.against import over_pairs
from support import recipes

B, H, L = 2, 3, 19
_random = torch.Generator().manual_seed(0)
ids = torch.randint(-9, 9, (B, L), generator=_random)
bias = torch.randn(H, 2 * L, generator=_random)
flags = torch.rand(L, generator=_random) < 0.5
octets = torch.arange(230, 230 + L, dtype=torch.uint8)
edges, five, half = torch.tensor([3, 8, 15]), torch.tensor(5), torch.tensor(0.5)

# Each is compared as a number, for every b, h, q and k.
EXPRESSIONS = """
(q - k) // 4 + (q - k) % -3 * 100 + (k - q) // (h - 5)
torch.div(q - k, 4, rounding_mode="trunc") + 10 * (q - k).div(-3, rounding_mode="floor")
torch.fmod(q - k, -4) + torch.remainder(q - k, 2.5) + torch.fmod(s, 1.5) + s // 0.75
(q - k).clamp(-3, 5) + k.clamp(max=q) + torch.clamp(s, min=half) + k.clip(9, 2)
torch.minimum(q, five) - torch.max(k, q) + abs(q - k) + torch.where(q > k, -q, s)
(q > k) + (k > 9)
(q > k) * 3 + (k > 9).int() - (q == k).float() + (q > 4) * (k > 3)
torch.where(q > 9, k < 4, k > 7) ^ ~flags[k] | (flags[q] > flags[k])
torch.logical_xor(q % 3, k % 2) & torch.logical_not(k % 5) | torch.logical_and(q, k - 4)
((q - k) / 3).long() + (k / 4).int() + (q - 7).bool() + (q / 2).to(k.dtype) + k.type_as(s) / 2
q.float() * k.float() * 2**30 / 2**30 + 2**h + (q - k) ** 3 + 2.0 ** -h
(q - k) >> 1 ^ (1 << h) | ~k & 6
(q * 2654435761 + k * 40503) & 0xFFFF
(q * 2654435761 ^ k) % 64 + (k < 2**40) + (k > q - 2**62) + k.clamp(max=2**63 - 1)
(k.int() * 2**30 + 7).float()
octets[k] + 20 + (octets[q] * 2 > 220) + (k * 9).to(torch.int8)
ids[b, q - k] + ids[b][k] + ids[-1, -1 - k] + ids[b, -2] + ids[..., q][b] + ids[b, 3:][k % 5 - 2]
bias[h, q - k + L] + bias[h][ids[b, k]] + bias[:, k].sum() + bias[h, ::2][k]
(edges <= q).sum() == (k >= edges).sum(dim=-1)
torch.stack([q, k, q - k])[h] + torch.stack((q > 3, k > 5)).all(0) + torch.isin(k, edges)
(ids[b, edges] == (k - 9).unsqueeze(-1)).any(dim=-1) + ids[:, k].amax() + bias[:, q].mean()
torch.dot(bias[:, q], bias[:, k]) + bias[:, q] @ bias[:, 0] + sum(x for x in ids[:, k])
five - k + five // (k + 1) + five % (k + 1) + half**h + (five < k) + int64(3) * q
b.new_ones(()) + q.new_full((), 2.5, dtype=torch.float32) + torch.full_like(k, 7) + s.new_zeros(())
s.masked_fill(q < k, -math.inf).where(k > 2, torch.finfo(s.dtype).min) + five.where(q > 3, k)
torch.floor(s) + torch.ceil(s) * 3 + torch.trunc(s) * 7 + torch.round((q - k) / 2) + s.sign()
torch.sigmoid(s) + s.sin() + torch.cos(k) + torch.erf(s) + torch.exp2(-h) + (k + 1).rsqrt()
F.gelu(s) + F.gelu(s, approximate="tanh") + F.silu(s) + F.relu(s) + F.leaky_relu(s, 0.2) + F.elu(s)
F.softplus(s * 9) + F.logsigmoid(s) + torch.log1p(k / 999) * 999 + torch.expm1(s / 500) * 500
torch.where(k < 4, k, (4 + (torch.log(k / 4) / math.log(3.1) * 4).long()).clamp(max=7))
""".strip().splitlines()

F, int64 = torch.nn.functional, np.int64


def block(statements, dtype="f32"):
    return f"attention a {{ heads = {H}; head_dim = 8; dtype = {dtype}\n{statements}}}"


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_an_expression_is_torch_s(text):
    mod = eval(f"lambda s, b, h, q, k: {text}")
    indices = tuple(map(torch.arange, (B, H, L, L)))
    s = 3 * torch.randn(L, L, generator=torch.Generator().manual_seed(1))
    spec = flex_spec(None, mod, same_lengths=True)
    r, h, q, k = (x.view(-1, *[1] * (3 - n)) for n, x in enumerate(indices))
    variant = parse(block(spec)).variant(lenient=True)
    got = reference.evaluate(variant.score, {"s": s, "r": r, "h": h, "q": q, "k": k}, spec.inputs)
    expected = over_pairs(mod, indices, s).double()
    torch.testing.assert_close(got.expand_as(expected), expected, rtol=2e-6, atol=2e-5)


def test_a_spec_is_plain():
    doc = ids

    def mask(b, h, q, k):
        near = ((q // 48 % 48).clamp(8, 39) - k // 48 % 48).abs() <= 8
        return torch.where(k < 4, True, near & ~(doc[b][q] != doc[b, k])) & flags[k // 8]

    combined = theirs.and_masks(theirs.noop_mask, theirs.or_masks(mask))
    assert flex_spec(combined, same_lengths=True).splitlines() == [
        "input doc: i32[_, _]",
        "input flags: bool[_]",
        "mask = (k < 4 or (abs(min(max(q // 48 % 48, 8), 39) - k // 48 % 48) <= 8"
        " and not (doc[r, q] != doc[r, k]))) and flags[k // 8]",
    ]
    assert flex_spec(lambda b, h, q, k: q >= k) == "mask = q - (kv_len - q_len) >= k\n"
    squared = flex_spec(None, lambda s, b, h, q, k: s - (q - k) ** 2)
    assert squared.startswith("# Ints fit 32 bits for lengths up to 32768.\n")


def tensors(q_len=L, kv_len=L, kv_heads=H, kv_batch=B, device="cpu"):
    generator = torch.Generator().manual_seed(2)
    shapes = (B, H, q_len, 16), (kv_batch, kv_heads, kv_len, 16), (kv_batch, kv_heads, kv_len, 24)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def plainly(q, k, v, mask_mod=None, score_mod=None, scale=0.25):
    """The output and the lse. Rows that see nothing give zeros."""
    k, v = (x.repeat_interleave(H // x.shape[1], 1) for x in (k, v))
    s = q @ k.mT * scale
    indices = [torch.arange(n, device=q.device) for n in s.shape]
    if score_mod:
        s = score_mod(s, *(x.view(-1, *[1] * (3 - n)) for n, x in enumerate(indices)))
    if mask_mod:
        s = s.masked_fill(~over_pairs(mask_mod, indices, None), -math.inf)
    return s.softmax(-1).nan_to_num() @ v, s.logsumexp(-1)


def check(given, mask_mod=None, score_mod=None, mask=None, target="reference", **keywords):
    if mask is None and mask_mod:
        mask = create_block_mask(mask_mod, B, H, given[0].shape[2], given[1].shape[2])
    got = flex_attention(*given, score_mod, mask, return_lse=True, target=target, **keywords)
    expected = plainly(*given, mask_mod, score_mod, keywords.get("scale", 0.25))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.slow("pallas", "sycl")
def test_a_call_on_each_target(target, device):
    own_ids, own_bias = ids.to(device), bias.to(device)
    check(
        tensors(7, kv_heads=1, kv_batch=1, device=device),
        lambda b, h, q, k: (q > 0) & (k - own_ids[b, q] >= 3 * h),
        lambda s, b, h, q, k: s + own_bias[h, q - k],
        enable_gqa=True,
        scale=0.4,
        target=target,
    )


def test_what_a_mod_captures_is_read_at_each_call():
    table, span, given = ids.clone(), 3, tensors()

    def mod(b, h, q, k):
        return (table[b, q] >= table[b, k]) & ((q - k).abs() < span) | flags[table[b, k]]

    mask = create_block_mask(mod, B, H, L, L)
    check(given, mod, mask=mask)
    builds = ops.compiled.cache_info().misses
    table.neg_()
    check(given, mod, mask=mask)
    table = torch.cat([ids.flip(1), ids], 1)
    check(given, mod, mask=mask)
    check(tensors(11, 11), mod)
    assert ops.compiled.cache_info().misses == builds
    span = 6
    check(given, mod, mask=mask)
    for step in 2, 2.0, True:  # which are equal as keys
        check(given, None, lambda s, b, h, q, k, step=step: (k > 3) + (k > 7) * step + 0 * s)


def test_there_may_be_more_queries_than_keys():
    check(tensors(25, 9), lambda b, h, q, k: k <= q - 2, lambda s, b, h, q, k: s + bias[h, k - q])


def test_a_mask_made_for_one_row_and_head_still_reads_the_real_ones():
    mask = create_block_mask(lambda b, h, q, k: k < 3 + 5 * b + 2 * h, None, 1, L, L)
    check(tensors(), mask.mask_mod, lambda s, b, *_: s * (b + 1), mask)


def test_torch_s_block_mask_is_read_whole():
    def listing(*rows):
        indices = torch.tensor([[*row, 4, 4][:2] for row in rows], dtype=torch.int32)
        return torch.tensor([[list(map(len, rows))]], dtype=torch.int32), indices[None, None]

    def odd(b, h, q, k):
        return (k + b) % 2 == 1

    partial, full = listing([0], [3, 1], []), listing([], [0], [4])
    keywords = {"BLOCK_SIZE": (8, 4), "seq_lengths": (L, L), "compute_q_blocks": False}
    mask = theirs.BlockMask.from_kv_blocks(*partial, *full, mask_mod=odd, **keywords)
    kinds = torch.tensor([[1, 0, 0, 0, 0], [2, 1, 0, 1, 0], [0, 0, 0, 0, 2]])
    check(tensors(), lambda b, h, q, k: kinds[q // 8, k // 4] + odd(b, h, q, k) > 1, mask=mask)
    check(tensors(), odd, mask=theirs.create_block_mask(odd, B, None, L, L, "cpu", 8))
    with pytest.raises(InputError, match="sliced"):
        flex_attention(*tensors(), block_mask=mask[0])


def test_return_aux():
    given = tensors()
    out, aux = flex_attention(*given, return_aux=theirs.AuxRequest(lse=True), target="reference")
    torch.testing.assert_close((out, aux.lse), plainly(*given))
    with pytest.raises(InputError, match="max_scores"):
        flex_attention(*given, return_aux=theirs.AuxRequest(max_scores=True))


REFUSED = {
    "torch.atan(k) > 1": "`atan`",
    "ids[b].cumsum(0)[k] > 0": "`cumsum`",
    "q > k and k > 0": "`and`",
    "[True, False][k % 2]": r"\[True, False\]\[k % 2\]|list indices",
    "(q * 2654435761 + k) % 7 == 0": "`mod`.*32 bits",
    "(ids[b, k] << 30) > q": "`gt`.*32 bits",
    "(ids + 2**31)[b, k] == (ids + 2**31)[b, q]": "holds 21474836",
    "(ids * 2**27)[b, k] * 4 > q": "holds .* from -536870911",
    "bias.double()[h, k] > 0": "float64",
    "edges[k] > 0": r"index 18 lies outside axis 0 of shape \[3\]",
    "(torch.arange(999) < k).sum() > q": "999 elements",
}


@pytest.mark.parametrize("text", REFUSED)
def test_a_mask_that_cannot_be_traced_is_refused_by_name(text):
    mask = create_block_mask(eval(f"lambda b, h, q, k: {text}"), B, H, L, L)
    with pytest.raises(InputError, match=REFUSED[text]):
        flex_attention(*tensors(), block_mask=mask, target="reference")


def test_wrong_arguments_are_refused():
    q, k, v = tensors()
    calls = {
        "enable_gqa": lambda: flex_attention(*tensors(kv_heads=1)),
        "`block_mask`.*q_len=19": lambda: flex_attention(
            q, k, v, None, create_block_mask(theirs.noop_mask, 1, 1, 20, L)
        ),
        "`key`.*dtype": lambda: flex_attention(q, k.half(), v),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()


def test_a_spec_s_text_runs_as_it_is():
    def mask(b, h, q, k):
        return ids[b, q - k] < five

    given, spec = tensors(7), flex_spec(mask)
    with warnings.catch_warnings(action="error"):
        op = attnc.compile(block(spec), value_dim=24, head_dim=16, target="reference")
    torch.testing.assert_close(op.dense(*given, **spec.inputs), plainly(*given, mask)[0])


@pytest.mark.lengthy
def test_torch_compile_sees_an_operator_that_a_mode_does_not():
    def mod(s, b, h, q, k):
        return s - abs(q - k)

    given, call = tensors(), torch.compile(flex_attention, fullgraph=True, backend="eager")
    torch.testing.assert_close(call(*given, mod, target="reference"), plainly(*given, None, mod)[0])


def in_place(s, b, h, q, k):
    seen, scaled, distance = q >= k, s * 2, (q - k).int()
    seen |= k < 3
    distance //= 2
    scaled += bias[h, k]
    scaled -= distance
    return torch.where(seen, scaled, -5.0)


@pytest.mark.filterwarnings("ignore:flex_attention called", "ignore:There is a performance drop")
def test_a_mod_may_assign_in_place():
    given, compiled = tensors(), torch.compile(flex_attention, fullgraph=True, backend="eager")
    expected = theirs.flex_attention(*given, in_place, enable_gqa=True)
    for call in flex_attention, compiled:
        torch.testing.assert_close(call(*given, in_place, target="reference"), expected)


def test_every_name_of_a_tensor_sees_it_change_in_place():
    def mask(b, h, q, k):
        distance = same = q - k
        distance += 5
        return same > 0

    assert flex_spec(mask, same_lengths=True) == "mask = q - k + 5 > 0\n"


@pytest.mark.exhaustive
def test_a_mod_that_breaks_the_graph_runs_eagerly():
    def mod(s, b, h, q, k):
        distance = abs(q - k)
        torch._dynamo.graph_break()
        return s - distance

    torch._dynamo.reset()
    given, call = tensors(), torch.compile(flex_attention, backend="eager")
    with warnings.catch_warnings(action="error", category=UserWarning):
        out = call(*given, mod, target="reference")
    torch.testing.assert_close(out, plainly(*given, None, mod)[0])
    torch._dynamo.reset()


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_under_torch_compile(backend, device):
    target, own_bias = "auto" if device.type == "cuda" else "reference", bias.to(device)

    def mods(table, span):
        def mask(b, h, q, k):
            return ~(table[b, q] < table[b][k]) & (abs(q - k) < span) | (k == table[0, -1])

        def score(s, b, h, q, k):
            return torch.where(k > 2, s, s / 2.5) + own_bias[h, q - k].to(s.dtype)

        return theirs.or_masks(mask), score

    @torch.compile(fullgraph=True, backend=backend)
    def layer(q, k, v, table, span):
        mask_mod, score_mod = mods(table + 1, span)
        mask = create_block_mask(mask_mod, B, None, q.shape[2], k.shape[2])
        return 2 * flex_attention(q, k, v, score_mod, mask, target=target)

    for length, table, span in (L, ids, 4), (L, -ids, 4), (12, ids, 6):
        given, table = tensors(length, length, device=device), table.to(device)
        expected, _ = plainly(*given, *mods(table + 1, span))
        torch.testing.assert_close(layer(*given, table, span), 2 * expected, rtol=1e-4, atol=2e-5)

    given, (mask_mod, _) = tensors(device=device), mods(ids.to(device), 5)
    compiled = torch.compile(flex_attention, fullgraph=True, backend=backend)
    mask = theirs.create_block_mask(mask_mod, B, None, L, L, device, 8)
    got = compiled(*given, block_mask=mask, return_lse=True, target=target)
    torch.testing.assert_close(got, plainly(*given, mask_mod), rtol=1e-4, atol=2e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("text", EXPRESSIONS)
def test_an_expression_is_the_same_under_torch_compile(text):
    mod = eval(f"lambda s, b, h, q, k: {text.replace('int64', 'int')}")
    given = tensors()
    torch._dynamo.reset()
    call = torch.compile(flex_attention, fullgraph=True, backend="eager")
    got, expected = (f(*given, mod, target="reference") for f in (call, flex_attention))
    assert torch.equal(got, expected)


def test_the_manual_s_example(capsys):
    assert recipes.run("compat.md", "FlexAttention")["out"].shape == (1, 4, 64, 32)
    assert capsys.readouterr().out == "input doc: i32[_]\nmask = k <= q and doc[q] == doc[k]\n\n"
