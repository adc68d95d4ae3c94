"""What each field may hold: checks a block's values and makes the Variant."""

import math
from dataclasses import replace

from attnc.dsl import ir, limits, syntax
from attnc.dsl.builder import A_TYPE, CHOOSE_A_NUMBER, COMPARE_IT, check_divisors
from attnc.dsl.errors import SpecError, quoted
from attnc.dsl.flatten import Statements
from attnc.dsl.formats import Rows, as_dtype, as_format, build_format
from attnc.dsl.ir import INT_MAX, Builtin, Const, DType, Expr, Format, Input, Layout, Type, Variant
from attnc.dsl.scope import Scope, describe
from attnc.dsl.source import Span

MIN_WIDTH = 8
MAX_WIDTH = limits.WIDTH
MAX_KEY_BLOCK = 1 << 16
MAX_TOP = 1 << 20
MAX_E4M3_WIDTH = 256


def implied_by_indexer(span: Span) -> Statements:
    """The fields that an indexer cannot set, where they differ from their defaults."""
    values = {
        "kv_heads": syntax.Literal(span, 1, "1"),
        "latent": syntax.Literal(span, True, "true"),
    }
    return {name: syntax.Field(syntax.Name(span, name), value) for name, value in values.items()}


def build_variant(
    name: str, statements: Statements, scope: Scope, listing: str, is_indexer: bool = False
) -> Variant:
    heads = _integer(scope, "heads", 1, INT_MAX)
    kv_heads = _integer(scope, "kv_heads", 1, INT_MAX)
    if heads % kv_heads:
        message = f"`kv_heads` ({kv_heads}) does not divide `heads` ({heads})"
        remedy = "every KV head serves the same number of query heads; change either"
        raise SpecError(message, scope.span("kv_heads"), remedy)
    head_dim = _integer(scope, "head_dim", MIN_WIDTH, MAX_WIDTH)
    value_dim = _integer(scope, "value_dim", MIN_WIDTH, MAX_WIDTH)
    latent = bool(_constant(scope, "latent", Type.BOOL))
    if latent and value_dim > head_dim:
        message = f"`value_dim` ({value_dim}) is more than `head_dim` ({head_dim})"
        remedy = "with `latent`, a value is the first `value_dim` channels of its key"
        raise SpecError(message, scope.span("value_dim"), remedy)
    dtype = DType(_choice(scope, "dtype"))
    layout = Layout(_choice(scope, "layout"))
    if latent and layout is not Layout.SPLIT:
        message = f"`layout = {layout}` stores a value beside each key, and `latent` stores none"
        remedy = "use `layout = split`: a latent cache is already one array"
        raise SpecError(message, scope.span("layout"), remedy)
    key_block = _integer(scope, "key_block", 1, MAX_KEY_BLOCK)

    # Every statement is checked, whether or not a field reads it.
    values = {each: scope.value(each) for each in statements}
    check_divisors(*(value for value in values.values() if isinstance(value, Expr)))

    variant = Variant(
        name=name,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        latent=latent,
        dtype=dtype,
        kv_dtype=dtype,
        layout=layout,
        page=_integer(scope, "page", 1, INT_MAX),
        scale=_scale(scope),
        mask=_mask(scope),
        score=_number(scope, "score"),
        sink=_sink(scope),
        keys=_keys(scope, kv_heads),
        inputs=tuple(v for each, v in values.items() if isinstance(v, Input) and v.name == each),
        listing=listing,
        # `keys = none` makes any variant dense.
        key_block=1 if scope.value("keys") is None else key_block,
        batch_invariant=bool(_constant(scope, "batch_invariant", Type.BOOL)),
        top=_integer(scope, "top", 1, MAX_TOP) if is_indexer else None,
    )
    if is_indexer:
        _forbid(variant.mask, "mask", "h", "an indexer's picks serve all heads; use `h` in `score`")
    read = {node.input for node in ir.walk(*variant.expressions) if isinstance(node, ir.Read)}
    sources = (each for each in scope.slot_sources if each in read)
    variant = _cache_types(scope, replace(variant, inputs=(*variant.inputs, *sources)))
    return _products(scope, variant) if scope.sets("product_dtype") else variant


