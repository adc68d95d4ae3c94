"""Finding and running Intel's compiler."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from attnc.dsl.errors import KernelError, TargetError

INSTALL = "micromamba create -p DIR -c conda-forge dpcpp_linux-64 intel-opencl-rt"


@dataclass(frozen=True)
class Toolchain:
    compiler: Path
    version: str  # such as "Intel(R) oneAPI DPC++/C++ Compiler 2025.3.2 (2025.3.2.20260112)"

    @property
    def prefix(self) -> Path:
        return self.compiler.parent.parent

    @property
    def key(self) -> tuple[str, ...]:
        """What a build depends on. An activated conda environment configures icpx by variable."""
        return "sycl", str(self.compiler), self.version, os.environ.get("ICPXCFG", "")

    @property
    def library(self) -> tuple[str, ...]:
        """Flags for a shared library that finds the runtime with no LD_LIBRARY_PATH."""
        return "-fPIC", "-shared", f"-Wl,-rpath,{self.prefix / 'lib'}"

    def run(self, folder: Path, *arguments: str, variables: Mapping[str, str] | None = None) -> str:
        """Compile in `folder`, and return what was printed."""
        done = subprocess.run(
            [self.compiler, *arguments],
            cwd=folder,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            lines = [line[:200] for line in done.stdout.splitlines()]
            errors = [line for line in lines if "error" in line or "undefined" in line]
            shown = errors[:8] or lines[-8:]
            raise KernelError("\n".join([f"icpx failed with status {done.returncode}:", *shown]))
        return done.stdout


def find() -> Toolchain:
    """ATTNC_ONEAPI, else PATH, else where `make test` installs it."""
    if chosen := os.environ.get("ATTNC_ONEAPI"):
        found = shutil.which(Path(chosen).expanduser().absolute() / "bin" / "icpx")
        if not found:
            raise TargetError(f"ATTNC_ONEAPI is {chosen}, which has no bin/icpx; run `{INSTALL}`")
    else:
        found = shutil.which("icpx") or shutil.which(Path(sys.prefix) / "oneapi" / "bin" / "icpx")
    if not found:
        raise TargetError(
            "the sycl target needs Intel's icpx: put oneAPI on PATH, or run "
            f"`{INSTALL}` and set ATTNC_ONEAPI=DIR"
        )
    return _identified(Path(found).resolve())


@cache
def _identified(compiler: Path) -> Toolchain:
    try:
        printed = Toolchain(compiler, "").run(compiler.parent, "--version")
    except OSError as error:
        raise TargetError(f"cannot run {compiler}: {error.strerror}") from error
    return Toolchain(compiler, printed.partition("\n")[0].strip())
