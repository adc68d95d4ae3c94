"""A well-typed spec for each seed."""

import random
import re
from contextlib import suppress

from attnc import SpecError, dsl
from support.fuzzer.formats import draw_formats
from support.random_masks import SEARCHED, Grammar

# A score stays small and is continuous in `s`. Otherwise the rounding of a dot product, which
# differs rightly between kernels, would decide the result.
SCORES = {
    "score": (
        ["s"] * 6 + ["{bias}"],
        [
            *["softcap({score}, {cap})", "({score} + {bias})", "({score} - {bias})"] * 2,
            *["({score} * gain)", "({score} / (1 + weights[h]))", "max({score}, {bias})"],
            *["({score} if {term} else {score})", "({score} if {term} else -inf)"],
            *["({score} * (1 + {row} / 8))", "({score} + {bias} if k <= q else {score})"],
            *["abs({score})", "(-{score})", "log(1 + exp(min({score}, 8)))"],
        ],
    ),
    "bias": (
        [
            *["slopes[h] * abs(q - k)", "abs(q - k) / (40 + h)", "exp2(-1 - h) * (k % 7)"],
            *["table[h, min(abs(q - k), 31)]", "weights[k // {divisor}]", "log2(2 + k) / 4"],
            *["sin(k / 5) * cos(q - k)", "sigmoid(weights[k]) + erf((q - k) / 50)"],
            *["({moving} % 5) * 0.5", "(1.5 if {term} else 0)", "sqrt(abs(q) + 1) / 8", "{row}"],
            *["slopes[h] * {gap} / 8", "{row} * min(abs({gap}), 90) / 64", "(k - 1.0 * q) / 32"],
            *["table[h, min(max({gap}, -15), 16) + 15]", "log(1 + abs(slopes[h] * {gap}))"],
            *["table[h, min(floor(log2(1 + abs({gap})) * 1.3), 9) + (9 if k > q else 0)]"],
            *["(table[h, q] - table[h, k])", "table[q % 3, k]", "table[h, q % 16 - k % 16 + 15]"],
        ],
        [],
    ),
    "row": (["weights[t]", "gain", "h % 3", "({bound} % 4)", "(g - 1.5)", "0.25"], []),
    "gap": (["(q - k)", "(k - q)", "(k + 3 - q)", "(q - kv_len + q_len - k)", "(q + r - k)"], []),
    "cap": (["2.5", "20", "50.0"], []),
    "sink": (["sinks[h]", "sinks[h]", "{row}", "sinks[h] if flag[t] else -inf"], []),
}
INDEX_SCORES = [
    *["weight[t, h] * max(s, 0)"] * 2,
    "tanh(s) * weight[t, h] + weights[k] - abs(q - k) / 64",
    "s if flag[by_head[h]] else weight[t, by_head[h] % 3] * (s - prefix[r] % 5)",
]
# Each input's type, and the dimensions that it may be declared with.
INPUTS = {
    "n": ("i32", [""]),
    "x": ("f32", [""]),
    "flag": ("bool", ["[_]", "[_]", "[tokens]", "[37]"]),
    "prefix": ("i32", ["[requests]", "[_]", "[2]"]),
    "start": ("i32", ["[tokens]", "[_]"]),
    "by_head": ("i32", ["[heads]"]),
    "ids": ("i32", ["[_]", "[130]"]),
    "merit": ("f32", ["[_]", "[9]"]),
    "blocks": ("bool", ["[_, _]", "[_, _]", "[tokens, _]", "[5, 33]"]),
    "gain": ("f32", [""]),
    "factor": ("f32", [""]),
    "weights": ("f32", ["[_]", "[heads]"]),
    "weight": ("f32", ["[tokens, heads]"]),
    "slopes": ("f32", ["[heads]"]),
    "table": ("f32", ["[heads, 32]", "[_, _]"]),
    "sinks": ("f32", ["[heads]"]),
}
PAGED = {"gate": "f32", "marks": "i32"}
WIDTHS = [16, 32, 64, 64, 64, 80, 96, 128, 128, 192, 256, 576]
PAGES = [1, 2, 6, 16, 16, 16, 32, 48, 64, 100, 256, 1024]


def draw_spec(seed, lacks=None):
    """bf16 stands in for the dtype that a target `lacks`."""
    rng = random.Random(f"spec {seed}")
    while True:
        text = _draw(rng, seed, lacks)
        program = dsl.parse(text)
        program.variant(lenient=True)  # only a slip, such as `ids[-3]`, is drawn again
        with suppress(SpecError):
            program.variant()
            return text


def draw_score(rng):
    """The statements of a score alone."""
    body = [f"score = {Grammar(rng, SCORES, extreme=rng.random() < 0.3)['score']}"]
    return "\n".join([*_inputs(rng, body), *body])


