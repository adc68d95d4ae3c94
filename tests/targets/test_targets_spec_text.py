"""A spec's text stays text, in every target's source."""

import pytest

import attnc
from attnc import dsl, targets
from support.calls import Kit

GENERATING = [name for name in targets.names() if name != "reference"]
SPEC = """{comment}
attention class {{  {comment}
  heads = 2; head_dim = 16  {comment}
  input int: i32[requests]; input call: f32; input row: bool[_]
  let template = 5  {comment}
  mask  = window(template) or k < int[r] or row[k]  {comment}
  score = s * call
}}
"""
COMMENTS = [
    "# */ \"\"\" ''' #error",
    "# {{ 1 / 0 }} {% if %} {#",
    "# ends in \\",
    "# 窓 \u202e نافذة ??/",
]


@pytest.mark.parametrize("name", GENERATING)
def test_comments_do_not_reach_generated_source(name):
    plain, *others = (
        targets.get(name).sources(dsl.parse(SPEC.format(comment=comment)).variant())
        for comment in ("", *COMMENTS)
    )
    assert all(other == plain for other in others)


@pytest.mark.kernels_only
def test_names_that_are_keywords_of_cpp(target, device):
    kit, op = Kit(target, device), attnc.compile(SPEC.format(comment=""), target=target)
    inputs = {"int": kit.ints([3]), "call": 0.5, "row": kit.ints([0] * 9 + [1]).bool()}
    call = kit.call(op, [3], [20]).but(keywords=inputs)
    call.check()
