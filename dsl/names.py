"""The names that the language itself gives meaning to."""

from attnc.dsl.errors import did_you_mean
from attnc.dsl.folding import SMOOTH
from attnc.dsl.ir import DType, Layout, Op, Type

# Each field, with its default written in the language; None where it is required.
FIELDS: dict[str, str | None] = {
    "heads": None,
    "kv_heads": "heads",
    "head_dim": None,
    "value_dim": "head_dim",
    "latent": "false",
    "dtype": "bf16",
    "kv_dtype": "dtype",
    "v_dtype": "kv_dtype",
    "product_dtype": "dtype",
    "layout": "split",
    "page": "16",
    "scale": "1 / sqrt(head_dim)",
    "mask": "causal",
    "score": "s",
    "sink": "none",
    "keys": "none",
    "key_block": "1",
    "batch_invariant": "false",
}
CONSTANT_FIELDS = tuple(name for name in FIELDS if name not in ("mask", "score", "sink", "keys"))
# `top` is a field of indexers alone, so an `attention` block may have a `let top`.
INDEXER_FIELDS = ("heads", "head_dim", "top", "dtype", "kv_dtype", "page", "scale", "mask", "score")

BUILTINS = {
    **dict.fromkeys(("q", "k", "h", "g", "r", "t", "q_len", "kv_len"), Type.I32),
    "s": Type.F32,
}
FUNCTIONS = {op.value: op for op in (Op.MIN, Op.MAX, Op.ABS, Op.SQRT, *SMOOTH, Op.FLOOR)}
# A `def`, a `let` or an input may take these names, and then hides the built-in one.
YIELDING = ("sigmoid", "sin", "cos", "erf", "v_dtype", "product_dtype")
OPEN_DIMS = ("requests", "tokens", "_")
# These three yield to a spec's own names.
SLOT_BUILTINS = {"k_slot": "k", "q_slot": "q"}
SLOTS = "slots"  # a dimension
CACHE_TYPES = ("kv_dtype", "v_dtype")

FORMAT_FIELDS = ("value", "planar")
FORMAT_BUILTINS = ("dim", "x", "i", "c")
FORMAT_FUNCTIONS = {
    **dict.fromkeys(("peak", "low", "high"), ("first", "count")),
    "clamp": ("x", "least", "most"),
}

# What a field of these may be set to. Like `inf`, they yield to a spec's own names.
CHOICES = {
    "dtype": (DType.BF16.value, DType.F16.value, DType.F32.value),
    # And any format.
    **dict.fromkeys(CACHE_TYPES, (DType.BF16.value, DType.F16.value, DType.F32.value)),
    "product_dtype": tuple(dtype.value for dtype in DType),
    "layout": tuple(layout.value for layout in Layout),
}
WORDS = frozenset(word for field in ("dtype", "layout") for word in CHOICES[field])

# Overrides and inputs are passed as keywords beside these.
CALL_KEYWORDS = frozenset(
    {"path", "name", "target", "k_cache", "v_cache", "cu_q_lens", "kv_lens", "block_table"}
    | {"kv_starts", "k_scale", "v_scale", "key_range", "out", "plan", "max_q_len", "splits"}
    | {"check", "return_lse", "tokens"}
)

# How Python, PyTorch and JAX spell our constants.
FOREIGN_CONSTANTS = {
    **{word.capitalize(): word for word in ("true", "false", "none")},
    "bfloat16": "bf16",
    **dict.fromkeys(("float16", "fp16", "half"), "f16"),
    **dict.fromkeys(("float32", "fp32", "float"), "f32"),
    **dict.fromkeys(("float8_e4m3fn", "fp8"), "fp8_e4m3"),
    "float8_e5m2": "fp8_e5m2",
    "float8_e4m3fnuz": "fp8_e4m3fnuz",
}
_FOREIGN_NAMES = {
    **FOREIGN_CONSTANTS,
    **dict.fromkeys(("int", "int32"), "i32"),
    **dict.fromkeys(("num_heads", "n_heads", "num_attention_heads", "q_heads"), "heads"),
    **dict.fromkeys(("num_kv_heads", "num_key_value_heads"), "kv_heads"),
    **dict.fromkeys(("page_size", "block_size"), "page"),
    **dict.fromkeys(("sm_scale", "softmax_scale", "scaling"), "scale"),
    "v_head_dim": "value_dim",
    "sliding_window": "window",
    **dict.fromkeys(("topk", "top_k", "index_topk"), "top"),
    "q_idx": "q",
    "kv_idx": "k",
}


def fields_of(kind: str) -> tuple[str, ...]:
    """Those that a block of this kind may set."""
    return INDEXER_FIELDS if kind == "indexer" else tuple(FIELDS)


def suggest(name: str, candidates: list[str], otherwise: str) -> str:
    """Like `did_you_mean`, but it also knows what other libraries call things."""
    if _FOREIGN_NAMES.get(name) in candidates:
        return f"did you mean `{_FOREIGN_NAMES[name]}`?"
    return did_you_mean(name, candidates, otherwise)


def reserved_as(name: str) -> str | None:
    """What a name already is, if no `def`, `let` or input may take it."""
    if name in FIELDS and name not in YIELDING:
        return "a field"
    if name in BUILTINS or name in OPEN_DIMS or (name in FUNCTIONS and name not in YIELDING):
        return "a built-in"
    return None
