"""All of a file's errors: each wrong statement is blanked out, and the file is read again."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from attnc.dsl import limits
from attnc.dsl.errors import SpecError
from attnc.dsl.source import Source
from attnc.dsl.spec_file import SpecFile

MOST_ERRORS = 30

# What stands in for a required field that is missing or wrong. `kv_heads` then yields to `heads`.
_STAND_INS: dict[str, dict[str, object]] = {
    "heads": {"heads": 8, "kv_heads": 8},
    "head_dim": {"head_dim": 576},
    "top": {"top": 8},
}
_NAME = re.compile(r"[A-Za-z_]\w*")
_TOKEN = re.compile(r"#[^\n]*|\w+|\S|\n")
_PIECE = re.compile(r"#[^\n]*|[()\[\]{};\n]")
_ABSENT = re.compile(r"(?:unknown name|the parent has no|`\w+` does not set) `(\w+)`")
# A line that begins like this starts a statement, even if a bracket before it is still open.
_FRESH_LINE = re.compile(
    r"\s*((let|input|def|use|attention|indexer)\b|(format|store)\s+\w|\w+\s*=[^=])"
)


def all_errors(
    source: Source, name: str | None = None, overrides: Mapping[str, object] | None = None
) -> list[SpecError]:
    """Of block `name`, or else of every block, in the order of the file.

    An error that only follows from an earlier one is left out.
    """
    search = _Search(source, source.text)
    # Each error costs a reading of the file, and a refusal must be quick.
    tokens = len(_TOKEN.findall(source.text)) + len(source.text) // 50 + 1
    readings = max(min(4 * MOST_ERRORS, limits.TOKENS // tokens), 1)
    while readings and len(search.found) < MOST_ERRORS and search.read(name, overrides or {}):
        readings -= 1
    return sorted(search.found.values(), key=lambda e: (e.file != source.name, e.line, e.column))


@dataclass
class _Search:
    source: Source
    text: str
    found: dict[str, SpecError] = field(default_factory=dict)
    # What the blanked statements declared, or seem to have meant to.
    lost: set[str] = field(default_factory=set)
    stand_ins: dict[str, dict[str, object]] = field(default_factory=dict)
    # Blocks that need no further reading: what blanking breaks in them only follows from it.
    right: set[str] = field(default_factory=set)

    def read(self, name: str | None, overrides: Mapping[str, object]) -> bool:
        """Whether another reading may find more."""
        source = Source(self.source.name, self.text)
        try:
            program = SpecFile(source)
        except SpecError as error:
            is_ours = self._note(error, source)
            return is_ours and not isinstance(error, limits.PastLimit) and self._blank(error)
        changed = False
        for block in (each for each in program.names if name in (None, each)):
            if block in self.right or len(self.found) >= MOST_ERRORS:
                continue
            own = {key: overrides[key] for key in overrides.keys() & program.overridable(block)}
            try:
                program.variant(block, own | self.stand_ins.get(block, {}))
            except limits.PastLimit as error:
                self._note(error, source)
                return False
            except SpecError as error:
                if self._note(error, source):
                    changed |= self._stand_in(block, error) or self._blank(error)
            else:
                self.right.add(block)
        return changed

    def _note(self, error: SpecError, read: Source) -> bool:
        """Whether the error is in this file, which was `read` with some statements blanked."""
        is_ours = error.span is not None and error.span.source is read
        if error.span and is_ours:
            error = SpecError(error.message, replace(error.span, source=self.source), error.remedy)
        absent = _ABSENT.match(error.message)
        if not (absent and absent[1] in self.lost):
            self.found.setdefault(str(error), error)
        return is_ours

    def _stand_in(self, block: str, error: SpecError) -> bool:
        missing = re.match(r"`\w+` does not set `(\w+)`", error.message)
        given = self.stand_ins.setdefault(block, {})
        if not missing or missing[1] not in _STAND_INS.keys() - given.keys():
            return False
        given.update(_STAND_INS[missing[1]])
        return True

    def _blank(self, error: SpecError) -> bool:
        """Lines and columns stay as they were. A block's heading cannot be blanked."""
        text = self.text
        at = sum(len(line) + 1 for line in text.split("\n")[: error.line - 1]) + error.column - 1
        start, stop = next((ends for ends in _statements(text) if ends[1] >= at), (0, 0))
        statement = text[start:stop]
        if not statement.strip() or re.match(
            r"\s*((attention|indexer|use)\b|format\s+\w)", statement
        ):
            return False
        # A format's statements lean on each other, so more errors would only follow from this one.
        if re.search(r"\bformat\s+\w+\s*\{[^}]*$", text[:start]):
            return False
        self.lost.update(_NAME.findall(re.split(r"[=:(]", statement)[0]))
        self.lost.update(re.findall(r"did you mean `(\w+)`", error.remedy))
        self.text = text[:start] + re.sub(r"[^\n]", " ", statement) + text[stop:]
        return True


def _statements(text: str) -> Iterator[tuple[int, int]]:
    start, depth = 0, 0
    for piece in _PIECE.finditer(text):
        mark = piece[0]
        depth = max(depth + (mark in "([") - (mark in ")]"), 0)
        ends_line = mark == "\n" and (not depth or _FRESH_LINE.match(text, piece.end()))
        if ends_line or mark in "{};":
            yield start, piece.start()
            start, depth = piece.end(), 0
    yield start, len(text)
