"""Every text architecture of transformers is equal to eager attention, or refused."""

import re

import pytest
import transformers

from support import architectures, recipes

PAGE = (recipes.DOCS / "architectures.md").read_text()


def listed():
    sections = re.findall(r"^## (.*)\n\n(?:.+\n)+\n((?:.+\n)+)", PAGE, re.MULTILINE)
    return {
        kind: title.lower() for title, kinds in sections for kind in re.findall(r"[\w-]+", kinds)
    }


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind == "t5gemma2" else pytest.param(kind, marks=pytest.mark.exhaustive)
        for kind in architectures.KINDS
    ],
)
def test_it_is_what_the_manual_says(kind):
    verdict, note = architectures.outcome(kind)
    if f"transformers {transformers.__version__.rpartition('.')[0]}," not in PAGE:
        return  # another release may lack a model, but none may be wrong
    is_apart = verdict == architectures.EQUAL and note
    assert listed()[kind] == (f"{verdict}, and {note}" if is_apart else verdict), note
