"""`attnc check --prove`: true walks are proved, and planted faults are refuted."""

import itertools
import json
import re
from dataclasses import replace

import pytest
import z3
from typer.testing import CliRunner

from attnc import dsl, targets
from attnc.cli import app
from attnc.codegen.ir import build as b
from attnc.codegen.ir.integers import floor_div
from attnc.codegen.ir.values import Axis, Prim
from attnc.codegen.mask.walk import TILE_KEYS
from attnc.codegen.program import lower
from attnc.dsl.ir import Type
from attnc.proof import Verdict, prove, terms
from attnc.proof.claims import WIDTHS
from attnc.specs import bundled
from attnc.targets.cuda import hopper
from attnc.targets.triton import knobs

INTERIOR = "an interior tile is in a must interval"
# The other bundled masks differ from these only in their constants.
UNLIKE = ["llama3", "gpt_oss_local", "llama4_chunk", "gemma3_local", "streaming", "prefix_lm"]
UNLIKE += ["block_sparse", "draft_tree", "nsa_selected", "deepseek_v4_index"]
SPEAKERS = "the block test cannot tell a block's rows apart"


def lowered(mask, inputs=""):
    return lower(
        dsl.parse(f"attention a {{ heads = 4; head_dim = 8; {inputs}\nmask = {mask} }}").variant()
    )


def changed(function, name, change):
    return replace(function, results={**function.results, name: change(function.results[name])})


def with_fault(right, function, name, change):
    faulty = changed(getattr(right.walk, function), name, change)
    return replace(right, walk=replace(right.walk, **{function: faulty}))


def shown(proof, name):
    return int(re.search(rf"\b{name} = (\d+)", proof.detail)[1])


@pytest.mark.slow(but={"along": ["k"], "name": UNLIKE})
@pytest.mark.parametrize("along", ["k", "q"])
@pytest.mark.parametrize("name", bundled())
def test_a_bundled_variant_is_proved(name, along):
    variant = dsl.parse_file(bundled()[name]).variant(name)
    proof = prove(lower(variant, along=along), seconds=300)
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


def test_every_width_that_a_target_can_take_is_proved():
    widths = {*hopper.KNOBS["keys"], *hopper.KNOBS["team_keys"]} - {0}
    widths |= {*knobs._ALLOWED["tall_keys"], *knobs._ALLOWED["short_keys"]}
    for name, path in bundled().items():
        variant = dsl.parse_file(path).variant(name)
        for target in ("cuda", "pallas", "sycl", "triton"):
            for shapes in targets.get(target).schedules(variant).values():
                widths |= {shape.keys for shape in shapes}
    assert widths <= set(WIDTHS)


def test_a_fault_at_one_width_is_refuted():
    def short(steps):
        return b.select(b.eq(TILE_KEYS, 176), b.sub(steps, 1), steps)

    proof = prove(with_fault(lowered("window(100)"), "steps", "steps", short))
    assert (proof.verdict, proof.claim) == (Verdict.REFUTED, "tiles of 176 cover the may intervals")


def test_an_interior_that_takes_tiles_to_be_aligned_is_refuted():
    first, hi = b.param("k_first"), b.param("must_hi0")
    aligned = b.lt(b.add(b.mul(floor_div(first, 16), 16), b.sub(TILE_KEYS, 1)), hi)
    inside = b.both(b.le(b.param("must_lo0"), first), aligned)
    proof = prove(with_fault(lowered("window(100)"), "interior", "interior", lambda _: inside))
    assert (proof.verdict, proof.claim) == (Verdict.REFUTED, INTERIOR)
    assert shown(proof, "k_first") % 16


def test_an_interior_that_is_wrong_for_one_listed_key_is_refuted():
    """It relies on the range of TILE_KEYS, which a listed key's width lies outside."""
    right = lowered("causal", "input picks: i32[tokens, 8]; keys = picks")
    narrow = b.lt(b.param("TILE_KEYS"), 2)
    proof = prove(with_fault(right, "interior", "interior", lambda x: b.either(x, narrow)))
    assert (proof.verdict, proof.claim) == (Verdict.REFUTED, INTERIOR)
    assert shown(proof, "TILE_KEYS") == 1


def test_steps_that_are_right_only_from_key_0_are_refuted():
    """No real function reads the origin. This one does, to show that the claim ranges over it."""
    right = lowered("window(100)")
    moved = b.lt(0, b.param("origin"))
    proof = prove(with_fault(right, "steps", "skipped0", lambda n: b.select(moved, b.add(n, 1), n)))
    assert (proof.verdict, proof.claim) == (Verdict.REFUTED, "tiles of 16 cover the may intervals")
    assert shown(proof, "origin") > 0


