"""Hypothesis strategies for well-typed masks over the inputs of `HEADER`."""

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

HEADS, KV_HEADS = 4, 2
HEADER = f"""
  heads = {HEADS}; kv_heads = {KV_HEADS}; head_dim = 16
  input n: i32; input x: f32; input flag: bool[_]
  input prefix: i32[_]; input start: i32[_]; input by_head: i32[heads]
  input ids: i32[_]; input merit: f32[_]; input blocks: bool[_, _]
"""

EXTREMES = [-(2**31), 1 - 2**31, -(2**30), 2**24 + 1, 2**30, 2**31 - 2, 2**31 - 1]


def filled(template, *parts):
    return st.builds(template.format, *parts)


def one_of(templates, *parts):
    return st.one_of([filled(template, *parts) for template in templates])


def masks(extreme=False, closed_form=False):
    """With `extreme`, constants near the ends of i32; with `closed_form`, only solvable terms."""
    numbers = st.integers(-40, 200) | st.sampled_from([0, 1, 16, 64, *(EXTREMES * extreme)])
    number = filled("({})", numbers)
    divisor = filled("({})", st.sampled_from([2, 3, 8, 16, 20, 32, 64, 100]))
    compare = st.sampled_from(["<", "<=", ">", ">=", "==", "!="])
    names = ["q", "q", "q", "h", "g", "t", "q_len", "kv_len", "n"]
    limit = st.recursive(
        number | st.sampled_from([*names, "prefix[r]", "start[t]", "by_head[h]"]),
        lambda inner: (
            one_of(["({} + {})", "({} - {})", "min({}, {})", "max({}, {})"], inner, inner)
            | one_of(["({} // {})", "({} % {})", "({} * {})"], inner, divisor)
            | one_of(["({} // n)", "({} % n)"], inner)
        ),
        max_leaves=3,
    )

    def steps(inner):
        solvable = (
            one_of(["({} + {})", "({} - {})", "({1} - {0})"], inner, limit)
            | one_of(["min({}, {})", "max({}, {})"], inner, limit)
            | one_of(["({} // {})", "({} * {})", "({} * -{})"], inner, divisor)
            | one_of(["abs({})", "(-{})", "({} >> 4)", "({} << 2)"], inner)
            | filled("({} if flag[t] else {})", inner, limit)
        )
        if closed_form:
            return solvable
        return (
            solvable
            | one_of(["({} % {})", "({} // -{})", "floor({} / {})"], inner, divisor)
            | one_of(["({} & {})", "({} ^ {})", "({} * {})", "({} << {})"], inner, limit)
            | one_of(["({} // n)", "({} % n)", "({} & 63)", "ids[{}]", "({} ** 2)"], inner)
            | one_of(["({} + {})", "({} if k < 40 else {})"], inner, inner)
        )

    moving = st.recursive(st.sampled_from(["k", "k", "(q - k)", "(k - q)"]), steps, max_leaves=3)
    size = st.integers(1, 150)
    terms = [
        filled("({} {} {})", moving, compare, limit),
        filled("({} {} {})", limit, compare, moving),
        one_of(["window({})", "chunk({})", "first({})"], size),
        st.sampled_from(["causal", "flag[r]", "flag[t]", "window(n)", "(start[t] <= k < q)"]),
        filled("({} {} {})", moving, compare, st.sampled_from(["q * 0.5", "7.5", "32.0"])),
    ]
    if not closed_form:
        terms += [
            filled("({} {} {})", moving, compare, moving | st.just("x")),
            filled("({} * 0.25 - 3 {} {})", moving, compare, limit | st.just("x")),
            filled("blocks[q // {}, {} // {}]", divisor, moving, divisor),
            filled("(merit[{} // {}] {} x)", moving, divisor, compare),
            filled("(h // {} + 0.5 {} 0.75)", divisor, compare),
            st.sampled_from(["chunk(n)", "flag[k]", "(ids[k] == ids[q])", "blocks[t, k]"]),
        ]
    return st.recursive(
        st.one_of(terms),
        lambda inner: (
            one_of(["({} and {})", "({} or {})"] * 2 + ["({} == {})", "({} ^ {})"], inner, inner)
            | filled("(not {})", inner)
            | filled("({} if {} else {})", inner, inner, inner)
        ),
        max_leaves=6,
    )


def drawn_mask(number):
    drawn = []

    @seed(number)
    @settings(
        max_examples=12,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(mask=masks(extreme=True))
    def collect(mask):
        drawn.append(mask)

    collect()
    return drawn[-1]  # the first are the simplest, whatever the seed


def input_values(rng, extreme=False):
    def ints(*shape):
        values = rng.integers(-20, 260, shape)
        if extreme:
            values = np.where(rng.random(shape) < 0.3, rng.choice(EXTREMES, shape), values)
        return values.astype(np.int32)

    return {
        "n": ints() if rng.random() < 0.7 else np.int32(rng.integers(-2, 3)),
        "x": np.float32(rng.choice([0.5, 17.0, -3.25, 100.5, np.nan, np.inf, 2.0**30])),
        "flag": np.repeat(rng.random(20) < 0.5, rng.integers(1, 40)),
        "prefix": ints(3),
        "start": np.repeat(ints(30), rng.integers(1, 4)),
        "by_head": ints(HEADS),
        "ids": np.repeat(ints(12), rng.integers(1, 50)),
        "merit": rng.choice([0.0, 1.0, 20.0, 200.0, np.nan], 40).astype(np.float32),
        "blocks": rng.random((40, 40)) < rng.choice([0.1, 0.5, 0.95]),
    }
