import pytest
import torch

from attnc.call import dispatch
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


@pytest.fixture
def has_backward(target):
    if not dispatch.has_backward(dispatch.named(target)):
        pytest.skip("this target has no backward pass on torch tensors")


@pytest.fixture
def any_order():
    """The folder's tests are otherwise in torch's deterministic mode."""
    torch.use_deterministic_algorithms(False)
