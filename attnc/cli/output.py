"""Results go to stdout; errors and progress go to stderr."""

import json
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from attnc.dsl.errors import AttncError, SpecError, TargetError


def console(*, stderr: bool = False) -> Console:
    """Specs and shapes are full of brackets, and a command must survive being copied."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def progress_bar() -> Progress:
    screen = console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    return Progress(
        *columns,
        console=screen,
        transient=True,
        disable=not screen.is_terminal,
        redirect_stdout=False,
    )


def finish(
    as_json: bool, errors: Sequence[Exception] = (), *, passed: bool = True, **results: Any
) -> NoReturn:
    """Print the errors, or with `as_json` the one object that holds everything, and exit."""
    # Blocks that extend a wrong block all report its error.
    distinct = list({str(error): error for error in errors}.values())
    ok = passed and not distinct
    if as_json:
        print(json.dumps({"ok": ok, **results, "errors": list(map(_error_fields, distinct))}))
    else:
        for error in distinct:
            print(f"error: {_error_text(error)}", file=sys.stderr)
    raise typer.Exit(0 if ok else 1)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """What the user can mend is never shown as a traceback."""

    @wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            command(**arguments)
        except BrokenPipeError:
            raise  # typer ends quietly when a reader such as `head` has left
        except (AttncError, OSError) as error:
            finish(arguments.get("as_json", False), [error])

    return guarded


def _error_text(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _error_fields(error: Exception) -> dict[str, Any]:
    kind = TargetError if isinstance(error, TargetError) else type(error)
    fields: dict[str, Any] = {"type": kind.__name__, "message": _error_text(error)}
    if isinstance(error, SpecError):
        fields |= {"type": "SpecError", **error.as_json()}
    return fields
