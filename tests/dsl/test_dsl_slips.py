"""Slips are refused, doubtful specs are warned of, and right ones pass in silence."""

import re
from pathlib import Path

import pytest
import torch

import attnc
from attnc import SpecError, SpecWarning
from attnc.call.loading import from_listing
from attnc.compat import flash_attn_varlen_func
from attnc.dsl import parse
from attnc.parallel import HeadShard
from attnc.specs import bundled

pytestmark = pytest.mark.filterwarnings("error::attnc.SpecWarning")
each = pytest.mark.parametrize
ROOT = Path(__file__).parents[2]

REFUSED = {
    "write `**`": [
        "mask = window(2^12)",
        "mask = window(4 * 2^10)",
        "mask = causal and k > q - 2^12",
        "mask = window(10^4)",
        "mask = window(4^6)",
        "let n = 12; mask = window(2^n)",
        "let base = 2; mask = window(base^12)",
        "score = s - (q - k) / (2^(h + 1))",
        "page = 2^4",
        "def span = 2^12",
    ],
    "write `and`": [
        "mask = k <= q & q - k < 4",
        "mask = q - k < 128 & k <= q",
        "mask = k % 2 == 0 & q % 2 == 0",
        "mask = k < 40 & 8 < k",
        "mask = 0 <= q - k < 4 & k > 2",
    ],
    "write `or`": ["mask = k <= q | k < 4"],
    "write `/`": [
        "scale = 1 // sqrt(head_dim)",
        "scale = 1 // head_dim",
        "scale = 1.0 // 8",
        "scale = 8 // head_dim",
        "scale = 16.0 ** (-1 // 2)",
        "score = s * 1 // (h + 1)",
        "let gain = 2 // sqrt(head_dim); score = s * gain",
    ],
    "for no cap": [
        "score = softcap(s, 0.0)",
        "score = softcap(s, 0)",
        "score = softcap(s, inf)",
        "let cap = 0.0; score = softcap(s, cap) + 1",
    ],
    "write `softcap(s, cap)`": ["score = softcap(30.0, s)"],
    "another number": ["score = s / 0", "score = 3 * tanh(s / 0.0)", "mask = k % 0.0 < 1"],
    "a negative number": ["score = s * log(-2)"],
    "counts from 0": [
        "input b: f32[_]; score = s + b[-1]",
        "input b: f32[heads]; sink = b[heads]",
        "input b: f32[heads, 3]; score = s + b[h, 3]",
    ],
    "a query's row is `t`": [
        "input doc: i32[tokens]; mask = causal and doc[q] == doc[k]",
        "input doc: i32[tokens]; mask = causal and doc[t] == doc[k // 4]",
        "input w: f32[tokens]; score = s * w[r]",
        "input w: f32[tokens, heads]; score = s * w[h, t]",
    ],
    "a row's request is `r`": [
        "input p: i32[requests]; mask = causal or k < p[t]",
        "input p: i32[requests, _]; mask = p[q, k] > 0",
    ],
}
DOUBTFUL = [
    ("input sinks: f32[heads]; sink = sinks[g]", "runs over `heads`"),
    ("input sinks: f32[kv_heads]; sink = sinks[h]", "runs over `kv_heads`"),
    ("input b: f32[heads, _]; score = s + b[k, h]", "runs over `heads`"),
    ("input sinks: f32[2]; sink = sinks[h]", "heads from 2 on"),
    ("input p: i32[requests]; mask = k < p[t // 4]", "runs over `requests`"),
    ("input b: f32[heads]; let bias = b[h]", "nothing reads"),
    ("mask = window(8.5)", "8.5 is no count"),
    ("mask = chunk(17 / 2) and k > 0", "8.5 is no count"),
    ("mask = window(-1) or first(4)", "-1 is no count"),
    ("mask = window(128) or k < 4", "come after the query"),
    ("mask = window(128) or k % 64 == 0", "come after the query"),
    ("input n: i32; mask = k < n or chunk(512)", "come after the query"),
    ("mask = window(0)", "hides every key"),
    ("mask = q - k < 128", "every later one"),
    ("score = s - ((q - k)^2)", "not a power"),
    ("score = s // 8", "rounds this down"),
]
RIGHT = [
    "mask = window(2**12) or window(1 << 12) or window(4096 / 2)",
    "mask = (q ^ k) < 64 or k ^ 1 == q or k ^ 0x2 == q or k % 2 ^ 1 == 0",
    "mask = (k // 2) ^ 3 == q - (q // 10) ^ h",
    "mask = (k <= q) & (q - k < 4)",
    "mask = k & 7 == 0 or 0 < k & 7 < 4 or h <= (q & k) < 4",
    "let span = 100; mask = q // 256 - k // 256 <= span // 256 and causal",
    "scale = 1 / sqrt(head_dim // 2)",
    "scale = 0",
    "let cap = 0.0; score = softcap(s, cap) if cap > 0 else s",
    "let cap = 0; let capped = softcap(s, cap); score = capped if cap > 0 else s",
    "let span = -1; mask = window(span) if span > 0 else causal",
    "input b: f32[4]; let on = false; score = s + b[9] if on else s",
    "score = s if causal else -1 / 0",
    "input b: f32[_]; score = s + b[q - k] + b[0]",
    "input doc: i32[tokens]; mask = doc[t] == doc[t - q + k]",
    "input doc: i32[tokens]; input at: i32[requests]; mask = doc[t] == doc[at[r] + k]",
    "input doc: i32[tokens]; mask = doc[t] == doc[r * q_len + k]",
    "input p: i32[requests]; input of: i32[tokens]; mask = k < p[of[t]] + p[0]",
    "input b: f32[kv_heads]; sink = b[g] + b[h // 2]",
    "mask = causal or k < 256",
    "mask = window(128) or k == 0 or q // 64 == k // 64",
    "mask = abs(q - k) <= 64 or k < 4",
    "mask = causal and (window(128) or k < 4)",
    "mask = window(128) or first(0)",
    "mask = kv_len - q == 7 and k == 3",
    "mask = k >= 2000000000",
]


