"""Other projects' calls give torch's results, and its gradients."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from attnc import InputError, compat

sdpa = partial(compat.scaled_dot_product_attention, target="reference")


def normal(*shapes):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random) for shape in shapes]


def assert_same(ours, theirs, *tensors):
    found = []
    for function in ours, theirs:
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = function(*leaves)
        found.append((out, torch.autograd.grad(out, leaves, *normal(out.shape))))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


WRAPPERS = pytest.mark.parametrize(
    "wrap", [lambda f: f, pytest.param(compiled, marks=pytest.mark.lengthy)], ids=["eager", "graph"]
)


@pytest.mark.parametrize(
    ("q", "k", "options"),
    [
        ((2, 4, 5), (2, 4, 9), {"is_causal": True}),
        ((2, 4, 9), (2, 2, 5), {"is_causal": True, "enable_gqa": True, "scale": 0.5}),
        ((2, 4, 5), (1, 1, 9), {}),
        ((5,), (9,), {}),
        ((3, 5), (3, 9), {}),
        ((2, 3, 4, 5), (3, 4, 9), {"attn_mask": normal((2, 1, 1, 5, 9))[0]}),
        ((2, 4, 5), (2, 4, 9), {"attn_mask": normal((2, 1, 1, 9))[0] > 0}),
        ((2, 4, 5), (2, 4, 9), {"attn_mask": normal((5, 1))[0] > 0}),
    ],
)
def test_sdpa(q, k, options):
    theirs = partial(F.scaled_dot_product_attention, **options)
    assert_same(partial(sdpa, **options), theirs, *normal((*q, 8), (*k, 8), (*k, 16)))


@WRAPPERS
def test_sdpa_s_mask_has_a_gradient(wrap):
    tensors = normal((2, 4, 5, 8), (2, 4, 9, 8), (2, 4, 9, 8), (4, 1, 9))

    def ours(q, k, v, mask):
        return compat.scaled_dot_product_attention(q, k, v, mask, target="reference")

    assert_same(wrap(ours), F.scaled_dot_product_attention, *tensors)


def test_sdpa_follows_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert sdpa(*normal(*[(5, 8)] * 3)).dtype is torch.bfloat16
        for dtype in torch.float64, torch.int32:
            with pytest.raises(InputError, match="`query`"):
                sdpa(*[torch.ones(5, 8, dtype=dtype)] * 3)


def test_sdpa_with_a_row_of_padding_at_the_least_float():
    *tensors, mask = normal((2, 4, 5, 8), (2, 4, 9, 8), (2, 4, 9, 8), (5, 9))
    mask[2] = torch.finfo(torch.float32).min
    assert_same(sdpa, F.scaled_dot_product_attention, *tensors, mask)


def test_refusals():
    q, k, v = normal(*[(1, 4, 5, 8)] * 3)
    calls = {
        "`dropout_p`: dropout": lambda: sdpa(q, k, v, dropout_p=0.1),
        "`dropout_p`": lambda: compat.flash_attn_func(q, k, v, 0.1),
        "`key`.*enable_gqa": lambda: sdpa(q, k[:, :2], v[:, :2]),
        "`attn_mask`.*broadcast": lambda: sdpa(q, k, v, torch.ones(2, 4, 5, 5)),
        "`attn_mask`.*CausalBias": lambda: sdpa(q, k, v, causal_lower_right(5, 5)),
        "`value`.*dtype": lambda: sdpa(q, k, v.half()),
        "`attn_mask`.*bool": lambda: sdpa(q, k, v, torch.ones(5, 5).long()),
        "`softcap`: expected a number,": lambda: compat.flash_attn_func(q, k, v, softcap=q.sum()),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.round()

    @staticmethod
    def backward(_, d_x):
        return d_x


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x

    @staticmethod
    def backward(_, d_x):
        return -d_x


def unfollowed(function, *arguments):
    with torch.no_grad():
        return function(*arguments)


STOPS = {
    "detach": lambda s, table, i: s * s.detach(),
    "no_grad": lambda s, table, i: s * unfollowed(torch.sigmoid, s + 1),
    "operator": lambda s, table, i: s + unfollowed(lambda: s * 2),
    "sign": lambda s, table, i: s * unfollowed(lambda: -s),
    "element": lambda s, table, i: s + unfollowed(lambda: table[i]),
    "function": lambda s, table, i: StraightThrough.apply(s * 2),
    "function_of_no_steps": lambda s, table, i: Reversed.apply(s),
    "function_of_an_element": lambda s, table, i: s + Reversed.apply(table[i]),
}


@WRAPPERS
@pytest.mark.parametrize("name", STOPS)
def test_a_mod_that_changes_a_gradient_is_refused(wrap, name):
    q, k, v, table = (x.requires_grad_() for x in normal(*[(1, 2, 5, 8)] * 3, (5,)))

    def attend():
        return compat.flex_attention(q, k, v, lambda s, b, h, i, j: STOPS[name](s, table, i))

    with pytest.raises(InputError, match="`score_mod`: changing a gradient"):
        (torch.compile(backend="aot_eager") if wrap is compiled else wrap)(attend)()
    with pytest.raises((InputError, torch._dynamo.exc.TorchDynamoException)):
        wrap(attend)()
    with torch.no_grad():
        assert wrap(attend)().isfinite().all()


@WRAPPERS
def test_a_mod_may_stop_what_has_no_gradient(wrap):
    def mod(s, table, i, j):
        place = unfollowed(lambda: (i - j).abs().detach())
        return torch.where(unfollowed(lambda: s > 0), s, s / 2) + table.exp()[place]

    def ours(q, k, v, table):
        return compat.flex_attention(q, k, v, lambda s, b, h, i, j: mod(s, table, i, j))

    def plainly(q, k, v, table):
        return (
            mod(q @ k.mT / 8**0.5, table, torch.arange(5)[:, None], torch.arange(5)).softmax(-1) @ v
        )

    assert_same(wrap(ours), plainly, *normal(*[(1, 2, 5, 8)] * 3, (5,)))


FLASH = {"causal": True, "window_size": (3, 0), "softcap": 2.0, "deterministic": True}


def flash_plainly(q, k, v, slopes):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    behind = torch.arange(4, 9)[:, None] - torch.arange(9)
    logits = 2 * (q @ k.mT / math.sqrt(q.shape[-1]) / 2).tanh() - slopes[:, None, None] * behind
    logits = logits.masked_fill((behind < 0) | (behind > 3), -math.inf)
    return (logits.softmax(-1) @ v).transpose(1, 2)


def flash(q, k, v, slopes):
    return compat.flash_attn_func(q, k, v, alibi_slopes=slopes, target="reference", **FLASH)


def flash_varlen(q, k, v, slopes, **more):
    q, k, v, offsets = *(x.flatten(0, 1) for x in (q, k, v)), torch.arange(3, dtype=torch.int32)
    batch = 5, 5 * offsets, 9, 9 * offsets
    more |= {"alibi_slopes": slopes, "target": "reference", **FLASH}
    return compat.flash_attn_varlen_func(q, k, v, *batch, **more).unflatten(0, (2, 5))


@WRAPPERS
@pytest.mark.parametrize("call", [flash, flash_varlen])
def test_flash_attention(wrap, call):
    assert_same(wrap(call), flash_plainly, *normal((2, 5, 4, 8), *[(2, 9, 1, 8)] * 2, (4,)))


def test_both_parts_of_a_latent_cache_have_gradients():
    def ours(q, cache, slopes):
        more = {"q_v": q[..., :8].flatten(0, 1), "softmax_scale": 0.25}
        return flash_varlen(q[..., 8:], cache[..., 8:], cache[..., :8], slopes, **more)

    def theirs(q, cache, slopes):
        return flash_plainly(q, cache, cache[..., :8], slopes)

    assert_same(ours, theirs, *normal((2, 5, 4, 16), (2, 9, 1, 16), (4,)))


@WRAPPERS
def test_flex_and_the_tensors_that_it_captures(wrap):
    def ours(q, k, v, bias, gain):
        def score(s, b, h, i, j):
            return s * gain + bias[h, i - j]

        mask = compat.create_block_mask(lambda b, h, i, j: j <= i + 2, None, None, 5, 9)
        out, lse = compat.flex_attention(q, k, v, score, mask, return_lse=True, target="reference")
        return out * lse[..., None]

    def theirs(q, k, v, bias, gain):
        behind = torch.arange(5)[:, None] - torch.arange(9)
        logits = (q @ k.mT / 4 * gain + bias[:, behind]).masked_fill(behind < -2, -math.inf)
        return logits.softmax(-1) @ v * logits.logsumexp(-1, True)

    assert_same(wrap(ours), theirs, *normal((2, 4, 5, 16), *[(1, 4, 9, 16)] * 2, (4, 14), ()))
