"""Writing a set of files, all or none."""

import errno
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path


def write_all(folder: Path, files: Mapping[Path, str]) -> None:
    """Every file is written beside its place before any is renamed into it.

    A link in a file's place is replaced, not followed, so nothing outside `folder` changes.
    """
    with ExitStack() as undo:
        for path, text in files.items():
            _make_room(folder, path, undo)
            for role in "new", "old":
                _beside(path, role).unlink(missing_ok=True)
                undo.callback(_beside(path, role).unlink, missing_ok=True)
            try:
                _beside(path, "new").write_bytes(text.encode())
            except OSError as error:  # a full disk's names no file
                raise OSError(error.errno, error.strerror, str(path)) from None
            if os.path.lexists(path):
                shutil.copy2(path, _beside(path, "old"), follow_symlinks=False)
        for path in files:
            undo.callback(_restore, path)
            _beside(path, "new").replace(path)
        undo.pop_all()
    for path in files:
        _beside(path, "old").unlink(missing_ok=True)


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.{role}")


def _make_room(folder: Path, path: Path, undo: ExitStack) -> None:
    for parent in reversed(path.parents):
        if not parent.is_dir():
            if parent.exists():
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(parent))
            parent.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, parent)
    if not path.parent.resolve().is_relative_to(folder.resolve()):
        reason = f"This link leads out of {folder}; remove it, or name another folder"
        raise OSError(errno.EXDEV, reason, str(path.parent))
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))


def _restore(path: Path) -> None:
    if _beside(path, "new").exists():
        return  # it never took the file's place
    if os.path.lexists(_beside(path, "old")):
        _beside(path, "old").replace(path)
    else:
        path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