def spec(body):
    if body.startswith("def"):
        return f"{body}\n{spec('mask = window(span)')}"
    return f"attention a {{ heads = 4; kv_heads = 2; head_dim = 16; dtype = f32\n{body} }}"


def compiled(body, **overrides):
    return attnc.compile(spec(body), target="reference", **overrides)


@each(("body", "remedy"), [(body, remedy) for remedy in REFUSED for body in REFUSED[remedy]])
def test_a_slip_is_refused_and_its_stored_listing_still_opens(body, remedy):
    with pytest.raises(SpecError) as caught:
        compiled(body)
    assert remedy in caught.value.remedy and caught.value.line == 1 + (not body.startswith("def"))
    listing = parse(spec(body)).variant(lenient=True).listing
    assert from_listing(listing, "reference").variant.listing == listing


@each(("body", "message"), DOUBTFUL)
def test_a_doubt_is_a_warning_at_the_callers_line(body, message):
    with pytest.warns(SpecWarning) as caught:
        compiled(body)
    (warning,) = caught
    assert message in warning.message.message and warning.message.remedy
    assert warning.filename == __file__


@each("body", RIGHT)
def test_a_right_spec_passes_and_so_does_its_listing(body):
    listing = compiled(body).variant.listing
    assert attnc.compile(listing, target="reference").variant.listing == listing


@each("span", [0, -1, "2 - 2"])
@each(
    "mask",
    [
        "window(span)",
        "first(span)",
        "causal and k >= kv_len - span",
        "window(span) and doc[r, q] == doc[r, k] and k % 2 == 0",
    ],
)
def test_an_override_that_leaves_no_key_is_refused(mask, span):
    body = f"let span = 8; mask = {mask}" + "; input doc: i32[requests, _]" * ("doc" in mask)
    assert compiled(body, span=1).variant.heads == 4
    with pytest.raises(SpecError, match=f"with `span={span}`, this mask hides every key"):
        compiled(body, span=span)


def test_the_bundled_specs_and_the_manuals_pass():
    for name in bundled():
        attnc.load(name, target="reference")
    assert attnc.load("deepseek_v32_sparse", keys=None, target="reference").variant.keys is None
    pages = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    programs = [*map(parse, re.findall(r"```attn\n(.*?)```", pages, re.DOTALL))]
    doubts = [program.checked(name)[1] for program in programs for name in program.names]
    assert len(doubts) > 10 and not any(doubts)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_an_adapter_warns_of_no_spec_that_its_caller_did_not_write():
    q, v, lens = (
        torch.zeros(3, 1, 16),
        torch.arange(3.0)[:, None, None].repeat(1, 1, 16),
        ints(0, 3),
    )
    out = flash_attn_varlen_func(q, q, v, 3, lens, 3, lens, window_size=(0, -1), target="reference")
    assert out[:, 0, 0].tolist() == pytest.approx([1, 1.5, 2])


def test_the_manuals_alibi_is_right_on_a_shard():
    recipes = re.search(
        r"```attn\n(attention base.*?)```", (ROOT / "docs/language.md").read_text(), re.S
    )[1]
    whole, part = (
        attnc.compile(recipes, "alibi", target="reference", dtype="f32", **overrides)
        for overrides in ({}, {"heads": 8, "kv_heads": 2})
    )
    q, k, v = torch.randn(9, 32, 128), torch.randn(9, 8, 128), torch.randn(9, 8, 128)
    slopes, batch = 2 ** (-8 * torch.arange(1, 33) / 32), (ints(0, 9), ints(9), None)
    expected = whole(q, k, v, *batch, kv_starts=ints(0), slopes=slopes)[:, 24:]
    shard = HeadShard(whole, 3, 4)
    for op in part, shard.op:
        given = shard.keywords(kv_starts=ints(0), slopes=slopes)
        torch.testing.assert_close(op(q[:, 24:], k[:, 6:], v[:, 6:], *batch, **given), expected)


def test_fewer_heads_for_a_formula_of_the_head_are_doubtful():
    with pytest.warns(SpecWarning, match="in a shard `h` starts from 0"):
        compiled("score = s - 2.0 ** (-8 * (h + 1) / heads) * (q - k)", heads=2)


def test_an_exported_graph_runs_a_listing_that_has_a_slip():
    import attnc.torch_ops  # noqa: F401

    v = torch.arange(20.0)[:, None, None].repeat(1, 2, 16)
    batch = torch.zeros(1, 4, 16), v, v, ints(0, 1), ints(20), None
    text = spec("mask = window(2 ^ 12)")
    out, _ = torch.ops.attnc.attention(text, "reference", *batch, "kv_starts", [ints(0)], [], False)
    assert out[0, 0, 0].item() == pytest.approx(12.5)