@pytest.mark.parametrize(
    ("name", "by", "claim"),
    [
        ("seen_lo0", 1, "a row's own intervals hold every key it sees"),
        ("seen_hi1", -1, "a row's own intervals hold every key it sees"),
        ("seen_lo0", -1, "a row's own intervals hold no other key"),
        ("seen_hi1", 1, "a row's own intervals hold no other key"),
    ],
)
def test_an_off_by_one_in_a_rows_own_intervals_is_refuted(name, by, claim):
    right = lowered("window(100) or first(4)")
    faulty = changed(right.row_intervals, name, lambda x: b.add(x, by))
    proof = prove(replace(right, row_intervals=faulty))
    assert (proof.verdict, proof.claim) == (Verdict.REFUTED, claim)


def by_blocks(mask="causal and blocks[h, q // 64, k // 64]"):
    return lowered(mask, "input blocks: bool[heads, _, _]")


def test_a_block_of_queries_that_is_too_large_is_refuted():
    right = by_blocks()
    proof = prove(replace(right, block_test=replace(right.block_test, grain=128)))
    assert (proof.verdict, proof.claim) == (Verdict.REFUTED, SPEAKERS)
    own, other = map(int, re.findall(r"\bq = (-?\d+)", proof.detail))
    assert own // 128 == other // 128 and own // 64 != other // 64


def test_a_block_test_that_reads_the_token_is_refuted():
    right = by_blocks()
    first_token = b.eq(b.param("t", axes=Axis.ROW), 0)
    blocks = changed(right.block_test.blocks, "some", lambda some: b.either(some, first_token))
    proof = prove(replace(right, block_test=replace(right.block_test, blocks=blocks)))
    assert (proof.verdict, proof.claim) == (Verdict.REFUTED, SPEAKERS)


@pytest.mark.parametrize(
    ("part", "mask", "claim"),
    [
        ("blocks", "causal and blocks[0, q // 64, k // 64]", "skips no visible"),
        ("blocks", "causal and blocks[h, q // 64, k // 65]", "skips no visible"),
        ("rest", "k < q and blocks[h, q // 64, k // 64]", "skips no visible"),
        ("rest", "k <= q + 1 and blocks[h, q // 64, k // 64]", "unmasks no hidden"),
    ],
)
def test_a_block_test_with_a_part_of_another_mask_is_refuted(part, mask, claim):
    right, other = by_blocks(), by_blocks(mask)
    faulty = replace(right.block_test, **{part: getattr(other.block_test, part)})
    proof = prove(replace(right, block_test=faulty))
    assert proof.verdict is Verdict.REFUTED
    assert proof.claim == f"the block test {claim} key in tiles of 16"


def test_a_counterexample_is_one():
    """The walk is that of a window one key shorter."""
    proof = prove(replace(lowered("window(100)"), walk=lowered("window(99)").walk))
    k, q, kv_len = (shown(proof, name) for name in ("k", "q", "kv_len"))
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
    k, h, q_len = (shown(proof, name) for name in ("k", "h", "q_len"))
    assert q_len ^ h <= k < q_len | h


@pytest.mark.parametrize("prim", [Prim.BITAND, Prim.BITOR, Prim.BITXOR, Prim.SHL, Prim.SHR])
def test_what_a_sketch_assumes_is_true_of_its_operator(prim):
    x, y = z3.Ints("x y")
    sketched, known = terms.sketch(prim, Type.I32, [x, y])
    real = z3.substitute(known, (sketched, terms.combine(prim, Type.I32, [x, y])))
    values = [-(2**31), -6, -1, 0, 1, 5, 6, 31, 2**31 - 1]
    for pair in itertools.product(map(z3.IntVal, values), repeat=2):
        assert z3.is_true(z3.simplify(z3.substitute(real, *zip((x, y), pair, strict=True))))


def test_a_fault_in_the_walk_along_queries_is_refuted_and_named():
    right, wrong = (lower(lowered(f"window({n})").variant, along="q") for n in (100, 99))
    proof = prove(replace(right, walk=wrong.walk))
    assert proof.verdict is Verdict.REFUTED and "backward pass" in proof.claim


def test_the_command_says_proved_or_undecided():
    def check(*options):
        result = CliRunner().invoke(app, ["check", "streaming", "--prove", "--json", *options])
        return result.exit_code, json.loads(result.stdout)["variants"][0]["proof"]

    status, proof = check()
    assert (status, proof["verdict"]) == (0, "proved")
    forward = prove(lower(dsl.parse_file(bundled()["streaming"]).variant("streaming")))
    assert proof["claims"] == 2 * forward.claims  # of both walks
    assert check("--time-limit", "inf") == (status, proof)
    status, proof = check("--time-limit", "0")
    assert (status, proof["verdict"], proof["detail"]) == (1, "undecided", "the time ran out")