def _products(scope: Scope, variant: Variant) -> Variant:
    """`variant`, with the type of its matrix products."""
    chosen, span = DType(_choice(scope, "product_dtype")), scope.span("product_dtype")
    if chosen is variant.dtype:
        return variant
    if chosen is not DType.FP8_E4M3:
        message = f"`product_dtype` is `{chosen}`, and `dtype` is `{variant.dtype}`"
        raise SpecError(message, span, "write `product_dtype = dtype`, or `fp8_e4m3`")
    dims = variant.head_dim, variant.value_dim
    for holds, fault, remedy in (
        (not variant.latent, "cannot read a latent cache", "remove `latent`"),
        (variant.keys is None, "cannot read listed keys", "remove `keys`"),
        (
            variant.kv_dtype is chosen,
            "need keys and values of that type",
            "write `kv_dtype = fp8_e4m3`, with no other `v_dtype`",
        ),
        (variant.dtype is not DType.F32, "need 16-bit queries", "write `dtype = bf16`"),
        (
            all(dim % 16 == 0 and dim <= MAX_E4M3_WIDTH for dim in dims),
            f"need a `head_dim` and a `value_dim` that are multiples of 16, up to {MAX_E4M3_WIDTH}",
            "pad the heads",
        ),
        (variant.page % 8 == 0, "need a `page` that is a multiple of 8", "change `page`"),
        (
            not variant.batch_invariant,
            "make a row's bits depend on its batch",
            "remove `batch_invariant`",
        ),
    ):
        if not holds:
            message = f"products of `{chosen}` {fault}"
            raise SpecError(message, span, f"{remedy}; or write `product_dtype = dtype`")
    return replace(variant, e4m3_products=True)


def _cache_types(scope: Scope, variant: Variant) -> Variant:
    """`variant`, with the types of its caches."""
    keys = _choice(scope, "kv_dtype")
    values = _choice(scope, "v_dtype") if scope.sets("v_dtype") else keys
    at = scope.span("kv_dtype"), scope.span("v_dtype" if scope.sets("v_dtype") else "kv_dtype")
    if variant.latent and values != keys:
        remedy = "with `latent`, a value lies in its key: set only `kv_dtype`"
        raise SpecError(f"`v_dtype` is `{values}`, and `kv_dtype` is `{keys}`", at[1], remedy)
    count = variant.page * variant.kv_heads
    caches = [(keys, Rows("head_dim", variant.head_dim, count, at[0]))]
    if not variant.latent:
        caches += [(values, Rows("value_dim", variant.value_dim, count, at[1]))]

    def stored(word: str, rows: Rows) -> DType | Format:
        if word not in scope.formats:
            return DType(word)
        format = build_format(scope.formats[word], scope.defs, rows)
        if format.is_planar and format.page_rows * format.row_bytes > INT_MAX:
            message = f"a page of `{word}`, which is planar, would be 2 GiB or more"
            raise SpecError(message, scope.span("page"), "make `page` smaller")
        return as_dtype(format) or format

    types = [stored(*each) for each in caches]
    if isinstance(types[0], DType) and types[0] is types[-1]:
        return replace(variant, kv_dtype=types[0])
    if variant.fused:
        message = f"`layout = {variant.layout}` packs keys and values of one plain type"
        raise SpecError(message, scope.span("layout"), "use `layout = split` with these formats")
    formats = [
        each if isinstance(each, Format) else as_format(each, rows)
        for each, (_, rows) in zip(types, caches, strict=True)
    ]
    return replace(variant, kv_dtype=formats[0], v_format=None if variant.latent else formats[1])


def _wrong_kind(scope: Scope, field: str, wanted: str, remedy: str) -> SpecError:
    value = scope.value(field)
    if isinstance(value, Input) and field != "keys":
        remedy = f"read one element: `{value.name}[...]`"
    message = f"`{field}` must be {wanted}, not {describe(value)}"
    return SpecError(message, scope.span(field), remedy)


