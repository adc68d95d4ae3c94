"""What expressions mean, both when they are folded and when the reference evaluates them."""

import itertools
import math
import random

import pytest
import torch

from attnc.dsl import parse
from attnc.dsl.ir import INT_MAX, INT_MIN, Const
from attnc.dsl.reference import evaluate, visible

INF, NAN = math.inf, math.nan


def compiled(field, text, declarations=""):
    spec = (
        f"attention a {{ heads = 4; kv_heads = 2; head_dim = 8; {declarations}; {field} = {text} }}"
    )
    return parse(spec).variant(lenient=True)


def literal(value):
    if isinstance(value, float) and math.isnan(value):
        return "(0.0 / 0.0)"
    return f"({str(value).lower()})"


def at_run_time(field, text, **values):
    kinds = {bool: "bool", int: "i32", float: "f32"}
    declarations = "; ".join(f"input {name}: {kinds[type(x)]}" for name, x in values.items())
    return evaluate(getattr(compiled(field, text, declarations), field), {}, values).item()


def folded(field, text, **values):
    declarations = "; ".join(f"let {name} = {literal(x)}" for name, x in values.items())
    expr = getattr(compiled(field, text, declarations), field)
    assert isinstance(expr, Const)
    return expr.value


@pytest.mark.parametrize("run", [folded, at_run_time])
@pytest.mark.parametrize(
    ("text", "a", "b", "expected"),
    [
        ("a // b", -7, 2, -4),
        ("a % b", -7, 2, 1),
        ("a % b", 7, -2, -1),
        ("a // b", INT_MIN, -1, INT_MIN),
        ("a % b", INT_MIN, -1, 0),
        ("a + b", INT_MAX, 1, INT_MIN),
        ("a * b", 65536, 65537, 65536),
        ("abs(a) + -b", INT_MIN, 0, INT_MIN),
        ("a ** 21 + b ** 0", 3, 0, 3**21 - 2**33 + 1),
        ("a << b", 1, 33, 2),
        ("a << b", 1, -1, INT_MIN),
        ("a >> b", -8, 34, -2),
        ("a / b", 7, 2, 3.5),
        ("a / b", -1, 0, -INF),
        ("a // b", -7.5, 2, -4.0),
        ("a % b", -7.5, 2, 0.5),
        ("a ** b", 2.0, -2, 0.25),
        ("floor(a) + b", -0.5, 0, -1),
        ("floor(a) + b", 1e20, 0, INT_MAX),
        ("floor(a) + b", -INF, 0, INT_MIN),
        ("floor(a) + b", NAN, 0, 0),
        ("floor(a) - b", 16777217, 16777216, 1),
        ("min(a, b) + max(b, a)", NAN, 2.0, 4.0),
        ("max(a, b, 2.5)", 1, 2, 2.5),
        ("log(a) + b", 0, 0, -INF),
        ("exp2(a) + log2(b) + sqrt(b) + exp(a - a) + tanh(b - b)", 3, 16, 17.0),
        ("a if b else 0.5", 3, True, 3.0),
        ("1 if a ^ b else 2", True, True, 2),
        # Beneath a decision floats are f32, and elsewhere float64.
        ("1 if a + b == a else 0", 16777216.0, 1.0, 1),
        ("a + b - a", 16777216.0, 1.0, 1.0),
        ("1 if a == b else 0", 16777217, 16777216.0, 1),
        ("floor(a * 0.7) + b", 10, 0, 7),
        ("floor(a / b)", 33554431, 16777216, 2),
    ],
)
def test_hand_worked_values(run, text, a, b, expected):
    assert run("score", text, a=a, b=b) == expected


def test_a_divisor_of_zero_gives_zero_at_run_time():
    assert at_run_time("score", "a // b", a=7, b=0) == 0
    assert at_run_time("score", "a % b", a=7, b=0) == 0


def test_a_constant_keeps_both_precisions():
    third = compiled("score", "1 / 3").score
    assert (third.value, third.exact) == (1 / 3, torch.tensor(1 / 3).item())
    assert compiled("score", "-1e39").score.value == -INF


INTS = [INT_MIN, -33, -1, 0, 2, 31, INT_MAX]
FLOATS = [-INF, -2.5, 0.0, 0.375, 3.0, NAN]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("text", "values"),
    [(f"a {op} b", INTS) for op in ("+", "-", "*", "/", "//", "%", "&", "|", "^", "<<", ">>")]
    + [(f"a {op} b", FLOATS) for op in ("+", "-", "*", "/", "//", "%", "**")]
    + [(f"{name}(a, b)", FLOATS) for name in ("min", "max")]
    + [(f"1 if a {op} b else 0", FLOATS) for op in ("<", "<=", ">", ">=", "==", "!=")],
)
def test_folding_agrees_with_run_time_at_the_edges(text, values):
    for a, b in itertools.product(values, repeat=2):
        if text in ("a // b", "a % b") and values is INTS and b == 0:
            continue  # refused when it is a constant
        expected = pytest.approx(at_run_time("score", text, a=a, b=b), rel=1e-15, nan_ok=True)
        assert folded("score", text, a=a, b=b) == expected, (a, b)


