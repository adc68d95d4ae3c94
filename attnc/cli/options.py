"""The options that subcommands share, and wrong usage of any."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from attnc.dsl.errors import InputError


def option(usage: str, meaning: str, default: object = None, **keywords: Any) -> Any:
    """`usage` is the flags and then any name for the value, as in `--out -o FILE`."""
    flags = usage.split()
    metavar = None if flags[-1].startswith("-") else flags.pop()
    keywords.setdefault("show_default", default not in (None, ...))
    return typer.Option(default, *flags, metavar=metavar, help=meaning, **keywords)


def argument(metavar: str, meaning: str, default: object = ...) -> Any:
    return typer.Argument(default, metavar=metavar, help=meaning, show_default=False)


def refuse(flag: str, when: object, reason: str) -> None:
    if when:
        raise typer.BadParameter(reason, param_hint=flag)


@contextmanager
def blaming(flag: str | None) -> Iterator[None]:
    """An InputError in here is wrong usage of that option."""
    try:
        yield
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


SPECS = argument("SPEC...", "A spec file, a folder of them, or a bundled variant's name.")
NAME = option("--name", "Only the block of this name.")
SET = option(
    "--set NAME=VALUE", "Override a constant field or a `let`, in every block that has it."
)
TARGETS = option("--target TARGET", "May be repeated. Default: every target that generates source.")
CASES = option(
    "--case GLOB", "Only these cases: a variant, a batch, or both as in 'llama3/decode*'."
)
JSON = option("--json", "Print one JSON object, errors included.", False)
