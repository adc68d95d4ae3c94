"""A file of the runs that passed on devices, with a hash of the source that ran. Needs no torch."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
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


def sources_of(target: Target, variant: Variant) -> Iterator[Mapping[str, str]]:
    """The files of each of the variant's calls that `verify` runs."""
    yield target.sources(variant)
    if not variant.is_indexer:
        yield target.sources(variant.for_dense())
    if hasattr(target, "backward_sources") and not variant.is_indexer:
        for trained in [variant] * variant.has_plain_cache + [variant.for_dense()]:
            with suppress(TargetError):  # it leaves out what is past a target's limit
                yield target.backward_sources(trained)


def source_hash(target: Target, variant: Variant) -> str:
    files = dict(target.shared_sources())
    for sources in sources_of(target, variant):
        files |= sources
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
