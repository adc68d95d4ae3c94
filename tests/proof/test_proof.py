"""`attnc check --prove`: true walks are proved, and planted faults are refuted."""

import itertools
import json
import re
from dataclasses import replace

import pytest
import z3
from typer.testing import CliRunner

from attnc import dsl
from attnc.cli import app
from attnc.codegen import build as b
from attnc.codegen.lower import lower
from attnc.codegen.values import Prim
from attnc.dsl.ir import Type
from attnc.proof import Verdict, prove, terms
from attnc.specs import bundled


def lowered(mask, inputs=""):
    return lower(
        dsl.parse(f"attention a {{ heads = 4; head_dim = 8; {inputs}\nmask = {mask} }}").variant()
    )


def changed(function, name, change):
    return replace(function, results={**function.results, name: change(function.results[name])})


def with_fault(right, function, name, change):
    faulty = changed(getattr(right.walk, function), name, change)
    return replace(right, walk=replace(right.walk, **{function: faulty}))


@pytest.mark.parametrize("name", bundled())
def test_a_bundled_variant_is_proved(name):
    proof = prove(lower(dsl.parse_file(bundled()[name]).variant(name)), seconds=300)
    assert proof.verdict is Verdict.PROVED, proof


@pytest.mark.parametrize(
    ("function", "name", "by", "claim"),
    [
        ("bounds", "may_lo0", 1, "every visible key is in a may interval"),
        ("bounds", "may_hi0", -1, "every visible key is in a may interval"),
        ("bounds", "must_lo0", -1, "every key of a must interval is visible"),
        ("bounds", "must_hi0", 1, "every key of a must interval is visible"),
        ("steps", "steps", -1, "tiles of 16 cover the may intervals"),
        ("steps", "skipped0", 1, "tiles of 16 cover the may intervals"),
    ],
)
def test_an_off_by_one_is_refuted(function, name, by, claim):
    proof = prove(with_fault(lowered("window(100)"), function, name, lambda x: b.add(x, by)))
    assert (proof.verdict, proof.claim) == (Verdict.REFUTED, claim)


def test_a_counterexample_is_one():
    """The walk is that of a window one key shorter."""
    proof = prove(replace(lowered("window(100)"), walk=lowered("window(99)").walk))
    k, q, kv_len = (
        int(re.search(rf"\b{n} = (\d+)", proof.detail)[1]) for n in ("k", "q", "kv_len")
    )
    assert q - k == 99 and q < kv_len <= 4096


def test_a_fault_that_needs_two_rows_is_refuted():
    """The must interval takes the hull of the rows, and not what they have in common."""
    right = lowered("causal")
    hull = right.walk.bounds.results["may_hi0"]
    proof = prove(with_fault(right, "bounds", "must_hi0", lambda _: hull))
    assert proof.verdict is Verdict.REFUTED and "beside:" in proof.detail


def test_a_tile_test_of_other_blocks_is_refuted():
    table = "input blocks: bool[_]"
    right, other = lowered("blocks[k // 64]", table), lowered("blocks[k // 65]", table)
    proof = prove(replace(right, tile_test=other.tile_test))
    assert proof.verdict is Verdict.REFUTED and "blocks[" in proof.detail


def test_a_fault_that_shows_only_where_ints_wrap_is_refuted():
    proof = prove(replace(lowered("k + 1000 <= q"), walk=lowered("k <= q - 1000 and q >= 0").walk))
    assert proof.verdict is Verdict.REFUTED
    assert int(re.search(r"k = (\d+)", proof.detail)[1]) >= 2**31 - 1000


def test_a_model_of_a_function_that_z3_lacks_is_no_refutation():
    proof = prove(replace(lowered("causal and exp(1.0 * h) > 0"), walk=lowered("causal").walk))
    assert proof.verdict is Verdict.UNDECIDED and "`exp`" in proof.detail


def test_a_mask_on_the_bits_of_a_distance_is_proved():
    """PowerAttention: a row sees the blocks that lie a power of two behind its own."""
    mask = lowered("causal and (d < 5 or d & (d - 1) == 0)", "let d = q // 256 - k // 256")
    assert prove(mask).verdict is Verdict.PROVED


def test_a_fault_that_only_the_bits_show_is_refuted():
    proof = prove(replace(lowered("k < q_len | h"), walk=lowered("k < q_len ^ h").walk))
    assert proof.verdict is Verdict.REFUTED
    k, h, q_len = (int(re.search(rf"\b{n} = (\d+)", proof.detail)[1]) for n in ("k", "h", "q_len"))
    assert q_len ^ h <= k < q_len | h


@pytest.mark.parametrize("prim", [Prim.BITAND, Prim.BITOR, Prim.BITXOR, Prim.SHL, Prim.SHR])
def test_what_a_sketch_assumes_is_true_of_its_operator(prim):
    x, y = z3.Ints("x y")
    sketched, known = terms.sketch(prim, Type.I32, [x, y])
    real = z3.substitute(known, (sketched, terms.combine(prim, Type.I32, [x, y])))
    values = [-(2**31), -6, -1, 0, 1, 5, 6, 31, 2**31 - 1]
    for pair in itertools.product(map(z3.IntVal, values), repeat=2):
        assert z3.is_true(z3.simplify(z3.substitute(real, *zip((x, y), pair, strict=True))))


def test_the_command_says_proved_or_undecided():
    def check(*options):
        result = CliRunner().invoke(app, ["check", "streaming", "--prove", "--json", *options])
        return result.exit_code, json.loads(result.stdout)["variants"][0]["proof"]

    status, proof = check()
    assert (status, proof["verdict"]) == (0, "proved")
    status, proof = check("--time-limit", "0")
    assert (status, proof["verdict"], proof["detail"]) == (1, "undecided", "the time ran out")
