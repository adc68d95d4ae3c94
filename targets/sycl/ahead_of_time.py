"""Building for an Intel GPU that need not be present, and reading what its compiler made."""

import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from attnc.dsl.errors import KernelError, TargetError
from attnc.targets.base import Binary, require_known
from attnc.targets.sycl import builds, toolchain
from attnc.targets.sycl.schedule import Body

DEVICES = {"pvc": "intel_gpu_pvc", "bmg": "intel_gpu_bmg_g21"}

_DUMPS = "dumps"
# A kernel's struct of arguments, in its mangled name.
_KERNEL = re.compile(
    r"\d(Plan|Summarise|Attend|Finish|Score|Select|Append|Merge|ToSlots"
    r"|Clear|Survey|OfQueries|OfKeys|OfRows|Settle|Narrow)[EI]"
)
_MULTIPLIERS = ("Attend", "Score")


def ocloc() -> Path:
    """Intel's offline compiler: ATTNC_OCLOC, else PATH, else where `make test` installs it."""
    chosen = os.environ.get("ATTNC_OCLOC")
    places = [chosen] if chosen else ["ocloc", str(Path(sys.prefix) / "ocloc" / "bin" / "ocloc")]
    if not (found := next(filter(None, map(shutil.which, places)), None)):
        raise TargetError(
            "building for an Intel GPU needs `ocloc`: install Intel's intel-ocloc, and put it on "
            "PATH or name it in ATTNC_OCLOC"
        )
    return Path(found).absolute()


def build(
    sources: Mapping[str, str], kernels: Sequence[str], body: Body, architecture: str
) -> tuple[Binary, ...]:
    """Raises if one of `kernels` spills, or if an XMX product does not use the matrix units."""
    require_known("sycl", architecture, DEVICES)
    icpx, backend = toolchain.find(), ocloc()
    options = *builds.FLAGS, *body.flags, f"-fsycl-targets={DEVICES[architecture]}", *icpx.library

    def compile(folder: Path, file: str) -> None:
        # icpx looks for a program of this name on PATH.
        (folder / "ocloc").symlink_to(backend)
        variables = {
            "PATH": f"{folder}{os.pathsep}{os.environ.get('PATH', '')}",
            "IGC_ShaderDumpEnable": "1",
            "IGC_DumpToCustomDir": str(folder / _DUMPS),
        }
        printed = icpx.run(folder, file, *options, "-o", builds.LIBRARY, variables=variables)
        (folder / "ocloc").unlink()
        if "Build succeeded." not in printed:
            raise KernelError(f"{backend} did not build {file} for {architecture}:\n{printed}")
        for dump in (folder / _DUMPS).glob("*"):
            if dump.suffix not in (".asm", ".zeinfo"):
                dump.unlink()

    key = [*icpx.key, str(backend), str(backend.stat().st_mtime_ns), *options]
    binaries = tuple(read_dumps(builds.built(sources, key, compile) / _DUMPS, body))
    # A kernel that the device cannot run is skipped, with the status of a success.
    found = Counter(binary.kernel for binary in binaries)
    if missing := Counter(f"{body} {kernel}" for kernel in kernels) - found:
        raise KernelError(f"{backend} made no code for {architecture} of: {', '.join(missing)}")
    return binaries


def read_dumps(folder: Path, body: Body) -> Iterator[Binary]:
    """A module's .zeinfo describes the code that was kept. A retry has an .asm of its own."""
    for info in sorted(folder.glob("*.zeinfo")):
        kernels = info.read_text().partition("\nkernels:")[2]
        described = re.split(r"\n\w", kernels)[0].split("\n  - name:")[1:]
        retry_first = sorted(folder.glob(f"{info.stem}_*.asm"))
        for text in described:
            symbol = text.split()[0]
            if not (found := _KERNEL.search(symbol)):
                continue
            name = f"{body} {found[1]}"
            listings = (path.read_text() for path in retry_first)
            assembly = next(each for each in listings if f"//.kernel {symbol}\n" in each)
            if spilled := _number(text, "spill_size") + _number(text, "private_size"):
                raise TargetError(f"`{name}` spills {spilled} bytes of registers to memory")
            if body is Body.XMX and found[1] in _MULTIPLIERS and "dpas" not in assembly:
                raise TargetError(f"`{name}` has no dpas, so it does not use the matrix units")
            yield Binary(name, _number(text, "slm_size"), assembly)


def _number(text: str, field: str) -> int:
    found = re.search(rf"\b{field}:\s*(\d+)", text)
    return int(found[1]) if found else 0
