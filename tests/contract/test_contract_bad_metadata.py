"""Wrong lengths, tables and offsets give NaN, and never read or write outside a tensor."""

import pytest
import torch

import attnc
from support.calls import SINK, assert_rows, assert_same_bits, guarded

INT_MAX, INT_MIN = 2**31 - 1, -(2**31)
Q_LENS, KV_LENS = [1, 3, 2], [40, 30, 50]
CACHE_PAGES = 3 + 2 + 4 + 2
ROWS_OF = {0: [0], 1: [1, 2, 3], 2: [4, 5]}

# The argument, the index, the wrong value, and the one request that it spoils (None: all).
PAGED_FAULTS = {
    "page just past the cache": ("table", (1, 1), CACHE_PAGES, 1),
    "page far past the cache": ("table", (1, 0), INT_MAX, 1),
    "page of -1": ("table", (1, 1), -1, 1),
    "page far before the cache": ("table", (0, 2), INT_MIN, 0),
    "length past its row of the table": ("kv_lens", 1, 100, 1),
    "length past the whole table": ("kv_lens", 2, 700, 2),
    "negative length": ("kv_lens", 1, -5, 1),
    "most negative length": ("kv_lens", 1, INT_MIN, 1),
    "rows just past q": ("cu_q_lens", 3, 7, 2),
    "rows far past q": ("cu_q_lens", 3, 5000, 2),
    "rows before q": ("cu_q_lens", 0, -4, None),
    "rows that no request starts at": ("cu_q_lens", 0, 1, None),
    "offsets that go back": ("cu_q_lens", 2, 0, None),
    "largest offset": ("cu_q_lens", 1, INT_MAX, None),
    "most negative offset": ("cu_q_lens", 2, INT_MIN, None),
}
UNPAGED_FAULTS = {
    "start near the end": ("kv_starts", 1, 120, 1),
    "largest start": ("kv_starts", 1, INT_MAX, 1),
    "negative start": ("kv_starts", 1, -4, 1),
    "length past the end": ("kv_lens", 2, 60, 2),
}


def run_among(call, fill, **keywords):
    """Run with every tensor inside a larger buffer of `fill`, and check that none was written."""
    names = [name for name in ("q", "k", "v", "cu_q_lens", "kv_lens", "table") if has(call, name)]
    arguments = {name: guarded(getattr(call, name), fill) for name in names}
    extras = {name: guarded(value, fill) for name, value in call.keywords.items()}
    extras["out"] = guarded(call.new_out(), fill)
    inside = call.but(
        **{name: inner for name, (inner, _) in arguments.items()},
        keywords={name: inner for name, (inner, _) in extras.items()},
    )
    result = inside.run(**keywords)
    for _, assert_intact in (*arguments.values(), *extras.values()):
        assert_intact()
    for name in names:
        assert_same_bits(getattr(inside, name), getattr(call, name))
    return result


def has(call, name):
    return getattr(call, name) is not None


def finite(call):
    """A stray NaN would hide a later read from outside."""
    return call.but(k=call.k.nan_to_num(0.5), v=call.v.nan_to_num(0.5))


def assert_contained(call, fault, **keywords):
    name, index, value, spoiled = fault
    healthy = call.check(**keywords)
    (call.keywords[name] if name in call.keywords else getattr(call, name))[index] = value
    out, lse = run_among(call, 1, **keywords)
    rows = ROWS_OF.get(spoiled, slice(None))
    assert out[rows].isnan().all() and lse[:, rows].isnan().all()
    if spoiled is not None:
        # Anything read from outside a tensor would differ between the two runs.
        assert_same_bits(run_among(call, 2, **keywords), (out, lse))
        rows = [row for r, rows in ROWS_OF.items() if r != spoiled for row in rows]
        assert_same_bits((out[rows], lse[:, rows]), (healthy[0][rows], healthy[1][:, rows]))

    untouched = call.new_out()
    with pytest.raises(attnc.InputError, match=name.replace("table", "block_table")):
        call.run(check=True, out=untouched, **keywords)
    assert untouched.isnan().all()


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("fault", PAGED_FAULTS)
@pytest.mark.emulated
def test_wrong_paged_metadata(kit, fault, splits):
    call = finite(kit.call(kit.op(), Q_LENS, KV_LENS))
    assert len(call.k) == CACHE_PAGES
    assert_contained(call, PAGED_FAULTS[fault], splits=splits)


@pytest.mark.parametrize("fault", UNPAGED_FAULTS)
@pytest.mark.emulated
def test_wrong_unpaged_metadata(kit, fault):
    call = finite(kit.call(kit.op(), Q_LENS, KV_LENS, paged=False))
    assert_contained(call, UNPAGED_FAULTS[fault], splits=1)


