"""Source to machine code with NVRTC, which needs no toolkit, driver or device."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from attnc.dsl.errors import KernelError, TargetError
from attnc.targets.cache import cached, with_files

LOG = "compiler.log"
# See templates/cuda/parts/prologue.j2. Warning 177 is of what only the other half uses.
_HALVES = [[f"-D{name}=LEFT_OUT", "--diag-suppress=177"] for name in ("KERNEL", "MAIN_KERNEL")]


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise TargetError(
            f"the cuda target needs cuda-bindings and NVRTC ({str(error).splitlines()[0]}); "
            "install attnc with its `cuda` extra and, if torch is not a CUDA build, `nvrtc` too"
        ) from error
    return nvrtc


def version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def keep(sources: Mapping[str, str]) -> Path:
    """The path of the `.cu` file. It is kept apart from its builds, so it outlives a failed one."""
    (main,) = (name for name in sources if name.endswith(".cu"))
    return with_files(["cuda source"], sources) / main


def build(source: Path, architecture: str) -> Path:
    """The folder of `cubins` and LOG. `source` is from `keep`, so its folder's name is its hash."""
    options = ["-std=c++17", "--ptxas-options=-v", f"--gpu-architecture={architecture}"]
    if _nvrtc().nvrtcVersion()[1:] >= (12, 9):
        # Since then NVRTC has a cache of its own, whose hits come with no report from ptxas.
        options.append("--no-cache")

    def write(folder: Path) -> None:
        common = [*options, f"--include-path={source.parent}"]
        parts = _HALVES if b"\nMAIN_KERNEL(" in source.read_bytes() else [[]]
        with ThreadPoolExecutor() as pool:
            built = list(pool.map(lambda part: _compile(source, common + part), parts))
        for number, (cubin, log) in enumerate(built):
            if cubin is None:
                raise KernelError(
                    f"NVRTC could not build {source} for {architecture}:\n{log.strip()}"
                )
            (folder / f"{number}.cubin").write_bytes(cubin)
        (folder / LOG).write_text("".join(log for _, log in built), encoding="utf-8")

    return cached([version(), *options, source.parent.name], write)


def cubins(build: Path) -> list[Path]:
    return sorted(build.glob("*.cubin"))


def _compile(source: Path, options: list[str]) -> tuple[bytes | None, str]:
    nvrtc = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])

    def read(what: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        buffer = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
        return None if failed else read("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
