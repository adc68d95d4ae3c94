"""Scores from papers, each of which takes another way through `codegen/score`."""

SLOPES = "input a: f32[heads]"
RELATIVE = "input bias: f32[heads, 81]"
# FlexAttention counts queries from a request's first new token, and an index from a table's end.
FLEX = "let q_idx = q - (kv_len - q_len)"
BUCKETS = """input bias: f32[32, heads]; let n = abs(k - q)
let bucket = n if n < 8 else min(8 + floor(log(n / 8) / log(128 / 8) * 8), 15)"""

SCORES = {
    "alibi": "score = s - 2.0 ** (-8 * (h + 1) / heads) * (q - k)",
    "symmetric": f"{SLOPES}; score = s - a[h] * abs(q - k) / 16",
    "clamped": f"{RELATIVE}; score = s + bias[h, min(max(k - q, -40), 40) + 40]",
    "buckets": f"{BUCKETS}; score = s + bias[bucket + (16 if k > q else 0), h]",
    "forgetting": "input gate: f32[2, heads, _]; score = s + gate[r, h, q] - gate[r, h, k]",
    "by_key": "input bias: f32[2, _]; score = s + bias[r, k]",
    "kerple": f"{SLOPES}; score = s - a[h] * log(1 + abs(a[h]) * abs(q - k))",
    "digits": """input bias: f32[heads, 47, 47]
        score = s + bias[h, q // 24 - k // 24 + 23, q % 24 - k % 24 + 23]""",
    "temperature": "score = s * (1 + 0.1 * log(1 + abs(q) // 64))",
    "capped_alibi": f"{SLOPES}; score = softcap(s, 5) - abs(a[h]) * (q - k) / 16",
    "alibi_capped": f"{SLOPES}; score = softcap(s - a[h] * (q - k) / 16, 5)",
    "by_pair": "input bias: f32[2, heads, _, _]; score = s + bias[r, h, q, k]",
    "hiding": f"{SLOPES}; score = s - abs(a[h]) * (q - k) if k <= q else -inf",
    "flex_alibi": f"{SLOPES}; {FLEX}; score = s + a[h] / 16 * (k - q_idx)",
    "flex_clamped": f"""{RELATIVE}; {FLEX}; let i = min(max(q_idx - k, -40), 40)
        score = s + bias[h, i + 81 if i < 0 else i]""",
    "flex_digits": f"""input bias: f32[47, 47]; {FLEX}
        let y = q_idx // 24 - k // 24; let x = q_idx % 24 - k % 24 + 23
        score = s + bias[y + 47 if y < 0 else y, x + 47 if x < 0 else x]""",
}
