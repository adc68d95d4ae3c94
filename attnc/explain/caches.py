"""What a variant's cache costs: its bytes, and what a round trip through it changes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.codegen.cache import Cache, elements
from attnc.codegen.cache.reading import part_of
from attnc.codegen.ir import evaluate
from attnc.dsl.formats import Rows, as_format
from attnc.dsl.ir import DType, Input, Variant

_SAMPLES = 64
_Floats = NDArray[np.float32]


def facts_of(variant: Variant) -> dict[str, Any]:
    """Errors are root mean squares, over that of the rows, which are normal numbers."""
    found: dict[str, Any] = {"bytes_a_token": 0, "product_dtype": variant.product_dtype}
    for x, dim in ("k", variant.head_dim), *([("v", variant.value_dim)] * (not variant.latent)):
        stored = variant.kv_dtype if x == "k" else variant.v_dtype
        if isinstance(stored, DType):
            stored = as_format(stored, Rows("", dim, 1, variant.mask.span))
        rows = np.random.default_rng(0).standard_normal((_SAMPLES, dim), np.float32)
        cache = Cache(stored, x, variant.dtype)
        error = np.linalg.norm(round_trip(cache, rows) - rows) / np.linalg.norm(rows)
        found["bytes_a_token"] += variant.kv_heads * stored.row_bytes
        found[x] = {
            "format": stored.name,
            "row_bytes": stored.row_bytes,
            "bits_a_channel": 8 * stored.row_bytes / dim,
            "round_trip_error": float(error) if np.isfinite(error) else None,
            "zeros_are_finite": bool(np.isfinite(round_trip(cache, 0 * rows[:1])).all()),
        }
    return found


def as_text(facts: dict[str, Any]) -> str:
    lines = [f"The cache holds {facts['bytes_a_token']:,} bytes a token. For each KV head:"]
    for x, name in ("k", "key"), ("v", "value"):
        if own := facts.get(x):
            error = own["round_trip_error"]
            trip = "NaN or infinity" if error is None else f"an error of {error:.2%}"
            lines.append(
                f"  {name:7} {own['format']}, {own['row_bytes']:,} bytes, "
                f"{own['bits_a_channel']:.3g} bits a channel; normal numbers come back with {trip}"
                + (
                    ""
                    if own["zeros_are_finite"]
                    else "\n          A row of zeros comes back as NaN."
                )
            )
    if facts["product_dtype"] == DType.FP8_E4M3:
        lines.append(
            "Products are of e4m3 for long requests on `cuda` with sm_90a. Decodes, dense calls\n"
            "and every other kernel multiply in 16 bits."
        )
    return "\n".join(lines)


def round_trip(cache: Cache, rows: _Floats) -> _Floats:
    """By the functions that kernels print. `rows` is [rows, dim]."""
    parts: dict[Input, _Floats] = {}
    for store in cache.stores:
        given: dict[str, Any] = {"j": np.arange(store.units, dtype=np.int32)}
        given |= {each.name: rows[:, each.table] for each in store.new}
        given |= {each.name: parts[each.source][:, each.table] for each in store.stored}
        for each in store.reductions:
            runs = rows[:, each.access.table[:, None] + np.arange(each.width)]
            rank = evaluate.run(each.rank, {"x": runs})["rank"].max(-1)
            given[each.access.name] = evaluate.run(each.value, {"rank": rank})["x"]
        bits = np.broadcast_to(
            evaluate.run(store.function, given)["bits"], (len(rows), store.units)
        )
        if store.part.element.bits == 4:
            bits = np.stack([bits & 15, bits >> 4], -1).reshape(len(rows), -1)
        parts[store.part] = evaluate.run(elements.widening(store.part.element), {"code": bits})["x"]
    whole = cache.reader.whole
    given = {each.name: parts[part_of(each)][:, each.table] for each in whole.accesses}
    given["c"] = np.arange(cache.format.dim, dtype=np.int32)
    return np.broadcast_to(evaluate.run(whole.function, given)["x"], rows.shape)
