"""The build cache: a folder a build, shared safely between processes.

An entry appears by one rename and is trusted only while its files match its manifest. Locks are
the kernel's, so they die with their holder.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from attnc.dsl.errors import TargetError

_MANIFEST = ".manifest.json"
_LOCKS = "locks"
_PARTIAL = "partial"


def root() -> Path:
    """Where builds are kept. The folder need not exist yet."""
    if chosen := os.environ.get("ATTNC_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    # The XDG specification says to ignore a relative path.
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "attnc"


def cached(key: Sequence[str], build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for `key`: everything that the result depends on.

    `build` gets an empty folder that is renamed afterwards, so it must not record that path. Files
    added to an entry later, such as Python's bytecode, are ignored.
    """
    top = root()
    name = hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()[:32]
    entry = top / name
    if _is_whole(entry):
        return entry
    lock = _lock(top, name)
    with _writing(top):
        (top / _LOCKS).mkdir(parents=True, exist_ok=True)
        (top / _PARTIAL).mkdir(exist_ok=True)
        _sweep(top)
        lock.acquire()
    try:
        if not _is_whole(entry):
            _fill(entry, build)
    finally:
        lock.release()
    return entry


def _fill(entry: Path, build: Callable[[Path], None]) -> None:
    """The caller holds the entry's lock, so the partial folder is its own."""
    top = entry.parent
    partial = top / _PARTIAL / entry.name
    try:
        with _writing(top):
            _remove(partial)
            partial.mkdir()
        build(partial)
        with _writing(top):
            files = sorted(path for path in partial.rglob("*") if path.is_file())
            digests = {path.relative_to(partial).as_posix(): _digest(path) for path in files}
            (partial / _MANIFEST).write_text(json.dumps(digests))
            _remove(entry)
            partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_whole(entry: Path) -> bool:
    try:
        digests = json.loads((entry / _MANIFEST).read_text())
        return isinstance(digests, dict) and all(
            _digest(entry / name) == digest for name, digest in digests.items()
        )
    except (OSError, ValueError):
        return False


def _sweep(top: Path) -> None:
    """Remove what killed builders left: partial folders whose lock nobody holds."""
    for partial in (top / _PARTIAL).iterdir():
        with suppress(Timeout), _lock(top, partial.name).acquire(blocking=False):
            shutil.rmtree(partial, ignore_errors=True)


def _lock(top: Path, name: str) -> FileLock:
    return FileLock(top / _LOCKS / f"{name}.lock")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _writing(top: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TargetError(
            f"cannot write to the build cache at {top}: {error.strerror or error}. "
            "Set ATTNC_CACHE_DIR to a folder that you can write to."
        ) from error
