"""The workloads: variants described by their figures, batches by their lengths. Needs no torch."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path
from typing import Any

from attnc.dsl.errors import InputError

# The part of a run that holds a workloads file's own cases.
CASES = "cases"
# The part whose cases are dense calls, and go backward too.
TRAINING = "training"

# A count of requests, their query length, and their shortest and longest context.
Entry = tuple[int, int, int, int]
# A way down a tree of prefixes: each branch's number, and the key at which it ends.
Prefix = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Figures:
    """A variant in the terms that hand-written kernels know. Zero turns a feature off."""

    q_heads: int
    kv_heads: int
    dim: int
    page: int
    v_dim: int = 0  # a latent cache: a value is this many of its key's first channels
    window: int = 0  # counts the query's own token
    keep_first: int = 0  # keys that stay visible outside the window
    chunk: int = 0
    softcap: float = 0.0
    sink: bool = False
    topk: int = 0
    f16: bool = False  # in place of bf16
    fp8: bool = False  # the cache is fp8_e4m3
    image: int = 0  # runs of this many tokens see each other both ways
    tree: bool = False  # a request's new tokens are a tree of drafts
    block: int = 0  # each head sees some blocks of this many queries and keys
    index: int = 0  # not attention, but an indexer that picks this many keys

    @property
    def reads_tables(self) -> bool:
        """The mask depends on tensors."""
        return bool(self.image or self.tree or self.block)

    def spec(self, name: str) -> str:
        """The same variant in the spec language."""
        lines = [
            f"heads = {self.q_heads}",
            f"kv_heads = {self.kv_heads}",
            f"head_dim = {self.dim}",
            f"page = {self.page}",
        ]
        if self.v_dim:
            lines += ["latent = true", f"value_dim = {self.v_dim}"]
        if self.f16:
            lines.append("dtype = f16")
        if self.fp8:
            lines.append("kv_dtype = fp8_e4m3")
        lines += self._mask()
        if self.softcap:
            lines.append(f"score = softcap(s, {float(self.softcap)})")
        if self.sink:
            lines += ["input sinks: f32[heads]", "sink = sinks[h]"]
        if self.topk:
            lines += [f"input picks: i32[tokens, {self.topk}]", "keys = picks"]
        kind = "attention"
        if self.index:
            kind = "indexer"
            lines.remove(f"kv_heads = {self.kv_heads}")
            lines += [f"top = {self.index}", "input weight: f32[tokens, heads]"]
            lines.append("score = weight[t, h] * max(s, 0)")
        return f"{kind} {name} {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"

    def _mask(self) -> list[str]:
        inputs, terms = [], []
        if self.image:
            inputs += ["start: i32[tokens]", "stop: i32[tokens]"]
            terms.append("(causal or start[t] <= k < stop[t])")
            if self.window:
                terms.append(f"q - k < {self.window}")
        elif self.window and self.keep_first:
            terms.append(f"(window({self.window}) or first({self.keep_first}))")
        elif self.window:
            terms.append(f"window({self.window})")
        if self.chunk:
            terms.append(f"chunk({self.chunk})")
        if self.reads_tables and not terms:
            terms.append("causal")
        if self.tree:
            inputs += ["is_tree: bool[requests]", "tree: bool[tokens, _]"]
            terms.append("(not is_tree[r] or k < kv_len - q_len or tree[t, k - (kv_len - q_len)])")
        if self.block:
            inputs.append("blocks: bool[heads, _, _]")
            terms.append(f"blocks[h, q // {self.block}, k // {self.block}]")
        lines = [f"input {declared}" for declared in inputs]
        return [*lines, "mask = " + " and ".join(terms)] if terms else lines


@dataclass(frozen=True)
class Mods:
    """A dense call in the terms that trainers' kernels know. Zero turns a feature off."""

    causal: bool = True
    window: int = 0
    softcap: float = 0.0
    sink: bool = False
    # What only FlexAttention can express: a further mask of (inputs, r, q, k), and in place of the
    # cap a score of (inputs, s, h, q, k).
    mask: Callable[..., Any] | None = None
    score: Callable[..., Any] | None = None
    documents: tuple[int, ...] = ()  # their lengths in each row, for the input `doc`


@dataclass(frozen=True)
class Batch:
    """Each request's new tokens, and all its tokens."""

    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    # None, or one for each request. As far as two are alike, their whole pages are the same.
    prefixes: tuple[Prefix, ...] = ()
    plans_with_table: bool = False


