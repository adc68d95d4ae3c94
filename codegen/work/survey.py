"""About how many keys a request's rows see, and what that adds to the batch's load."""

from functools import reduce

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import LENGTH, POSITION
from attnc.codegen.ir.hoisting import substitute
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Axis, Prim, Value, make
from attnc.codegen.mask.keysets import KeySet
from attnc.codegen.mask.walk import CANDIDATES
from attnc.codegen.work import machine
from attnc.codegen.work.requests import span, token_count
from attnc.codegen.work.terms import Term, most, rule, to_float, where
from attnc.codegen.work.tiles import Tiles
from attnc.dsl.ir import INT_MAX, Type, Variant

# A request is judged by this many rows, evenly spaced from its first to its last.
SAMPLED_ROWS = 4
# The keys of a batch's tiles in all: each tile at its request's most keys, or at its mean.
LOADS = ("tall_tiles", "tall_most", "tall_mean", "short_most")


def row_keys(variant: Variant, keys: KeySet) -> Value:
    """At most how many keys a row sees."""

    def size(lo: Value, hi: Value) -> Term:
        return Term(b.sub(b.maximum(hi, lo), lo, LENGTH))

    parts = (part.meet(CANDIDATES) for part in keys.may)
    total = reduce(Term.plus, (size(part.lo, part.hi) for part in parts), Term(b.ZERO)).value
    if len(keys.may) > 1:
        total = b.minimum(total, size(CANDIDATES.lo, CANDIDATES.hi).value)
    entries = variant.keys.dims[-1] if variant.keys else None
    if isinstance(entries, int):
        total = b.minimum(total, min(entries * variant.key_block, INT_MAX))
    return total


def _samples(variant: Variant, keys: Value, first: Term, count: Term) -> list[Term]:
    """Of `count` tokens from a request's `first`. The mask is never asked about no tokens."""
    kv_len, k_start, k_stop = span(variant)
    q_len, last = most(token_count(variant, "q_len"), 1), most(count - 1, 0)
    names = {"kv_len": kv_len, "k_start": k_start, "k_stop": k_stop, "q_len": q_len}
    head = make(Prim.STEP, Type.I32, within=(1, max(variant.heads - 1, 1)), axes=Axis.STEP)
    gaps = SAMPLED_ROWS - 1

    def at(token: Term, h: Term) -> Value:
        t = (token_count(variant, "first_token") + token).within(*POSITION)
        q = (kv_len - q_len + token).within(-INT_MAX, INT_MAX - 1)
        row = {"q": q, "t": t, "h": h, "g": h // variant.group}
        return substitute(keys, {name: x.value for name, x in (names | row).items()})

    def sample(token: Term) -> Term:
        start, others = at(token, Term(b.ZERO)), at(token, Term(head))
        if Axis.STEP not in others.axes or variant.heads == 1:
            return Term(start)
        arguments = start, b.const(variant.heads - 1), others
        return Term(
            make(Prim.SCAN, Type.I32, arguments, data=Prim.MAX, within=LENGTH, axes=Axis(0))
        )

    inner = [last // gaps * n + last % gaps * n // gaps for n in range(1, gaps)]
    return [sample((first + token).within(*POSITION)) for token in (Term(b.ZERO), *inner, last)]


def is_tall(variant: Variant) -> Function:
    tall = token_count(variant, "q_len") > machine.short_tokens
    return rule("is_tall", "Whether a request has too many tokens for the short tiles.", tall=tall)


def survey(tiles: Tiles, keys: Value) -> Function:
    variant = tiles.variant
    q_len = token_count(variant, "q_len")
    samples = _samples(variant, keys, Term(b.ZERO), q_len)
    peak = most(*samples)
    mean = reduce(Term.__add__, map(to_float, samples)) * (1 / SAMPLED_ROWS)
    tall = Term(is_tall(variant).results["tall"])
    rows = where(tall, machine.TALL_ROWS, machine.SHORT_ROWS)
    count = to_float(tiles.count(q_len, rows) * variant.kv_heads)
    of_tall = where(tall, count, 0)
    loads = of_tall, of_tall * peak, of_tall * mean, where(tall, 0, count) * peak
    return rule(
        "survey",
        "The keys of a request's heaviest row and of its mean one, and its part of each load.",
        keys=peak,
        mean_keys=mean,
        heavy_first=samples[-1] < samples[0],
        tall=tall,
        **{f"own_{name}": load for name, load in zip(LOADS, loads, strict=True)},
    )


def peak_keys(variant: Variant, keys: Value) -> Function:
    first, count = token_count(variant, "first_row"), token_count(variant, "rows")
    peak = most(*_samples(variant, keys, first, count))
    return rule("peak_keys", "About how many keys the heaviest of some tokens sees.", keys=peak)
