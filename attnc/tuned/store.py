"""The tuning file, which docs/tuning.md describes. Every later release reads every format."""

import json
import os
from collections.abc import Hashable
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from attnc.dsl import parse
from attnc.dsl.errors import InputError, SpecError
from attnc.dsl.ir import Variant
from attnc.targets.files import write
from attnc.tuned.meaning import meaning
from attnc.tuned.migration import every_knob

FORMAT = 2
VARIABLE = "ATTNC_TUNING"
OFF = "off"


@dataclass(frozen=True)
class Tuning:
    spec: str  # the text of one block
    target: str
    device: str
    architecture: str
    settings: dict[str, int]

    @property
    def place(self) -> str:
        return f"{self.device} ({self.architecture})"

    @property
    def meaning(self) -> Hashable:
        return _meaning(self.spec)

    @property
    def subject(self) -> tuple[Hashable, str, str, str]:
        """A file has one tuning of each."""
        return self.meaning, self.target, self.device, self.architecture


def location() -> Path | None:
    """None if tuning is off. It is not in the build cache, which may be deleted at any time."""
    if chosen := os.environ.get(VARIABLE):
        return None if chosen == OFF else Path(os.path.expanduser(chosen)).absolute()
    # The XDG specification says to ignore a relative path.
    base = Path(os.environ.get("XDG_DATA_HOME", ""))
    base = base if base.is_absolute() else Path(os.path.expanduser("~/.local/share"))
    return base / "attnc" / "tuning.json"


def read(path: Path) -> list[Tuning]:
    return _opened(path)[1]


def require_room(path: Path) -> None:
    """Raises if `put` would, so that no search is made in vain."""
    if path.exists():
        read(path)
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: {folder} is not a folder that you can write to")


def put(path: Path, tuning: Tuning, **notes: object) -> None:
    """It replaces the entry of its subject; with no settings, it only removes that.

    All else is kept, in today's format, fields that this release does not know included.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        document, tunings = {"format": FORMAT, "tunings": []}, list[Tuning]()
        if path.exists():
            document, tunings = _opened(path)
        entries: Any = document["tunings"]
        subjects = [each.subject for each in tunings]
        place = subjects.index(tuning.subject) if tuning.subject in subjects else len(entries)
        entries[place : place + 1] = [asdict(tuning) | notes] if tuning.settings else []
        write(path, json.dumps(document, indent=2) + "\n")


def _opened(path: Path) -> tuple[dict[str, Any], list[Tuning]]:
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
        tunings = _tunings(document)
    except OSError as error:
        problem = error.strerror
    except (ValueError, RecursionError) as error:
        problem = str(error)
    else:
        if document["format"] == 1:
            tunings = list(map(_migrated, tunings))
            for entry, tuning in zip(document["tunings"], tunings, strict=True):
                entry["settings"] = tuning.settings
        return document | {"format": FORMAT}, tunings
    raise InputError(
        f"cannot use the tuning file {path}: {problem}. "
        f"Mend it, or set {VARIABLE} to another file or to `{OFF}`."
    )


def _tunings(document: Any) -> list[Tuning]:
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise ValueError("it has no `format`, so `attnc tune` did not write it")
    if document["format"] not in (1, FORMAT):
        raise ValueError(f"it has format {document['format']}, which needs a newer attnc")
    if not isinstance(document.get("tunings"), list):
        raise ValueError("it has no list `tunings`")
    numbers: dict[Hashable, int] = {}
    tunings = []
    for number, entry in enumerate(document["tunings"], 1):
        tunings.append(_tuning(number, entry))
        try:
            first = numbers.setdefault(tunings[-1].subject, number)
        except SpecError as error:
            raise ValueError(f"the `spec` of entry {number} is wrong: {error.message}") from None
        if first != number:
            raise ValueError(f"entries {first} and {number} tune one variant, target and device")
    return tunings


def _tuning(number: int, entry: Any) -> Tuning:
    *texts, _ = (field.name for field in fields(Tuning))
    for name in texts:
        if not isinstance(entry, dict) or not isinstance(entry.get(name), str):
            raise ValueError(f"entry {number} has no string `{name}`")
    settings = entry.get("settings")
    if not isinstance(settings, dict) or any(type(v) is not int for v in settings.values()):
        raise ValueError(f"the `settings` of entry {number} are not an object of ints")
    return Tuning(**{name: entry[name] for name in texts}, settings=settings)


def _migrated(old: Tuning) -> Tuning:
    return replace(old, settings=every_knob(_variant(old.spec), old.target, old.settings))


@cache
def _variant(spec: str) -> Variant:
    return parse(spec).variant(lenient=True)


@cache
def _meaning(spec: str) -> Hashable:
    return meaning(_variant(spec))
