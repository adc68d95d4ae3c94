"""The argument table: what each operation takes.

A kernel's signature, its C struct, the host's packing, the checks of a call and the comments of a
header are all printed from it. To give attention another scalar, add a `Number` to `NUMBERS`: any
function of the statement IR may then read it, as `parameter(name)`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.values import Value
from attnc.dsl.ir import DType, Format, Input, SlotSource, Type, Variant

# A fixed size, a size that a call's tensors must agree on ("_" is any), or a fixed one with a name.
Dim = int | str | tuple[str, int]


class Role(StrEnum):
    ADDRESS = "address"
    SIZE = "size"  # an i32
    STRIDE = "stride"  # an i64, in elements
    VALUE = "value"


@dataclass(frozen=True)
class Field:
    """One machine word of an argument."""

    name: str
    role: Role
    axis: int = 0


@dataclass(frozen=True)
class Argument:
    name: str  # as Python passes it
    type: Type | DType | Format
    note: str
    input: Input | None = field(default=None, kw_only=True)  # if the spec declares it

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(self.name, Role.VALUE),)

    @property
    def comment(self) -> str:
        return self.note


@dataclass(frozen=True)
class Count(Argument):
    """An int that the host knows. It is 0 where it is not given."""


@dataclass(frozen=True)
class Number(Argument):
    """A Python number, or a device tensor: of one element or, if `by_head`, one a KV head."""

    default: float | None = None  # None if it must be given
    by_head: bool = False

    @property
    def value(self) -> str:
        """The name under which a function of the statement IR reads it."""
        return input_name(self.input) if self.input else self.name

    @property
    def address(self) -> str:
        return f"{self.name}s" if self.by_head else f"at_{self.name}"

    @property
    def fields(self) -> tuple[Field, ...]:
        stride = [Field(f"{self.name}_stride", Role.STRIDE)] if self.by_head else []
        return Field(self.address, Role.ADDRESS), *stride, Field(self.value, Role.VALUE)

    @property
    def comment(self) -> str:
        element = f"{self.address}[g * stride]" if self.by_head else f"*{self.address}"
        return f"{self.note}: {element}, or if that is null {self.value}"


@dataclass(frozen=True)
class Tensor(Argument):
    dims: tuple[Dim, ...] = ()
    strides: tuple[str, ...] = ()  # the names of its leading axes' strides; later axes are dense
    sizes: tuple[tuple[int, str], ...] = ()  # the axes whose sizes a kernel needs, with their names
    optional: bool = False
    written: bool = False

    @property
    def address(self) -> str:
        return input_name(self.input) if self.input else self.name

    @property
    def fields(self) -> tuple[Field, ...]:
        sizes = (Field(name, Role.SIZE, axis) for axis, name in self.sizes)
        strides = (Field(name, Role.STRIDE, axis) for axis, name in enumerate(self.strides))
        return Field(self.address, Role.ADDRESS), *sizes, *strides

    @property
    def comment(self) -> str:
        dims = ", ".join(str(dim[1] if isinstance(dim, tuple) else dim) for dim in self.dims)
        shape = f"{'Null, or ' if self.optional else ''}{self.type}[{dims}]"
        return f"{shape}: {self.note}" if self.note else shape


@dataclass(frozen=True)
class Cache(Tensor):
    """Kernels see [pages, slots, KV heads, channels]. A host first takes a fused cache apart, and
    gives an unpaged one an axis.
    """


@dataclass(frozen=True)
class Operation:
    name: str
    arguments: tuple[Argument, ...]

    def __iter__(self) -> Iterator[Argument]:
        return iter(self.arguments)

    def __getitem__(self, name: str) -> Argument:
        return next(argument for argument in self if argument.name == name)

    @property
    def numbers(self) -> tuple[Number, ...]:
        return tuple(argument for argument in self if isinstance(argument, Number))


_SCALING = "A real value is the stored one times this"
SCALES = tuple(Number(f"{x}_scale", Type.F32, _SCALING, 1.0, by_head=True) for x in "kv")
# The scalars of every attention call, each an optional keyword.
NUMBERS: tuple[Number, ...] = (*SCALES,)


def parameter(name: str) -> Value:
    (number,) = (number for number in NUMBERS if number.name == name)
    assert isinstance(number.type, Type)
    return b.param(number.value, type=number.type)


def of_input(input: Input) -> Tensor | Number:
    is_source = isinstance(input, SlotSource)
    if not input.dims:
        note = "Whether `kv_starts` is given" if is_source else f"The input `{input.name}`"
        return Number(input.name, input.type, note, input=input)
    axes = range(len(input.dims))
    strides = tuple(input_name(input, f"stride{axis}") for axis in axes)
    sizes = tuple((axis, input_name(input, f"len{axis}")) for axis in axes)
    note = "`block_table`, or `kv_starts` as a column" if is_source else f"the input `{input.name}`"
    return Tensor(input.name, input.type, note, input.dims, strides, sizes, input=input)


def _rows(
    name: str, type: DType, note: str, stem: str, *dims: Dim, written: bool = False
) -> Tensor:
    strides = f"{stem}_token_stride", f"{stem}_head_stride"
    return Tensor(name, type, note, ("tokens", *dims), strides, written=written)


def _widths(variant: Variant) -> dict[str, tuple[str, int]]:
    """Of each cache. A latent variant's values lie in its keys."""
    widths = {"k": ("head_dim", variant.head_dim), "v": ("value_dim", variant.value_dim)}
    return {"k": widths["k"]} if variant.latent else widths


