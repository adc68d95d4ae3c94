"""Writing a command's files: all or none, and only over files that attnc wrote."""

import errno
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from attnc.targets.files import write


def write_all(folder: Path, files: Mapping[Path, bytes], mark: bytes) -> None:
    """The start of a file that attnc wrote matches the pattern `mark`."""
    earlier = {path: _replaceable(folder, path, mark) for path in files}
    with ExitStack() as undo:
        for path, data in files.items():
            for parent in reversed(path.parents):
                if not parent.exists():
                    parent.mkdir(exist_ok=True)
                    undo.callback(_remove_if_empty, parent)
                elif not parent.is_dir():
                    raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(parent))
            undo.callback(_restore, path, earlier[path])
            write(path, data)
        undo.pop_all()


def require_room(path: Path, mark: bytes) -> None:
    """Raises unless `write` may have this file, which the user named: so a link is followed."""
    place = Path(os.path.realpath(path))
    _replaceable(place.parent, place, mark)
    try:
        tempfile.TemporaryFile(dir=place.parent).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _replaceable(folder: Path, path: Path, mark: bytes) -> bytes | None:
    """What the file holds, if there is one."""
    for each in path.parent, path:
        if not Path(os.path.realpath(each)).is_relative_to(os.path.realpath(folder)):
            reason = f"This link leads out of {folder}; remove it, or name another place"
            raise OSError(errno.EXDEV, reason, str(each))
    if not os.path.lexists(path):
        return None
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not (path.is_file() and re.match(mark, held := path.read_bytes())):
        reason = "attnc did not write this file; move it away, or name another place"
        raise OSError(errno.EEXIST, reason, str(path))
    return held


def _restore(path: Path, held: bytes | None) -> None:
    if held is None:
        path.unlink(missing_ok=True)
    elif path.read_bytes() != held:
        write(path, held)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
