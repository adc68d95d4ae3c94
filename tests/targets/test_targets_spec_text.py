"""A spec's text stays text, in every target's source."""

import re
from pathlib import Path

import pytest

import attnc
from attnc import dsl, targets, templates
from attnc.dsl import names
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


def names_that_could_collide():
    """An input `x` becomes `in_x`, `at_x` and so on, so `step` could hide a template's name."""
    text = "".join(path.read_text() for path in Path(templates.__file__).parent.rglob("*.j2"))
    found = set(re.findall(r"\b(?:in|at|number|len\d|stride\d?)_([a-z]\w*)", text))
    assert "step" in found
    return sorted(found - names.CALL_KEYWORDS - {n for n in found if names.reserved_as(n)})


@pytest.mark.emulated
@pytest.mark.kernels_only
def test_names_that_are_keywords_or_the_code_s_own_variables(target, device):
    scalars = ["lambda", "self", "inputs", "keywords", "variant", "NULL", "__class__"]
    scalars += names_that_could_collide()
    declared = "; ".join(f"input {name}: f32" for name in scalars)
    text = SPEC.format(comment="").replace("s * call", f"s * call; {declared}; sink = SUM")
    op = attnc.compile(text.replace("SUM", " + ".join(scalars)), target=target)
    kit = Kit(target, device)
    inputs = {"int": kit.ints([3]), "call": 0.5, "row": kit.ints([0] * 9 + [1]).bool()}
    inputs |= {name: 0.5 - n / 32 for n, name in enumerate(scalars)}
    call = kit.call(op, [3], [20]).but(keywords=inputs)
    call.check(op(*call.arguments, return_lse=True, **inputs))
    plan = op.plan(call.cu_q_lens, call.kv_lens, tokens=3, **inputs)
    call.check(op(*call.arguments, return_lse=True, plan=plan, **inputs))
