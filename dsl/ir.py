"""The typed IR: what a block means once inheritance, overrides, `let` and `def` are resolved.

Expressions form a DAG and compare by identity, so a pass must memoise on the node or it can take
exponential time.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum
from functools import cached_property
from math import gcd
from typing import Any, Literal, TypeGuard

from attnc.dsl.elements import Element
from attnc.dsl.errors import InputError
from attnc.dsl.source import Span

INT_MIN = -(2**31)
INT_MAX = 2**31 - 1


class Type(StrEnum):
    BOOL = "bool"
    I32 = "i32"
    F32 = "f32"

    @property
    def element(self) -> str:
        """As NumPy, torch and JAX name it."""
        return {Type.BOOL: "bool", Type.I32: "int32", Type.F32: "float32"}[self]


class DType(StrEnum):
    """How queries, outputs and caches are stored."""

    BF16 = "bf16"
    F16 = "f16"
    F32 = "f32"
    FP8_E4M3 = "fp8_e4m3"  # what a format comes to that only rounds each channel to e4m3
    E4M3 = FP8_E4M3  # to a target it is a type of element, and no format

    @property
    def stored_as(self) -> Element:
        return Element(self.removeprefix("fp8_"))

    @property
    def element(self) -> str:
        """Of a tensor, as torch and JAX name it."""
        return str(self.stored_as.array_type)

    @property
    def bytes(self) -> int:
        """Of one element of a tensor."""
        return _BYTES[self]


_BYTES = {dtype: dtype.stored_as.bits // 8 for dtype in DType}
E4M3_MAX = Element.E4M3.largest


class Layout(StrEnum):
    """Where keys and values lie. A fused cache is [pages, page, words, packing, lanes].

    Axes 2 and 3 together number a token's rows. Rows and lanes that hold nothing are padding.
    """

    SPLIT = "split"  # two caches, [pages, page, kv_heads, dim]
    INTERLEAVED = "interleaved"  # row 2g is the key of KV head g, and row 2g + 1 its value
    CONCAT = "concat"  # row g is the key of KV head g, then from lane `head_dim` its value


# A fused cache fills the 32-bit words and the 128 lanes of a TPU's registers.
WORD_BYTES = 4
LANES = 128
# The page of a dense call's variant, and so the most keys of one row of its batch.
DENSE_PAGE = 2**30


class Op(Enum):
    """Operators. Conversions are explicit, so the operands of one operator have one type."""

    # Two ints or two floats. Ints wrap.
    ADD = "+"
    SUB = "-"
    MUL = "*"
    # Toward minus infinity. Ints: a zero divisor gives 0. Floats: floor(a / b), and a - that * b.
    FLOORDIV = "//"
    MOD = "%"
    # Ints: the exponent is a Const that is not negative. Floats: C's pow.
    POW = "**"
    # Of a NaN and a number, the number.
    MIN = "min"
    MAX = "max"
    # One int or one float.
    NEG = "neg"
    ABS = "abs"
    # Floats.
    DIV = "/"
    SQRT = "sqrt"
    EXP = "exp"
    EXP2 = "exp2"
    LOG = "log"
    LOG2 = "log2"
    TANH = "tanh"
    SIGMOID = "sigmoid"
    SIN = "sin"
    COS = "cos"
    ERF = "erf"
    # Two ints (on bools, `& | ^` become AND, OR and NE). Counts are modulo 32; `>>` keeps the sign.
    BITAND = "&"
    BITOR = "|"
    BITXOR = "^"
    SHL = "<<"
    SHR = ">>"
    # Two ints or two floats; EQ and NE also take two bools.
    LT = "<"
    LE = "<="
    GT = ">"
    GE = ">="
    EQ = "=="
    NE = "!="
    # Bools. AND and OR take two or more.
    AND = "and"
    OR = "or"
    NOT = "not"
    # (condition, if true, if false)
    SELECT = "if"
    # Float to int: saturates, and NaN gives 0.
    FLOOR = "floor"
    # Int to float.
    FLOAT = "float"


COMPARISONS = frozenset({Op.LT, Op.LE, Op.GT, Op.GE, Op.EQ, Op.NE})

# Every float operator beneath one of these is "exact": its result is the float64 result of its
# f32 operands, rounded to f32, in the reference and on every target. Other floats only feed the
# softmax: the reference keeps them in float64, and a target may approximate them.
DECISIONS = COMPARISONS | {Op.FLOOR}

Dim = int | Literal["requests", "tokens", "_"]


@dataclass(frozen=True, eq=False)
class Input:
    """A tensor passed by name at each call; with no `dims`, a scalar."""

    name: str
    type: Type
    dims: tuple[Dim, ...]
    span: Span
    by_slot: tuple[int, ...] = field(default=(), kw_only=True)  # the axes declared as `slots`

    @property
    def written_dims(self) -> tuple[int | str, ...]:
        return tuple("slots" if at in self.by_slot else dim for at, dim in enumerate(self.dims))

    @property
    def declaration(self) -> str:
        """As a spec has it after the name, such as `f32[slots, 8]`."""
        dims = ", ".join(map(str, self.written_dims))
        return f"{self.type}[{dims}]" if dims else str(self.type)


@dataclass(frozen=True, eq=False)
class SlotSource(Input):
    """What `k_slot` and `q_slot` read: a table, and whether keys are unpaged.

    A call fills both from its metadata. The table is `block_table`, or `kv_starts` as a column.
    """


@dataclass(frozen=True, eq=False)
class Expr:
    type: Type
    span: Span


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """A folded constant. `exact` is its value beneath a decision; it differs only for floats."""

    value: bool | int | float
    exact: bool | int | float


@dataclass(frozen=True, eq=False)
class Builtin(Expr):
    """One of `q k h g r t q_len kv_len` (i32) or `s` (f32); in a format, `i` or `c`."""

    name: str


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """An element of an input, one i32 index a dimension; 0 or false outside it."""

    input: Input
    indices: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """An operator with at least one operand that is not a Const."""

    op: Op
    args: tuple[Expr, ...]


NEW_ROW = "x"  # the Input that a format's stores read
# The widest access that a kernel makes, in bytes.
WIDEST = 16


@dataclass(frozen=True, eq=False)
class Extreme(Input):
    """Element `a` is the `peak`, `low` or `high` of `width` channels of the new row, from `a`.

    It is NaN if one of them is, and never -0.
    """

    width: int


@dataclass(frozen=True, eq=False)
class Part(Input):
    """Elements of one type, which a format keeps for each row."""

    element: Element
    plane: int
    offset: int  # in bytes, within the row's share of that plane
    saturates: bool = True

    @property
    def count(self) -> int:
        return int(self.dims[0])

    @property
    def bytes(self) -> int:
        return self.count * self.element.bits // 8


@dataclass(frozen=True, eq=False)
class Format:
    """How rows of one width lie in a cache. A row is one token's key or value, for one KV head.

    With several planes a page is one run of bytes: each plane's share of all its rows, in turn.
    """

    name: str
    dim: int
    page_rows: int
    parts: tuple[Part, ...]  # as they lie
    stores: Mapping[Part, Expr]  # each after the parts that it reads
    value: Expr
    plain: DType | None = None  # the type of its tensor, if that is not bytes
    # Whether a page is all its channels in e4m3, then on whole words an f32 factor for each row.
    has_scale_planes: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def element(self) -> str:
        """Like `bytes`, of its tensor, as a DType has it."""
        return self.plain.element if self.plain else "uint8"

    @property
    def bytes(self) -> int:
        return self.plain.bytes if self.plain else 1

    @cached_property
    def planes(self) -> tuple[int, ...]:
        """The bytes that a row has in each."""
        return tuple({part.plane: part.offset + part.bytes for part in self.parts}.values())

    @property
    def is_planar(self) -> bool:
        return len(self.planes) > 1

    @property
    def row_bytes(self) -> int:
        return sum(self.planes)

    def plane_start(self, plane: int) -> int:
        """In bytes, from the start of a page."""
        return self.page_rows * sum(self.planes[:plane])

    def plane_alignment(self, plane: int) -> int:
        """What every row of a plane starts on, in a cache with no gaps."""
        page = self.page_rows * self.row_bytes
        return gcd(WIDEST, page, self.plane_start(plane), self.planes[plane])

    def unit(self, part: Part) -> int:
        """The bytes of an element that one access may move."""
        return gcd(max(part.element.bits // 8, 1), part.offset, self.plane_alignment(part.plane))

    @cached_property
    def alignment(self) -> int:
        """What a cache's address and strides must be multiples of."""
        return max(map(self.unit, self.parts))

    @cached_property
    def full_alignment(self) -> int:
        """What they are multiples of in a cache with no gaps, as far as a kernel can tell."""
        return max(map(self.plane_alignment, range(len(self.planes))))


