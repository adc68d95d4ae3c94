"""A target with a fault planted in its source."""

import re

from attnc.targets.triton import TritonTarget


class Planted(TritonTarget):
    """Triton, with each pattern replaced in a variant's source."""

    def __init__(self, *edits):
        self.edits = edits

    def sources(self, variant):
        ((name, text),) = super().sources(variant).items()
        for pattern, replacement in self.edits:
            text, count = re.subn(pattern, replacement, text)
            assert count, f"the source no longer has {pattern!r}: plant this fault another way"
        return {name: text}
