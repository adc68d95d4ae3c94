"""The one way that attnc writes a file which others may be reading."""

import glob
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4


def write(path: Path, data: str | bytes) -> None:
    """Whatever stops it, `path` holds all of its old contents or all of `data`.

    A link is followed, and a file keeps its mode.
    """
    place = Path(os.path.realpath(path))
    partial = place.with_name(f"{place.name}.{uuid4().hex[:8]}.attnc-partial")
    try:
        _create(partial, data.encode() if isinstance(data, str) else data)
        try:
            if place.exists():
                shutil.copymode(place, partial)
            partial.replace(place)
        except FileNotFoundError:
            # A writer that finished meanwhile has swept it: this write counts as the earlier one.
            place.stat()
        for left in place.parent.glob(f"{glob.escape(place.name)}.????????.attnc-partial"):
            left.unlink(missing_ok=True)
    except OSError as error:  # a full disk's names no file
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _create(path: Path, data: bytes) -> None:
    """Where the system allows, the file has no name until it is whole, so a kill leaves nothing."""
    try:
        unnamed = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):
        pass
    else:
        with open(unnamed, "wb") as file:
            _fill(file, data)
            with suppress(OSError):
                # With any `src_dir_fd`, Python follows the link in /proc to the file.
                return os.link(f"/proc/self/fd/{unnamed}", path, src_dir_fd=unnamed)
    with path.open("xb") as file:
        _fill(file, data)


def _fill(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())
