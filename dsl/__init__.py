"""The spec language. Only `attnc.dsl.reference` needs torch."""

from attnc.dsl.spec_file import SpecFile, parse, parse_file

__all__ = ["SpecFile", "parse", "parse_file"]
