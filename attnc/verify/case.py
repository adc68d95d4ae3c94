"""One attention case, and the text that names it on the command line."""

import re
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Any, NamedTuple

from attnc.dsl.errors import InputError

# The cases that are not attention calls.
OPERATIONS = ("append", "merge_states", "to_slots", "append_large")

_CHOICES = {
    "data": ("random", "sharp", "rising", "edges"),
    "layout": ("dense", "strided", "unaligned"),
    "scales": ("none", "scalar", "heads"),
    "tables": ("random", "sorted", "runs"),
}


class Request(NamedTuple):
    q_len: int
    kv_len: int


@dataclass(frozen=True)
class Case:
    """With a seed, this fixes every argument of a call. Its text is `4:130,1:17/splits=3/plan`."""

    requests: tuple[Request, ...]
    # random: normal values. sharp: large logits, so that the running maximum keeps moving.
    # rising: later keys are larger, so that it moves to the end.
    # edges: q = 0, and V is zero but for the keys on both sides of where a row's mask changes.
    # For an indexer, edges: a few keys recur, so that sums tie.
    data: str = "random"
    layout: str = "dense"
    scales: str = "none"
    # Of the tables that the mask reads at `q` or `k`. Only long, like stretches can be skipped.
    tables: str = "random"
    padding: int = 0
    # 0 leaves the choice to the target.
    splits: int = 0
    # Fewer KV heads than the spec has, each with its whole group; 0 for all.
    kv_heads: int = 0
    # A key range of at most this many keys, which lies where the request's last row sees some.
    span: int = 0
    # The requests share this many pages; 0 gives each its own.
    pages: int = 0
    # Tables start with the same pages, in a drawn tree, for up to this many keys. A plan is told.
    prefix: int = 0
    # MiB of unused memory at the start of a cache, which make page ids and offsets large.
    gap: int = 0
    key_range: bool = False
    unpaged: bool = False
    plan: bool = False
    max_q_len: bool = False
    # `op.dense`, on requests that are all alike.
    dense: bool = False
    # The backward pass in place of the forward one. Unless the call is dense, its keys are unpaged.
    gradients: bool = False

    @property
    def tokens(self) -> int:
        return sum(request.q_len for request in self.requests) + self.padding

    @property
    def longest(self) -> int:
        return max(request.kv_len for request in self.requests)

    def options(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {name: x for name, usual in DEFAULTS.items() if (x := getattr(self, name)) != usual}

    def __str__(self) -> str:
        runs = ((f"{n}:{keys}", len(list(run))) for (n, keys), run in groupby(self.requests))
        lengths = ",".join(pair if count == 1 else f"{pair}x{count}" for pair, count in runs)
        words = (k if value is True else f"{k}={value}" for k, value in self.options().items())
        return "/".join((lengths, *words))


DEFAULTS: dict[str, Any] = {field.name: field.default for field in fields(Case)[1:]}


def parse_case(text: str) -> Case | str:
    """A Case, or the name of another operation."""
    if text in OPERATIONS:
        return text
    lengths, *words = text.split("/")
    pattern = r"([0-9]{1,7}):([0-9]{1,7})(?:x([1-9][0-9]{0,4}))?"
    if not re.fullmatch(f"{pattern}(,{pattern})*", lengths):
        raise InputError(
            "`case`: expected q_len:kv_len pairs and options, as in 4:130,1:17/splits=3, "
            f"or one of {', '.join(OPERATIONS)}, got {text!r}"
        )
    runs = re.findall(pattern, lengths)
    requests = tuple(Request(int(n), int(keys)) for n, keys, x in runs for _ in range(int(x or 1)))
    return Case(requests, **dict(map(_option, words)))


def _option(word: str) -> tuple[str, Any]:
    name, equals, value = word.partition("=")
    default = DEFAULTS.get(name)
    if default is False and not equals:
        return name, True
    if type(default) is int and re.fullmatch("[0-9]{1,7}", value):
        return name, int(value)
    if value in _CHOICES.get(name, ()):
        return name, value
    forms = (
        name if default is False else f"{name}={'|'.join(_CHOICES.get(name, 'N'))}"
        for name, default in DEFAULTS.items()
    )
    raise InputError(f"`case`: expected an option among {', '.join(forms)}, got {word!r}")
