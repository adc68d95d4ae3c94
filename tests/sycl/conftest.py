import hashlib
from pathlib import Path

import pytest

from attnc.targets.sycl import SyclTarget, toolchain
from attnc.targets.sycl.schedule import Body
from support.toolchains import require

MODEL = Path(__file__).with_name("joint_matrix_model.hpp")


@pytest.fixture
def icpx():
    return require(toolchain.find)


@pytest.fixture
def gpu_body(icpx):
    """Makes a target that runs a GPU's schedule on the CPU device, XMX through a model of it."""

    def make(body, *flags):
        if body == "xmx":
            # The build cache sees flags, and not the files that they name.
            digest = hashlib.sha256(MODEL.read_bytes()).hexdigest()
            flags = "-include", str(MODEL), f"-DMODEL_{digest}", *flags
        return SyclTarget(Body(body), flags)

    return make
