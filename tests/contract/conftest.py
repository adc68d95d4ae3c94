import pytest
import torch

from support.calls import Kit


@pytest.fixture(autouse=True)
def poisoned_memory():
    """`torch.empty` gives NaN, or the largest int, so that reading unwritten scratch shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def kit(target, device):
    return Kit(target, device)
