"""The garbage collector, for checks that start whole engines."""

import atexit
import gc

import pytest

_freeze = gc.freeze
# Or Triton's bindings list what is frozen as leaks.
atexit.register(gc.unfreeze)


@pytest.fixture(autouse=True)
def no_earlier_engine():
    """An engine that is collected late would shut down its successor's process groups.

    vLLM collects ten times an engine, at a second each over all that it has imported. So that is
    frozen, and vLLM may neither thaw it nor freeze an engine.
    """
    gc.freeze = gc.unfreeze = lambda: None
    gc.collect()
    _freeze()
