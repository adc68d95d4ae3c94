"""The reference against hand-worked values and a loop over rows, heads and keys."""

import math

import pytest
import torch
from torch.testing import assert_close

from attnc.dsl import parse
from attnc.dsl.reference import append, attention, merge_states, paged, to_slots

INF, NAN, LN = math.inf, math.nan, math.log
FP8 = torch.float8_e4m3fn


def variant_of(body="", **overrides):
    text = f"attention a {{ heads = 1; head_dim = 8; page = 4\n{body} }}"
    return parse(text).variant(overrides=overrides)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def ramp(body, q_len, kv_len, poisoned=(), **keywords):
    """With q = 0 and V[j] = j, out is the mean of the visible positions and lse their log-count."""
    v = torch.arange(40.0).view(-1, 1, 1).repeat(1, 1, 8)
    v[[*poisoned, *range(kv_len, 40)]] = NAN
    cache = v.view(10, 4, 1, 8)
    batch = ints([0, q_len]), ints([kv_len]), ints([list(range(10))])
    out, lse = attention(
        variant_of(body), torch.zeros(q_len, 1, 8), cache, cache, *batch, **keywords
    )
    return out[:, 0, 0].tolist(), lse[0].exp().tolist()


@pytest.mark.parametrize(
    ("body", "q_len", "kv_len", "keywords", "means", "counts"),
    [
        ("", 1, 13, {}, [6], [13]),
        ("", 4, 2, {}, [0, 0, 0, 0.5], [0, 0, 1, 2]),
        ("mask = true", 2, 16, {}, [7.5, 7.5], [16, 16]),
        ("mask = window(4)", 1, 10, {"poisoned": range(6)}, [7.5], [4]),
        ("mask = window(1)", 3, 3, {"poisoned": [1]}, [0, NAN, 2], [1, NAN, 1]),
        ("mask = chunk(16)", 4, 18, {}, [7, 7.5, 16, 16.5], [15, 16, 1, 2]),
        ("mask = window(3) or first(2)", 1, 10, {}, [5], [5]),
        ("score = s if k == 2 else -inf", 3, 4, {"poisoned": [0]}, [0, 2, 2], [0, 1, 1]),
        ("score = s if causal else log(-1)", 2, 2, {}, [0, 0.5], [1, 2]),
        ("score = log(k + 1)", 1, 2, {}, [2 / 3], [3]),
        ("sink = log(2); scale = 9; score = s * 5", 1, 3, {}, [3 / 5], [5]),
        ("sink = log(2)", 1, 0, {}, [0], [2]),
        ("sink = -inf", 2, 1, {}, [0, 0], [0, 1]),
        ("sink = 0", 1, 9, {"key_range": ints([[-5, 3]]), "poisoned": [3]}, [3 / 4], [4]),
        ("sink = 0", 1, 9, {"key_range": ints([[3, 99]]), "poisoned": [2]}, [5.5], [6]),
        ("sink = 0", 1, 9, {"key_range": ints([[0, 0]])}, [0], [0]),
        (
            "input picks: i32[tokens, 5]; keys = picks",
            3,
            6,
            {"inputs": {"picks": ints([[1, -1, 1, 4, 3], [-1] * 5, [6, 5, 99, -7, 1]])}},
            [5 / 3, 0, 3],
            [3, 0, 2],
        ),
    ],
)
def test_ramps(body, q_len, kv_len, keywords, means, counts):
    out, mass = ramp(body, q_len, kv_len, **keywords)
    assert out == pytest.approx(means, abs=1e-12, nan_ok=True)
    assert mass == pytest.approx(counts, abs=1e-12, nan_ok=True)


def test_a_huge_logit_does_not_swallow_the_denominator():
    assert ramp("score = -1e30", 1, 4)[0] == [1.5]


EVERYTHING = """
    value_dim = 12; kv_heads = 2; kv_dtype = fp8_e4m3
    input slopes: f32[heads]; input prefix: i32[requests]; input c: f32; input bias: f32[tokens]
    scale = c
    mask = window(5 + h) or k < prefix[r] + g
    score = softcap(s, 3) - slopes[h] * (q - k) / kv_len
    sink = bias[t] + h / q_len
"""


