"""Find the figures of a user's spec, so that hand-written kernels can be timed on it too."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from attnc.bench.suite import Case, Figures, Suite
from attnc.dsl import parse
from attnc.dsl.ir import Apply, Builtin, Const, DType, Expr, Op, Read, Type, Variant, walk

# A mask with more constants than a window, its kept keys and a chunk is not one that rivals know.
_MOST_CONSTANTS = 3


def cases_of(variants: Sequence[Variant], suite: Suite) -> tuple[Case, ...]:
    """Every variant on every batch of the suite."""
    return tuple(
        Case(f"{variant.name}/{name}", variant.listing, figures, batch)
        for variant, figures in zip(variants, map(figures_of, variants), strict=True)
        for name, batch in suite.batches.items()
    )


def figures_of(variant: Variant) -> Figures | None:
    """Tries the spec's own constants in the masks and scores that rivals know.

    The match is by form: an equal mask that is written another way gets no figures, and no rivals.
    """
    if variant.dtype not in (DType.BF16, DType.F16) or variant.kv_dtype is not variant.dtype:
        return None
    if variant.value_dim != variant.head_dim and not variant.latent:
        return None
    if variant.keys_by_head or variant.key_block > 1 or not isinstance(variant.scale, Const):
        return None
    topk = variant.keys.dims[-1] if variant.keys else 0
    spans, caps = _constants(variant.mask, Type.I32), _constants(variant.score, Type.F32)
    if not isinstance(topk, int) or max(len(spans), len(caps)) > _MOST_CONSTANTS:
        return None
    plain = Figures(
        q_heads=variant.heads,
        kv_heads=variant.kv_heads,
        dim=variant.head_dim,
        page=variant.page,
        v_dim=variant.value_dim if variant.latent else 0,
        sink=variant.sink is not None,
        topk=topk,
        f16=variant.dtype is DType.F16,
    )
    sizes = [0, *map(int, spans)]
    for window, kept, chunk, cap in product(sizes, sizes, sizes, [0.0, *caps]):
        figures = replace(plain, window=window, keep_first=kept, chunk=chunk, softcap=cap)
        guess = parse(figures.spec("guess")).variant()
        pairs = (guess.mask, variant.mask), (guess.score, variant.score), (guess.sink, variant.sink)
        if all(_same(known, given) for known, given in pairs):
            return figures
    return None


def _constants(expr: Expr, type_: Type) -> list[float]:
    values = {e.value for e in walk(expr) if isinstance(e, Const) and e.type is type_}
    return sorted(value for value in values if 0 < value < float("inf"))


def _same(known: Expr | None, given: Expr | None) -> bool:
    """Follows `known`, which is small. Inputs may differ in name."""
    match known, given:
        case Const(), Const():
            return (known.type, known.value) == (given.type, given.value)
        case Builtin(), Builtin():
            return known.name == given.name
        case Read(), Read():
            return known.input.dims == given.input.dims and _all_same(known.indices, given.indices)
        case Apply(), Apply() if known.op is given.op:
            either_order = known.op in (Op.AND, Op.OR, Op.MUL)
            return _all_same(known.args, given.args) or (
                either_order and _all_same(known.args, given.args[::-1])
            )
    return known is None and given is None


def _all_same(known: tuple[Expr, ...], given: tuple[Expr, ...]) -> bool:
    return len(known) == len(given) and all(map(_same, known, given))
