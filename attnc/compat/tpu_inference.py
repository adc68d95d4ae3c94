"""tpu-inference's ragged paged attention v3: one call stores the new tokens and attends."""

from typing import Any

from attnc.call.dispatch import AUTO
from attnc.call.op import to_slots
from attnc.call.tracing import is_traced
from attnc.call.wording import flag, integer, is_tensor, number, wrong
from attnc.compat import refusals, rows
from attnc.compat.ops import SCALE, SINKS, band, op_for
from attnc.compat.refusals import FLOATS, FP8, STORED, dtype_name, dtype_of, shape_of, unsupported
from attnc.dsl.errors import InputError
from attnc.dsl.fields import MAX_WIDTH
from attnc.targets.base import Target

_THEIR_NAMES = {
    "q": "queries",
    "k": "keys",
    "v": "values",
    "k_cache": "kv_cache",
    "block_table": "page_indices",
    "sinks": "attention_sink",
}
_TUNING = "tuning the original's kernel", "leave it out, and attnc chooses"
# At or under this, a masked key weighs exactly 0 beside any logit that a model makes.
_MASKED = -1e9


def ragged_paged_attention(
    queries: Any,
    keys: Any,
    values: Any,
    kv_cache: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    distribution: Any,
    attention_sink: Any = None,
    *,
    use_causal_mask: bool = True,
    update_kv_cache: bool = True,
    skip_kv_mask: bool = False,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    out_dtype: Any = None,
    mask_value: float | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    chunk_prefill_size: int | None = None,
    d_block_sizes: tuple[int, int, int, int] | None = None,
    p_block_sizes: tuple[int, int, int, int] | None = None,
    m_block_sizes: tuple[int, int, int, int] | None = None,
    vmem_limit_bytes: int | None = None,
    debug_mode: bool = False,
    disable_bounds_checks: bool = True,
    disable_semaphore_checks: bool = True,
    target: str | Target = AUTO,
) -> tuple[Any, Any]:
    """`(out, kv_cache)`, on the cache that interleaves keys and values. The cache is donated."""
    refusals.refuse_any(
        *_TUNING,
        d_block_sizes=d_block_sizes,
        p_block_sizes=p_block_sizes,
        m_block_sizes=m_block_sizes,
        vmem_limit_bytes=vmem_limit_bytes,
    )
    if not disable_bounds_checks:
        raise unsupported("disable_bounds_checks", "False", "attnc keeps every address in bounds")
    if not disable_semaphore_checks:
        raise unsupported("disable_semaphore_checks", "False")
    flag("use_causal_mask", use_causal_mask)
    flag("update_kv_cache", update_kv_cache)
    if skip_kv_mask and use_causal_mask:
        raise wrong("skip_kv_mask", "False, as `use_causal_mask` is True", "True")
    _check_hints(mask_value, chunk_prefill_size, debug_mode)
    data = queries, keys, values, kv_cache, attention_sink
    batch = kv_lens, page_indices, cu_q_lens, distribution
    numbers = sm_scale, q_scale, k_scale, v_scale, sliding_window, soft_cap
    switches = use_causal_mask, update_kv_cache, out_dtype
    return _attend("interleaved", data, batch, numbers, target, *switches)


def ragged_paged_attention_hd64(
    queries: Any,
    keys: Any,
    values: Any,
    kv_cache: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    distribution: Any,
    attention_sink: Any = None,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    chunk_prefill_size: int | None = None,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
    debug_mode: bool = False,
    target: str | Target = AUTO,
) -> tuple[Any, Any]:
    """The same for heads of 64, on the cache that has a key and its value in one row."""
    refusals.refuse_any(
        *_TUNING,
        num_kv_pages_per_block=num_kv_pages_per_block,
        num_queries_per_block=num_queries_per_block,
        vmem_limit_bytes=vmem_limit_bytes,
    )
    _check_hints(mask_value, chunk_prefill_size, debug_mode)
    shape_of("queries", queries, "tokens", "heads", ("head_dim", 64))
    data = queries, keys, values, kv_cache, attention_sink
    batch = kv_lens, page_indices, cu_q_lens, distribution
    numbers = sm_scale, q_scale, k_scale, v_scale, sliding_window, soft_cap
    return _attend("concat", data, batch, numbers, target)


def _check_hints(mask_value: Any, chunk_prefill_size: int | None, debug_mode: bool) -> None:
    if mask_value is not None and not float(mask_value) <= _MASKED:
        raise unsupported("mask_value", f"a value above {_MASKED:g}", "masked keys have no weight")
    if chunk_prefill_size is not None:
        integer("chunk_prefill_size", chunk_prefill_size, 1)
    if debug_mode:
        raise unsupported("debug_mode", "True")