@pytest.mark.parametrize("fault", ["page just past the cache", "length past the whole table"])
@pytest.mark.emulated
def test_wrong_metadata_under_listed_keys(kit, fault):
    op = kit.op("input picks: i32[tokens, 4]", keys="picks")
    call = finite(kit.call(op, Q_LENS, KV_LENS, picks=kit.ints([[0, 20, 85, 690]] * 6)))
    assert_contained(call, PAGED_FAULTS[fault], splits=1)


@pytest.mark.kernels_only
@pytest.mark.emulated
def test_the_largest_length(kit):
    call = finite(kit.call(kit.op(mask="window(20)"), Q_LENS, KV_LENS))
    assert_contained(call, ("kv_lens", 1, INT_MAX, 1), splits=1)


@pytest.mark.emulated
def test_a_bound_on_the_query_length_that_is_too_small(kit):
    call = finite(kit.call(kit.op(), [1, 150, 2], [40, 150, 50]))
    call.check(run_among(call, 1, max_q_len=1))
    with pytest.raises(attnc.InputError, match="max_q_len"):
        call.run(max_q_len=1, check=True)


@pytest.mark.parametrize("fault", ["length past the whole table", "rows far past q"])
@pytest.mark.emulated
def test_a_plan_made_from_other_lengths(kit, fault):
    call = finite(kit.call(kit.op(), Q_LENS, KV_LENS))
    name, index, value, _ = PAGED_FAULTS[fault]
    other = call.but(**{name: getattr(call, name).clone()})
    getattr(other, name)[index] = value
    assert torch.equal(run_among(other, 1, plan=call.plan())[0].isnan(), other.run()[0].isnan())
    call.check(run_among(call, 1, plan=other.plan()))


@pytest.mark.slow("sycl")
@pytest.mark.lengthy
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("score", ["s", "min(s, 3.0)", "0.0"])
@pytest.mark.emulated(only={"score": ["min(s, 3.0)"]})
@pytest.mark.slow("pallas", but={"score": ["min(s, 3.0)"]})
def test_a_bad_page_spoils_a_long_prompt_whatever_the_score(kit, score, splits):
    call = finite(kit.call(kit.op(SINK, score=score), [150, 2], [250, 30], sinks=kit.floats([1])))
    healthy = call.check(splits=splits)
    call.table[0, 3] = -1
    out, lse = call.run(splits=splits)
    assert out[:150].isnan().all() and lse[:, :150].isnan().all()
    assert_same_bits(out[150:], healthy[0][150:])


HIDING = {
    "window": ("", "window(40)"),
    "two intervals": ("", "window(40) or first(4)"),
    "stride": ("", "causal and k // 16 % 2 == 0"),
    "table": ("input doc: i32[_]", "causal and doc[q] == doc[k]"),
}


@pytest.mark.parametrize("q_len", [1, 20])
@pytest.mark.parametrize("mask", HIDING)
@pytest.mark.emulated("sm_90a", only={"mask": ["table"]})
@pytest.mark.slow("pallas", "sycl", but={"mask": ["table"]})
def test_a_bad_page_counts_only_where_a_row_sees_it(kit, mask, q_len):
    declared, formula = HIDING[mask]
    inputs = {"doc": kit.ints([0] * 40 + [1] * 100)} if declared else {}
    call = kit.call(kit.op(declared, mask=formula), [q_len], [140], **inputs)
    call.table[0, 1] = -1
    call.check(check=True)
    call.table[0, 6] = 99
    assert call.run()[0][-1].isnan().all()


@pytest.mark.emulated("sm_80")
def test_a_bad_page_counts_only_where_a_list_names_it(kit):
    op = kit.op("input picks: i32[tokens, 4]", keys="picks", mask="causal and k != 35")
    call = kit.ramp(op, [1, 1], [50, 50], picks=kit.ints([[0, 2, 35, 70], [0, 2, 36, 70]]))
    call.table[:, 2] = -1
    out, _ = call.run()
    assert (out[0] == 1).all() and out[1].isnan().all()


READS = {
    "mask": "input x: i32[requests, _]; mask = causal and x[r, q] == x[r, k]",
    "by blocks": "input x: i32[requests, _]; mask = causal and x[r, k // 2] == 0",
    "score": "input x: i32[requests, _]; mask = window(9); score = s + x[r, k]",
    "query": "input x: i32[requests, _]; score = s * (x[r, q] + 1)",
    "one head": "input x: i32[requests, _]; score = s + (x[r, k] if h > 0 else 0)",
    "either": "input x: i32[requests, _]; mask = causal and (k % 7 == 5 or x[r, k] == 0)",
    "by the score": "input x: i32[requests, _]; score = s + x[r, k] if s > 0 else s",
}


