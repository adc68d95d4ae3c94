import pytest

from attnc.targets.sycl import toolchain
from support.sycl_bodies import with_body
from support.toolchains import require


@pytest.fixture
def icpx():
    return require(toolchain.find)


@pytest.fixture
def gpu_body(icpx):
    return with_body
