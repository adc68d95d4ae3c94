"""The parts of a run, each a set of cases that answers one question. Needs no torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from attnc.bench import prefixes
from attnc.bench.draw import draw_cases
from attnc.bench.suite import CASES, TRAINING, Case, Entry, Figures, Suite, load_suite, spread
from attnc.bench.training.cases import bundled
from attnc.dsl.errors import InputError

DRAWN = 20


def cases_in(
    names: Iterable[str],
    cases: Sequence[Case],
    drawn: int = DRAWN,
    seed: int = 0,
    layers: Sequence[Case] = (),
) -> tuple[Case, ...]:
    """The cases of the named parts, of which `cases` is given, and `training` may be."""
    suite = load_suite()
    parts: dict[str, Callable[[], Iterable[Case]]] = {
        CASES: lambda: cases,
        "drawn": lambda: draw_cases(drawn, seed),
        "masks": lambda: _masks(suite),
        "sparse": lambda: _sparse(suite),
        "fp8": lambda: _fp8(suite),
        "context": lambda: _context(suite),
        "prefixes": lambda: prefixes.grouped(suite),
        "trees": lambda: prefixes.trees(suite, drawn, seed),
        TRAINING: lambda: layers or bundled(),
    }
    chosen = set(names)
    if unknown := sorted(chosen - {*parts, "all"}):
        raise InputError(f"there is no part `{unknown[0]}`. Choose from: {', '.join(parts)}, all")
    return tuple(
        replace(case, part=name)
        for name, make in parts.items()
        if chosen & {name, "all"}
        for case in make()
    )


def _masks(suite: Suite) -> Iterator[Case]:
    """Two cases for each kind, in the shapes of the bundled spec that has it."""
    llama3, streaming = suite.variants["llama3"], suite.variants["streaming"]
    gemma3 = Figures(q_heads=8, kv_heads=4, dim=256, page=16, image=256)
    yield _case("window_or_first/decode_far", streaming, *suite.entries["decode_far"])
    yield _case("window_or_first/prefill", streaming, *suite.entries["prefill"])
    yield _case("images_global/prefill", gemma3, (4, 4096, 4096, 4096))
    yield _case("images_local/prefill", replace(gemma3, window=1024), (4, 4096, 4096, 4096))
    yield _case("draft_tree/32_of_16", replace(llama3, tree=True), (32, 16, 1024, 8192))
    yield _case("draft_tree/8_of_32", replace(llama3, tree=True), (8, 32, 1024, 8192))
    for size in (64, 128):
        yield _case(f"blocks_{size}/prefill", replace(llama3, block=size), (1, 8192, 8192, 8192))


def _sparse(suite: Suite) -> Iterator[Case]:
    indexer = Figures(q_heads=64, kv_heads=1, dim=128, page=64, index=2048)
    yield _case("dsa_index/decode", indexer, (32, 1, 32768, 32768))
    yield _case("dsa_index/extend", indexer, (1, 2048, 32768, 32768))
    yield from _two_contexts(suite, "dsa", 32, 8192, 131072)


def _fp8(suite: Suite) -> Iterator[Case]:
    for name in ("llama3", "qwen2", "gpt_oss_full", "gemma2_local"):
        figures, batch = suite.variants[name], suite.batches["decode"]
        wide = Case(f"{name}/decode_bf16", figures.spec(name), None, batch)
        yield wide
        narrow = replace(figures, fp8=True).spec(name)
        yield Case(f"{name}/decode_fp8", narrow, None, batch, baseline=wide.name)


def _context(suite: Suite) -> Iterator[Case]:
    for name in ("gpt_oss_local", "streaming", "llama3"):
        yield from _two_contexts(suite, name, 16, 6400, 64000)


def _two_contexts(suite: Suite, name: str, count: int, short: int, long: int) -> Iterator[Case]:
    spec = suite.variants[name].spec(name)
    first, second = (
        Case(f"{name}/decode_at_{length}", spec, None, spread([(count, 1, length, length)]))
        for length in (short, long)
    )
    yield first
    yield replace(second, baseline=first.name)


def _case(name: str, figures: Figures, *entries: Entry) -> Case:
    return Case(name, figures.spec(name.split("/")[0]), figures, spread(entries))
