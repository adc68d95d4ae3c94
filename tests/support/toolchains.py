"""What a test does when a compiler that it needs is not installed."""

import os

import pytest

from attnc.dsl.errors import TargetError


def require(find):
    """What `find` returns. If it raises, the test is skipped or, in CI, fails."""
    try:
        return find()
    except TargetError as missing:
        if os.environ.get("ATTNC_REQUIRE_TOOLCHAINS"):
            pytest.fail(str(missing), pytrace=False)
        pytest.skip(str(missing))
