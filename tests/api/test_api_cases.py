"""What verify makes of a spec: lengths, inputs and poison."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from attnc import InputError
from attnc.call.loading import open_spec
from attnc.dsl import parse
from attnc.specs import bundled
from attnc.targets.base import TileShape
from attnc.verify import analysis, run, suite, verify
from attnc.verify.analysis import Role
from attnc.verify.attention import Outcome
from attnc.verify.batch import Batch
from attnc.verify.case import parse_case
from attnc.verify.inputs import make_inputs
from attnc.verify.large import large_cases
from attnc.verify.layouts import place, wrote_outside
from attnc.verify.shrink import shrink

CPU = torch.device("cpu")
TILES = TileShape(16, 64), TileShape(128, 128)


def program(statements):
    return parse(f"attention a {{ heads = 2; head_dim = 8; page = 4; {statements} }}")


def variant(statements):
    return program(statements).variant()


@pytest.mark.parametrize("budget", [suite.CPU, suite.DEVICE], ids=["cpu", "device"])
@pytest.mark.parametrize("name", bundled())
def test_cases_reach_every_constant_and_use_every_option(name, budget):
    spec = open_spec(name)[0].variant(name)
    cases = suite.make_cases(spec, TILES, budget, 0, budget.small)
    assert [parse_case(str(case)) for case in cases] == cases
    probed = [request for case in cases if case.data == "edges" for request in case.requests]
    for c in analysis.constants(spec):
        assert any(kv_len - q_len < c - 1 and c + 1 < kv_len for q_len, kv_len in probed)
    options = set().union(*(case.options() for case in cases))
    assert options >= {"splits", "key_range", "unpaged", "plan", "max_q_len", "scales", "padding"}
    assert {case.layout for case in cases} == {"dense", "strided", "unaligned"}
    requests = {request for case in cases for request in case.requests}
    assert (0, 0) in requests and all(len(case.requests) > 1 for case in cases)
    if budget is suite.DEVICE:
        assert not any(case.kv_heads for case in cases)
        assert {(1, n + step) for n in (spec.page, 64, 128) for step in (-1, 0, 1)} <= requests
        assert any(q_len == kv_len > 128 for q_len, kv_len in requests)
        assert {(4, 2), (1, 0)} <= requests


@pytest.mark.parametrize("budget", [suite.CPU, suite.DEVICE], ids=["cpu", "device"])
@pytest.mark.parametrize("name", bundled())
def test_some_case_is_large_along_each_axis(name, budget):
    spec = open_spec(name)[0].variant(name)
    cases = large_cases(spec, TILES, budget, budget.small and spec.kv_heads > 1)
    assert [parse_case(str(case)) for case in cases] == cases
    assert any(not case.kv_heads and case.tokens for case in cases)
    assert any(case.splits > 16 for case in cases)
    assert any(case.longest > 4096 and case.gap for case in cases)
    assert any(len(case.requests) > 512 and case.requests[-1].q_len for case in cases)
    assert any(case.padding > 64 and case.tokens - case.padding > 4 for case in cases)


def test_a_gap_moves_the_pages_past_32_bits_and_keeps_their_values():
    batch = Batch(variant("mask = causal"), parse_case("1:9/gap=4096"), 0, CPU)
    (_, k, *_, table), (_, own, *_, own_table) = batch.hostile().positional, batch.clean.positional
    assert int(table[0, :3].min()) * k.stride(0) * k.itemsize >= 2**32
    assert torch.equal(k[table[0, :2]], own[own_table[0, :2]])


def test_a_gap_is_not_filled_in_deterministic_mode(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True, warn_only=True)
    batch = Batch(variant("mask = causal"), parse_case("1:9/gap=256"), 0, CPU)
    # Memory this large comes from the system, as zeros.
    assert not batch.hostile().positional[1][0].any()


@pytest.mark.parametrize(
    ("mask", "case", "expected"),
    [
        ("causal", "1:90", (80, 90)),
        ("causal", "50:90", (31, 41)),
        ("window(20)", "50:90", (70, 80)),
    ],
)
def test_a_span_lies_where_the_last_row_sees_keys(mask, case, expected):
    assert Batch(variant(f"mask = {mask}"), parse_case(f"{case}/span=10"), 0, CPU).ranges == [
        expected
    ]


@pytest.mark.lengthy
def test_a_large_case_that_the_target_refuses_is_reported(monkeypatch):
    monkeypatch.setattr(suite, "CPU", replace(suite.CPU, gap=1 << 42))
    report = verify(program("mask = causal"), target="reference", device="cpu")
    assert report.passed and any("was left out: there is no room" in note for note in report.notes)


def test_an_input_that_is_read_by_position_is_as_long_as_the_request():
    spec = variant(
        "input x: bool[_, _]; input y: f32[_]; mask = x[q, k // 2]; score = s + y[q - k]"
    )
    made = [make_inputs(spec, parse_case("3:80"), np.random.default_rng(n)) for n in range(20)]
    assert all(each["x"].shape[0] >= 80 and each["x"].shape[1] >= 40 for each in made)
    assert any(len(each["y"]) < 80 for each in made)
    assert all(case.longest**2 <= 2**23 for case in large_cases(spec, TILES, suite.CPU, False))


@pytest.mark.lengthy
def test_requests_past_a_table_of_a_fixed_size_are_no_error_and_large_cases_stay_within_it():
    statements = "input x: f32[600]; score = s + x[k]"
    assert verify(program(statements), target="reference", device="cpu").passed
    assert (
        max(case.longest for case in large_cases(variant(statements), TILES, suite.CPU, False))
        <= 600
    )


def test_constants_come_from_masks_shifts_decisions_and_tables():
    spec = variant(
        "input bias: f32[33]; mask = window(1000) or first(4) or k >> 6 == 0;"
        "score = softcap(s, 50.0) + bias[q - k] + (1.5 if k < 70 else 0.0)"
    )
    assert {1000, 4, 64, 70, 33} <= set(analysis.constants(spec))
    assert 50 not in analysis.constants(spec)


@pytest.mark.lengthy
def test_a_constant_out_of_reach_is_reported():
    report = verify(program("mask = window(1000000)"), target="reference", device="cpu")
    assert report.passed and "no case reaches 1000000 keys" in report.notes


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("statements", "kept"),
    [
        ("heads = 8; head_dim = 8; input x: f32[heads]; sink = x[h]", 2),
        ("heads = 8; head_dim = 8; mask = causal and (h < 6 or window(3))", 8),
        ("heads = 8; head_dim = 128 // heads", 8),
    ],
)
def test_heads_are_dropped_only_where_they_are_alike(statements, kept, monkeypatch):
    heads = []
    monkeypatch.setattr(
        run, "check_batch", lambda op, *_: heads.append(op.variant.kv_heads) or Outcome()
    )
    report = verify(parse(f"attention a {{ {statements} }}"), target="reference", device="cpu")
    assert report.passed and heads[0] == kept and 8 in heads


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("statements", "role", "unit"),
    [
        ("input x: i32[requests]; mask = causal or k < x[r]", Role.POSITION, 1),
        ("input x: i32[tokens]; mask = k // 64 == x[t]", Role.POSITION, 64),
        ("input x: i32; mask = window(x)", Role.DISTANCE, 1),
        ("input x: i32[heads]; mask = chunk(x[h])", Role.DISTANCE, 1),
        ("input x: i32[requests, _]; mask = x[r, q] == x[r, k]", Role.LABEL, 1),
        ("input x: i32[tokens, _]; keys = x", Role.PICKS, 1),
        ("input x: bool[_]; mask = x[k]", Role.FLAG, 1),
        ("input x: f32; scale = x", Role.SCALE, 1),
        ("input x: f32[heads]; sink = x[h]", Role.SINK, 1),
        ("input x: f32[heads]; score = s - x[h] * abs(q - k)", Role.SLOPE, 1),
        ("input x: f32[_]; mask = x[k] > 0.5", Role.THRESHOLD, 1),
        ("input x: f32; score = softcap(s, x)", Role.WEIGHT, 1),
    ],
)
def test_an_input_gets_values_that_fit_its_use(statements, role, unit):
    spec = variant(statements)
    assert analysis.use_of(spec, spec.inputs[0]) == analysis.Use(role, unit)
    report = verify(program(statements), target="reference", device="cpu")
    assert report.passed and report.worst > 0


def test_buckets_reach_the_whole_table_that_they_index():
    spec = variant("input bucket: i32[_]; input bias: f32[32]; score = s + bias[bucket[q - k]]")
    buckets = make_inputs(spec, parse_case("1:3000"), np.random.default_rng(0))["bucket"]
    assert (buckets.min(), buckets.max()) == (0, 31)


def test_picks_have_holes_repeats_and_real_keys():
    spec = variant("input picks: i32[tokens, 64]; keys = picks")
    picks = make_inputs(spec, parse_case("20:100"), np.random.default_rng(0))["picks"]
    real = (picks >= 0) & (picks < 100)
    assert 0.4 < real.mean() < 0.95 and (picks == -1).any() and (picks >= 100).any()
    assert any(len(set(row[ok])) < ok.sum() for row, ok in zip(picks, real, strict=True))


def test_a_table_is_as_large_as_its_indices_reach():
    spec = variant("input blocks: bool[heads, _, _]; mask = blocks[h, q // 64, k // 8]")
    blocks = make_inputs(spec, parse_case("3:6400"), np.random.default_rng(0))["blocks"]
    assert 85 < blocks.shape[1] <= 101 and 700 < blocks.shape[2] <= 801
    assert 0.2 < blocks.mean() < 0.9


def values_by_key(statements, case):
    """The V that the kernel gets for each key of the first request, and that request's table."""
    batch = Batch(variant(statements), parse_case(case), 0, CPU)
    _, _, v_cache, _, _, table = batch.hostile().positional
    return v_cache.flatten(0, 1)[batch.slots[0]], table[0], v_cache


