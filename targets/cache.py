"""The build cache: a folder a build, shared safely between processes.

An entry is trusted only while its files match its manifest, which is written last. Locks are the
kernel's, so they die with their holder. The cache's folder may hold other programs' files too.
"""

import hashlib
import importlib.util
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from filelock import FileLock, Timeout

from attnc.dsl.errors import TargetError
from attnc.targets.files import write

_MANIFEST = ".manifest.json"
_LOCKS = "locks"
# Beside an entry's lock while it is built, and after its builder was killed.
_UNFINISHED = ".attnc-unfinished"


def root() -> Path:
    """Where builds are kept. The folder need not exist yet."""
    if chosen := os.environ.get("ATTNC_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    # The XDG specification says to ignore a relative path.
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "attnc"


def cached(key: Sequence[str], build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for `key`: everything that the result depends on.

    `build` gets an empty folder. Files added to it later are not checked, so none may be read.
    """
    top = root()
    name = hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()[:32]
    entry = top / name
    if _is_whole(entry):
        return entry
    lock = _lock(top, name)
    with _writing(top):
        (top / _LOCKS).mkdir(parents=True, exist_ok=True)
        _sweep(top)
        lock.acquire()
    try:
        if not _is_whole(entry):
            _fill(entry, build)
    finally:
        lock.release()
    return entry


def with_files(
    key: Sequence[str], files: Mapping[str, str], then: Callable[[Path], object] | None = None
) -> Path:
    """The folder that holds these texts, and whatever `then` has made of them."""

    def build(folder: Path) -> None:
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        if then:
            then(folder)

    return cached([*key, *files, *files.values()], build)


def import_source(key: Sequence[str], text: str) -> ModuleType:
    """From a file's text alone: Python would trust bytecode beside it, which no manifest covers."""
    path = with_files(key, {"kernels.py": text}) / "kernels.py"
    spec = importlib.util.spec_from_file_location(f"attnc_{path.parent.name}", path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _fill(entry: Path, build: Callable[[Path], None]) -> None:
    """The caller holds the entry's lock."""
    top = entry.parent
    try:
        with _writing(top):
            (top / _LOCKS / (entry.name + _UNFINISHED)).touch()
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            entry.unlink(missing_ok=True)
            entry.mkdir()
        build(entry)
        with _writing(top):
            files = sorted(path for path in entry.rglob("*") if path.is_file())
            digests = {path.relative_to(entry).as_posix(): _digest(path) for path in files}
            write(entry / _MANIFEST, json.dumps(digests))
    finally:
        _settle(entry)


def _settle(entry: Path) -> None:
    if not _is_whole(entry):
        shutil.rmtree(entry, ignore_errors=True)
    with suppress(OSError):
        (entry.parent / _LOCKS / (entry.name + _UNFINISHED)).unlink()


def _is_whole(entry: Path) -> bool:
    try:
        digests = json.loads((entry / _MANIFEST).read_text())
        if not isinstance(digests, dict) or not digests:
            return False
        return all(_digest(entry / name) == digest for name, digest in digests.items())
    except (OSError, ValueError):
        return False


def _sweep(top: Path) -> None:
    """Remove what killed builders left: unfinished entries whose lock nobody holds."""
    for mark in (top / _LOCKS).glob("[0-9a-f]" * 32 + _UNFINISHED):
        with suppress(Timeout), _lock(top, mark.stem).acquire(blocking=False):
            _settle(top / mark.stem)


def _lock(top: Path, name: str) -> FileLock:
    return FileLock(top / _LOCKS / f"{name}.lock")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _writing(top: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TargetError(
            f"cannot write to the build cache at {top}: {error.strerror or error}. "
            "Set ATTNC_CACHE_DIR to a folder that you can write to."
        ) from error
