"""A file of the runs that passed on devices, with a hash of the source that ran. Needs no torch."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from attnc.dsl.errors import InputError, TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import Target
from attnc.targets.files import write

FORMAT = 1


@dataclass(frozen=True)
class DeviceRun:
    spec: str  # a bundled name, or a path from the file's folder
    variant: str
    overrides: dict[str, str]
    target: str
    device: str
    architecture: str  # empty where the target has one kind of kernel for a device
    date: str
    cases: int
    source_sha256: str

    @property
    def subject(self) -> tuple[str, str, str, str, str, tuple[tuple[str, str], ...]]:
        """A later run of the same subject takes this one's place."""
        overrides = tuple(sorted(self.overrides.items()))
        return self.target, self.device, self.architecture, self.spec, self.variant, overrides


def source_hash(target: Target, variant: Variant) -> str:
    """Of all that `verify` runs: the files of each of the variant's calls, and shared ones."""
    files = {**target.sources(variant), **target.shared_sources()}
    if not variant.is_indexer:
        files |= target.sources(variant.for_dense())
    if hasattr(target, "backward_sources") and not variant.is_indexer:
        for trained in [variant] * variant.has_plain_cache + [variant.for_dense()]:
            with suppress(TargetError):  # `verify` leaves out what is past a target's limit
                files |= target.backward_sources(trained)
    return hashlib.sha256(json.dumps(sorted(files.items())).encode()).hexdigest()


def read(path: Path) -> list[DeviceRun]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] == FORMAT:
            runs = [DeviceRun(**run) for run in stored["runs"]]
            sorted(run.subject for run in runs)  # a field of the wrong type fails here
            return runs
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is not a file of runs from `attnc verify --record`") from None
    raise InputError(f"{path} has format {stored['format']}; a newer attnc can read it")


def add(path: Path, runs: Iterable[DeviceRun]) -> None:
    """A run a line, so that a change to the file reads as a list of what was run again."""
    kept = {run.subject: run for run in [*(read(path) if path.exists() else []), *runs]}
    lines = ",\n".join(json.dumps(asdict(run)) for _, run in sorted(kept.items()))
    write(path, f'{{"format": {FORMAT}, "runs": [\n{lines}\n]}}\n')
