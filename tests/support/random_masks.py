"""Well-typed masks over the inputs of `HEADER`, drawn from a `random.Random`."""

import numpy as np

HEADS, KV_HEADS = 4, 2
HEADER = f"""
  heads = {HEADS}; kv_heads = {KV_HEADS}; head_dim = 16
  input n: i32; input x: f32; input flag: bool[_]
  input prefix: i32[_]; input start: i32[_]; input by_head: i32[heads]
  input ids: i32[_]; input merit: f32[_]; input blocks: bool[_, _]
"""

EXTREMES = [-(2**31), 1 - 2**31, -(2**30), 2**24 + 1, 2**30, 2**31 - 2, 2**31 - 1]
FLOATS = [0.0, 1.0, 20.0, 200.0, np.nan, np.inf, -np.inf]

# A grammar is, for each symbol, its plain forms and the forms that hold the symbol again.
# `bound` is an int that does not read `k`, and `moving` is one that does.
SOLVABLE = {
    "mask": (
        ["{term}"],
        [
            *["({mask} and {mask})", "({mask} or {mask})"] * 3,
            *["({mask} == {mask})", "({mask} ^ {mask})", "(not {mask})"],
            "({mask} if {mask} else {mask})",
        ],
    ),
    "term": (
        [
            *["({moving} {compare} {bound})", "({bound} {compare} {moving})"] * 4,
            *["({moving} {compare} q * 0.5)", "({moving} {compare} {fraction})"],
            *["window({size})", "chunk({size})", "first({size})", "window(n)", "causal"],
            *["flag[r]", "flag[t]", "(start[t] <= k < q)", "(start[t] <= k < start[t] + {size})"],
        ],
        [],
    ),
    "bound": (
        [
            *["{number}"] * 5,
            *["q", "q", "q", "h", "g", "r", "t", "q_len", "kv_len"],
            *["n", "prefix[r]", "start[t]", "by_head[h]"],
        ],
        [
            *["({bound} + {bound})", "({bound} - {bound})"],
            *["min({bound}, {bound})", "max({bound}, {bound})"],
            *["({bound} // {divisor})", "({bound} % {divisor})", "({bound} * {divisor})"],
            *["({bound} // n)", "({bound} % n)"],
        ],
    ),
    "moving": (
        ["k", "k", "(q - k)", "(k - q)"],
        [
            *["({moving} + {bound})", "({moving} - {bound})", "({bound} - {moving})"],
            *["min({moving}, {bound})", "max({moving}, {bound})"],
            *["({moving} // {divisor})", "({moving} * {divisor})", "({moving} * -{divisor})"],
            *["abs({moving})", "(-{moving})", "({moving} >> 4)", "({moving} << 2)"],
            "({moving} if flag[t] else {bound})",
        ],
    ),
    "compare": (["<", "<=", ">", ">=", "==", "!="], []),
    "divisor": (["2", "3", "8", "16", "20", "32", "64", "100"], []),
    "fraction": (["7.5", "32.0"], []),
}
# The further forms of a mask that need not have a closed form.
OPEN = {
    "term": (
        [
            *["({moving} {compare} {moving})", "({moving} {compare} x)"],
            *["({moving} * 0.25 - 3 {compare} {bound})", "({moving} * 0.25 - 3 {compare} x)"],
            *["blocks[q // {divisor}, {moving} // {divisor}]"] * 2,
            *["(merit[{moving} // {divisor}] {compare} x)"] * 2,
            *["(h // {divisor} + 0.5 {compare} 0.75)", "(log2({moving}) {compare} h + 3)"],
            *["chunk(n)", "flag[k]", "(ids[k] == ids[q])", "blocks[t, k]", "blocks[h, k // 16]"],
        ],
        [],
    ),
    "bound": ([], ["ids[{bound}]", "floor(sqrt({bound}))", "floor(x * {bound})", "(1 << {bound})"]),
    "moving": (
        [],
        [
            *["({moving} % {divisor})", "({moving} // -{divisor})", "floor({moving} / {divisor})"],
            *["({moving} & {bound})", "({moving} ^ {bound})", "({moving} | {bound})"],
            *["({moving} * {bound})", "({moving} << {bound})", "({moving} >> {bound})"],
            *["({moving} // n)", "({moving} % n)", "({moving} & 63)", "({moving} ** 2)"],
            *["ids[{moving}]", "({moving} + {moving})", "({moving} if k < 40 else {moving})"],
        ],
    ),
}
# Masks whose keys are searched for: by digits, by tables, and past the intervals that a walk keeps.
SEARCHED = {
    "searched": (
        [
            *["{digits}", "{digits} and {digits}", "{digits} and {term}", "{digits} or {term}"],
            *["{tables}", "{tables} and {term}", "({tables} or {digits})", "(not {tables})"],
            " or ".join(f"{50 * n} <= q - k < {50 * n} + {{size}} // 4" for n in range(6)),
        ],
        [],
    ),
    "digits": (
        [
            *["(abs(q{digit} - k{digit}) <= {reach})", "(k{digit} {compare} {reach})"],
            *[f"(abs(q % {n} - k % {n}) <= {{reach}})" for n in (14, 48, 64)],
            *[f"(abs(q // {n} - k // {n}) <= {{reach}})" for n in (14, 48)],
            *["((q - k) % {period} {compare} {reach})", "((k - q) % {period} == 0)"],
            *["(abs(q - k) % {period} == 0)", "(q % 4 == k % 4)", "(k & 7 {compare} h)"],
        ],
        ["(not {digits})"],
    ),
    "digit": ([" % {period}", " // {period}", " // {period} % {period}", " % 96 // {period}"], []),
    "period": (["2", "3", "4", "8", "14", "16", "24", "32", "48", "100"], []),
    "reach": (["0", "1", "2", "5", "9"], []),
    "tables": (
        [
            *["(ids[q] {compare} ids[k])", "(ids[k] <= ids[q] < start[k])", "flag[q - k]"],
            *["(merit[q] {compare} merit[k])", "(abs(merit[q] - merit[k]) {compare} x)"],
            *["(merit[k] + x {compare} h)", "(k - start[ids[k] // 9] {compare} {bound})"],
            *["blocks[q, k]", "blocks[k, h]", "(ids[k // 3] == ids[t])", "(flag[k] == flag[q])"],
        ],
        [],
    ),
}
# Products, roots and quotients of what moves, and tables that are read at what another gives.
CURVED = {
    "curved": (
        [
            *["({real} {compare} {real})", "({real} {compare} {reach})", "({real} {compare} x)"],
            *["(floor({real}) {compare} {bound})", "({whole} {compare} {bound})"] * 2,
            *["blocks[q // n, k // n]", "blocks[q // 20, (k - 5) // 20]", "blocks[ids[q], ids[k]]"],
            *["(merit[ids[k] // 40] {compare} x)", "(start[(k + n) // n] {compare} {bound})"],
        ],
        ["(not {curved})", "({curved} and {term})"],
    ),
    "whole": (
        ["{moving}", "(q - k)", "(q % 14 - k % 14)", "(ids[q] - ids[k])"],
        [
            *["({whole} ** 2)", "({whole} * {whole})", "((q - k) * (q - k) + {whole})"],
            *["({whole} & -16)", "({whole} | 31)"],
        ],
    ),
    "real": (
        ["({whole} * 1.0)", "(merit[q] - merit[k])", "merit[k]", "x", "(q - 60.0)"],
        [
            *[f"({{real}} {op} {{real}})" for op in ("*", "/", "//", "+")],
            *[f"{name}({{real}})" for name in ("sqrt", "log", "log2", "exp", "exp2", "abs")],
            *["({real} ** 2)", "min({real}, {real})", "max({real}, {real})"],
            *["({real} if {term} else {real})", "({real} if {term} else -inf)"],
        ],
    ),
}