@dataclass(frozen=True, eq=False)
class Variant:
    """One block, checked, with every default filled in.

    An `indexer` block has a `top`. It stores no values, so it is `latent`, with one KV head.
    """

    name: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    latent: bool
    dtype: DType
    kv_dtype: DType | Format
    layout: Layout
    page: int
    scale: Expr  # f32; reads only constants and scalar inputs
    mask: Expr  # bool
    score: Expr  # f32
    sink: Expr | None  # f32
    keys: Input | None  # i32[tokens, N] or i32[tokens, kv_heads, N]
    inputs: tuple[Input, ...]
    # A self-contained spec that compiles to this variant, printed from the syntax tree: printable
    # ASCII with no comment, quote or backslash, so it is safe inside any generated comment.
    listing: str
    key_block: int = 1  # an entry `e` of `keys` lists the positions from `e * key_block`
    batch_invariant: bool = False
    top: int | None = None
    # Whether this serves `op.dense`. Request `r` then has all its keys in page `r`, which ends with
    # them, and all requests have one `q_len` and one `kv_len`. No spec can say so.
    dense: bool = False
    # Beside keys that have a Format. If the two caches differ at all, each has one.
    v_format: Format | None = None
    # Whether kernels may round queries and weights to e4m3, to multiply a cache of it as it is.
    e4m3_products: bool = False

    def for_dense(self) -> "Variant":
        """Expressions that read `page` keep the spec's value, as they are already folded."""
        plain = replace(self, kv_dtype=self.dtype, v_format=None, layout=Layout.SPLIT)
        name = f"{self.name}_dense"
        return replace(plain, name=name, page=DENSE_PAGE, dense=True, e4m3_products=False)

    @property
    def product_dtype(self) -> DType:
        return DType.FP8_E4M3 if self.e4m3_products else self.dtype

    @property
    def v_dtype(self) -> DType | Format:
        return self.formats.get("v", self.kv_dtype)

    @cached_property
    def formats(self) -> Mapping[str, Format]:
        """Of "k", and of "v" unless `latent`. Empty if the caches hold elements of one DType."""
        if not isinstance(self.kv_dtype, Format):
            return {}
        return {"k": self.kv_dtype} | ({"v": self.v_format} if self.v_format else {})

    @property
    def scales_sums(self) -> bool:
        """Whether this indexer multiplies its keys as they are stored, and then by their scales."""
        return self.is_indexer and bool(self.formats) and self.formats["k"].has_scale_planes

    @property
    def is_planar(self) -> bool:
        return any(each.is_planar for each in self.formats.values())

    def row_bytes(self, cache: str) -> int:
        """Of one token and KV head, in "k" or "v", with no padding."""
        if self.formats:
            return self.formats[cache].row_bytes
        return self.kv_dtype.bytes * (self.head_dim if cache == "k" else self.value_dim)

    def shape_of(self, cache: str) -> tuple[int, ...]:
        """Of "k" or "v" as `layout = split` has it, after the pages axis."""
        if cache != "k" and (cache != "v" or self.latent):
            expected = '"k", as a latent variant has one cache' if self.latent else '"k" or "v"'
            raise InputError(f"`cache`: expected {expected}, got {cache!r}")
        element = self.kv_dtype if cache == "k" else self.v_dtype
        return self.page, self.kv_heads, self.row_bytes(cache) // element.bytes

    @property
    def is_indexer(self) -> bool:
        return self.top is not None

    @property
    def keys_by_head(self) -> bool:
        """Whether `keys` has a list for each KV head."""
        return self.keys is not None and len(self.keys.dims) == 3

    @property
    def group(self) -> int:
        """Query heads to a KV head."""
        return self.heads // self.kv_heads

    @property
    def fused(self) -> bool:
        """Whether `k_cache` is packed, and holds the values too."""
        return self.layout is not Layout.SPLIT

    @property
    def has_plain_cache(self) -> bool:
        """Whether keys and values are stored as they are, and so may have gradients."""
        return not (self.is_indexer or self.fused) and self.kv_dtype is self.dtype

    @property
    def cache_shape(self) -> tuple[int, ...]:
        """Of `k_cache`, after the pages axis. An unpaged cache has no `page` axis either."""
        if self.layout is Layout.SPLIT:
            return self.shape_of("k")
        if self.layout is Layout.INTERLEAVED:
            rows, width = 2 * self.kv_heads, max(self.head_dim, self.value_dim)
        else:
            rows, width = self.kv_heads, self.head_dim + self.value_dim
        packing = WORD_BYTES // self.kv_dtype.bytes
        return self.page, -(-rows // packing), packing, -(-width // LANES) * LANES

    @property
    def expressions(self) -> tuple[Expr, ...]:
        sink = () if self.sink is None else (self.sink,)
        return self.mask, self.score, self.scale, *sink

    @property
    def mask_reads_head(self) -> bool:
        return mentions(self.mask, "h", "g")

    @cached_property
    def slot_sources(self) -> tuple[Input, ...]:
        return tuple(input for input in self.inputs if isinstance(input, SlotSource))

    @property
    def declared_inputs(self) -> tuple[Input, ...]:
        return tuple(input for input in self.inputs if not isinstance(input, SlotSource))

    def slot_values(self, table: Any, is_unpaged: bool) -> dict[str, Any]:
        """For the inputs in `slot_sources`, by name."""
        return {each.name: table if each.dims else is_unpaged for each in self.slot_sources}

    @property
    def read_inputs(self) -> tuple[Input, ...]:
        """Those that some field reads, in the spec's order. A call needs no others."""
        nodes = walk(*self.expressions)
        read = {self.keys, *(node.input for node in nodes if isinstance(node, Read))}
        return tuple(input for input in self.inputs if input in read)


def operands(expr: Expr) -> tuple[Expr, ...]:
    if isinstance(expr, Apply):
        return expr.args
    return expr.indices if isinstance(expr, Read) else ()


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every node beneath `roots`, once."""
    seen: set[Expr] = set()
    stack = list(roots)
    while stack:
        expr = stack.pop()
        if expr not in seen:
            seen.add(expr)
            yield expr
            stack.extend(operands(expr))


def is_builtin(expr: Expr | None, *names: str) -> TypeGuard[Builtin]:
    return isinstance(expr, Builtin) and expr.name in names


def mentions(expr: Expr, *names: str) -> bool:
    return any(is_builtin(node, *names) for node in walk(expr))
