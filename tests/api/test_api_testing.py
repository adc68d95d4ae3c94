"""The pytest helper, in a project of a user's."""

import subprocess
import sys

import pytest

TESTS = """
from attnc.testing import spec_tests

test_specs = spec_tests("specs", targets=["reference"], case="2:19")
test_nothing = spec_tests("empty")
"""


@pytest.mark.lengthy
def test_each_block_is_a_case_and_wrong_files_fail(tmp_path):
    for folder in "specs", "empty":
        (tmp_path / folder).mkdir()
    (tmp_path / "specs" / "good.attn").write_text(
        "attention a { heads = 2; head_dim = 8 }\nattention b extends a { page = 0 }"
    )
    (tmp_path / "specs" / "typos.attn").write_text("attention c { head = 2; mask = k && q }")
    (tmp_path / "test_mine.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "test_specs[good.attn-a-reference] PASSED" in said
    assert "3 failed, 1 passed" in said
    for words in (
        "`page` is 0",
        "did you mean `heads`?",
        "write `and`",
        "holds no `attention` block",
    ):
        assert words in said
