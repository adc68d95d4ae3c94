"""Every stage of a score gives the logits that the plain score does."""

import random
from collections import Counter

import numpy as np
import pytest

from attnc import SpecError, dsl
from attnc.codegen.ir.evaluate import bind_inputs, run
from attnc.codegen.ir.values import Prim
from attnc.codegen.program import lower
from attnc.dsl.ir import Type
from support.fuzzer.specs import draw_score
from support.scores import SCORES

ROWS, KEYS, SCALE = 16, 64, np.float32(0.125)
HEAD = "attention a {{ heads = 4; kv_heads = {}; head_dim = 64\n{} }}"


def program_of(statements, kv_heads=2):
    return lower(dsl.parse(HEAD.format(kv_heads, statements)).variant())


def draw_tile(program, rng):
    """One head's rows down, and keys across."""
    # Past 2**24, `float(q) - float(k)` is rightly nearer the reference in stages than it is plain.
    rounds = any(v.prim is Prim.TO_FLOAT and v.args[0].data == "q" for v in program.score.values)
    far = int(rng.choice([0, 0, 0, 2**20, 2**20 if rounds else 2**30]))
    q_len, kv_len = int(rng.integers(ROWS, 500)), far + int(rng.integers(KEYS, 600))
    token = rng.integers(q_len - ROWS + 1) + np.arange(ROWS)[:, None]
    k = rng.choice([0, far]) + rng.integers(kv_len - far - KEYS + 1) + np.arange(KEYS)[None]
    h, anchor = rng.integers(4), rng.choice(k[0])
    ints = {"q": kv_len - q_len + token, "t": token + 3, "k": k, "r": rng.integers(2), "h": h}
    ints |= {"g": h // program.variant.group, "q_len": q_len, "kv_len": kv_len}
    ints |= {"k_anchor": anchor, "k_first": k.min(), "k_last": k.max()}
    dots = np.float32(8 * rng.normal(size=(ROWS, KEYS)))
    floats = {"dot": dots, "s": dots * SCALE, "scale": SCALE, "onward": np.float32(k - anchor)}
    return {name: np.int32(value) for name, value in ints.items()} | floats


@pytest.mark.parametrize(
    ("score", "logit"),
    [
        ("s + q - k", 3.1),
        ("s - q + k", -2.9),
        ("s + k + 1 - q", -1.9),
        ("s + s + q - s - k", 3.1),
    ],
)
def test_far_positions_that_cancel_leave_the_dot_product(score, logit):
    given = {"s": np.float32(0.1), "q": np.int32(2**25 + 3), "k": np.int32(2**25)}
    (got,) = run(program_of(f"score = {score}").score, given).values()
    assert got == pytest.approx(logit, rel=1e-6)


def draw_inputs(program, rng):
    inputs = {}
    for each in program.variant.inputs:
        shape = [
            dim if isinstance(dim, int) else 4 + 400 * (n >= len(each.dims) - 2)
            for n, dim in enumerate(each.dims)
        ]
        kinds = {Type.F32: np.float32, Type.I32: np.int32, Type.BOOL: np.bool_}
        drawn = rng.normal(size=shape) if each.type is Type.F32 else rng.integers(0, 3, shape)
        inputs[each.name] = kinds[each.type](drawn)
    return bind_inputs(inputs)


def ways(program, names):
    """The logits by each way that this tile may take."""
    staged, names = program.staged, dict(names)
    for term in *staged.steady, *([staged.gather.term] if staged.gather else []):
        names[term.name] = run(term.function, names)["term"]
    yield "direct", run(staged.direct, names)["logit"]
    yield "direct", run(staged.ramped, names)["logit"]
    anchor = run(staged.anchor, names)
    onward = {"onward": np.float32(names["k"] - anchor["k_anchor"])}
    yield "direct", run(staged.ramped, names | anchor | onward)["logit"]
    for term in staged.tables:
        # As a kernel has it: from the first row alone, at keys that lie as far from that row.
        first = {name: names[name][:1] for name in names if np.shape(names[name]) == (ROWS, 1)}
        back = np.arange(ROWS, dtype=np.int32)[:, None] * term.by_row
        names[term.name] = run(term.function, names | first | {"k": names["k"] - back})["term"]
    if staged.tables:
        yield "tables", run(staged.tabled, names)["logit"]
    if staged.gather:
        parts, table = run(staged.gather.parts, names), names[f"in_{staged.gather.input.name}"]
        at = [np.int64(parts[f"of_row{n}"]) + parts[f"of_key{n}"] for n in range(table.ndim)]
        if all(np.all((index >= 0) & (index < parts[f"size{n}"])) for n, index in enumerate(at)):
            yield "gather", run(staged.ramped, names | {"read0": table[tuple(at)]})["logit"]
    if (line := staged.line) and np.all((fit := run(line.fit, names))["holds"]):
        gained = {"s": names["s"] * np.float32(line.gain)}
        core = run(line.core, names | gained)["core"] if line.core else names["dot"]
        assert np.all(fit["factor"] > 0)
        yield "line", fit["factor"] * (core + fit["tilt"] * names["onward"]) + fit["offset"]


def check(program, seed, tiles):
    rng, taken = np.random.default_rng(seed), Counter()
    inputs = draw_inputs(program, rng)
    for names in (draw_tile(program, rng) | inputs for _ in range(tiles)):
        plain = np.broadcast_to(run(program.score, names)["logit"], (ROWS, KEYS))
        for way, logits in ways(program, names):
            logits = np.broadcast_to(logits, plain.shape)
            np.testing.assert_allclose(logits, plain, rtol=2e-6, atol=2e-4, err_msg=way)
            taken[way] += 1
    return taken


@pytest.mark.parametrize("kv_heads", [4, pytest.param(2, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("name", "fast"),
    {
        **dict.fromkeys(["alibi", "symmetric", "temperature", "capped_alibi"], "line"),
        **dict.fromkeys(["hiding", "flex_alibi"], "line"),
        **dict.fromkeys(["clamped", "buckets", "flex_clamped"], "line tables"),
        **dict.fromkeys(["forgetting", "by_key", "kerple"], "tables"),
        **dict.fromkeys(["digits", "by_pair", "flex_digits"], "gather"),
        "alibi_capped": "",
    }.items(),
)
def test_a_score_from_a_paper_takes_its_fast_ways(name, fast, kv_heads):
    program = program_of(SCORES[name], kv_heads)
    assert set(check(program, 0, tiles=40)) == {"direct", *fast.split()}
    left = {value.prim for value in program.staged.tabled.values}
    assert left.isdisjoint({Prim.LOAD, Prim.POW, Prim.LOG})


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 400), marks=pytest.mark.exhaustive)]
)
def test_random_scores_are_the_same_in_stages(seeds):
    taken = Counter()
    for seed in seeds:
        try:
            program = program_of(draw_score(random.Random(seed)), kv_heads=2 + seed % 2 * 2)
        except SpecError:  # a slip, such as `ids[-3]`
            continue
        if program.staged:
            taken += check(program, seed, tiles=8)
    assert set(taken) == {"direct", "tables", "gather", "line"}


@pytest.mark.parametrize(
    ("score", "cap"),
    [
        ("softcap(s, 32)", (32.0, 1 / 32)),
        ("tanh(0.25 * s) * 3", (3.0, 0.25)),
        ("softcap(s, 1)", (1.0, 1.0)),
        ("2 * s", None),
        ("softcap(s, -4)", None),
        ("softcap(s, 1e9)", None),
        ("softcap(s, x)", None),
        ("softcap(s * k, 4)", None),
        ("softcap(x, 4)", None),
    ],
)
def test_only_a_moderate_constant_cap_bounds_a_line(score, cap):
    line = program_of(f"input x: f32; score = {score}").staged.line
    is_bounded = line and line.is_bounded
    assert ((line.fit.results["factor"].data, line.gain) if is_bounded else None) == cap


@pytest.mark.parametrize("name", ["alibi", "clamped", "forgetting"])
def test_a_batch_invariant_score_has_one_way_whatever_rows_share_a_tile(name):
    program = program_of(f"batch_invariant = true; {SCORES[name]}")
    assert not (program.staged.line or program.staged.needs_one_head or program.work.heads_apart)