class Grammar:
    """With `extreme`, constants near the ends of i32; with `closed_form`, only solvable terms."""

    def __init__(self, rng, *more, extreme=False, closed_form=False):
        self.rng, self.extreme = rng, extreme
        self.forms = {}
        for grammar in (SOLVABLE, {} if closed_form else OPEN, *more):
            for symbol, (plain, nested) in grammar.items():
                before = self.forms.get(symbol, ([], []))
                self.forms[symbol] = before[0] + plain, before[1] + nested
        self.depths = dict.fromkeys(self.forms, 0)

    def __getitem__(self, symbol):
        """A new expression at each call, which is how `format_map` fills a form."""
        rng = self.rng
        if symbol == "size":
            return rng.randint(1, 150)
        if symbol == "number":
            edges = [0, 1, 16, 64, *(EXTREMES * self.extreme)]
            return f"({rng.choice([rng.randint(-40, 200), rng.choice(edges)])})"
        plain, nested = self.forms[symbol]
        odds = (0.8 if symbol == "mask" else 0.5) / 2 ** self.depths[symbol]
        self.depths[symbol] += 1
        text = rng.choice(nested if nested and rng.random() < odds else plain).format_map(self)
        self.depths[symbol] -= 1
        return text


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
        "merit": np.repeat(np.float32(rng.choice(FLOATS, 40)), rng.choice([1, 1, 50])),
        "blocks": rng.random((40, 40)) < rng.choice([0.1, 0.5, 0.95]),
    }
