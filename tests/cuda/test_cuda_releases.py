"""The cuda target with what torch's CUDA 12.6 and 12.8 builds bring: their NVRTC and bindings."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from attnc import TargetError
from attnc.specs import bundled_blocks
from support.toolchains import require

# A process has one NVRTC: the first that is loaded, which torch's CUDA builds see to.
BUILD = """
import ctypes, sys
library, release, name, architecture = sys.argv[1:]
ctypes.CDLL(library, ctypes.RTLD_GLOBAL)

import cuda.bindings
from attnc import dsl
from attnc.specs import bundled_blocks
from attnc.targets.cuda import TARGET, compiler, prefixes

assert (TARGET.toolchain(), cuda.bindings.__version__[:2]) == (f"NVRTC {release}", "12")
variant = dsl.parse_file(bundled_blocks()[name]).variant(name)
backward = [] if variant.is_indexer else [TARGET.backward_sources(variant.for_dense())]
sharing = [prefixes.switched_on(TARGET.sources(variant))] if name == "llama3" else []
for sources in TARGET.sources(variant), TARGET.shared_sources(), *backward, *sharing:
    print((compiler.build(compiler.keep(sources), architecture) / compiler.LOG).read_text())
"""
# One for each family of kernels on an H100, where `auto` takes this target.
FAMILIES = ("llama3", "deepseek_v32_sparse", "deepseek_v32_index")


def installed(release):
    folder = Path(os.environ.get("ATTNC_NVRTC_12", ""), release)
    if not (folder / ".ready").exists():
        raise TargetError(f"needs NVRTC {release} (`make nvrtc-12`)")
    return folder


@pytest.mark.slow(but={"release": ["12.6"]})
@pytest.mark.compiles
@pytest.mark.parametrize("release", ["12.6", "12.8"])
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        *((name, "sm_90a") for name in FAMILIES),
        *(pytest.param(name, "sm_80", marks=pytest.mark.exhaustive) for name in FAMILIES),
        *(
            pytest.param(name, "sm_90a", marks=pytest.mark.exhaustive)
            for name in bundled_blocks()
            if name not in FAMILIES
        ),
    ],
)
def test_cuda_12_builds_a_variant(name, architecture, release):
    folder = require(lambda: installed(release))
    library = folder / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    done = subprocess.run(
        [sys.executable, "-c", BUILD, library, release, name, architecture],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert f"attnc_{name}_append_kernel" in done.stdout and "merge_states" in done.stdout
    assert "warning" not in done.stdout and "Performance Loss" not in done.stdout


def test_the_extra_leaves_the_release_of_cuda_to_torch():
    """NVRTC 13 beside a torch for CUDA 12 could make code that its driver cannot load."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extra = map(Requirement, project["optional-dependencies"]["cuda"])
    allowed = {each.name: each.specifier for each in extra}
    assert set(allowed) == {"torch", "cuda-bindings"}
    assert "12.9.4" in allowed["cuda-bindings"] and "13.0.3" in allowed["cuda-bindings"]
