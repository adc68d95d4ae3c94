"""Building generated source into the cache.

A *whole* build is the one command that the source opens with. Most of its time goes to parsing
SYCL's host headers twice. A *split* build of the same text compiles the kernels alone, against a
precompiled header, and the host code as plain C++; a fixed launcher joins them at run time.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from attnc.targets.cache import cached, with_files
from attnc.targets.sycl.source import jit_source
from attnc.targets.sycl.toolchain import Toolchain

LIBRARY = "library.so"
KERNELS = "kernels.spv"

FLAGS = ("-fsycl", "-O2", "-fp-model=precise")
_DEVICE_FLAGS = (
    *FLAGS,
    "-fsycl-device-only",
    "-fno-sycl-instrument-device-code",
    # icpx 2025.3 crashes when it reads these two back from a precompiled header. Only a check in
    # sycl::handler uses them, and a split build has no handler.
    "-D__builtin_field_type(T,I)=I",
    "-D__builtin_base_type(T,I)=I",
)


def built(
    sources: Mapping[str, str], key: Sequence[str], compile: Callable[[Path, str], object]
) -> Path:
    """The cache's folder for `sources`, after `compile` has had it and the name of their .cpp."""
    (file,) = (name for name in sources if name.endswith(".cpp"))
    return with_files(key, sources, lambda folder: compile(folder, file))


def whole(toolchain: Toolchain, sources: Mapping[str, str], flags: Sequence[str]) -> Path:
    """A folder with LIBRARY, whose entry points take a sycl::queue."""
    options = *FLAGS, *flags, *toolchain.library, "-o", LIBRARY
    return built(sources, [*toolchain.key, *options], lambda at, f: toolchain.run(at, f, *options))


def split(toolchain: Toolchain, sources: Mapping[str, str], flags: Sequence[str]) -> Path:
    """A folder with KERNELS, and LIBRARY, whose entry points take the launcher's program."""
    headers = _headers()

    def compile(folder: Path, file: str) -> None:
        device = _with_header(toolchain, headers / "device.hpp", _DEVICE_FLAGS)
        toolchain.run(folder, file, *device, *flags, "-fsycl-device-obj=spirv", "-o", KERNELS)
        host = _with_header(toolchain, headers / "host.hpp", ("-O0", "-fPIC"))
        toolchain.run(folder, file, *host, *flags, *toolchain.library, "-o", LIBRARY)

    return built(sources, [*toolchain.key, headers.name, *_DEVICE_FLAGS, *flags], compile)


def launcher(toolchain: Toolchain) -> Path:
    sycl = "-isystem", str(toolchain.prefix / "include"), "-lsycl"
    return plain(toolchain, "launcher.cpp", "-I", str(_headers()), *sycl)


def plain(toolchain: Toolchain, file: str, *flags: str) -> Path:
    """A library from one of the JIT's own files, which have no kernels."""
    options = "-O0", *flags, *toolchain.library, "-o", LIBRARY
    sources, key = {file: jit_source(file)}, [*toolchain.key, *options]
    return built(sources, key, lambda at, f: toolchain.run(at, f, *options)) / LIBRARY


def _headers() -> Path:
    """An entry of their own, because a precompiled header records their path."""
    files = {name: jit_source(name) for name in ("program.hpp", "host.hpp", "device.hpp")}
    return with_files(["sycl"], files)


def _with_header(toolchain: Toolchain, header: Path, flags: tuple[str, ...]) -> tuple[str, ...]:
    """`flags`, and those that include `header`, precompiled under them."""

    def build(folder: Path) -> None:
        emit = "-c", "-Xclang", "-emit-pch", "-o", "header.pch"
        toolchain.run(folder, *flags, "-x", "c++", str(header), *emit)

    path = cached([*toolchain.key, str(header), *flags], build) / "header.pch"
    # The cache's key stands for the check of file times, which a copied cache would fail.
    include = "-include-pch", str(path), "-fno-validate-pch"
    return (*flags, *(word for option in include for word in ("-Xclang", option)))