class Batch:
    """Four requests, one of them empty, and two rows of padding, on shuffled pages."""

    def __init__(self):
        torch.manual_seed(0)
        self.variant = variant_of(EVERYTHING, heads=6)
        self.q = torch.randn(17, 6, 8)
        self.k, self.v = torch.randn(32, 4, 2, 8).to(FP8), torch.randn(32, 4, 2, 12).to(FP8)
        self.cu, self.lens = ints([0, 9, 9, 10, 15]), ints([21, 7, 30, 3])
        self.table = torch.randperm(32).int().view(4, 8)
        self.scales = {"k_scale": torch.tensor([0.5, 1.5]), "v_scale": 0.25}
        self.inputs = {"slopes": torch.rand(6), "prefix": ints([2, 0, 9, 0]), "c": 0.375}
        self.inputs["bias"] = torch.randn(17)

    def run(self, **keywords):
        arguments = self.variant, self.q, self.k, self.v, self.cu, self.lens, self.table
        return attention(*arguments, inputs=self.inputs, **self.scales, **keywords)

    def by_loop(self, r, t, h):
        q_len, kv_len, g = int(self.cu[r + 1] - self.cu[r]), int(self.lens[r]), h // 3
        q = kv_len - q_len + t - int(self.cu[r])
        total, weighted = (
            math.exp(self.inputs["bias"][t].item() + h / q_len),
            torch.zeros(12).double(),
        )
        for k in range(kv_len):
            if 0 <= q - k < 5 + h or k < self.inputs["prefix"][r] + g:
                slot = self.table[r, k // 4], k % 4, g
                s = float(self.q[t, h].double() @ self.k[slot].double()) * 0.375 * (0.5, 1.5)[g]
                slope = self.inputs["slopes"][h].item()
                weight = math.exp(3 * math.tanh(s / 3) - slope * (q - k) / kv_len)
                total, weighted = total + weight, weighted + weight * self.v[slot].double() * 0.25
        return weighted / total, LN(total)


def close(actual, expected):
    assert_close(actual, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("elements", "rows"), [(2**21, 64), (100, 2)])
def test_against_a_loop(elements, rows, monkeypatch):
    monkeypatch.setattr(paged, "STEP_ELEMENTS", elements)
    monkeypatch.setattr(paged, "STEP_ROWS", rows)
    batch = Batch()
    out, lse = torch.zeros(17, 6, 12).double(), torch.full((6, 17), -INF).double()
    for r in range(4):
        for t in range(batch.cu[r], batch.cu[r + 1]):
            for h in range(6):
                out[t, h], lse[h, t] = batch.by_loop(r, t, h)
    close(batch.run(), (out, lse))
    for sample in ([16, 9, 0, 14, 0], []):
        close(batch.run(rows=sample), (out[sample], lse[:, sample]))


def test_key_ranges_merge_to_the_whole():
    batch = Batch()
    low, high = (batch.run(key_range=ints([span] * 4)) for span in ([0, 6], [6, 99]))
    close(merge_states(*low, *high), batch.run())


def test_unpaged_keys():
    batch = Batch()
    expected = batch.run()
    batch.k, batch.v = (x[batch.table.flatten()].flatten(0, 1) for x in (batch.k, batch.v))
    batch.table = None
    close(batch.run(kv_starts=ints([0, 32, 64, 96])), expected)


@pytest.mark.parametrize("fault", ["page", "freed page", "length"])
def test_wrong_metadata_spoils_only_its_request(fault):
    batch = Batch()
    out, _ = batch.run()
    if fault == "length":
        batch.lens[2] = 2**31 - 1
    else:
        batch.table[2, 7] = 32 if fault == "page" else -1
    spoiled, _ = batch.run()
    others = torch.arange(17) != 9
    close(spoiled[others], out[others])
    assert not torch.allclose(spoiled[9], out[9])


@pytest.mark.parametrize("edges", [[0, 9, 4, 10, 15], [0, 9, -3, 99, 2**31 - 1]])
def test_misordered_offsets_leave_no_row_with_a_request(edges):
    batch = Batch()
    batch.cu = ints(edges)
    assert all(part.isnan().all() for part in batch.run())


@pytest.mark.parametrize("v_scale", [None, 4.0])
def test_latent_values_are_the_first_channels_of_the_keys(v_scale):
    q, cache = torch.randn(3, 1, 16), torch.randn(2, 4, 1, 16)
    batch = ints([0, 3]), ints([7]), ints([[1, 0]])
    latent, plain = (variant_of("value_dim = 8", head_dim=16, latent=x) for x in (True, False))
    close(
        attention(latent, q, cache, None, *batch, k_scale=0.5, v_scale=v_scale),
        attention(plain, q, cache, cache[..., :8], *batch, k_scale=0.5, v_scale=v_scale or 0.5),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_lower_precision_errs_as_plain_pytorch_does(dtype):
    q, k, v = (torch.randn(64, 2, 24).to(dtype) for _ in range(3))
    scores = (q.transpose(0, 1) @ k.permute(1, 2, 0)) * 24**-0.5
    scores = scores.masked_fill(torch.ones(64, 64).triu(1).bool(), -INF)
    plain = (scores.softmax(-1) @ v.transpose(0, 1)).transpose(0, 1).double()
    arguments = variant_of(heads=2, head_dim=24), q, k, v, ints([0, 64]), ints([64]), None
    exact, _ = attention(*arguments, kv_starts=ints([0]))
    rounded, _ = attention(*arguments, kv_starts=ints([0]), precision=dtype)
    assert torch.equal(rounded, rounded.to(dtype).double())
    assert 0.8 < (rounded - exact).norm() / (plain - exact).norm() < 1.25


@pytest.mark.lengthy
def test_sampled_rows_of_a_128k_context():
    length, rows = 131072, [0, 70001, 131071]
    k, v = torch.randn(2, 64, 16, 2, 64).bfloat16()
    table = torch.randint(64, (1, length // 16), dtype=torch.int32)
    q = torch.randn(1, 8, 64).bfloat16().expand(length, -1, -1)
    variant = variant_of("kv_heads = 2", heads=8, head_dim=64, page=16)
    out, lse = attention(variant, q, k, v, ints([0, length]), ints([length]), table, rows=rows)
    keys, values = (x[table[0], :, 1].flatten(0, 1).double() for x in (k, v))
    for i, row in enumerate(rows):
        logits = keys[: row + 1] @ q[row, 5].double() / 8
        close(out[i, 5], logits.softmax(0) @ values[: row + 1])
        close(lse[5, i], logits.logsumexp(0))


def test_sampled_rows_of_65536_requests():
    count, rows = 65536, list(range(65535, 0, -1021))
    v = torch.arange(count).float().view(-1, 1, 1, 1).expand(-1, 4, 1, 8)
    edges = torch.arange(count + 1).int()
    batch = edges, torch.ones(count).int(), edges[:-1, None]
    out, _ = attention(variant_of(), torch.zeros(count, 1, 8), v, v, *batch, rows=rows)
    assert out[:, 0, 0].tolist() == rows


def test_append_scales_saturates_and_skips():
    k = torch.tensor([256, 272, 320, 448, 465, -1000, INF, 304]).repeat(5, 2, 1)
    k_cache, v_cache = torch.ones(2, 2, 4, 2, 8).to(FP8).unbind(1)
    variant = variant_of(heads=2)
    append(variant, k, -k, k_cache, v_cache, ints([-1, 6, 8]), v_scale=torch.tensor([1.0, 16.0]))
    expected = torch.ones(2, 8, 2, 8)
    expected[:, 6] = torch.tensor([256, 256, 320, 448, 448, -448, 448, 320])
    expected[1, 6, 1] = torch.tensor([16, 16, 20, 28, 30, -64, 448, 20])
    expected[1, 6] *= -1
    assert torch.equal(torch.stack([k_cache.float(), v_cache.float()]).flatten(1, 2), expected)


def test_append_to_a_latent_cache():
    cache = torch.zeros(1, 4, 1, 8, dtype=torch.bfloat16)
    variant = variant_of("latent = true")
    result = append(variant, torch.ones(1, 1, 8), None, cache, None, torch.tensor([2]), 0.5)
    assert result[0] is cache
    assert result[1] is None
    assert cache[0, :, 0, 0].tolist() == [0, 0, 2, 0]


def test_merge_states_ignores_empty_parts():
    out_a, out_b = torch.tensor([[0, NAN, NAN, NAN], [1, 3, NAN, NAN]]).view(2, 4, 1, 1)
    lse_a, lse_b = torch.tensor([[LN(2), INF, -INF, INF], [LN(8), 0, -INF, INF]]).view(2, 1, 4)
    out, lse = merge_states(out_a, lse_a, out_b, lse_b)
    assert out.flatten().tolist() == pytest.approx([0.8, 3, 0, 0])
    assert lse.flatten().tolist() == pytest.approx([LN(10), 0, -INF, -INF])


def test_to_slots():
    picks = ints([[0, 5, -1, 9, 12], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]])
    slots = to_slots(picks, ints([0, 1, -1]), ints([[7, 2, -1]]), 4)
    assert slots.dtype == torch.int32
    assert slots.tolist() == [[28, 9, -1, -1, -1], [-1] * 5, [-1] * 5]
    assert to_slots(ints([[0]]), ints([0]), ints([[2**30]]), 4).tolist() == [[-1]]