def _caches(variant: Variant, written: bool) -> Iterator[Cache]:
    axes: tuple[str, ...] = "page", "slot", "head"
    if variant.is_indexer:  # it has one key a token, and a format may lay out its pages itself
        axes = axes[: 1 if variant.is_planar else 2]
    for x, width in _widths(variant).items():
        format = variant.formats.get(x)
        row = ("bytes", format.row_bytes) if format and not format.plain else width
        dims = "pages", ("page", variant.page), ("kv_heads", variant.kv_heads), row
        strides = tuple(f"{x}_{axis}_stride" for axis in axes)
        sizes, note = (((0, "pages"),), "unpaged, `pages` counts rows") if x == "k" else ((), "")
        yield Cache(
            f"{x}_cache", format or variant.kv_dtype, note, dims, strides, sizes, written=written
        )


def _ints(name: str, note: str, *dims: Dim, optional: bool = False) -> Tensor:
    return Tensor(name, Type.I32, note, dims, optional=optional)


def operations(variant: Variant) -> dict[str, Operation]:
    """The order of arguments is that of SYCL's structs, which users fill by position.

    A dense variant reads no metadata: its lengths are numbers, and its tables are always null.
    """
    dtype, heads, top = variant.dtype, ("heads", variant.heads), ("top", variant.top or 0)
    batch: tuple[Argument, ...] = (
        Count("requests", Type.I32, ""),
        Count("tokens", Type.I32, "The rows of q, padding included"),
        _ints("cu_q_lens", "from 0, never falling; later rows are padding", "requests + 1"),
        _ints("kv_lens", "counting the new tokens, which are cached", "requests"),
    )
    q = _rows("q", dtype, "requests packed end to end", "q", heads, ("head_dim", variant.head_dim))
    if variant.dense:
        batch = (
            *batch[:2],
            Count("cu_q_lens", Type.I32, "The step between offsets: every request's rows"),
            Count("kv_lens", Type.I32, "Every request's keys, which lie in the page of its number"),
        )
        strides = "q_request_stride", *q.strides
        q = Tensor("q", dtype, "", ("requests", "q_len", *q.dims[1:]), strides)
    columns = ("requests", "_"), ("table_stride",), ((1, "table_width"),)
    table = Tensor("block_table", Type.I32, "", *columns, optional=not variant.is_indexer)
    inputs = tuple(map(of_input, variant.read_inputs))
    scales = SCALES[: len(_widths(variant))]

    append = (
        Count("tokens", Type.I32, ""),
        Tensor("slots", Type.I32, "each page * page size + offset", ("tokens",), ("slots_stride",)),
        Count("wide_slots", Type.I32, "Whether they are i64"),
        *(
            _rows(x, dtype, "", f"new_{x}", ("kv_heads", variant.kv_heads), width)
            for x, width in _widths(variant).items()
        ),
        *_caches(variant, written=True),
        *scales,
    )
    listed: dict[str, tuple[Argument, ...]]
    if variant.is_indexer:
        picks = Tensor(
            "picks", Type.I32, "", ("tokens", top), ("picks_token_stride",), written=True
        )
        listed = {"index": (*batch, q, *_caches(variant, False), *scales, table, picks, *inputs)}
    else:
        plan = (
            *batch,
            _ints("key_range", "see only keys in [start, stop)", "requests", 2, optional=True),
            Count("max_q_len", Type.I32, "0, or a guess at the most rows of a request"),
            Count("splits", Type.I32, "How many ways to split every tile's keys; 0 lets the plan"),
        )
        lse = "natural log, sink included", (heads, "tokens")
        call = (
            *(q, *_caches(variant, written=False), *SCALES, table),
            _ints("kv_starts", "in place of a table, rows of a cache", "requests", optional=True),
            _rows("out", dtype, "", "out", heads, ("value_dim", variant.value_dim), written=True),
            Tensor("lse", Type.F32, *lse, optional=True, written=True),
            *NUMBERS[len(SCALES) :],
        )
        listed = {"plan": (*plan, *inputs), "attention": (*plan, *call, *inputs)}
    return {name: Operation(name, each) for name, each in (listed | {"append": append}).items()}


