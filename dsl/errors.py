"""The three errors that users see, and the warning."""

import difflib
from collections.abc import Iterable
from itertools import islice

from attnc.dsl.source import Span, excerpt

_MOST_CHARACTERS_COMPARED = 500_000


class AttncError(Exception):
    """A mistake that the user can mend; the command prints it with no traceback."""


class Finding(Exception):
    """What to mend in a spec. With no `span`, `file` is empty and `line` and `column` are 0."""

    def __init__(self, message: str, span: Span | None = None, remedy: str = "") -> None:
        super().__init__(message, span, remedy)  # pickle calls the class with these
        self.message = message
        self.span = span
        self.remedy = remedy
        self.file = span.source.name if span else ""
        self.line = span.line if span else 0
        self.column = span.column if span else 0

    def __str__(self) -> str:
        if self.span is None:
            parts = [self.message, self.remedy]
        else:
            parts = [f"{self.span}: {self.message}", excerpt(self.span), self.remedy]
        return "\n".join(part for part in parts if part)

    def as_json(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("message", "file", "line", "column", "remedy")}


class SpecError(Finding, AttncError):
    """A spec is wrong."""


class SpecWarning(Finding, UserWarning):
    """A spec is right by the rules, and probably not what was meant."""


class InputError(AttncError, ValueError):
    """An argument of a call is wrong. Nothing was launched or written."""


class TargetError(AttncError, RuntimeError):
    """A target cannot do this here; the message says what is missing and how to get it."""


class KernelError(TargetError):
    """Source did not compile, or did not launch. Unlike a target's limit, nothing steps past it."""


def did_you_mean(name: str, candidates: Iterable[str], otherwise: str) -> str:
    """A remedy that names the nearest candidate, if one is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    # A full comparison is quadratic in a name's length, and a spec may hold thousands of names.
    tried = islice(by_lower_case, _MOST_CHARACTERS_COMPARED // (len(name) + 1) ** 2)
    nearest = difflib.get_close_matches(name.lower(), tried, n=1, cutoff=0.7)
    return f"did you mean `{by_lower_case[nearest[0]]}`?" if nearest else otherwise


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"
