"""`attnc verify --against` finds where a spec says something else than its author's code."""

import json

import pytest
from typer.testing import CliRunner

from attnc.cli import app

WINDOW = "def mask_mod(b, h, q, k):\n    return (k <= q) & (q - k < {})\n"
MASK = "n = 2\nmask_mod = lambda b, h, q, k: "
DOCUMENTS = """
doc = torch.arange(60).view(2, 30) // 7
print("not in the report")
def mine(b, h, q, k):
    return doc[b, q] == doc[b][k]
"""
ALIBI = "lengths = [40]\ndef score_mod(s, b, h, q, k):\n    return s + (h + 1) * k / 8\n"
EAGER = """
lengths = [(20, 50)]
def attention(q, k, v):
    gap = torch.arange(30, 50)[:, None] - torch.arange(50)
    s = (q @ k.mT / 4).masked_fill((gap < 0) | (gap >= 33), -torch.inf)
    return s.softmax(-1) @ v
"""


@pytest.fixture
def run(tmp_path):
    def run(statements, code, name="", *options):
        spec, file = tmp_path / "a.attn", tmp_path / "mine.py"
        spec.write_text(f"attention a {{ heads = 2; kv_heads = 1; head_dim = 16; {statements} }}")
        file.write_text(f"import torch\n{code}")
        return CliRunner().invoke(
            app, ["verify", str(spec), "--against", f"{file}{name}", *options]
        )

    return run


@pytest.fixture
def difference(run):
    def difference(statements, code, name=""):
        result = run(statements, code, name, "--json")
        (report,) = json.loads(result.stdout)["reports"]
        found = report["difference"]
        assert result.exit_code == bool(found)
        return found and tuple(found[key] for key in ("r", "h", "q", "k", "what", "spec"))

    return difference


def test_the_first_pair_is_shown(run):
    result = run("mask = window(128)", WINDOW.format(129))
    assert result.exit_code == 1
    assert "q = 128, k = 0, the spec hides the key, and the file sees it" in result.stdout


@pytest.mark.exhaustive
def test_a_long_window_is_reached_by_default(difference):
    assert difference("mask = window(4096)", WINDOW.format(4096)) is None
    assert difference("mask = window(4097)", WINDOW.format(4096))[2:] == (4096, 0, "visible", True)
    assert difference("mask = causal", WINDOW.format(20_000))[3:] == (0, "visible", True)


@pytest.mark.exhaustive
def test_a_window_past_the_usual_length_is_reached_too(difference):
    assert difference("mask = window(40000)", WINDOW.format(40_001))[2:4] == (40_000, 0)


@pytest.mark.parametrize(
    ("statements", "note"),
    [
        ("mask = window(64)", "no length passes the spec's constant 64"),
        ("scale = 1", "the scale was not compared"),
        ("input sinks: f32[heads]; sink = sinks[h]", "the sink was not compared"),
        ("input slopes: f32[heads]; score = s + slopes[h] * k", "the score was not compared"),
        ("input doc: i32[_]; mask = causal and doc[q] == doc[k]", "the inputs cover 30 keys"),
    ],
)
def test_a_pass_says_what_it_left_out(run, statements, note):
    result = run(statements, f"lengths = [10, 20]\ndoc = [0] * 20 + [1] * 10\n{MASK}k <= q")
    assert result.exit_code == 0 and note in result.stdout


def test_a_table_of_blocks_gives_the_length(run):
    code = f"blocks = torch.ones(3, 3).tril().bool()\n{MASK}blocks[q // 8, k // 8]"
    result = run("input blocks: bool[_, _]; mask = blocks[q // 8, k // 8]", code)
    assert result.exit_code == 0 and "at 24:24" in result.stdout


def test_inputs_give_the_sizes(difference):
    spec = "input doc: i32[requests, _]; mask = doc[{0}, q] == doc[{0}, k]"
    assert difference(spec.format("r"), DOCUMENTS, ":mine") is None
    wrong = spec.format("r") + " and (r == 0 or k != 29)"
    assert difference(wrong, DOCUMENTS, ":mine") == (1, 0, 26, 29, "visible", False)


def test_scores_may_differ_by_a_constant_unless_there_is_a_sink(difference):
    assert difference("score = s - (h + 1) * (q - k) / 8", ALIBI) is None
    assert difference("score = s - (h + 1) * (q - k) / 8; sink = 0", ALIBI)[:4] == (0, 0, 1, 0)
    assert difference("score = s + (2 * h + 1) * k / 8", ALIBI)[:4] == (0, 1, 1, 1)


def test_eager_attention_is_compared_key_by_key(difference):
    assert difference("mask = window(33)", EAGER) is None
    assert difference("mask = window(34)", EAGER) == (0, 0, 33, 0, "visible", True)
    assert difference("mask = window(33); scale = 1", EAGER)[2:5] == (30, 0, "the weight")


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("", "", "has no `mask_mod`"),
        (DOCUMENTS, ":other", "no function `other`"),
        (DOCUMENTS, ":mine", "nothing for the input `n`"),
        ("n = 2.5\n" + WINDOW.format(3), "", "`n`: expected"),
        ("n = 2\n" + WINDOW.format("nope"), "", "mine.py:4 raised NameError"),
        ("n = 2\nlengths = [0]\n" + WINDOW.format(3), "", "`lengths`"),
        ("n = 2\nbatch = torch.ones(2, 3)\n" + WINDOW.format(3), "", "rename it"),
        (DOCUMENTS, ":mien", "did you mean `mine`"),
        (f"{MASK}k <= q and q - k < n", "", "mine.py:3 asks a tensor for one bool"),
        (f"{MASK}None", "", "must return a bool, not None"),
        (f"{MASK}torch.where(k <= q, 0, -torch.inf)", "", "a bool, not a torch.float32"),
        ("n = 2\ndef mine(b, h, q, k, n): return q - k < n", ":mine", "a float, not a torch.bool"),
        ("n = 2\ndef mask_mod(q, k): return k <= q", "", "must take (b, h, q_idx, kv_idx)"),
        ("n = 2\ndef attention(q, k, v): return q.numpy()", "", "must return f32"),
        ("n = 2\ndef attention(q, k, v): return q.bfloat16()", "", "not a torch.bfloat16"),
    ],
)
def test_a_wrong_file_is_named(run, code, name, message):
    result = run("input n: i32; mask = window(n)", code, name, "--json")
    assert result.exit_code != 0
    assert message in json.loads(result.stdout)["errors"][0]["message"]


@pytest.mark.parametrize("name", [":gated", ":eager"])
def test_slots_are_those_of_a_dense_call(run, difference, name):
    spec = "input gate: f32[slots, heads]; score = s + gate[q_slot, h] * gate[{}, h]"
    code = """
batch, gate = 2, torch.arange(40.0).view(20, 2) / 20
def gated(s, b, h, q, k):
    return s + gate[10 * b + q, h] * gate[10 * b + k, h]
def eager(q, k, v):
    own = gate.view(2, 10, 2).mT
    s = q @ k.mT / 4 + own[..., None] * own[..., None, :]
    return s.masked_fill(torch.ones(10, 10).triu(1) > 0, -torch.inf).softmax(-1) @ v
"""
    assert difference(spec.format("k_slot"), code, name) is None
    assert difference(spec.format("min(k_slot, 14)"), code, name)[:3] == (1, 0, 5)
    result = run(spec.format("k_slot"), f"{code}lengths = [11]", name)
    assert result.exit_code == 1 and "22 slots" in result.output