def backward_operation(variant: Variant) -> Operation:
    """Of the dense call, or of the packed call on unpaged keys. Tensors have the call's axes."""
    forward = operations(variant)["attention"]

    def rows(
        name: str, note: str = "", *, like: str, optional: bool = False, written: bool = False
    ) -> Tensor:
        is_cache, stem = like in "kv", name.removesuffix("_cache")
        heads: Dim = ("kv_heads", variant.kv_heads) if is_cache else ("heads", variant.heads)
        if variant.dense:
            axes = {
                "request": "requests",
                "head": heads,
                "token": "kv_len" if is_cache else "q_len",
            }
        elif like == "lse":
            axes = {"head": heads, "token": "tokens"}
        else:
            axes = {"token": "rows" if is_cache else "tokens", "head": heads}
        strides, dims = tuple(f"{stem}_{axis}_stride" for axis in axes), tuple(axes.values())
        if like == "lse":
            return Tensor(name, Type.F32, note, dims, strides, optional=optional)
        width = ("head_dim", variant.head_dim) if like in "qk" else ("value_dim", variant.value_dim)
        sizes = ((0, "pages"),) if name == "k_cache" and not variant.dense else ()
        return Tensor(name, variant.dtype, note, (*dims, width), strides, sizes, written=written)

    cached = tuple(_widths(variant))
    starts = _ints("kv_starts", "the row of each request's first key", "requests")
    arguments = (
        *(forward[name] for name in ("requests", "tokens", "cu_q_lens", "kv_lens", "key_range")),
        *(() if variant.dense else (starts,)),
        rows("q", like="q"),
        *(rows(f"{x}_cache", like=x) for x in cached),
        *NUMBERS,
        rows("out", "as the forward call gave it", like="out"),
        rows("lse", "likewise", like="lse"),
        rows("d_out", "the gradient of `out`", like="out"),
        rows("d_lse", "that of `lse`", like="lse", optional=True),
        *(rows(f"d_{x}", like=x, written=True) for x in ("q", *cached)),
        *map(of_input, variant.read_inputs),
    )
    return Operation("backward", arguments)