@pytest.mark.slow("pallas", but={"read": ["score"]})
@pytest.mark.slow("sycl", but={"read": ["mask"]})
@pytest.mark.parametrize("read", READS)
@pytest.mark.emulated("sm_80", only={"read": ["mask"]})
def test_an_input_that_ends_before_its_request_spoils_it(kit, read):
    x = kit.ints([[0] * (10 if read == "by blocks" else 20)] * 2)
    call = kit.call(kit.op(READS[read], heads=2), [2, 2], [20, 21], x=x)
    out, lse = call.run()
    assert out[2:].isnan().all() and lse[:, 2:].isnan().all()
    assert_same_bits(out[:2], call.check(x=x.repeat(1, 2))[0][:2])
    with pytest.raises(attnc.InputError, match=r"`x`.*kv_lens\[1\] = 21"):
        call.run(check=True)


@pytest.mark.parametrize(
    ("mask", "at"), [("0 < q - k < 4", "k"), ("q - 8 < k <= q - 4", "k"), ("k + 3 == q", "q")]
)
@pytest.mark.slow("pallas", "sycl")
def test_a_short_input_is_found_where_a_row_does_not_see_itself(kit, mask, at):
    op = kit.op("input x: f32[_]", mask=mask, score=f"s + x[{at}]")
    call = kit.ramp(op, [1], [30], x=kit.floats([0] * 10))
    assert call.run()[0].isnan().all()
    with pytest.raises(attnc.InputError, match=r"`x`.*kv_lens\[0\] = 30"):
        call.run(check=True)


@pytest.mark.parametrize(
    "statement",
    [
        "mask = causal and (k >= 4 or x[k] == 0)",
        "mask = causal and (x[k] == 0 if k < 4 else true)",
        "mask = causal and x[q - k] == 0",
        "score = s + (x[k] if k < 4 else 0)",
        "score = s + (0 if k >= 4 or not s > 0 else x[k])",
    ],
)
@pytest.mark.slow("pallas", "sycl")
def test_a_guarded_read_may_have_a_short_input(kit, statement):
    call = kit.ramp(kit.op("input x: i32[_]", statement), [1], [9], x=kit.ints([0] * 4))
    assert_rows(call.run(check=True), [4])


@pytest.mark.slow("pallas", "sycl")
def test_an_input_need_not_reach_past_the_key_range(kit):
    op = kit.op("input x: f32[_]", score="s + x[k]")
    call = kit.ramp(op, [1], [9], x=kit.floats([0] * 4), key_range=kit.ints([[1, 4]]))
    assert_rows(call.run(check=True), [2])


@pytest.mark.parametrize("fault", PAGED_FAULTS)
@pytest.mark.emulated("sm_80")
def test_an_indexer_picks_nothing_from_wrong_metadata(kit, fault):
    op = kit.op(kind="indexer", top=60, score="max(s, 0)")
    call = kit.call(op, Q_LENS, KV_LENS)
    call = call.but(k=call.k.nan_to_num(0.5))
    healthy = call.check_index()
    name, index, value, spoiled = PAGED_FAULTS[fault]
    getattr(call, name)[index] = value
    picks = call.index()
    for r, rows in ROWS_OF.items():
        for got, before in zip(picks[rows].tolist(), healthy[rows].tolist(), strict=True):
            if spoiled in (r, None):
                before = [k for k in before if name == "table" and k // 16 != index[1]]
            assert got == before + [-1] * (60 - len(before))


@pytest.mark.emulated
def test_right_metadata_passes_the_check(kit):
    call = kit.call(kit.op(), [1, 0, 4], [40, 30, 2], padding=2)
    assert_same_bits(call.run(check=True), call.check())


@pytest.mark.kernels_only
def test_planning_an_empty_request_reads_nothing_before_an_input(kit, monkeypatch):
    """Only Triton's interpreter shows each address that a kernel reads."""
    if (kit.target, kit.device.type) != ("triton", "cpu"):
        pytest.skip("watches the interpreter's loads")
    from triton.runtime.interpreter import InterpreterBuilder

    limits, _ = guarded(kit.ints([5, 9]), 0)
    stock, addresses = InterpreterBuilder.create_masked_load, set()

    def watch(self, pointers, mask, *rest):
        addresses.update(pointers.data[mask.data.astype(bool)].tolist())
        return stock(self, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", watch)
    op = kit.op("input limits: i32[_]", mask="k < limits[q_len - 1]")
    kit.call(op, [2, 0], [20, 20], limits=limits).check()
    assert limits.data_ptr() + 4 in addresses
    assert limits.data_ptr() - 4 not in addresses
