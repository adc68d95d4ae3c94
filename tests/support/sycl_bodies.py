"""The sycl target with a GPU's schedule on the CPU device, and XMX through a model of it."""

import hashlib
from pathlib import Path

from attnc.targets.sycl import SyclTarget
from attnc.targets.sycl.schedule import Body

MODEL = Path(__file__).parents[1] / "sycl" / "joint_matrix_model.hpp"


def with_body(body, *flags):
    if body == "xmx":
        # The build cache sees flags, and not the files that they name.
        digest = hashlib.sha256(MODEL.read_bytes()).hexdigest()
        flags = "-include", str(MODEL), f"-DMODEL_{digest}", *flags
    return SyclTarget(Body(body), flags)
