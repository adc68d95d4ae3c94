"""Proofs of the stages after the intervals, along keys and along queries."""

import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import z3

from attnc import dsl
from attnc.codegen.ir import build as b
from attnc.codegen.ir.evaluate import run
from attnc.codegen.ir.statements import function
from attnc.codegen.ir.values import Prim, make
from attnc.codegen.mask.runs import Runs
from attnc.codegen.mask.summaries import Summary
from attnc.codegen.program import lower
from attnc.dsl.ir import Type
from attnc.proof import Verdict, prove, ranks
from attnc.proof.bits import of_bits
from attnc.proof.claims import of_tests
from attnc.proof.ranges import of_key_order, of_search, of_token_order
from attnc.proof.search import settle
from attnc.proof.stages import stages_of
from attnc.proof.summaries import of_leaves
from attnc.proof.tile import Tile

TABLES = """input ids: i32[_]; input doc: i32[requests, _]; input merit: f32[_]
  input flag: bool[heads, _]"""
IMAGE = "abs(q // 48 - k // 48) <= 4 and abs(q % 48 - k % 48) <= 4"
DILATED = "window(2048) and (q - k) % 4 == 0"
LABELS = "ids[q] == ids[k]"
BOTH_WAYS = pytest.mark.parametrize("along", ["k", "q"])


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def stages(mask, along="k"):
    text = f"attention a {{ heads = 4; kv_heads = 2; head_dim = 8; {TABLES}\nmask = {mask} }}"
    return stages_of(lower(dsl.parse(text).variant(lenient=True), along=along))


def changed(fn, name, change):
    return replace(fn, results={**fn.results, name: change(fn.results[name])})


def refuted(claims):
    proof = settle(claims, 120)
    assert proof.verdict is Verdict.REFUTED, proof
    return proof


def shown(proof, name):
    return int(re.search(rf"\b{name} = (-?\d+)", proof.detail)[1])


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("mask", "along"),
    [
        (DILATED, "k"),
        (LABELS, "q"),
        exhaustive(DILATED, "q"),
        exhaustive(LABELS, "k"),
        *(
            exhaustive(mask, along)
            for along in ("k", "q")
            for mask in (
                IMAGE,
                "causal and doc[r, q] == doc[r, k]",
                "merit[k] <= merit[q]",
                "flag[h, k]",
                "causal and (q // 128 == k // 128 or k % 128 >= 120)",
                "causal and k % 14 < 5",
                "q & -128 == k & -128",
                "(q - k) ** 2 < 400",
            )
        ),
    ],
)
def test_a_searched_mask_is_proved(mask, along):
    proof = prove(stages(mask, along), seconds=300)
    assert proof.verdict is Verdict.PROVED, proof


@BOTH_WAYS
@pytest.mark.parametrize(
    ("other", "claim"), [("<= 3", "skips no visible key"), ("<= 5", "unmasks no hidden key")]
)
def test_the_search_of_another_mask_is_refuted(along, other, claim):
    right, wrong = (stages(f"abs(q % 48 - k % 48) {reach}", along) for reach in ("<= 4", other))
    proof = refuted(of_search(replace(right, search=wrong.search)))
    assert proof.claim == f"the search {claim}"
    assert abs(shown(proof, "q") % 48 - shown(proof, "k") % 48) == (4 if "skips" in claim else 5)


@BOTH_WAYS
def test_extremes_that_are_swapped_are_refuted_with_two_rows(along):
    right = stages(IMAGE, along)
    extremes = right.search.extremes
    swapped = changed(extremes, "row_lo0", lambda _: extremes.results["row_hi0"])
    proof = refuted(of_search(replace(right, search=replace(right.search, extremes=swapped))))
    assert proof.claim.startswith("the search") and "beside:" in proof.detail


def test_an_extreme_outside_its_declared_range_is_refuted():
    def narrowed(x):
        return make(x.prim, x.type, x.args, within=(x.lo, x.hi - 1), axes=x.axes)

    right = stages("q % 48 == k % 48")
    search = replace(right.search, extremes=changed(right.search.extremes, "row_hi0", narrowed))
    assert "declared ranges" in refuted(of_search(replace(right, search=search))).claim


@BOTH_WAYS
def test_a_strided_test_of_other_keys_is_refuted(along):
    right = stages(DILATED, along)
    proof = refuted(of_search(replace(right, runs=replace(right.runs, stride=2))))
    assert proof.claim.startswith("the strided search")


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("claims", "along"),
    [
        (of_search, "k"),
        (of_tests, "q"),
        exhaustive(of_bits, "k"),
        exhaustive(of_search, "q"),
        exhaustive(of_tests, "k"),
    ],
)
def test_a_stretch_that_misses_its_last_entry_is_refuted(monkeypatch, claims, along):
    between = Summary.between
    monkeypatch.setattr(Summary, "between", lambda s, at, last: between(s, at, b.sub(last, 1)))
    assert refuted(claims(stages(LABELS, along))).claim.endswith(("key", "sees"))


@pytest.mark.lengthy
def test_two_nodes_that_leave_a_gap_are_refuted(monkeypatch):
    between = Summary.between
    monkeypatch.setattr(Summary, "between", lambda *given: (*between(*given)[:2], b.TRUE))
    proof = refuted(of_search(stages("ids[k] > 5")))
    assert shown(proof, "k_last") // 1024 - shown(proof, "k_first") // 1024 > 1


