"""A parsed spec file, and the variants that it defines."""

import os
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from types import MappingProxyType

from attnc.dsl import probes, slips, syntax
from attnc.dsl.errors import Finding, SpecError, SpecWarning, did_you_mean, quoted
from attnc.dsl.fields import build_variant, implied_by_indexer
from attnc.dsl.flatten import Flattener
from attnc.dsl.ir import Variant
from attnc.dsl.library import Library, read_source
from attnc.dsl.listing import listing
from attnc.dsl.overrides import latest, overridable, override_layer
from attnc.dsl.scope import Scope
from attnc.dsl.source import Source, Span, normalise

Overrides = Mapping[str, object]
_NONE: Overrides = MappingProxyType({})


class SpecFile:
    """Grammar and declarations are checked here; types and values, when a variant is made."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._library = Library(source)
        blocks = self._library.blocks
        # The file's own blocks, in order.
        self.names = tuple(name for name in blocks if blocks[name].name.span.source is source)

    def variant(
        self, name: str | None = None, overrides: Overrides = _NONE, *, lenient: bool = False
    ) -> Variant:
        """Inherit, override, then evaluate. The name is optional if the file has one block.

        `lenient` refuses no slip. It is for text that attnc wrote, such as a stored listing.
        """
        return self._build(name, overrides)[0] if lenient else self.checked(name, overrides)[0]

    def checked(
        self, name: str | None = None, overrides: Overrides = _NONE
    ) -> tuple[Variant, list[SpecWarning]]:
        """The variant, and what is doubtful in it."""
        variant, found = self._build(name, overrides)
        findings = list(found)
        if errors := [each for each in findings if isinstance(each, SpecError)]:
            raise min(errors, key=lambda error: (error.line, error.column))
        lineage = self._library.lineage(self._block(name))
        stated = latest(lineage).get("mask")
        mask = (stated or lineage[-1]).name.span
        if plain := self._without_overrides(name) if overrides else None:
            if probes.hides_every_key(variant.mask) and not probes.hides_every_key(plain.mask):
                given = ", ".join(f"`{key}={value}`" for key, value in overrides.items())
                remedy = "a size counts keys from 1; for no limit, pass one longer than any request"
                raise SpecError(f"with {given}, this mask hides every key", mask, remedy)
            if variant.heads < plain.heads:
                findings += slips.on_a_shard(variant)
        findings += probes.doubts(variant.mask, mask)
        return variant, [*{str(x): x for x in findings if isinstance(x, SpecWarning)}.values()]

    def _build(self, name: str | None, overrides: Overrides) -> tuple[Variant, Iterator[Finding]]:
        block = self._block(name)
        lineage = self._library.lineage(block)
        last = override_layer(lineage, overrides, self._library.own_formats)
        layers = [*(each.statements for each in lineage), last]
        statements = Flattener(layers, self._library.defs).statements()
        text = listing(block.name.text, statements, self._library, block.kind.text)
        is_indexer = block.kind.text == "indexer"
        if is_indexer:
            statements |= implied_by_indexer(block.name.span)
        scope = Scope(block.name, statements, self._library.defs, self._library.formats)
        variant = build_variant(block.name.text, statements, scope, text, is_indexer)
        found = slips.in_variant(variant, statements, scope.suspects)
        return variant, chain(found, slips.unread_inputs(variant, layers))

    def _without_overrides(self, name: str | None) -> Variant | None:
        try:
            return self.variant(name, lenient=True)
        except SpecError:
            return None  # it leaves a field to them

    def overridable(self, name: str | None = None) -> set[str]:
        """The block's lets, and every field but `mask` and `score`."""
        return set(overridable(self._library.lineage(self._block(name))))

    def _block(self, name: str | None) -> syntax.Block:
        blocks = self._library.blocks
        if name is not None and name in blocks:
            return blocks[name]
        if not self.names:
            remedy = "add one: `attention name { heads = 8; head_dim = 64 }`"
            raise SpecError("this spec has no `attention` block", Span(self.source, 1, 1), remedy)
        first = blocks[self.names[0]]
        if name is None and len(self.names) == 1:
            return first
        remedy = f"name one of {quoted(self.names)}"
        if name is None:
            raise SpecError(f"this spec has {len(self.names)} blocks", first.name.span, remedy)
        remedy = did_you_mean(name, self.names, remedy)
        raise SpecError(f"there is no block named `{name}`", first.name.span, remedy)


def parse(text: str, name: str = "<spec>") -> SpecFile:
    """`name` labels errors, and `use` is relative to its folder: by default, the current one."""
    return SpecFile(Source(name, normalise(text)))


def parse_file(path: str | os.PathLike[str]) -> SpecFile:
    return SpecFile(read_source(Path(path)))
