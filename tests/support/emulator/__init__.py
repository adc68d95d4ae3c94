"""The CUDA target on CPU tensors: the generated source, with its PTX replaced, built by g++.

It checks the kernels' logic, their waits and their launcher. It cannot check the PTX itself.
"""

import ctypes
import re
import shutil
import struct
import subprocess
from pathlib import Path

from attnc.dsl.errors import TargetError
from attnc.targets.cache import cached
from attnc.targets.cuda import CudaTarget

HERE = Path(__file__).parent
# Most tests take longer to build than to run, and -O1 would double a build.
FLAGS = ["-std=c++17", "-Og", "-U_FORTIFY_SOURCE", "-ffp-contract=off", "-fno-strict-aliasing"]
# Otherwise every library would share one copy of the kernels' inline variables.
FLAGS += ["-fvisibility=hidden", "-fno-gnu-unique", "-w", f"-I{HERE}"]
# A CPU forgives these, and a GPU faults or gives other bits. checks.h reports them.
FLAGS += ["-fsanitize=alignment,bounds,shift-exponent"]

RUNNER = """
extern "C" __attribute__((visibility("default")))
const char* run_{kernel}(const void* arguments, int blocks, int threads, int bytes) {{
    return emulator::run({namespace}::{kernel}, arguments, blocks, threads, bytes);
}}
"""


def write_for_cpu(sources, architecture, folder):
    """Returns the arguments with which g++ builds them."""
    for name, text in sources.items():
        (folder / name).write_text(text)
    (main,) = folder.glob("*.cu")
    before, _, after = re.split(r"// ---- (?:Instructions|Numbers)\.", main.read_text())
    namespace = re.search(r"^namespace (\w+)", before, re.M)[1]
    kernels = dict.fromkeys(re.findall(r"^(?:MAIN_)?KERNEL\(.*?\) (\w+)", after, re.M))
    runners = "".join(
        ("#if PREFIXES{}#endif\n" if kernel.endswith("_group_kernel") else "{}").format(
            RUNNER.format(kernel=kernel, namespace=namespace)
        )
        for kernel in kernels
    )
    f16 = int("using Data = f16;" in after)
    main.write_text(f'{before}#include "instructions.h"\n{after}{runners}')
    hopper = re.search(r"#if HOPPER.*?THREADS = (\d+)", before, re.S)
    flags = [*FLAGS, f"-I{folder}", f"-DF16_OPERANDS={f16}", "-x", "c++", str(main)]
    if architecture == "sm_90a" and hopper:
        return [*flags, "-D__CUDA_ARCH_FEAT_SM90_ALL", f"-DATTEND_THREADS={hopper[1]}"]
    threads = re.search(r"#else\n[^#]*?THREADS = (\d+)", before)
    flags += ["-D__CUDA_ARCH__=890"] * (architecture == "sm_89")
    return [*flags, f"-DATTEND_THREADS={threads[1] if threads else 128}"]


def compile_with(*arguments):
    done = subprocess.run(["g++", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]


class EmulatedModule:
    cores = 3

    def __init__(self, sources, architecture):
        def build(folder):
            flags = write_for_cpu(sources, architecture, folder)
            compile_with(*flags, "-shared", "-fPIC", "-o", str(folder / "kernels.so"))

        # A source with one kernel for every device is built once.
        if not any("#if HOPPER" in text for text in sources.values()):
            architecture = "sm_80"
        own = [path.read_text() for path in sorted(HERE.glob("*.*"))]
        folder = cached(["emulated", architecture, *own, *sources.values()], build)
        self._library = ctypes.CDLL(str(folder / "kernels.so"))

    def kernel(self, name, threads, shared_bytes=0):
        run = getattr(self._library, f"run_{name}")
        run.restype = ctypes.c_char_p
        return run, threads, shared_bytes

    def resident(self, kernel):
        return 1

    def tensor_map(self, start, sizes, strides, box):
        return struct.pack("9q56x", start, *sizes, *strides, box[1]) if all(sizes) else b""

    def place(self):
        return 0

    def launch(self, arguments, launches):
        for (run, threads, shared_bytes), blocks in launches:
            if fault := run(arguments, blocks, threads, shared_bytes):
                raise RuntimeError(f"{run.__name__}: {fault.decode()}")


class EmulatedCuda(CudaTarget):
    built_instead = ()

    def toolchain(self):
        if not shutil.which("g++"):
            raise TargetError("emulating the cuda target needs g++ 12 or newer")
        return "g++"

    def architecture(self, on):
        return self._path

    def module(self, sources, on):
        return EmulatedModule(sources, self._path)