def _attend(
    layout: str,
    data: tuple[Any, ...],
    batch: tuple[Any, ...],
    numbers: tuple[Any, ...],
    target: str | Target,
    causal: bool = True,
    update: bool = True,
    out_dtype: Any = None,
) -> tuple[Any, Any]:
    q, keys, values, cache, sinks = data
    sm_scale, q_scale, k_scale, v_scale, window, cap = numbers
    tokens, heads, head_dim = shape_of("queries", q, "tokens", "heads", "head_dim")
    new = shape_of("keys", keys, ("tokens", tokens), "kv_heads", ("head_dim", head_dim))
    shape_of("values", values, *new)
    page = shape_of("kv_cache", cache, "pages", "page", "words", "packing", "lanes")[1]
    dtype_of("queries", q, FLOATS)
    kv_dtype = dtype_of("kv_cache", cache, STORED)
    dtype_of("keys", keys, {dtype_name(cache): kv_dtype})
    dtype_of("values", values, {dtype_name(cache): kv_dtype})
    cu_q_lens, kv_lens, table = _live_requests(*batch)

    xp, result_dtype = rows.library(q), q.dtype if out_dtype is None else out_dtype
    scale = number("sm_scale", sm_scale)
    if q_scale is not None:
        scale *= refusals.positive("q_scale", q_scale)
        largest = float(xp.finfo(cache.dtype).max)
        q = rows.cast(rows.cast((q / q_scale).clip(-largest, largest), cache.dtype), q.dtype)
    if out_dtype is not None and _float_name(out_dtype, q) == "float32":
        q = rows.cast(q, xp.float32)

    left = -1 if window is None else integer("sliding_window", window, 1) - 1
    mask, bounds = band(left, 0 if causal else -1)
    statements, inputs = [SCALE, mask], {"dot_scale": scale}
    fields: dict[str, Any] = {"kv_dtype": kv_dtype, "layout": layout, "page": page}
    lets: dict[str, float] = {**bounds}
    if cap is not None:
        statements.append("score = softcap(s, cap)")
        lets["cap"] = refusals.positive("soft_cap", cap)
    if sinks is not None:
        statements.append(SINKS)
        inputs["sinks"] = sinks
    shapes = {"heads": heads, "kv_heads": new[1], "head_dim": head_dim}
    op = op_for(q, target, *statements, dtype=FLOATS[dtype_name(q)], **shapes, **fields, **lets)

    # What the op would refuse is refused now, while the cache is still the caller's.
    if not is_traced(q):
        shape_of("kv_cache", cache, "pages", *op.variant.cache_shape)
    if sinks is not None:
        shape_of("attention_sink", sinks, ("heads", heads))
        dtype_of("attention_sink", sinks, FLOATS)
    for name, value in ("k_scale", k_scale), ("v_scale", v_scale):
        if value is not None:
            inputs[name] = number(name, value)
    try:
        if update:
            request, place = rows.positions(cu_q_lens, kv_lens, tokens)
            slots = to_slots(place[:, None], request, table, page, target)[:, 0]
            cache = _store(keys, values, cache, slots, target, fields)
        out = op(q, cache, None, cu_q_lens, kv_lens, table, **inputs)
    except InputError as error:
        raise refusals.renamed(error, _THEIR_NAMES) from None
    return rows.cast(out, result_dtype), cache


def _float_name(dtype: Any, like: Any) -> str:
    try:
        name = str(dtype if is_tensor(like) else rows.library(like).dtype(dtype))
    except TypeError:
        name = repr(dtype)
    if name.removeprefix("torch." if is_tensor(like) else "") not in FLOATS:
        raise wrong("out_dtype", " or ".join(FLOATS), name)
    return name.removeprefix("torch.")


def _live_requests(
    kv_lens: Any, page_indices: Any, cu_q_lens: Any, distribution: Any
) -> tuple[Any, Any, Any]:
    """Entries past `distribution[2]` may hold anything, so they become requests with no rows."""
    (requests,) = refusals.ints("kv_lens", kv_lens, "requests")
    (entries,) = refusals.ints("page_indices", page_indices, "requests * pages_per_seq")
    refusals.ints("cu_q_lens", cu_q_lens, ("requests + 1", requests + 1))
    refusals.ints("distribution", distribution, 3)
    if not requests or entries % requests:
        expected = f"as many entries for each of the {requests} requests of `kv_lens`"
        raise wrong("page_indices", expected, str(entries))
    index, live = rows.counting(requests + 1, cu_q_lens), distribution[2:].clip(0, requests)
    return (
        cu_q_lens[rows.library(index).minimum(index, live)],
        rows.library(index).where(index[:-1] < live, kv_lens, 0),
        page_indices.reshape(requests, entries // requests),
    )


def _store(
    keys: Any, values: Any, cache: Any, slots: Any, target: str | Target, fields: Any
) -> Any:
    """The original writes a token's whole record, with zeros in the rows and lanes of padding."""
    xp = rows.library(keys)
    _, _, words, packing, lanes = cache.shape
    if fields["layout"] == "concat":
        heads, width = words * packing, keys.shape[2]
    else:
        heads, width = words * packing // 2, min(lanes, MAX_WIDTH)
    if fields["kv_dtype"] == FP8:
        # They come quantised, and bf16 holds every fp8 value.
        keys, values = rows.cast(keys, xp.bfloat16), rows.cast(values, xp.bfloat16)
    more_heads, more_lanes = heads - keys.shape[1], width - keys.shape[2]
    if more_heads or more_lanes:
        keys, values = _pad(keys, more_heads, more_lanes), _pad(values, more_heads, more_lanes)
    dtype = FLOATS[dtype_name(keys)]
    writer = op_for(keys, target, heads=heads, head_dim=width, dtype=dtype, **fields)
    return writer.append(keys, values, cache, None, slots)[0]


def _pad(value: Any, heads: int, lanes: int) -> Any:
    if is_tensor(value):
        return rows.library(value).nn.functional.pad(value, (0, lanes, 0, heads))
    return rows.library(value).pad(value, ((0, 0), (0, heads), (0, lanes)))
