"""`q_slot` reads a new token's page, and kernels notice only missing pages whose keys they read."""

from functools import cache
from typing import Any

from attnc.call.adapt import arrays_of
from attnc.call.checks import Checks
from attnc.call.narrowing import spoiled_lengths
from attnc.call.slots import counted
from attnc.call.wording import wrong
from attnc.dsl.ir import Apply, Builtin, Const, Expr, Op, Read, Type, Variant, mentions, walk


def are_read(variant: Variant) -> bool:
    reads = (node for node in walk(*variant.expressions) if isinstance(node, Read))
    indices = (i for read in reads if read.input in variant.slot_sources for i in read.indices)
    return any(mentions(index, "q") for index in indices)


def are_seen(variant: Variant) -> bool:
    """Whether every row surely sees its own key. That spares most specs the work of `lengths`."""

    @cache
    def form(x: Expr) -> object:
        """With `k` as `q`, a number if that leaves a constant, and else a name for the value."""
        if isinstance(x, Const):
            return x.exact
        if isinstance(x, Builtin):
            return "q" if x.name == "k" else x.name
        if isinstance(x, Read):
            return named((x.input, *map(form, x.indices)))
        assert isinstance(x, Apply)
        args = [*map(form, x.args)]
        is_of_ints = x.args[0].type is Type.I32  # a float may be NaN
        if x.op is Op.AND and all(arg is True for arg in args):
            return True
        if x.op is Op.OR and any(arg is True for arg in args):
            return True
        if x.op is Op.SUB and is_of_ints and args[0] == args[1]:
            return 0
        if x.op in (Op.LE, Op.GE, Op.EQ) and is_of_ints and args[0] == args[1]:
            return True
        match x.op, args:
            case Op.LT, [int(low), int(high)]:
                return low < high
            case Op.SELECT, [_, _, otherwise] if _is_before_the_keys(x.args[0]):
                return otherwise
        return named((x.op, *args))

    names: dict[object, object] = {}

    def named(parts: object) -> object:
        return names.setdefault(parts, object())

    return variant.keys is None and form(variant.mask) is True


def _is_before_the_keys(test: Expr) -> bool:
    """Such a query has no token of its own."""
    match test:
        case Apply(op=Op.LT, args=(Builtin(name="q"), Const(value=0))):
            return True
    return False


def lengths(
    checks: Checks, k_cache: Any, batch: tuple[Any, Any, Any], key_range: Any, check: object
) -> Any:
    """`kv_lens`, but -1, which gives NaN, for a request that has a new token in no page."""
    cu_q_lens, kv_lens, table = batch
    if not getattr(k_cache, "ndim", 0):
        return kv_lens  # the call's checks refuse it
    pages = len(k_cache)
    arrays, page = arrays_of("cu_q_lens", cu_q_lens), checks.variant.page
    checks.table(table, checks.batch(cu_q_lens, kv_lens, key_range, arrays), arrays)
    q_lens = cu_q_lens[1:] - cu_q_lens[:-1]
    is_live = q_lens > 0
    if key_range is not None:
        start, stop = key_range.T
        is_live &= (start < stop) & (start < kv_lens) & (stop > 0)
    first, last = (kv_lens - q_lens) // page, (kv_lens - 1) // page
    column = counted(table.shape[1], table)
    is_own = is_live[:, None] & (first[:, None] <= column) & (column <= last[:, None])
    absent = is_own & ((table < 0) | (table >= pages))
    if check is True and (found := arrays.read("block_table", absent)).any():
        r, at = (int(axis[0]) for axis in found.nonzero())
        expected = f"one of the cache's {pages} pages for each new token, as the spec reads q_slot"
        got = f"block_table[{r}, {at}] = {int(table[r, at])}"
        raise wrong("block_table", expected, got, "or pass the query's values in `[tokens]`")
    return spoiled_lengths(kv_lens, absent.any(1))
