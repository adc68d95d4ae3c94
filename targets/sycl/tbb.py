"""Loading the CPU runtime's TBB after torch has loaded the system's libstdc++.

conda-forge builds TBB with a new GCC, so it asks libstdc++ for one function that older releases
lack. A process has one libstdc++, the load fails, and SYCL then reports that there is no device.
"""

import ctypes
import struct
from pathlib import Path

from attnc.dsl.errors import TargetError
from attnc.targets.cache import cached
from attnc.targets.sycl import builds
from attnc.targets.sycl.toolchain import Toolchain

_NAME = "libtbb.so.12"
_VERSION = "CXXABI_1.3.15"
# How ELF's record of a needed version starts: the hash of _VERSION, then flags. 2 means optional.
_REQUIRED, _OPTIONAL = (struct.pack("<IH", 0x0AFD17F5, flags) for flags in (0, 2))


def preload(toolchain: Toolchain) -> None:
    """Whichever copy is loaded first is the one that the CPU runtime gets."""
    original = toolchain.prefix / "lib" / _NAME
    if not original.exists():
        return  # Intel's own layout keeps it elsewhere, and builds it for old systems.
    try:
        try:
            ctypes.CDLL(str(original))
        except OSError as error:
            if _VERSION not in str(error):
                raise
            ctypes.CDLL(str(builds.plain(toolchain, "terminate.cpp")), mode=ctypes.RTLD_GLOBAL)
            ctypes.CDLL(str(_lenient_copy(original)))
    except OSError as error:
        raise TargetError(
            f"cannot load the CPU device's runtime ({error}); "
            f"start Python with LD_LIBRARY_PATH={original.parent}"
        ) from error


def _lenient_copy(original: Path) -> Path:
    """One that takes the function from wherever the process has it."""

    def build(folder: Path) -> None:
        image = original.read_bytes()
        if image.count(_REQUIRED) != 1:
            raise OSError(f"{original} needs {_VERSION}")
        (folder / _NAME).write_bytes(image.replace(_REQUIRED, _OPTIONAL))
        # TBB looks for its allocator beside itself.
        for allocator in original.parent.glob("libtbbmalloc.so.2"):
            (folder / allocator.name).symlink_to(allocator)

    return cached(["sycl", str(original), str(original.stat().st_mtime_ns)], build) / _NAME