def _draw(rng, seed, lacks):
    grammar = Grammar(rng, SCORES, extreme=rng.random() < 0.3, closed_form=rng.random() < 0.4)
    fields = _shapes(rng) | _storage(rng, lacks)
    # A drawn mask alone often hides every key or none.
    frames = ["{mask}", "{mask}", "causal and {mask}", "window({size}) or {mask}", "causal"]
    fields["mask"] = rng.choice(frames).format_map(grammar)
    # Its own generator leaves the other seeds' specs as they are.
    if (own := random.Random(f"searched {seed} {fields['mask']}")).random() < 0.3:
        fields |= _searched(own, grammar.extreme, fields["kv_heads"])
    if rng.random() < 0.5:
        fields["score"] = grammar["score"]
    if rng.random() < 0.25:
        fields["scale"] = rng.choice(["factor", "-factor", "0.07", "1 / head_dim"])
    kind = "indexer" if rng.random() < 0.12 else "attention"
    body = _indexer(rng, fields) if kind == "indexer" else _attention(rng, grammar, fields)
    formats = ""
    if (own := random.Random(f"formats {seed} {body}")).random() < 0.3:
        formats, body = draw_formats(own, body, lacks)
    if kind == "attention" and (own := random.Random(f"products {seed}")).random() < 0.08:
        formats, body = "", _with_e4m3_products(own, body)
    if (own := random.Random(f"slots {seed} {body}")).random() < 0.3:
        body = [line.replace("weights[k]", "(gate[k_slot] - gate[q_slot])") for line in body]
        body = [line.replace("ids[k]", "marks[k_slot]") for line in body]
    return formats + "\n  ".join([f"{kind} seed_{seed} {{", *_inputs(rng, body), *body]) + "\n}\n"


def _with_e4m3_products(rng, body):
    """Statements that cannot go with them are dropped, or replaced."""
    fields = {name: 16 * rng.randint(1, rng.choice([8, 16])) for name in ("head_dim", "value_dim")}
    fields |= {"kv_dtype": "fp8_e4m3", "product_dtype": "fp8_e4m3", "page": 8 * rng.randint(1, 9)}
    dropped = *fields, "v_dtype", "latent", "key", "input picks", "batch_invariant", "dtype = f32"
    return [*(line for line in body if not line.startswith(dropped)), *_statements(fields)]


def _inputs(rng, body):
    read = set(re.findall(r"\w+", " ".join(body))) | {rng.choice(list(INPUTS))}
    declared = [
        f"input {name}: {type}{rng.choice(dims)}"
        for name, (type, dims) in INPUTS.items()
        if name in read
    ]
    return declared + [
        f"input {name}: {type}[slots]" for name, type in PAGED.items() if name in read
    ]


def _searched(rng, extreme, kv_heads):
    """With few heads a tile holds many tokens, and a box is worth having."""
    side, reach = rng.choice([40, 48, 64]), rng.randint(3, 8)
    image = " and ".join(f"abs(q {op} {side} - k {op} {side}) <= {reach}" for op in ("//", "%"))
    frame = rng.choice(["{searched}"] * 3 + ["causal and ({searched})", image])
    mask = frame.format_map(Grammar(rng, SEARCHED, extreme=extreme))
    return {"mask": mask, "heads": kv_heads * rng.choice([1, 1, 1, 2, 4, 5])}


def _attention(rng, grammar, fields):
    cache = rng.random()
    if cache < 0.06:
        fields |= {"kv_heads": 1, "head_dim": 576, "value_dim": 512}
        fields |= {"latent": "true", "kv_dtype": "fp8_ds_mla"}
    elif cache < 0.24 and fields["value_dim"] <= fields["head_dim"]:
        fields["latent"] = "true"
    elif cache < 0.4:
        fields["layout"] = rng.choice(["interleaved", "concat"])
    if rng.random() < 0.35:
        fields["sink"] = grammar["sink"]
    if rng.random() < 0.1:
        fields["batch_invariant"] = "true"
    if rng.random() < 0.75:
        return _statements(fields)
    block = rng.choice([1, 1, 1, 3, 16, 64, 100])
    count = rng.choice(["_", 1, -(-64 // block), rng.randint(2, 2 + 200 // block)])
    picks = f"input picks: i32[tokens, {rng.choice(['', '', 'kv_heads, '])}{count}]"
    return [picks, *_statements(fields | {"keys": "picks", "key_block": block})]


def _indexer(rng, fields):
    del fields["kv_heads"], fields["value_dim"]
    fields["top"] = rng.choice([1, 5, 16, 64, rng.randint(2, 300), 2048])
    # Its picks serve all heads, so its mask cannot read `h`.
    fields["mask"] = re.sub(r"\bh\b", "r", fields["mask"])
    if rng.random() < 0.5:
        fields["score"] = rng.choice(INDEX_SCORES)
    fields["heads"] = rng.choice([fields["heads"]] * 4 + [64, 130])
    if fields["head_dim"] % 4 == 0 and rng.random() < 0.35:
        fields["kv_dtype"] = "fp8_ds_index"
    return _statements(fields)


def _statements(fields):
    return [f"{name} = {value}" for name, value in fields.items()]


def _shapes(rng):
    def width():
        return rng.choice(WIDTHS) if rng.random() < 0.7 else rng.randint(8, rng.choice([72, 576]))

    kv_heads, head_dim = rng.choice([1, 1, 2, 2, 3]), width()
    return {
        "heads": kv_heads
        * rng.choice([1, 1, 2, 3, 4, 5, 7, 8, 16, rng.randint(1, 70 // kv_heads)]),
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "value_dim": head_dim if rng.random() < 0.6 else width(),
        "page": rng.choice(PAGES) if rng.random() < 0.85 else rng.randint(1, 200),
    }


def _storage(rng, lacks):
    dtype, other = (rng.choice(["bf16", "bf16", "bf16", "f16", "f16", "f32"]) for _ in range(2))
    dtype, other = ("bf16" if each == lacks else each for each in (dtype, other))
    return {"dtype": dtype, "kv_dtype": rng.choice([dtype] * 5 + ["fp8_e4m3"] * 2 + [other])}
