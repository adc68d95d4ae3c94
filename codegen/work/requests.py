"""One request: its rows, its candidate keys, and whether its metadata can be right.

Rows come from the offsets, which a plan is made for. All else is read when attention runs, so a
plan is right for any lengths of context, ranges and inputs.
"""

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import LENGTH, POSITION, Scope, builtins, input_name
from attnc.codegen.ir.statements import Function
from attnc.codegen.work.machine import MOST
from attnc.codegen.work.terms import Term, flag, integer, least, most, rule, where
from attnc.dsl.ir import Variant
from attnc.dsl.overruns import overruns


def token_count(variant: Variant, name: str, fewest: int = 0) -> Term:
    return integer(name, (fewest, MOST // variant.heads))


def rows(variant: Variant) -> Function:
    start, stop, tokens = integer("start"), integer("stop"), token_count(variant, "tokens")
    first_token = least(most(start, 0), tokens)
    return rule(
        "request_rows",
        "From a request's two offsets. If any is misordered, no row has a request: all give NaN.",
        first_token=first_token,
        q_len=(most(least(stop, tokens), first_token) - first_token).within(*tokens.value.range),
        is_cut=stop > tokens,
        is_misordered=(stop < start) | (integer("r", POSITION).equals(0) & start.differs(0)),
    )


def capacities(variant: Variant) -> tuple[Function, Function]:
    pages, start = integer("pages", LENGTH), integer("kv_start")
    listed = least(integer("table_width", LENGTH), MOST // variant.page) * variant.page
    rows = where(start < 0, 0, least(pages - most(start, 0), MOST))
    return (
        rule(
            "paged_capacity", "The keys that a table lists.", capacity=where(pages > 0, listed, 0)
        ),
        rule("unpaged_capacity", "The rows of an unpaged cache from `kv_start`.", capacity=rows),
    )


def span(variant: Variant) -> tuple[Term, Term, Term]:
    """A request's `kv_len`, `k_start` and `k_stop`. An indexer has no range."""
    kv_len = most(integer("length"), 0)
    if variant.is_indexer:
        return kv_len, Term(b.ZERO), kv_len
    return kv_len, most(integer("range_start"), 0), least(most(integer("range_stop"), 0), kv_len)


def candidates(variant: Variant) -> Function:
    kv_len, k_start, k_stop = span(variant)
    lacks_keys = (k_stop > integer("capacity")) | _overruns(variant, kv_len, k_start, k_stop)
    spoiled = flag("is_cut") | (integer("length") < 0) | ((k_start < k_stop) & lacks_keys)
    results = {"kv_len": kv_len, "k_start": k_start, "k_stop": where(spoiled, 0, k_stop)}
    results["spoiled"] = spoiled
    if variant.sink is not None:
        # Of all the key ranges of a row, one holds its sink.
        results["holds_sink"] = (integer("range_start") <= 0) & (integer("range_stop") > 0)
    summary = "The keys that a request with rows may see. Wrong metadata spoils it: it gives NaN."
    return rule("candidates", summary, **results)


def _overruns(variant: Variant, kv_len: Term, k_start: Term, k_stop: Term) -> Term:
    found = overruns(variant)
    if found is None:
        return Term(b.FALSE)
    last_token = token_count(variant, "first_token") + (token_count(variant, "q_len", 1) - 1)
    names = builtins(variant) | {"h": b.ZERO, "g": b.ZERO, "kv_len": kv_len.value}
    names |= {"q": (kv_len - 1).value, "t": last_token.within(*POSITION).value}
    names["q_len"] = token_count(variant, "q_len", 1).value
    for name, (input, axis) in found.sizes.items():
        names[name] = b.param(input_name(input, f"len{axis}"), LENGTH)
    scope, last = Scope(names), most(k_stop - 1, 0)
    probes = (least(most(scope.lower(key), k_start), last).value for key in found.keys)
    return Term(b.either(*(scope.at(k).lower(found.condition) for k in probes)))