def _constant(scope: Scope, field: str, kind: Type) -> bool | int | float:
    value = scope.value(field)
    if not isinstance(value, Expr) or value.type is not kind:
        whole = "write a whole number; `//` divides ints, and `/` gives a float"
        remedy = "write `true` or `false`" if kind is Type.BOOL else whole
        raise _wrong_kind(scope, field, A_TYPE[kind], remedy)
    check_divisors(value)
    if not isinstance(value, Const):
        remedy = "it is fixed when the kernel is compiled, so it reads no position and no input"
        raise SpecError(f"`{field}` must be a constant", scope.span(field), remedy)
    return value.value


def _integer(scope: Scope, field: str, least: int, most: int) -> int:
    value = int(_constant(scope, field, Type.I32))
    if not least <= value <= most:
        allowed = f"at least {least}" if most == INT_MAX else f"from {least} to {most}"
        raise SpecError(f"`{field}` is {value}", scope.span(field), f"it must be {allowed}")
    return value


def _choice(scope: Scope, field: str) -> str:
    value = scope.value(field)
    if isinstance(value, str) and value in scope.choices(field):
        return value
    remedy = f"choose one of {quoted(scope.choices(field))}"
    if field == "dtype" and value in scope.choices("kv_dtype"):
        remedy = f"only the cache can be; write `kv_dtype = {value}`"
    raise SpecError(f"`{field}` cannot be {describe(value)}", scope.span(field), remedy)


def _number(scope: Scope, field: str) -> Expr:
    value = scope.value(field)
    if not isinstance(value, Expr):
        raise _wrong_kind(scope, field, "a number", "remove the statement to get the default")
    if value.type is Type.BOOL:
        raise _wrong_kind(scope, field, "a number", CHOOSE_A_NUMBER)
    return scope.builder.widen(value)


def _scale(scope: Scope) -> Expr:
    scale = _number(scope, "scale")
    if isinstance(scale, Const) and not math.isfinite(scale.exact):
        raise SpecError(f"`scale` is {scale.exact}", scope.span("scale"), "it must be finite")
    for node in ir.walk(scale):
        if isinstance(node, Builtin) or (isinstance(node, ir.Read) and node.indices):
            message = "`scale` may read only constants and scalar inputs"
            raise SpecError(message, node.span, "multiply in `score` instead: `score = s * ...`")
    return scale


def _mask(scope: Scope) -> Expr:
    mask = scope.value("mask")
    if not isinstance(mask, Expr) or mask.type is not Type.BOOL:
        remedy = "write `mask = true` to see every key" if mask is None else COMPARE_IT
        raise _wrong_kind(scope, "mask", "a bool", remedy)
    _forbid(mask, "mask", "s", "to hide a key by its score, write `score = s if ... else -inf`")
    return mask


def _sink(scope: Scope) -> Expr | None:
    if scope.value("sink") is None:
        return None
    sink = _number(scope, "sink")
    for builtin in ("k", "s"):
        _forbid(sink, "sink", builtin, "a sink is one logit for a whole row, and has no key")
    return sink


def _forbid(expr: Expr, field: str, builtin: str, remedy: str) -> None:
    for node in ir.walk(expr):
        if isinstance(node, Builtin) and node.name == builtin:
            raise SpecError(f"`{field}` cannot read `{builtin}`", node.span, remedy)


def _keys(scope: Scope, kv_heads: int) -> Input | None:
    keys = scope.value("keys")
    if keys is None:
        return None
    remedy = "declare `input picks: i32[tokens, N]`, and write `keys = picks`"
    if not isinstance(keys, Input):
        raise _wrong_kind(scope, "keys", "the name of an input", remedy)
    if keys.type is not Type.I32 or keys.dims[0] != "tokens" or len(keys.dims) not in (2, 3):
        raise SpecError(f"`{keys.name}` is not an `i32[tokens, N]`", scope.span("keys"), remedy)
    if len(keys.dims) == 3 and keys.dims[1] != kv_heads:
        message = f"`{keys.name}` must have a list for each of the {kv_heads} KV heads"
        remedy = f"declare `input {keys.name}: i32[tokens, kv_heads, N]`"
        raise SpecError(message, scope.span("keys"), remedy)
    return keys