@dataclass(frozen=True)
class Case:
    """One line of the table. Without `figures` or `mods`, no rival can be asked to run it."""

    name: str  # variant/batch
    spec: str
    figures: Figures | None
    batch: Batch
    part: str = CASES
    baseline: str | None = None  # an earlier case, whose time this one's is set against
    mods: Mods | None = None  # in the part `training`


@dataclass(frozen=True)
class Suite:
    variants: Mapping[str, Figures]
    batches: Mapping[str, Batch]
    cases: tuple[Case, ...]
    entries: Mapping[str, Sequence[Entry]] = field(default_factory=dict)  # what `batches` came from


def load_suite(path: Path | None = None) -> Suite:
    """Read a workloads file; by default, the one that ships with the package."""
    source = path or files("attnc.bench") / "workloads.json"
    try:
        return _parse(json.loads(source.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as problem:
        raise InputError(f"cannot use the workloads in {source}: {problem}") from None


def select(cases: Sequence[Case], patterns: Iterable[str]) -> tuple[Case, ...]:
    """The cases that some glob matches by variant, by batch or as `variant/batch`, and their
    baselines; with no glob, all.
    """
    chosen: set[str] = set()
    for pattern in patterns:
        matched = {
            case.name
            for case in cases
            if any(fnmatchcase(part, pattern) for part in (case.name, *case.name.split("/")))
        }
        if not matched:
            known = ", ".join(case.name for case in cases)
            raise InputError(f"no case matches `{pattern}`. The cases are: {known}")
        chosen |= matched
    chosen |= {case.baseline for case in cases if case.name in chosen and case.baseline}
    return tuple(case for case in cases if not chosen or case.name in chosen)


def _parse(document: Any) -> Suite:
    for section in ("variants", "batches", "cases"):
        if not isinstance(document, dict) or not isinstance(document.get(section), dict):
            raise ValueError(f"expected an object `{section}`")
    variants = {name: _figures(name, entry) for name, entry in document["variants"].items()}
    batches = {name: _batch(name, entry) for name, entry in document["batches"].items()}
    cases = []
    for variant, names in document["cases"].items():
        if variant not in variants:
            raise ValueError(f"`cases` names the unknown variant `{variant}`")
        if not isinstance(names, list):
            raise ValueError(f"the cases of `{variant}` must be a list of batch names")
        figures = variants[variant]
        for name in map(str, names):
            if name not in batches:
                raise ValueError(f"`cases` names the unknown batch `{name}`")
            cases.append(Case(f"{variant}/{name}", figures.spec(variant), figures, batches[name]))
    if not cases:
        raise ValueError("`cases` is empty")
    return Suite(variants, batches, tuple(cases), document["batches"])


def _figures(name: str, entry: Any) -> Figures:
    try:
        figures = Figures(**entry)
    except TypeError:
        known = [figure.name for figure in fields(Figures)]
        raise ValueError(
            f"variant `{name}` must give {', '.join(known[:4])}, "
            f"and may give only {', '.join(known[4:])}"
        ) from None
    for figure, value in entry.items():
        if not isinstance(value, (int, float) if figure == "softcap" else int) or value < 0:
            raise ValueError(f"`{figure}` of variant `{name}` cannot be {value!r}")
    if figures.image and (figures.keep_first or figures.chunk):
        raise ValueError(f"variant `{name}` cannot have `image` with `keep_first` or `chunk`")
    if figures.index and figures != Figures(
        figures.q_heads, 1, figures.dim, figures.page, f16=figures.f16, index=figures.index
    ):
        raise ValueError(f"the indexer `{name}` must have one KV head, and no feature but `f16`")
    return figures


def _batch(name: str, entries: Any) -> Batch:
    def is_entry(entry: Any) -> bool:
        return (
            isinstance(entry, list)
            and [type(number) for number in entry] == [int] * 4
            and entry[0] >= 1
            and 1 <= entry[1] <= entry[2] <= entry[3]
        )

    if not (isinstance(entries, list) and entries and all(map(is_entry, entries))):
        raise ValueError(
            f"batch `{name}` must be a list of [count, query length, shortest context, "
            "longest context], all positive, with no query longer than its context"
        )
    return spread(entries)


def spread(entries: Iterable[Entry]) -> Batch:
    """The contexts of each entry lie evenly over its range."""
    q_lens, kv_lens = [], []
    for count, q_len, shortest, longest in entries:
        q_lens += [q_len] * count
        kv_lens += [shortest + (longest - shortest) * i // max(count - 1, 1) for i in range(count)]
    return Batch(tuple(q_lens), tuple(kv_lens))
