"""Cases drawn from a seed, to show whether a lead holds on work that nothing was tuned on.

A drawn case keeps only the kind of batch and the features of a bundled one. Every number is drawn
again, and is refused only for its size or because FlashAttention-3 could not run it.
"""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from attnc.bench.suite import Batch, Case, Entry, Figures, load_suite

_PAGES = (16, 32, 64, 128, 256)
# As among published models, 128 is the commonest.
_DIMS = (64, 64, 96, 128, 128, 128, 192, 256)
_KV_HEADS = (1, 2, 4, 8, 16)
_GROUPS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
# About twice those of the largest bundled cases. Operations are counted with no mask.
_MOST_BYTES = 6 << 30
_MOST_FLOPS = 5e12


def draw_cases(count: int, seed: int) -> tuple[Case, ...]:
    rng, suite = Random(seed), load_suite()
    # Even steps through the cases in order of batch keep each kind of batch at its share.
    models = sorted(suite.cases, key=lambda case: (case.name.split("/")[1], rng.random()))
    offset, cases = rng.random(), []
    for number in range(count):
        model = models[int((number + offset) * len(models) / count)]
        assert model.figures is not None
        kind = model.name.split("/")[1]
        while True:
            figures, batch = _figures(model.figures, rng), _batch(suite.entries[kind], rng)
            if _is_usable(figures, batch):
                break
        name = f"d{number + 1}_{_label(figures)}"
        cases.append(Case(f"{name}/{kind}", figures.spec(name), figures, batch, "drawn"))
    return tuple(cases)


def _figures(model: Figures, rng: Random) -> Figures:
    # FlashAttention-3 keeps no first keys, and takes sinks only in bf16.
    f16 = rng.random() < 0.5 and not model.sink
    figures = replace(model, page=rng.choice(_PAGES), f16=f16, keep_first=0)
    if model.topk:
        return replace(figures, q_heads=rng.choice((64, 128)), topk=rng.choice((512, 1024, 2048)))
    if model.v_dim:
        return replace(figures, q_heads=rng.choice((16, 32, 64, 128)))
    kv_heads = rng.choice(_KV_HEADS)
    return replace(
        figures,
        q_heads=kv_heads * rng.choice(_GROUPS),
        kv_heads=kv_heads,
        dim=rng.choice(_DIMS),
        window=model.window and 32 * round(2 ** rng.uniform(1, 8)),
        chunk=model.chunk and 1024 * rng.randint(1, 12),
        softcap=model.softcap and float(rng.randrange(20, 61, 10)),
    )


def _batch(entries: Sequence[Entry], rng: Random) -> Batch:
    """Counts and lengths are from half to twice the model's, and requests come in any order."""

    def near(number: float) -> int:
        return max(1, round(number * 2 ** rng.uniform(-1, 1)))

    requests = []
    for count, q_len, shortest, longest in entries:
        rows, stretch = max(2, near(q_len)) if q_len > 1 else 1, 2 ** rng.uniform(-1, 1)
        for _ in range(near(count)):
            if q_len == longest:
                length = round(rows * rng.uniform(0.5, 1.5))
                requests.append((length, length))
            else:
                requests.append((rows, max(rows, round(stretch * rng.uniform(shortest, longest)))))
    rng.shuffle(requests)
    return Batch(tuple(q_len for q_len, _ in requests), tuple(kv_len for _, kv_len in requests))


def _is_usable(figures: Figures, batch: Batch) -> bool:
    width = figures.dim + (figures.v_dim or figures.dim)
    size = 2 * sum(batch.kv_lens) * figures.kv_heads * (figures.dim if figures.v_dim else width)
    lengths = zip(batch.q_lens, batch.kv_lens, strict=True)
    pairs = sum(q_len * (figures.topk or kv_len) for q_len, kv_len in lengths)
    return (
        8 <= figures.q_heads <= (64 if figures.sink else 128)
        and size <= _MOST_BYTES
        and 2 * pairs * figures.q_heads * width <= _MOST_FLOPS
    )


def _label(f: Figures) -> str:
    features = {"w": f.window, "c": f.chunk, "top": f.topk}
    words = [f"h{f.q_heads}x{f.kv_heads}x{f.dim}", f"p{f.page}"]
    words += [f"{letter}{size}" for letter, size in features.items() if size]
    words += [word for word, on in (("cap", f.softcap), ("sink", f.sink), ("f16", f.f16)) if on]
    return "_".join(words)