@pytest.mark.lengthy
@pytest.mark.parametrize("fault", ["short", exhaustive("nan")])
def test_a_leaf_that_leaves_out_an_entry_is_refuted(monkeypatch, fault):
    def wrong(scan):
        first, count, body = scan.args
        args = (first, b.sub(count, 1), body) if fault == "short" else (first.args[1], count, body)
        return make(Prim.SCAN, scan.type, args, data=scan.data, axes=scan.axes)

    leaf = Summary.leaf.func
    monkeypatch.setattr(Summary, "leaf", property(lambda s: changed(leaf(s), "most", wrong)))
    proof = refuted(of_leaves(stages(LABELS if fault == "short" else "merit[k] < merit[q]")))
    assert shown(proof, "index0") % 32 == (31 if fault == "short" else 0)


@BOTH_WAYS
@pytest.mark.parametrize("mask", ["abs(q % 14 - k % 14) <= {}", "window(999) and (q - k) % 4 < {}"])
@pytest.mark.parametrize(("other", "claim"), [(1, "every key it sees"), (3, "no other key")])
def test_the_bits_of_another_mask_are_refuted(along, mask, other, claim):
    right, wrong = (stages(mask.format(n), along) for n in (2, other))
    stride = max(wrong.row_bits)
    proof = refuted(of_bits(replace(right, row_bits={stride: wrong.row_bits[stride]})))
    assert proof.claim.endswith(claim)


def test_bits_that_are_always_called_decided_are_refuted():
    right = stages("(k ^ q) < 9 or k // 64 % 2 == 0")
    eager = changed(right.row_bits[1], "decided", lambda _: b.TRUE)
    assert refuted(of_bits(replace(right, row_bits={1: eager}))).claim.endswith("no other key")


def test_runs_that_repeat_a_column_are_refuted(monkeypatch):
    right, first_key = stages(DILATED), Runs.first_key.fget
    monkeypatch.setattr(
        Runs, "first_key", property(lambda runs: first_key(replace(runs, stride=2)))
    )
    assert "each of its keys once" in refuted(of_key_order(right)).claim


@pytest.mark.parametrize(
    ("change", "claim"),
    [
        (lambda token: b.add(token, 1), "a token of its own band"),
        (lambda token: b.select(b.eq(token, 50), 49, token), "no two places"),
    ],
)
def test_an_order_of_tokens_that_is_no_permutation_is_refuted(monkeypatch, change, claim):
    right, token = stages(IMAGE), Runs.token.fget
    monkeypatch.setattr(Runs, "token", property(lambda runs: changed(token(runs), "token", change)))
    assert claim in refuted(of_token_order(right)).claim


def holds_for(tile, term, values, expected):
    solver = z3.Solver()
    solver.add(*tile.facts())
    given = (z3.Int(name) == int(value) for name, value in values.items())
    solver.add(*given)
    return solver.check(term == expected) == z3.sat and solver.check(term != expected) == z3.unsat


@pytest.mark.parametrize(
    ("prim", "n"),
    [
        *[(prim, 7) for prim in (Prim.QUOT, Prim.REM, Prim.SHR, Prim.MUL, Prim.ADD)],
        *[(Prim.BITAND, 7), (Prim.BITAND, -8), (Prim.BITOR, 7)],
    ],
)
def test_the_quick_forms_of_ints_agree_with_the_evaluator(prim, n):
    tile, x = Tile(stages("causal").variant), b.param("x")
    tile.unknown("x", -(2**31), 2**31 - 1)
    inner = make(prim, Type.I32, (x, b.const(n)))
    outer = (make(each, Type.I32, (inner, b.const(3))) for each in (Prim.SHR, Prim.QUOT, prim))
    fn = function("f", "", inner=inner, **{f"outer{n}": each for n, each in enumerate(outer)})
    found = tile.call(fn)
    for value in np.int32([-(2**31), -1000, -7, -1, 0, 6, 1000, 2**31 - 1]):
        expected = z3.And(*(found[name] == int(y) for name, y in run(fn, {"x": value}).items()))
        assert holds_for(tile, expected, {"x": value}, True)


@pytest.mark.parametrize("prim", [prim for prim in ranks.OPERATORS if prim is not Prim.SELECT])
def test_ranks_behave_as_their_floats_do(prim):
    names = "xy"[: 1 if prim in (Prim.NEG, Prim.ABS) else 2]
    gives = Type.F32 if prim in (Prim.NEG, Prim.ABS, Prim.MIN, Prim.MAX) else Type.BOOL
    fn = function("f", "", y=make(prim, gives, tuple(b.param(n, type=Type.F32) for n in names)))
    floats = np.float32([-math.inf, -2.5, -0.0, 0.0, 1e-45, 2.5, math.inf, math.nan])
    for values in itertools.product(floats, repeat=len(names)):
        expected = run(fn, dict(zip(names, values, strict=True)))["y"]
        found = ranks.OPERATORS[prim](*(z3.IntVal(ranks.of(x)) for x in values))
        expected = ranks.of(expected) if gives is Type.F32 else bool(expected)
        assert z3.is_true(z3.simplify(found == expected))
