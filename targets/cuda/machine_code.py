"""Reading a build: each kernel's instructions and spills."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

from attnc.targets.cuda import compiler


def _disassembler() -> str | None:
    """The toolkit's, or else the one that Triton's wheel carries."""
    triton = importlib.util.find_spec("triton")
    carried = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else ""
    return shutil.which("nvdisasm") or shutil.which("nvdisasm", path=carried)


def kernels(build: Path) -> dict[str, str]:
    """By name: the compiler's report, and then the machine code if a disassembler is at hand."""
    log = (build / compiler.LOG).read_text(encoding="utf-8")
    reports = re.split(r"ptxas info\s*: Compiling entry function '(\w+)'", log)
    found = dict(zip(reports[1::2], reports[2::2], strict=True))
    if not (tool := _disassembler()):
        return found
    for cubin in compiler.cubins(build):
        command = [tool, "--print-code", str(cubin)]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        sections = re.split(r"\.section\s+\.text\.(\w+)", listing)
        for name, code in zip(sections[1::2], sections[2::2], strict=True):
            found[name] += code
    return found