@pytest.mark.parametrize(
    ("statements", "finite"),
    [
        ("mask = window(6)", range(23, 30)),
        ("mask = chunk(8)", range(24, 30)),
        ("mask = window(2) or first(3)", [0, 1, 2, 27, 28, 29]),
        ("mask = not (q - k >= 6)", range(23, 30)),
        ("mask = abs(q - k - 10) <= 1", range(17, 21)),
        ("mask = window(6) and k % 2 == 0", range(23, 30)),
        ("mask = window(6) and not (k % 2 == 0)", range(23, 30)),
        ("mask = window(6) or k & 15 == 0", range(30)),
        ("input x: bool[_]; mask = causal and x[k]", range(30)),
    ],
)
def test_only_keys_hidden_by_closed_forms_are_poisoned(statements, finite):
    values, table, v_cache = values_by_key(statements, "2:30")
    assert values.isfinite().all((1, 2)).nonzero()[:, 0].tolist() == list(finite)
    assert int(v_cache.isfinite().all((2, 3)).sum()) == len(finite)
    assert (table >= 0).nonzero()[:, 0].tolist() == sorted({key // 4 for key in finite})


def test_edge_data_marks_only_the_keys_beside_an_edge():
    values, _, _ = values_by_key("mask = window(4096) or k % 10000 == 9999", "1:5000/data=edges")
    assert values.any(2).all(1).nonzero()[:, 0].tolist() == [0, 903, 904, 4999]


@pytest.mark.parametrize("layout", ["dense", "strided", "unaligned"])
def test_a_layout_keeps_the_values_and_guards_its_gaps(layout):
    x = torch.randn(3, 4, 2, 8).bfloat16()
    view = place(x, layout)
    assert torch.equal(view, x) and view.is_contiguous() == (layout == "dense")
    assert (view.data_ptr() % 16 == 0) == (layout != "unaligned")
    view.fill_(1)
    assert not wrote_outside(view)
    view.as_strided((1,), (1,), view.storage_offset() - 1).zero_()
    assert wrote_outside(view)


def test_a_failure_shrinks_to_what_causes_it():
    def run(case):
        long = [r for r, request in enumerate(case.requests) if request.kv_len > 100]
        return Outcome(math.inf, "wrong", long[0]) if long and case.splits else Outcome()

    case = parse_case("3:9,40:900,1:5/splits=3/plan/layout=strided/padding=2")
    small, outcome = shrink(case, run(case), run)
    assert small.options() == {"splits": 3} and outcome.fault
    ((q_len, kv_len),) = small.requests
    assert q_len == 1 and 100 < kv_len < 115


@pytest.mark.parametrize(
    "text", ["", "4", "1:2,", "1:-2", "1:2/plan=1", "1:2/data=x", "1:2/no", "1:2x0"]
)
def test_a_wrong_case_is_refused(text):
    with pytest.raises(InputError, match="`case`: expected"):
        parse_case(text)


def test_a_case_of_gradients_on_a_quantised_cache_is_wrong_usage():
    with pytest.raises(InputError, match="add `/dense`"):
        verify("smollm2", target="triton", overrides={"v_dtype": "nvfp4"}, case="2:9/gradients")
