"""Helpers that tests in several folders share."""

import pytest

pytest.register_assert_rewrite("support.calls", "support.mask_checks")