def number(rng, depth):
    """Terms joined with few parentheses, so that precedence decides. Nothing overflows."""
    if depth == 0:
        return rng.choice(["a", "b", "c", "2", "-a", "- b ** 2", "2 ** 2 ** 1", "+c"])
    left, right = number(rng, depth - 1), number(rng, rng.randrange(depth))
    return rng.choice(
        [
            *(f"{left} {op} {right}" for op in ("+", "-", "&", "|", "^")),
            f"{left} * 2",
            f"{left} // 3",
            f"{left} % 5",
            f"({left} << 1 + 1) - {right}",
            f"({left} >> 3 - 2 & 7)",
            f"-({left})",
            f"({left} if {truth(rng, depth - 1)} else {right} if a < b else c)",
        ]
    )


def truth(rng, depth):
    if depth == 0:
        first, second = rng.choices(["<", "<=", ">", ">=", "==", "!="], k=2)
        return f"{number(rng, 0)} {first} b {rng.choice(['', f'{second} c'])}"
    left, right = truth(rng, depth - 1), truth(rng, depth - 1)
    comparison = f"{number(rng, depth)} < {number(rng, depth)}"
    return rng.choice([f"{left} and {right}", f"{left} or {right}", f"not {left}", comparison])


@pytest.mark.lengthy
@pytest.mark.parametrize(("field", "make"), [("score", number), ("mask", truth)])
def test_expressions_bind_as_pythons_do(field, make):
    rng = random.Random(0)
    for _ in range(200):
        text = make(rng, 3)
        values = {name: rng.randint(-6, 6) for name in "abc"}
        expected = eval(text, {}, values)
        assert folded(field, text, **values) == expected, text
        assert at_run_time(field, text, **values) == expected, text
        listing = compiled(field, text, "input a: i32; input b: i32; input c: i32").listing
        assert eval(listing.split(f"{field} = ")[1].split("\n")[0], {}, values) == expected, text


@pytest.mark.parametrize("text", ["(-2) ** 2", "(2 ** 3) ** 2", "2.0 ** -1 * 4", "8 - (4 - 2)"])
def test_a_listing_keeps_the_parentheses_that_matter(text):
    variant = compiled("score", text)
    assert variant.score.value == eval(text)
    assert f"score = {text}\n" in variant.listing


def test_a_read_outside_any_dimension_is_zero():
    score = compiled("score", "x[q, k]", "input x: f32[2, _]").score
    env = {"q": torch.arange(-1, 3)[:, None], "k": torch.arange(-1, 3)}
    table = torch.tensor([[1, 2], [3, NAN]], dtype=torch.bfloat16)
    assert evaluate(score, env, {"x": table}).nan_to_num(9).tolist() == [
        [0, 0, 0, 0],
        [0, 1, 2, 0],
        [0, 3, 9, 0],
        [0, 0, 0, 0],
    ]
    assert evaluate(score, env, {"x": table[:, :0]}).tolist() == [[0] * 4] * 4


def test_visible_broadcasts_and_derives_the_kv_head():
    place = {"r": 0, "t": 0, "q": 1, "q_len": 1, "kv_len": 2, "inputs": {}}
    heads, keys = torch.arange(4)[:, None], torch.arange(2)
    mask = visible(compiled("mask", "k == g"), h=heads, k=keys, **place)
    assert mask.int().tolist() == [[1, 0], [1, 0], [0, 1], [0, 1]]
    assert visible(compiled("mask", "true"), h=heads, k=keys, **place).shape == (4, 2)


@pytest.mark.parametrize("name", ["sigmoid", "sin", "cos", "erf"])
def test_a_specs_own_name_hides_a_smooth_function(name):
    def score(statements, before="", **inputs):
        text = f"{before}\nattention a {{ heads = 1; head_dim = 8; {statements} }}"
        return float(evaluate(parse(text).variant().score, {"s": 0.5}, inputs))

    built_in = float(getattr(torch, name)(torch.tensor(0.5, dtype=torch.float64)))
    assert score(f"score = {name}(s)") == built_in
    assert score(f"score = {name}(0.5)") == pytest.approx(built_in, rel=1e-15)
    assert score(f"score = {name}(s)", f"def {name}(x) = 4 * x") == 2
    assert score(f"let {name} = 6; score = {name} * s") == 3
    assert score(f"input {name}: f32[1]; score = {name}[0] * s", **{name: torch.tensor([8.0])}) == 4
    assert score(f"let {name} = 2; score = {name} * f(s)", f"def f(x) = {name}(x)") == 2 * built_in
